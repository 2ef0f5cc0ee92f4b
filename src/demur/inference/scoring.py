"""Stream cases through a network: views and tiles in, one pooled result per case out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import TypeVar

import numpy as np

from demur.images.loading import UNUSABLE, ViewCheck, load_view
from demur.images.slides import expand
from demur.images.views import Tile, View
from demur.nets.network import Network
from demur.nets.runtime import parallel_map
from demur.schema.crop import Tiling
from demur.stats.arrays import Floats

T = TypeVar("T")
Piece = tuple[int, View | tuple[str, str]]
"""A case's number with one of its views, or with the problem that a slide of it gave."""


@dataclass
class ViewScore:
    case: int
    facts: ViewCheck
    view: View | None = None
    logits: Floats | None = None
    embedding: Floats | None = None


@dataclass
class CaseScore:
    """The mean logits and embedding of a case's views; NaN if any view could not be used.

    A lesion with a missing view is not the case that the policy was certified on, so it goes to review.
    """

    logits: Floats
    embedding: Floats
    problems: dict[str, str] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    middle_frame: bool = False
    tiles: dict[View, list[tuple[Tile, Floats]]] = field(default_factory=dict)
    """For each slide, its tiles' logits: a few numbers a tile, for the heat maps."""

    @property
    def unscored(self) -> str:
        faults = self.problems.keys() & UNUSABLE
        return "" if not faults else "blank" if faults == {"blank"} else "unreadable"


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def pieces(cases: Iterable[Sequence[View]], tiling: Tiling) -> Iterator[Piece]:
    return ((case, piece) for case, views in enumerate(cases) for view in views for piece in expand(view, tiling))


def score_views(network: Network, batch: Sequence[Piece], digests: bool) -> list[ViewScore]:
    scores, ready = [], []
    for case, piece in batch:
        if not isinstance(piece, View):
            scores.append(ViewScore(case, ViewCheck(dict([piece]))))
            continue
        facts, crops = load_view(piece, network.crops, digests)
        scores.append(ViewScore(case, facts, piece))
        if crops:
            ready.append((scores[-1], crops))
    if ready:
        outputs = network.run([crops for _, crops in ready], [score.facts.aspect for score, _ in ready])
        for (score, _), logits, embedding in zip(ready, *outputs, strict=True):
            score.logits, score.embedding = logits, embedding
    return scores


def pool(network: Network, views: Iterable[ViewScore]) -> CaseScore:
    columns = sum(max(member.head.passes, 1) for member in network.members)
    case = CaseScore(np.zeros((columns, network.members[0].head.classes)), np.zeros(network.trunks[0].spec.channels))
    count = 0
    for score in views:
        count += 1
        case.problems |= score.facts.problems
        case.middle_frame |= score.facts.middle_frame
        case.digests += [score.facts.digest] * (bool(score.facts.digest) and score.facts.usable)
        case.logits += np.nan if score.logits is None else score.logits
        case.embedding += np.nan if score.embedding is None else score.embedding
        if score.view and score.view.tile and score.logits is not None:
            case.tiles.setdefault(View(score.view.path), []).append((score.view.tile, score.logits))
    case.logits /= count
    case.embedding /= count
    return case


def score_cases(
    network: Network, cases: Iterable[Sequence[View]], tiling: Tiling, digests: bool = False
) -> Iterator[CaseScore]:
    """One result for each case, in order. Memory does not grow with the number of cases."""
    batches = batched(pieces(cases, tiling), network.runtime.batch)
    scores = (
        score for batch in parallel_map(lambda batch: score_views(network, batch, digests), batches) for score in batch
    )
    for _, views in groupby(scores, key=lambda score: score.case):
        yield pool(network, views)
