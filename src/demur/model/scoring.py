"""Score each instance of each case. Training, prediction and the server all come this way."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from demur.data.bags import Layout
from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.crop import Crop, Tiling
from demur.data.expected import ExpectedExam
from demur.io.images.pixels import Pixels
from demur.io.loading import load_view
from demur.io.slides import expand
from demur.model.cache import Cache
from demur.model.card import Boxes, Unit
from demur.model.networks import Extractor, FrozenHeads, FrozenTrunk, StoredNetwork, frozen_heads, frozen_trunk
from demur.model.runtime import PLAIN, Runtime
from demur.model.specs import TrunkSpec
from demur.stats.arrays import Floats
from demur.workers import parallel_map

T = TypeVar("T")

Piece = tuple[int, View | tuple[str, str]]
"""A case's number with one of its views, or with the problem that a slide of it gave."""


@dataclass(frozen=True)
class CroppedView:
    """`crops` is empty if the view can't be used."""

    case: int
    check: ViewCheck
    crops: Mapping[Crop, Pixels]
    view: View | None


class ViewScore(NamedTuple):
    case: int
    check: ViewCheck
    view: View | None
    logits: Floats
    embedding: Floats


class Instance(NamedTuple):
    """One scored crop or tile. Its logits are `(members, classes)`, and NaN if it could not be used."""

    view: View | None
    logits: Floats
    lesion: int = 0
    """Instances that share it show one lesion. A slide's tiles all do."""
    confidence: float = 1.0
    """The belief in its box, if that was found."""
    check: ViewCheck | None = None


class TileMap(NamedTuple):
    """Each tile of a slide, with the log odds, before calibration, of a slide made of such tiles."""

    view: View
    layout: Layout
    log_odds: Floats


@dataclass(frozen=True)
class ScoredCase:
    """All that the statistics ever see of the networks."""

    check: CaseCheck
    instances: Sequence[Instance]
    embeddings: Floats
    """`(lesions, channels)`: the mean over each lesion's instances."""
    boxes: Boxes = "none"
    no_lesion: str = ""
    """`no_box` or `no_lesion_found`, for a whole frame in which a model of lesions has none to go by."""
    objection: str = ""
    """Why the model must not decide it, such as `doppler` or `wrong_exam`."""
    joined_as: Unit | None = None
    parts: Sequence["ScoredCase"] = ()
    """What was joined: an exam's images, or a cine's frames."""
    background: float = 0.0
    """The unfamiliarity of its frames that show no lesion, after their leeway."""
    tile_maps: Sequence[TileMap] = ()
    values: tuple[str, ...] | None = None
    """Its clinical variables, as its views have them."""

    @property
    def tiles(self) -> int:
        """How many were scored, if it is a bag."""
        return sum(own.tiles[0] for own in self.check.views)

    @property
    def unit(self) -> Unit:
        if self.joined_as:
            return self.joined_as
        if any(own.view and own.view.tile for own in self.instances):
            return "slide"
        return "cine" if self.check.middle_frame else "image"

    @property
    def nothing_found(self) -> bool:
        """An exam or a cine with no lesion in any frame. Unlike such an image, it may get a tier."""
        return bool(self.parts) and self.no_lesion == "no_lesion_found"

    @property
    def kind(self) -> tuple[Unit, Boxes]:
        return self.unit, self.boxes

    def as_given(self, of_lesions: bool, cropped: bool) -> "ScoredCase":
        """With the source of its boxes, for a model `of_lesions` or of whole images that did not search it."""
        boxed = [bool(own.view and own.view.box) for own in self.instances]
        if not of_lesions or self.unit == "slide":
            return replace(self, boxes="given" if any(boxed) else "none")
        return replace(self, boxes="given", no_lesion="" if cropped or all(boxed) else "no_box")

    def screened(self, expects: ExpectedExam) -> "ScoredCase":
        return replace(self, objection=max(map(expects.objection, self.check.views), default=""))


def commonest_kind(cases: Iterable[ScoredCase]) -> tuple[Unit, Boxes]:
    """The kind of case that a cohort can certify. A cine that was not searched counts as an image."""
    ranked = sorted(cases, key=lambda case: case.kind)
    usable = [case for case in ranked if not case.check.status] or ranked
    kinds = Counter[tuple[Unit, Boxes]](
        ("image", case.boxes) if case.unit == "cine" and not case.parts else case.kind for case in usable
    )
    return kinds.most_common(1)[0][0]


