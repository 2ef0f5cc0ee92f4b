"""What a report says of the evidence so far in a pilot."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from demur.findings.sequential import Sequential, SequentialTarget
from demur.findings.text import METRIC_NAMES, NONE, TIER_NAMES, percent
from demur.report.blocks import Chart, Section, Table
from demur.report.style import BLUE, GREY, ORANGE, panels

_SHOWN = (1e-2, 1e4)


def _paths(targets: dict[str, SequentialTarget]) -> Figure:
    figure, axes = panels(len(targets), 3.1)
    for axis, (title, own) in zip(axes, targets.items(), strict=True):
        axis.plot(own.path.patients, np.clip(own.path.supporting, *_SHOWN), color=BLUE, label="That it holds")
        axis.plot(own.path.patients, np.clip(own.path.opposing, *_SHOWN), "--", color=ORANGE, label="That it fails")
        axis.axhline(own.needed, linestyle=":", color=GREY, label="Needed for a verdict")
        axis.set(xlabel="Patients, in order of arrival", ylabel="Evidence (e-value)", yscale="log", title=title)
        axis.set_ylim(_SHOWN[0] / 2, _SHOWN[1] * 2)
        axis.yaxis.set_major_formatter("{x:,g}")
        axis.legend(loc="upper left")
    return figure


def sequential_section(found: Sequential | None) -> Section:
    targets = {
        f"{TIER_NAMES[name]}: {percent(own.target)} {METRIC_NAMES[own.metric]}": own
        for name, own in (found.targets.items() if found else ())
        if own.verdict != "closed"
    }
    if not targets:
        return Section("The evidence so far", [])
    rows = [
        [
            title,
            *map(str, (own.right, own.wrong, own.awaited_in_tier)),
            *(f"{value:.3g}" for value in (own.supporting, own.opposing, own.needed)),
            f"{own.more_patients:,}" if own.more_patients else NONE,
        ]
        for title, own in targets.items()
    ]
    header = ["Target", "Right", "Wrong", "Awaited in the tier", "Evidence for", "Against", "Needed", "More patients"]
    table = (
        "Each patient's first row counts. An e-value of 20 is a bet against the target's limit that has grown twenty "
        "times, which luck alone ever does in at most one pilot in twenty."
    )
    chart = "A verdict stands while a line is above the dotted one. Awaited labels are taken to go against each line."
    return Section(
        "The evidence so far", [Table(table, header, rows), Chart("evidence", chart, partial(_paths, targets))]
    )
