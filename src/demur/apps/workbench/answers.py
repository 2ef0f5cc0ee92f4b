"""A model's answer as the workbench stores and shows it: with its lesions, its thresholds, and what was set aside."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from demur.apps.workbench.cases import FrozenRecord
from demur.data.boxes import Box
from demur.data.case import UNUSABLE, View, image_cases
from demur.data.policy import GATE_REASONS
from demur.model.card import Boxes, Certificate, Unit
from demur.model.decide import Decider
from demur.model.exams import joined_case
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.model.table import Answer, answer_for

_ESTIMATES = ("probability", "predicted_class", "member_", "mutual_information", "variance", "entropy", "lesions")


class Sighting(FrozenRecord):
    """A lesion's box. `view` counts through the views of the case, or of all the exam's images."""

    view: int
    frame: int | None
    box: Box


class Lesion(FrozenRecord):
    sightings: tuple[Sighting, ...]
    """The first is its key frame."""
    size_mm: float | None
    probability: float | None


class StoredResult(FrozenRecord):
    """`error` says why there is no usable answer. `absent` is for an image that may yet come."""

    answer: Answer | None = None
    error: str = ""
    absent: bool = False
    fingerprints: tuple[str, ...] = ()
    views: int = 1
    lesions: tuple[Lesion, ...] = ()
    """The riskiest first."""
    unused: dict[int, str] = Field(default_factory=dict)
    """For each of an exam's views that plays no part in its score, the reason."""
    faults: dict[int, str] = Field(default_factory=dict)
    """What is wrong with each of an exam's views that can't be read."""

    @property
    def tier(self) -> str:
        return "absent" if self.absent else "failed" if self.error or not self.answer else self.answer["tier"]


def tested_certificate(predictor: Predictor, unit: Unit, boxes: Boxes) -> Certificate:
    """Exams with no certificate get provisional thresholds: the images', applied to the exam's score."""
    own, of_images = predictor.certificate_for(unit, boxes), predictor.certificate_for("image", boxes)
    return own if own.in_force or unit != "exam" else of_images.model_copy(update={"scope": own.scope})


def _place(view: View, views: Sequence[View]) -> int:
    """Which of the case's own views a scored one was cut from."""
    same_file = (at for at, own in enumerate(views) if (own.part, own.path) == (view.part, view.path))
    return max(same_file, key=lambda at: (views[at].content == view.content, views[at].box == view.box, -at))


def _lesions(predictor: Predictor, views: Sequence[View], case: ScoredCase) -> tuple[Lesion, ...]:
    """An unreadable image leaves its exam undecided, but the other images' lesions are still shown."""
    if case.unit == "exam" and (readable := [part for part in case.parts if not part.check.status]):
        case = joined_case(readable, "exam", predictor.familiarity)
    if case.no_lesion or case.check.status:
        return ()
    decided, lesions = predictor.decide([case]), []
    alone = [{"size_mm": float(decided.size_mm[0]), "probability": float(decided.probability[0])}]
    numbers = sorted({own.lesion for own in case.instances})
    for number, entry in zip(numbers, json.loads(decided.lesions[0] or "null") or alone, strict=False):
        boxed = (own.view for own in case.instances if own.lesion == number and own.view)
        if seen := tuple(Sighting(view=_place(own, views), frame=own.frame, box=own.box) for own in boxed if own.box):
            size = entry["size_mm"] if (entry["size_mm"] or 0) > 0 else None
            lesions.append(Lesion(sightings=seen, size_mm=size, probability=entry["probability"]))
    return tuple(sorted(lesions, key=lambda lesion: -(lesion.probability or 0)))


def _fault(case: ScoredCase) -> str:
    return next((detail for kind, detail in case.check.problems if kind in UNUSABLE and kind != "blank"), "")


def _answer(predictor: Predictor, views: Sequence[View], case: ScoredCase) -> Answer:
    """Its tier may be provisional, so it is never sent."""
    answer, certificate = answer_for(predictor, views, case, ""), tested_certificate(predictor, *case.kind)
    provisional = certificate.in_force and not predictor.certificate_for(*case.kind).in_force
    if provisional:
        tested = Decider.of(predictor.card, certificate).decide(predictor.measure([case], certificate))
        answer |= {"tier": tested.tier[0], "reason": tested.reason[0]}
    return answer | {
        "unit": case.unit,
        "boxes": case.boxes,
        "provisional": provisional,
        "thresholds": {name: tier.threshold for name, tier in certificate.policy.tiers.items()},
        "gate": certificate.gate.limit,
        "adapted": certificate.site_map is not None,
    }


def result_of(predictor: Predictor, views: Sequence[View], case: ScoredCase) -> StoredResult:
    """For a lone image or an exam. An exam with a bad image still has an answer, which is review."""
    parts = dict(zip(image_cases(views), case.parts, strict=False))
    of_views = {at: parts[view.part] for at, view in enumerate(views) if view.part}
    reasons = {at: part.check.status or part.objection or part.no_lesion for at, part in of_views.items()}
    return StoredResult(
        answer=_answer(predictor, views, case),
        error="" if parts else _fault(case),
        fingerprints=tuple(sorted(case.check.fingerprints)),
        views=len(views),
        lesions=_lesions(predictor, views, case),
        unused={at: reason for at, reason in reasons.items() if reason},
        faults={at: fault for at, part in of_views.items() if (fault := _fault(part))},
    )


def with_grounds_only(answer: Answer) -> Answer:
    """A case that a gate stopped has no probability or class, as the model's would mean nothing."""
    stopped = answer.get("reason") in GATE_REASONS
    return answer | {name: None for name in answer if stopped and name.startswith(_ESTIMATES)}


def shown_result(result: StoredResult) -> dict[str, Any]:
    answer = with_grounds_only(result.answer) if result.answer and not result.error else None
    has_grounds = answer is not None and answer["probability"] is not None
    lesions = [own if has_grounds else own.replace(probability=None) for own in result.lesions]
    return {"answer": answer, "lesions": lesions}
