"""From cropped views to each case's pooled logits. Training, prediction and the server all end here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from demur.data.case import CaseCheck, Tile, View, ViewCheck
from demur.data.crop import Crop, Tiling
from demur.io.images.pixels import Pixels
from demur.io.loading import load_view
from demur.io.slides import expand
from demur.model.cache import Cache
from demur.model.extraction import Extractor
from demur.model.networks import Heads, StoredNetwork, frozen_heads, frozen_trunk
from demur.model.runtime import Runtime
from demur.stats.arrays import Floats, PerCase, Words
from demur.workers import parallel_map

T = TypeVar("T")

Piece = tuple[int, View | tuple[str, str]]
"""A case's number with one of its views, or with the problem that a slide of it gave."""


class ViewScore(NamedTuple):
    case: int
    check: ViewCheck
    view: View | None
    logits: Floats
    embedding: Floats


@dataclass(frozen=True)
class CaseScore:
    """The mean logits and embedding of a case's views; NaN if any of them could not be used."""

    logits: Floats
    embedding: Floats
    check: CaseCheck
    tiles: dict[Path, list[tuple[Tile, Floats]]]
    """For each slide, its tiles' logits: a few numbers a tile, for the heat maps."""


@dataclass(frozen=True)
class Scores(PerCase):
    """All that the statistics ever see of a network."""

    logits: Floats
    """`(cases, members, classes)`"""
    embeddings: Floats
    status: Words
    """`blank` or `unreadable` where the logits are NaN, and empty elsewhere."""

    @classmethod
    def of(cls, cases: Iterable[CaseScore]) -> "Scores":
        logits, embeddings, status = zip(*((c.logits, c.embedding, c.check.status) for c in cases), strict=True)
        return cls(np.stack(logits), np.stack(embeddings), np.array(status, dtype=object))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def pool(views: Iterable[ViewScore]) -> CaseScore:
    """Sums are in double precision, so the order of the views makes no difference."""
    logits: Any = 0.0
    embedding: Any = 0.0
    checks: list[ViewCheck] = []
    tiles: dict[Path, list[tuple[Tile, Floats]]] = {}
    for score in views:
        logits, embedding = logits + score.logits.astype(float), embedding + score.embedding.astype(float)
        checks.append(score.check)
        if score.view and score.view.tile and score.check.usable:
            tiles.setdefault(score.view.path, []).append((score.view.tile, score.logits))
    mean_embedding = (embedding / len(checks)).astype(np.float32)
    return CaseScore(logits / len(checks), mean_embedding, CaseCheck(tuple(checks)), tiles)


@dataclass(frozen=True)
class CroppedView:
    """`crops` is empty if the view can't be used."""

    case: int
    check: ViewCheck
    crops: Mapping[Crop, Pixels]
    view: View | None = None


@dataclass(frozen=True)
class Scorer:
    """`crops` has the crop that each extractor takes."""

    extractors: Sequence[Extractor]
    crops: Sequence[Crop]
    readout: Heads

    @classmethod
    def of(cls, network: StoredNetwork, weights_digests: Sequence[str], runtime: Runtime) -> "Scorer":
        views = {member.trunk: len(member.views) for member in network.members}
        trunks = zip(network.trunks, network.trunk_files, weights_digests, strict=True)
        extractors = [
            Extractor(frozen_trunk(spec, file, runtime), digest, views[index], runtime)
            for index, (spec, file, digest) in enumerate(trunks)
        ]
        heads = frozen_heads(network.members, network.head_files, runtime)
        return cls(extractors, [spec.crop for spec in network.trunks], heads)

    @property
    def runtime(self) -> Runtime:
        return self.extractors[0].runtime

    def with_cache(self, cache: Cache) -> "Scorer":
        """One cohort may fill the cache, and no more."""
        room = cache.limit / len(self.extractors)
        return replace(self, extractors=[extractor.with_cache(cache, room) for extractor in self.extractors])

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
    ) -> Iterator[CaseScore]:
        """One result for each case, in order. Memory does not grow with the number of cases.

        `crop` makes a view of each item, and a case's items come together. A caller that is itself
        on a worker turns `on_workers` off.
        """

        def score(batch: Sequence[T]) -> list[ViewScore]:
            return self._score_batch([crop(item) for item in batch])

        batches = batched(items, self.runtime.batch)
        scored = parallel_map(score, batches) if on_workers else map(score, batches)
        for _, views in groupby((view for batch in scored for view in batch), key=lambda view: view.case):
            yield pool(views)


def pieces(cases: Iterable[Sequence[View]], tiling: Tiling) -> Iterator[Piece]:
    """Every view of every case, with each slide taken apart into its tiles."""
    return ((case, piece) for case, views in enumerate(cases) for view in views for piece in expand(view, tiling))


def crop_piece(piece: Piece, crops: Sequence[Crop], fingerprint: bool) -> CroppedView:
    case, view = piece
    if not isinstance(view, View):
        return CroppedView(case, ViewCheck(dict([view])), {})
    return CroppedView(case, *load_view(view, crops, fingerprint), view)