def pieces(cases: Iterable[Sequence[View]], tiling: Tiling) -> Iterator[Piece]:
    """Every view of every case, with each slide taken apart into its tiles."""
    return ((case, piece) for case, views in enumerate(cases) for view in views for piece in expand(view, tiling))


def crop_piece(piece: Piece, crops: Sequence[Crop], fingerprint: bool) -> CroppedView:
    case, view = piece
    if not isinstance(view, View):
        return CroppedView(case, ViewCheck(dict([view])), {}, None)
    return CroppedView(case, *load_view(view, crops, fingerprint), view)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def into_cases(scores: Iterable[ViewScore]) -> Iterator[ScoredCase]:
    """Each run of one case's views, as one lesion. Embeddings are summed as they come, so a slide's take no memory."""
    for _, views in groupby(scores, key=lambda view: view.case):
        checks, instances, total = [], [], np.zeros(1)
        for view in views:
            checks.append(view.check)
            instances.append(Instance(view.view and replace(view.view, decoded=None), view.logits, check=view.check))
            total = total + view.embedding
        yield ScoredCase(CaseCheck(tuple(checks)), instances, (total[None] / len(checks)).astype(np.float32))


@dataclass(frozen=True)
class Scorer:
    """`crops` has the crop that each extractor takes."""

    extractors: Sequence[Extractor]
    crops: Sequence[Crop]
    readout: FrozenHeads

    @classmethod
    def of(
        cls,
        network: StoredNetwork,
        weights_digests: Sequence[str],
        runtime: Runtime,
        open_trunk: Callable[[TrunkSpec, Path, Runtime], FrozenTrunk] = frozen_trunk,
    ) -> "Scorer":
        views = {member.trunk: len(member.views) for member in network.members}
        trunks = zip(network.trunks, network.trunk_files, weights_digests, strict=True)
        extractors = [
            Extractor(open_trunk(spec, file, runtime), digest, views[index], runtime)
            for index, (spec, file, digest) in enumerate(trunks)
        ]
        heads = frozen_heads(network.members, network.head_files)
        return cls(extractors, [spec.crop for spec in network.trunks], heads)

    @property
    def runtime(self) -> Runtime:
        """A model of features has no trunk."""
        return self.extractors[0].runtime if self.extractors else PLAIN

    def with_cache(self, cache: Cache) -> "Scorer":
        """One cohort may fill the cache, and no more."""
        own = [extractor.with_cache(cache, cache.limit / len(self.extractors)) for extractor in self.extractors]
        return replace(self, extractors=own)

    def unscored(self) -> tuple[Floats, Floats]:
        members = self.readout.members
        columns = sum(max(member.head.passes, 1) for member in members)
        return np.full((columns, members[0].head.classes), np.nan), np.full(members[0].head.channels, np.nan)

    def _score_batch(self, batch: Sequence[CroppedView]) -> list[ViewScore]:
        usable = [view for view in batch if view.crops]
        outputs: Iterator[tuple[Floats, Floats]] = iter(())
        if usable:
            inputs = zip(self.extractors, self.crops, strict=True)
            features = [extractor([view.crops[crop] for view in usable]) for extractor, crop in inputs]
            outputs = zip(*self.readout.run(features, [view.check.aspect for view in usable]), strict=True)
        return [
            ViewScore(view.case, view.check, view.view, *(next(outputs) if view.crops else self.unscored()))
            for view in batch
        ]

    def cases(
        self, items: Iterable[T], crop: Callable[[T], CroppedView], on_workers: bool = True
    ) -> Iterator[ScoredCase]:
        """One result for each case, in order. Memory does not grow with the number of cases.

        `crop` makes a view of each item, and a case's items come together. A caller that is itself
        on a worker turns `on_workers` off.
        """

        def score(batch: Sequence[T]) -> list[ViewScore]:
            return self._score_batch([crop(item) for item in batch])

        batches = batched(items, self.runtime.batch)
        scored = parallel_map(score, batches) if on_workers else map(score, batches)
        return into_cases(view for batch in scored for view in batch)
