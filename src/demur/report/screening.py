"""The report of `screen`."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from demur.findings.screening import BackboneRow, Screening
from demur.findings.text import estimate, number, share
from demur.findings.verdicts import screening_verdicts
from demur.report.blocks import Chart, Report, Section, Table
from demur.report.model_card import left_out_table
from demur.report.style import BLUE, panels

_HEADER = (
    "Backbone",
    "AUROC",
    "Behind the best",
    "Average precision",
    "Accuracy",
    "Sensitivity",
    "Specificity",
    "MCC",
    "ECE",
    "Brier score",
)


def _forest(rows: list[BackboneRow]) -> Figure:
    figure, (axis,) = panels(1, 1 + 0.4 * len(rows), width=7)
    for place, row in enumerate(rows):
        low, value, high = np.array([row.auroc.low, row.auroc.value, row.auroc.high], dtype=float)
        axis.plot([low, high], [place, place], color=BLUE)
        axis.plot(value, place, "o", color=BLUE)
    axis.set_yticks(range(len(rows)), [row.backbone for row in rows])
    axis.set(xlabel="Validation AUROC", ylim=(len(rows) - 0.5, -0.5))
    return figure


def screening_report(found: Screening) -> Report:
    cells = [
        [
            row.backbone,
            *map(estimate, (row.auroc, row.behind_best, row.average_precision)),
            *map(share, (row.accuracy, row.sensitivity, row.specificity)),
            *(number(value, 4) for value in (row.mcc, row.ece, row.brier)),
        ]
        for row in found.backbones
    ]
    caption = (
        f"One uncalibrated member each, trained on {found.trained_on} cases and scored on {found.cases} others, with "
        f"class {', '.join(found.positive)} positive and rates at 0.5. Choosing on these cases makes a later "
        "cross-validation of the winner a little optimistic."
    )
    blocks = [
        Table(caption, _HEADER, cells),
        Chart("backbones", "AUROC with its 95% interval. Further right is better.", partial(_forest, found.backbones)),
        *left_out_table("Cases left out.", found.left_out),
    ]
    subject = f"{found.cohort}, recipe {found.recipe}"
    return Report("Backbone screening", subject, screening_verdicts(found), [Section("Backbones", blocks)])
