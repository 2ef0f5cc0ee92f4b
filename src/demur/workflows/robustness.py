"""`evaluate --robustness`: score a sample of the cohort again, under each disturbance."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from demur.cohorts.checked import CheckedCohort
from demur.cohorts.cohort import Cohort
from demur.findings.robustness import UNCHANGED, Disturbed, disturbed
from demur.images.disturbances import OF_BOXES, OF_CALIPERS, OF_PIXELS, Disturbance
from demur.images.slides import is_slide
from demur.inference.predictor import Predictor
from demur.progress import track
from demur.schema.model import BoxKind
from demur.stats.decisions import Decisions

_MOST_CASES = 500


def _decide(
    predictor: Predictor, cases: CheckedCohort, cohort: Cohort, change: str, disturb: Disturbance | None
) -> Decisions:
    if disturb:
        pairs = zip(cohort.views, cases.checks, strict=True)
        views = [
            tuple(disturb(view, own.size) for view, own in zip(case, check.views, strict=False))
            for case, check in pairs
        ]
        cohort = replace(cohort, views=views)
    if predictor.boxes == "found":
        cohort = cohort.without_boxes()
    scores = list(track(predictor.score(cohort.views), change, len(cohort)))
    return predictor.decider.decide(predictor.measure(scores, cohort.has_box))


def _rows(predictor: Predictor, boxes: BoxKind, cases: CheckedCohort, cohort: Cohort) -> Iterator[Disturbed]:
    changes = {
        **(OF_BOXES if boxes == "given" and cohort.boxed else {}),
        **OF_PIXELS,
        **(OF_CALIPERS if cohort.boxed else {}),
    }
    given, before = [views[0].box for views in cohort.views], _decide(predictor, cases, cohort, UNCHANGED, None)
    yield disturbed(boxes, UNCHANGED, cases.label, before, before, given)
    for change, disturb in changes.items():
        yield disturbed(boxes, change, cases.label, before, _decide(predictor, cases, cohort, change, disturb), given)


def disturbed_results(predictor: Predictor, checked: CheckedCohort, as_read: Cohort) -> list[Disturbed]:
    """`as_read` still has any boxes that the finder was not shown. They say where to paint, and what to find."""
    usable = [
        not check.status and not any(view.on_disk and is_slide(view.path) for view in views)
        for check, views in zip(checked.checks, checked.cohort.views, strict=True)
    ]
    if not any(usable):
        return []
    cases = checked.take(np.flatnonzero(usable)[:_MOST_CASES])
    return list(_rows(predictor, predictor.boxes or "given", cases, as_read.take(cases.row)))
