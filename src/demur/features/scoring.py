"""From cropped views to each case's pooled logits. Training, prediction and the server all end here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from demur.features.cache import Cache
from demur.features.cropping import CroppedView
from demur.features.extraction import Extractor
from demur.images.checks import CaseCheck, ViewCheck
from demur.images.views import Tile, View
from demur.nets.network import Network, Readout
from demur.nets.runtime import parallel_map
from demur.schema.crop import Crop
from demur.stats.arrays import Floats, PerCase, Words

T = TypeVar("T")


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
class Scorer:
    """`crops` has the crop that each extractor takes."""

    extractors: Sequence[Extractor]
    crops: Sequence[Crop]
    readout: Readout

    @classmethod
    def of(cls, network: Network, weights_digests: Sequence[str], cache: Cache | None = None) -> "Scorer":
        """For a network that is ready to run. One cohort may fill the cache, and no more."""
        room = cache.limit / len(network.trunks) if cache else 0
        extractors = [
            Extractor(trunk, digest, network.readout.views_of(index), network.runtime, cache, room)
            for index, (trunk, digest) in enumerate(zip(network.trunks, weights_digests, strict=True))
        ]
        return cls(extractors, [trunk.spec.crop for trunk in network.trunks], network.readout)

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

        batches = batched(items, self.readout.runtime.batch)
        scored = parallel_map(score, batches) if on_workers else map(score, batches)
        for _, views in groupby((view for batch in scored for view in batch), key=lambda view: view.case):
            yield pool(views)
