"""Robustness: score a sample again, with the boxes and pixels that another reader or scanner might give."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance

from demur.data.boxes import Box, Size
from demur.data.case import View
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.performance import Number, Record
from demur.io.images.varying import paint_calipers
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

_DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))

Disturbance = Callable[[View, Size], View]
"""From a view, with its given box if it has one, and the size of its picture."""


LOOSER, CALIPERS, DECOY = "Boxes 15% wider on each side", "Calipers painted on the lesion", "Calipers painted beside it"

_MOST_CASES = 500

UNCHANGED = "No change"
_MANY_CHANGED, _LARGE_SHIFT = 0.15, 0.02


def _with_box(change: Callable[[Box], Box], view: View, size: Size) -> View:
    return replace(view, box=change(view.box).within(Box(0, 0, *size))) if view.box else view


def _grown(box: Box) -> Box:
    across, down = 0.15 * box.width, 0.15 * box.height
    return Box(box.xmin - across, box.ymin - down, box.xmax + across, box.ymax + down)


def _moved(box: Box, across: float, down: float) -> Box:
    return Box(box.xmin + across, box.ymin + down, box.xmax + across, box.ymax + down)


def _shifted(box: Box) -> Box:
    across, down = _DIRECTIONS[zlib.crc32(str(box).encode()) % len(_DIRECTIONS)]
    return _moved(box, across * box.width / 10, down * box.height / 10)


def _gain(factor: float, view: View, size: Size) -> View:
    return replace(view, edit=lambda image: ImageEnhance.Brightness(image).enhance(factor))


def _halved(view: View, size: Size) -> View:
    return replace(view, edit=lambda image: image.reduce(2).resize(image.size, Image.Resampling.BILINEAR))


def elsewhere(box: Box, size: Size) -> Box:
    """A box like this one, beside it, on the side that has more room."""
    step = 1.2 * box.width * (1 if box.xmin + box.xmax < size[0] else -1)
    return _moved(box, min(max(step, -box.xmin), size[0] - box.xmax), 0)


def _calipers(on_lesion: bool, view: View, size: Size) -> View:
    if view.box is None:
        return view
    return replace(view, edit=partial(paint_calipers, view.box if on_lesion else elsewhere(view.box, size)))


OF_BOXES: dict[str, Disturbance] = {
    LOOSER: partial(_with_box, _grown),
    "Boxes moved by a tenth": partial(_with_box, _shifted),
}
OF_PIXELS: dict[str, Disturbance] = {
    "Gain up by 30%": partial(_gain, 1.3),
    "Gain down by 30%": partial(_gain, 0.7),
    "Half the resolution": _halved,
}
OF_CALIPERS: dict[str, Disturbance] = {CALIPERS: partial(_calipers, True), DECOY: partial(_calipers, False)}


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
    return predictor.decide(list(track(predictor.score(cohort.views), change, len(cohort))))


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


def disturbed_results(predictor: Predictor, checked: CheckedCohort, as_read: Cohort) -> list[Disturbed]:
    """`as_read` still has any boxes that the model was not shown. They say where to paint, and what to find."""
    usable = [
        not check.status and not any(view.on_disk and is_slide(view.path) for view in views)
        for check, views in zip(checked.checks, checked.cohort.views, strict=True)
    ]
    if not any(usable):
        return []
    cases = checked.take(np.flatnonzero(usable)[:_MOST_CASES])
    cohort = as_read.take(cases.row)
    boxes: Boxes = "found" if predictor.finds else "given"
    changes = ({} if predictor.finds else OF_BOXES) | OF_PIXELS | OF_CALIPERS if cohort.boxed else OF_PIXELS
    after = {name: _decide(predictor, cases, cohort, name, changes.get(name)) for name in (UNCHANGED, *changes)}
    given = [views[0].box for views in cohort.views]
    return [disturbed(boxes, change, cases.label, after[UNCHANGED], own, given) for change, own in after.items()]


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
        is_fragile = worst.tiers_changed >= _MANY_CHANGED
        verdicts.append(Verdict("too_few" if is_fragile else "info", text + _on_calipers(rows)))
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
