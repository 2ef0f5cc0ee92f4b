"""`evaluate --robustness`: score a sample of the cohort again, under each disturbance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from demur.data.boxes import Box
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.performance import Number, Record
from demur.io.slides import is_slide
from demur.model.card import Boxes
from demur.model.decide import Decisions
from demur.model.predictor import Predictor
from demur.progress import track
from demur.report.page import Section, Table
from demur.report.text import NONE, Verdict, number, share
from demur.stats.arrays import Bools
from demur.stats.metrics import auroc
from demur.studies.develop.found_boxes import localisation
from demur.studies.evaluate.disturbances import CALIPERS, DECOY, OF_BOXES, OF_CALIPERS, OF_PIXELS, Disturbance

_MOST_CASES = 500

UNCHANGED = "No change"
_MANY_CHANGED, _LARGE_SHIFT = 0.15, 0.02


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
    if predictor.finds:
        cohort = cohort.without_boxes()
    scores = list(track(predictor.score(cohort.views), change, len(cohort)))
    return predictor.decide(scores)


class Disturbed(Record):
    """`crossed` are cases that go from one decided tier to the other. `located` is of all that came with a box."""

    boxes: Boxes
    change: str
    cases: int
    auroc: Number
    tiers_changed: float
    crossed: int
    decided: float
    probability_shift: Number
    located: Number


def disturbed(
    boxes: Boxes, change: str, label: Bools, before: Decisions, after: Decisions, given: Sequence[Box | None]
) -> Disturbed:
    scored, changed = np.isfinite(before.probability + after.probability), before.tier != after.tier
    located = None
    if boxes == "found" and any(given):
        placed = localisation(list(after.region), given)
        located = placed.overlapping.count / placed.boxed.of
    return Disturbed(
        boxes=boxes,
        change=change,
        cases=len(label),
        auroc=auroc(label[scored], after.probability[scored]),
        tiers_changed=float(changed.mean()),
        crossed=int(np.sum(changed & (before.tier != "review") & (after.tier != "review"))),
        decided=float(np.mean(after.tier != "review")),
        probability_shift=float(np.mean((after.probability - before.probability)[scored])) if scored.any() else None,
        located=located,
    )


def _rows(predictor: Predictor, boxes: Boxes, cases: CheckedCohort, cohort: Cohort) -> Iterator[Disturbed]:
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
    """`as_read` still has any boxes that the model was not shown. They say where to paint, and what to find."""
    usable = [
        not check.status and not any(view.on_disk and is_slide(view.path) for view in views)
        for check, views in zip(checked.checks, checked.cohort.views, strict=True)
    ]
    if not any(usable):
        return []
    cases = checked.take(np.flatnonzero(usable)[:_MOST_CASES])
    return list(_rows(predictor, "found" if predictor.finds else "given", cases, as_read.take(cases.row)))


def _on_calipers(rows: dict[str, Disturbed]) -> str:
    if CALIPERS not in rows:
        return ""
    on, beside, plain = rows[CALIPERS], rows[DECOY], rows[UNCHANGED]
    if plain.located is not None:
        return (
            f" It boxes {share(plain.located, 0)} of lesions well, {share(on.located, 0)} with calipers "
            f"painted on them, and {share(beside.located, 0)} with calipers painted beside them."
        )
    shift = on.probability_shift or 0
    leans = "leans on them" if abs(shift) >= _LARGE_SHIFT else "is not pushed one way"
    return (
        f" Painted calipers move the mean probability by {100 * shift:+.1f} points and change "
        f"{share(on.tiers_changed, 0)} of tiers: the classifier {leans}."
    )


def robustness_verdicts(found: Sequence[Disturbed]) -> list[Verdict]:
    verdicts = []
    for boxes in dict.fromkeys(row.boxes for row in found):
        rows = {row.change: row for row in found if row.boxes == boxes}
        worst = max(rows.values(), key=lambda row: row.tiers_changed)
        text = (
            f"With {boxes} boxes, the change that matters most is “{worst.change}”: {share(worst.tiers_changed, 0)} of "
            f"tiers change, and AUROC goes from {number(rows[UNCHANGED].auroc)} to {number(worst.auroc)}."
        )
        verdicts.append(
            Verdict("too_few" if worst.tiers_changed >= _MANY_CHANGED else "info", text + _on_calipers(rows))
        )
    return verdicts


def robustness_section(found: Sequence[Disturbed]) -> Section:
    if not found:
        return Section("Robustness", [])
    locates = any(own.located is not None for own in found)
    rows = [
        [
            own.change,
            number(own.auroc),
            share(own.tiers_changed),
            str(own.crossed),
            share(own.decided),
            NONE if own.probability_shift is None else f"{100 * own.probability_shift:+.1f}",
            *([share(own.located)] if locates else []),
        ]
        for own in found
    ]
    header = ["Change", "AUROC", "Tiers changed", "From out to in, or back", "Decided", "Mean probability, in points"]
    caption = f"{found[0].cases} cases, scored again with {found[0].boxes} boxes after each change."
    return Section("Robustness", [Table(caption, [*header, *(["Boxed well"] if locates else [])], rows)])
