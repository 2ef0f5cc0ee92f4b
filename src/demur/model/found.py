"""From the scores of a frame's likely lesions to the one measurement of its case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.data.case import CaseCheck, View
from demur.data.policy import Scaling
from demur.model.card import Finder, ModelCard
from demur.model.decisions import FoundLesion, Measured, Placement
from demur.model.doubt import with_doubt
from demur.model.finder import CINE_FRAMES, FoundScore
from demur.model.scoring import CaseScore
from demur.stats.arrays import Bools, Floats, Words
from demur.stats.calibration import calibrate, positive_share
from demur.stats.familiarity import Familiarity


@dataclass(frozen=True)
class Risk:
    """Weighs each of a frame's lesions by the finder's confidence, and tells which is the riskiest."""

    scalings: Sequence[Scaling]
    positive: Sequence[int]
    fallback: Sequence[float]

    @classmethod
    def of(cls, card: ModelCard) -> "Risk":
        """`card` is the whole one, as a card that is narrowed to one certificate has no finder."""
        assert card.finder is not None
        positive = [card.classes.index(name) for name in card.positive]
        return cls(card.finder.certificate.calibrations, positive, card.finder.fallback)

    def weighed(self, lesion: FoundLesion) -> FoundLesion:
        return lesion._replace(logits=with_doubt(lesion.logits, lesion.confidence, self.fallback))

    def highest(self, lesions: Sequence[FoundLesion]) -> FoundLesion:
        calibrated = calibrate(np.stack([own.logits for own in lesions]), self.scalings)
        return lesions[int(positive_share(calibrated, self.positive).mean(axis=1).argmax())]


def lesion_distances(cases: Sequence[FoundScore], familiarity: Familiarity) -> list[Floats]:
    """The unfamiliarity of each lesion of each case."""
    embeddings = [score.embedding for case in cases for _, score in case.lesions]
    distances = familiarity.distance(np.stack(embeddings)) if embeddings else np.zeros(0)
    return np.split(distances, np.cumsum([len(case.lesions) for case in cases])[:-1])


def _measure(case: FoundScore, distances: Floats, risk: Risk | None) -> tuple[Floats, float, Placement]:
    lesions = [
        FoundLesion(box, candidate.views[0].frame, candidate.confidence, score.logits, distance)
        for (candidate, score), distance in zip(case.lesions, distances.tolist(), strict=True)
        if (box := candidate.views[0].box)
    ]
    if not lesions:
        return case.logits, np.nan, Placement("none", searched=True)
    lesions = list(map(risk.weighed, lesions)) if risk else lesions
    if not case.confident:
        guess = lesions[0]
        return guess.logits, guess.unfamiliarity, Placement("none", confidence=guess.confidence, searched=True)
    several = lesions if len(lesions) > 1 else ()
    chosen = risk.highest(lesions) if several and risk else lesions[0]
    placement = Placement("found", chosen.box, chosen.frame, chosen.confidence, several, searched=True)
    return chosen.logits, float(distances.max()), placement


def measure_found(cases: Sequence[FoundScore], distances: Sequence[Floats], risk: Risk | None) -> Measured:
    """The riskiest lesion stands for its case, and any unfamiliar one stops it.

    Without `risk`, the most confident one stands for it, with its logits as the members gave them.
    """
    logits, unfamiliarity, placements = zip(*map(_measure, cases, distances, [risk] * len(cases)), strict=True)
    return Measured(
        logits=np.stack(logits),
        unfamiliarity=np.array(unfamiliarity),
        status=np.array([case.check.status for case in cases], dtype=object),
        no_box=np.array([not case.confident for case in cases]),
        placement=np.array(placements, dtype=object),
    )


def given_placements(checks: Sequence[CaseCheck], has_box: Bools) -> Words:
    """Of a case's first view."""
    boxes = (check.views[0].box if boxed else None for check, boxed in zip(checks, has_box, strict=True))
    return np.array([Placement("given", box) if box else Placement("none") for box in boxes], dtype=object)


def finder_notices(card: ModelCard, finder: Finder, has_box: Bools) -> list[str]:
    """What the user must know of the certificates that these cases will get."""
    notices, given, found = [], card.provenance, finder.certificate.provenance
    if not has_box.all() and not finder.empty_frames:
        notices.append(
            "The finder never saw a frame without a lesion, so it may box normal tissue. Give it frames that show "
            "one, or train with --no-lesion."
        )
    if has_box.any() and found.parent and given.adapted_to != found.adapted_to and given.created <= found.created:
        notices.append(
            "The model's last adaptation was for found boxes. Cases with a given box have its earlier thresholds."
        )
    if not has_box.all() and given.parent and given.adapted_to != found.adapted_to and found.created <= given.created:
        notices.append(
            "The model's last adaptation was for given boxes. Cases with no box have its earlier thresholds."
        )
    return notices


def cine_notices(scores: Sequence[CaseScore]) -> list[str]:
    if not any(isinstance(score, FoundScore) and score.check.views[0].frames > 1 for score in scores):
        return []
    return [
        f"A cine with no frame named is searched in {CINE_FRAMES} frames, and is decided only if all that "
        "show a lesion agree. The certificate was measured on single frames, and covers a cine only as far as its "
        "frames are like those."
    ]


def as_placed(view: View, placement: Placement | None) -> View:
    """The first view of a case, with the box that was found for it, if one was."""
    if placement is None or placement.source != "found":
        return view
    return replace(view, box=placement.box, frame=placement.frame)
