"""The first step of every command: a case's views, decoded, checked and cropped."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from demur.images.checks import ViewCheck
from demur.images.loading import load_view
from demur.images.pixels import Pixels
from demur.images.slides import expand
from demur.images.views import View
from demur.schema.crop import Crop, Tiling

Piece = tuple[int, View | tuple[str, str]]
"""A case's number with one of its views, or with the problem that a slide of it gave."""


@dataclass(frozen=True)
class CroppedView:
    """`crops` is empty if the view can't be used."""

    case: int
    check: ViewCheck
    crops: Mapping[Crop, Pixels]
    view: View | None = None


def pieces(cases: Iterable[Sequence[View]], tiling: Tiling) -> Iterator[Piece]:
    """Every view of every case, with each slide taken apart into its tiles."""
    return ((case, piece) for case, views in enumerate(cases) for view in views for piece in expand(view, tiling))


def crop_piece(piece: Piece, crops: Sequence[Crop], fingerprint: bool) -> CroppedView:
    case, view = piece
    if not isinstance(view, View):
        return CroppedView(case, ViewCheck(dict([view])), {})
    return CroppedView(case, *load_view(view, crops, fingerprint), view)
