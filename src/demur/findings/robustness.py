"""What small changes to boxes and pictures do to a model's answers."""

from collections.abc import Sequence

import numpy as np

from demur.findings.found import localisation
from demur.findings.text import number, share
from demur.findings.verdict import Verdict
from demur.images.boxes import Box
from demur.images.disturbances import CALIPERS, DECOY
from demur.schema.findings import Number, Record
from demur.schema.model import BoxKind
from demur.stats.arrays import Bools
from demur.stats.decisions import Decisions
from demur.stats.discrimination import auroc

UNCHANGED = "No change"
_MANY_CHANGED, _LARGE_SHIFT = 0.15, 0.02


class Disturbed(Record):
    """`crossed` are cases that go from one decided tier to the other. `located` is of all that came with a box."""

    boxes: BoxKind
    change: str
    cases: int
    auroc: Number
    tiers_changed: float
    crossed: int
    decided: float
    probability_shift: Number
    located: Number


def disturbed(
    boxes: BoxKind, change: str, label: Bools, before: Decisions, after: Decisions, given: Sequence[Box | None]
) -> Disturbed:
    scored, changed = np.isfinite(before.probability + after.probability), before.tier != after.tier
    located = None
    if boxes == "found" and any(given):
        placed = localisation(list(after.placement), given)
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


def _on_calipers(rows: dict[str, Disturbed]) -> str:
    if CALIPERS not in rows:
        return ""
    on, beside, plain = rows[CALIPERS], rows[DECOY], rows[UNCHANGED]
    if plain.located is not None:
        return (
            f" The finder boxes {share(plain.located, 0)} of lesions well, {share(on.located, 0)} with calipers "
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
