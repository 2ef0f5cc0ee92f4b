"""A view: where to find one look at a case."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from PIL import Image

from demur.data.boxes import Box, Size
from demur.data.near_copies import Rings

if TYPE_CHECKING:
    from demur.io.images.pixels import Decoded

UNUSABLE = ("missing_file", "unreadable", "too_large", "bad_annotation", "box_outside", "blank")


class Tile(NamedTuple):
    """A square of a slide, in pixels of its finest level, and the size in pixels to read it at."""

    x: int
    y: int
    side: int
    pixels: int


class Part(NamedTuple):
    """What a view's own case was, before the cases of an exam or a patient were joined into one."""

    of: Literal["exam", "patient"]
    id: str
    image: str
    label: str


@dataclass(frozen=True, slots=True)
class View:
    """One look at a case: a box, a whole image, a slide or one of its tiles."""

    path: Path
    frame: int | None = None
    box: Box | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    tile: Tile | None = None
    fault: str = ""
    content: bytes | None = None
    """The file's bytes, for an upload that is never written to disk."""
    picture: Image.Image | None = field(default=None, compare=False)
    """The pixels themselves, for an image that was never a file."""
    edit: Callable[[Image.Image], Image.Image] | None = field(default=None, compare=False)
    """A change to the pixels that keeps their size, for tests of robustness."""
    spacing: tuple[float, float] | None = None
    """A pixel's width and height in millimetres, where a manifest gives them."""
    part: Part | None = None
    values: tuple[str, ...] | None = None
    """Its case's clinical variables, for a model that takes some. Empty text is missing."""
    decoded: "Decoded | Exception | None" = field(default=None, compare=False, repr=False)
    """What decoding this frame gave, if its cine has been read already: the picture, or the error."""

    @property
    def on_disk(self) -> bool:
        return self.content is None and self.picture is None


def image_cases(views: Iterable[View]) -> dict[Part, list[View]]:
    """The views of an exam or a patient, by the case that each came from."""
    cases = defaultdict(list)
    for view in views:
        if view.part:
            cases[view.part].append(view)
    return cases


@dataclass
class ViewCheck:
    """`problems` maps each kind to its detail. The hashes and `rings` are empty unless they were asked for."""

    problems: dict[str, str] = field(default_factory=dict)
    size: Size = (0, 0)
    box: Box | None = None
    aspect: float = 0.0
    """Of the box as it is in the patient, whatever the shape of the pixels."""
    square_size: Size | None = None
    """The picture's size once its pixels are made square, if they are not."""
    middle_frame: bool = False
    frames: int = 1
    size_mm: float | None = None
    """The longest side of the view's box, if it has one and the scale is known."""
    doppler: bool = False
    """Whether the tags say so, or there is colour flow in the view's box. With no box, anywhere in the scan."""
    modality: str = ""
    body_part: str = ""
    burned_in: bool = False
    panes: tuple[Box, ...] = ()
    """The two halves of a split screen. They are looked for only in a view with no box."""
    tiles: tuple[int, int, int] = (0, 0, 0)
    """Of a bag: how many tiles are scored, blurred and marked with pen."""
    digest: str = ""
    """Of the pixels, whatever the file's name and format."""
    file_digest: str = ""
    """Of the whole cine or slide that the picture is a part of."""
    rings: Rings | None = field(default=None, compare=False, repr=False)
    """The picture's fine detail, by which its near copies are found. A slide's tiles have none."""

    @property
    def usable(self) -> bool:
        return not self.problems.keys() & UNUSABLE

    @property
    def content(self) -> str:
        """What the view shows, wherever its file and its row lie."""
        stored = f"{self.digest} {self.box}"
        return f"{stored} {self.square_size}" if self.square_size else stored


@dataclass(frozen=True)
class CaseCheck:
    views: tuple[ViewCheck, ...]

    @property
    def problems(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys(problem for view in self.views for problem in view.problems.items()))

    @property
    def status(self) -> str:
        """`blank` or `unreadable` if any view can't be used, and empty otherwise.

        A lesion with a missing view is not the case that a policy was certified on.
        """
        faults = {kind for kind, _ in self.problems if kind in UNUSABLE}
        if not faults:
            return ""
        return "blank" if faults == {"blank"} else "unreadable"

    @property
    def middle_frame(self) -> bool:
        return any(view.middle_frame for view in self.views)

    @property
    def fingerprints(self) -> set[str]:
        """Cases that share one show the same patient. Blank pictures have none: they are all alike."""
        return {own for view in self.views if view.usable for own in (view.digest, view.file_digest) if own}

    @property
    def content(self) -> str:
        return "; ".join(sorted(view.content for view in self.views))
