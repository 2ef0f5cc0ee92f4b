"""Find the likely lesions in a frame that has no box, and score each of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demur.data.boxes import Box, Size
from demur.data.case import CaseCheck, View, ViewCheck
from demur.errors import ModelError
from demur.io.images.crops import cut
from demur.io.images.pixels import Pixels
from demur.io.loading import decoded_once, load_view
from demur.model.card import ModelCard
from demur.model.engine import old_formats
from demur.model.engine.graph import Forward
from demur.model.folder import FINDER_FILES, probe_picture
from demur.model.networks import Extractor, exported, frozen_trunk
from demur.model.runtime import Runtime
from demur.model.scoring import Instance, ScoredCase, Scorer, crop_piece
from demur.model.specs import FinderSpec
from demur.stats.arrays import Floats
from demur.workers import parallel_map

_PROBE_TOLERANCE = {"fp32": 0.005, "int8": 0.1, "bf16": 0.1}

SAME_LESION = 0.4
"""Proposals that overlap the best one by this IoU are of one lesion."""
PART_OF = 0.5
"""A later lesion is only a part of an earlier one, or its surround, if they share this much of the smaller."""
MOST_LESIONS = 3
LEAST_SIDE = 4


class _Candidate(NamedTuple):
    """One lesion, in each view that shows it."""

    views: tuple[View, ...]
    confidence: float


class Proposal(NamedTuple):
    box: Box
    confidence: float


class _Search(NamedTuple):
    view: View
    check: ViewCheck
    lesions: list[Proposal]

    def candidate(self, lesion: Proposal) -> _Candidate:
        return _Candidate((replace(self.view, box=lesion.box),), lesion.confidence)


def _in_pixels(box: Floats, size: Size) -> Box:
    """Whole pixels, so that a box that is written down and given back cuts the same crop."""
    limits = np.array(size)
    low = np.clip(np.round(box[:2] * limits), 0, np.maximum(limits - LEAST_SIDE, 0))
    high = np.minimum(np.maximum(np.round(box[2:] * limits), low + LEAST_SIDE), limits)
    return Box(*low.tolist(), *high.tolist())


def lesions_from(belief: Floats, boxes: Floats, size: Size) -> list[Proposal]:
    """At least one, the most confident first. Each is the weighted mean of its proposals, with their summed belief.

    `boxes` are shares of the frame, whose `size` is in pixels.
    """
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
    across, down = (
        np.maximum(np.minimum.outer(high, high) - np.maximum.outer(low, low), 0)
        for low, high in zip(boxes.T[:2], boxes.T[2:], strict=True)
    )
    area, common = sides.prod(axis=1), across * down
    alike = (common / (area[:, None] + area - common) >= SAME_LESION) | np.eye(len(area), dtype=bool)
    left, found = belief + 1e-12, list[Proposal]()
    while len(found) < MOST_LESIONS and left.any():
        best = int(np.argmax(left * (alike @ left)))
        weights = left * alike[best]
        found.append(Proposal(_in_pixels(weights @ boxes / weights.sum(), size), float(weights.sum())))
        left = np.where(alike[best] | (common[best] >= PART_OF * np.minimum(area, area[best])), 0, left)
    return sorted(found, key=lambda lesion: -lesion.confidence)


def proposer(spec: FinderSpec, file: Path) -> Forward:
    """From a frame's features to each token's belief, and its box in shares of the frame. It runs on the CPU."""
    return exported(file) or old_formats.finder_head(spec, file)


@dataclass(frozen=True)
class LesionFinder:
    extractor: Extractor
    head: Forward
    min_confidence: float
    also_from: float

    @classmethod
    def load(cls, folder: Path, card: ModelCard, runtime: Runtime) -> "LesionFinder | None":
        """A model's finder, if it has one, once it has proposed its stored box for the probe picture."""
        if (stored := card.finder) is None:
            return None
        trunk_file, head_file = (folder / name for name in FINDER_FILES)
        frames = Extractor(frozen_trunk(stored.trunk, trunk_file, runtime), card.checksums[trunk_file.name], 1, runtime)
        head = proposer(stored.head, head_file)
        finder = cls(frames, head, stored.min_confidence, stored.also_from)
        if not np.abs(finder.probe_box() - stored.probe).max() <= _PROBE_TOLERANCE[runtime.precision]:
            raise ModelError(
                f"{folder} no longer finds the box that it was saved with, in a probe image. "
                f"It was made with {card.provenance.libraries}."
            )
        return finder

    def _propose(self, frame: Pixels) -> tuple[Floats, Floats]:
        belief, boxes = self.head(self.extractor([frame])[0])
        return belief[0].astype(float), boxes[0].astype(float)

    def probe_box(self) -> Floats:
        belief, boxes = self._propose(cut(*probe_picture(), self.extractor.trunk.spec.crop))
        return np.asarray(np.average(boxes, axis=0, weights=belief + 1e-9))

    def _lesions(self, pixels: Pixels, area: Box) -> list[Proposal]:
        """The best lesion in that area of a frame, however unsure, and then any other likely ones."""
        best, *others = lesions_from(*self._propose(pixels), (round(area.width), round(area.height)))
        likely, corner = [best, *(own for own in others if own.confidence >= self.also_from)], np.array(area[:2] * 2)
        return [own._replace(box=Box(*(corner + own.box).tolist())) for own in likely]

    def _search(self, view: View, fingerprint: bool = False) -> _Search:
        """A box that is given is believed. In an exam, each half of a split screen is searched by itself."""
        crop = self.extractor.trunk.spec.crop
        check, crops = load_view(view, [crop], fingerprint)
        if not crops or view.box:
            return _Search(view, check, [Proposal(view.box, 1)] if view.box and crops else [])
        if not (view.part and check.panes):
            return _Search(view, check, self._lesions(crops[crop], Box(0, 0, *check.size)))
        panes = ((pane, load_view(replace(view, box=pane), [crop])[1]) for pane in check.panes)
        searches = [_Search(view, check, self._lesions(own[crop], pane)) for pane, own in panes if own]
        if sure := [lesion for search in searches if self._is_sure(search) for lesion in search.lesions]:
            return _Search(view, check, sorted(sure, key=lambda lesion: -lesion.confidence))
        return searches[0] if searches else _Search(view, check, self._lesions(crops[crop], Box(0, 0, *check.size)))

    def _is_sure(self, search: _Search) -> bool:
        """Belief that is shared between likely lesions counts in full."""
        return sum(lesion.confidence for lesion in search.lesions) >= self.min_confidence

    def _candidates(self, views: Sequence[View], fingerprint: bool) -> tuple[CaseCheck, list[_Candidate], bool]:
        """Several views are of one lesion, which is taken to be the best of each. It must be found in them all."""
        searches = [self._search(view, fingerprint) for view in views]
        check = CaseCheck(tuple(search.check for search in searches))
        if check.status:
            return check, [], False
        firsts = [search.candidate(search.lesions[0]) for search in searches]
        found = [_Candidate(tuple(own.views[0] for own in firsts), min(own.confidence for own in firsts))]
        if sure := all(map(self._is_sure, searches)):
            found += [search.candidate(lesion) for search in searches for lesion in search.lesions[1:]]
        return check, found, sure

    def _score(self, scorer: Scorer, views: Sequence[View], fingerprint: bool) -> ScoredCase:
        """Where no box is confident, the one lesion is only the best guess. A box on a blank patch is no lesion."""
        check, candidates, confident = self._candidates(list(map(decoded_once, views)), fingerprint)
        crop = partial(crop_piece, crops=list(dict.fromkeys(scorer.crops)), fingerprint=False)
        pieces = [(number, view) for number, candidate in enumerate(candidates) for view in candidate.views]
        scored = zip(candidates, scorer.cases(pieces, crop, on_workers=False), strict=True)
        if lesions := [(candidate.confidence, own) for candidate, own in scored if not own.check.status]:
            instances = [
                instance._replace(lesion=number, confidence=confidence)
                for number, (confidence, own) in enumerate(lesions)
                for instance in own.instances
            ]
            embeddings = np.concatenate([own.embeddings for _, own in lesions])
            return ScoredCase(check, instances, embeddings, "found", "" if confident else "no_lesion_found")
        if not check.status:
            problems = {"blank": f"{views[0].path.name} is blank where a lesion seemed to be."}
            check = CaseCheck((replace(check.views[0], problems=problems), *check.views[1:]))
        logits, embedding = scorer.unscored()
        return ScoredCase(check, [Instance(None, logits, confidence=np.nan)], embedding[None], "found")

    def score(
        self, scorer: Scorer, cases: Iterable[Sequence[View]], fingerprint: bool = False, on_workers: bool = True
    ) -> Iterator[ScoredCase]:
        """Each case, with an instance for each view of each lesion. The most confident lesion comes first."""
        score = partial(self._score, scorer, fingerprint=fingerprint)
        return parallel_map(score, cases) if on_workers else map(score, cases)
