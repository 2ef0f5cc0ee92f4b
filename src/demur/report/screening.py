"""The report of `screen`."""

from functools import partial

from matplotlib.figure import Figure

from demur.findings.cases import Finding
from demur.report.blocks import Chart, Report, Section, Table, Verdict
from demur.report.model_card import left_out_table
from demur.report.style import BLUE, panels
from demur.report.text import LABELS, estimate
from demur.report.training import classification_cell

_PLAIN = ("accuracy", "sensitivity", "specificity", "mcc", "ece", "brier")


def _forest(rows: list[Finding]) -> Figure:
    figure, (axis,) = panels(1, 1 + 0.4 * len(rows), width=7)
    for place, row in enumerate(rows):
        axis.plot([row["auroc"]["low"], row["auroc"]["high"]], [place, place], color=BLUE)
        axis.plot(row["auroc"]["value"], place, "o", color=BLUE)
    axis.set_yticks(range(len(rows)), [row["backbone"] for row in rows])
    axis.set(xlabel="Validation AUROC", ylim=(len(rows) - 0.5, -0.5))
    return figure


def screening_report(found: Finding) -> Report:
    rows = found["backbones"]
    verdicts = [Verdict("info", f"{rows[0]['backbone']} has the highest AUROC: {estimate(rows[0]['auroc'])}.")]
    if close := [row["backbone"] for row in rows[1:] if (row["behind_best"]["low"] or 0) <= 0]:
        verdicts.append(Verdict("too_few", f"These cases can't tell it from {', '.join(close)}."))
    verdicts += [Verdict("closed", f"{name} was not run. {why}") for name, why in found["skipped"].items()]
    cells = [
        [row["backbone"], *(estimate(row[name]) for name in ("auroc", "behind_best", "average_precision"))]
        + [classification_cell(name, row[name]) for name in _PLAIN]
        for row in rows
    ]
    caption = (
        f"One uncalibrated member each, trained on {found['trained_on']} cases and scored on "
        f"{found['cases']} others, with class "
        f"{', '.join(found['positive'])} positive and rates at 0.5. Choosing on these cases makes a later "
        "cross-validation "
        "of the winner a little optimistic."
    )
    blocks = [
        Table(
            caption,
            ["Backbone", "AUROC", "Behind the best", "Average precision", *map(LABELS.__getitem__, _PLAIN)],
            cells,
        ),
        Chart("backbones", "AUROC with its 95% interval. Further right is better.", partial(_forest, rows)),
        *left_out_table("Cases left out.", found),
    ]
    return Report(
        "Backbone screening",
        f"{found['cohort']}, recipe {found['recipe']}",
        verdicts,
        [Section("Backbones", blocks)],
        found["notices"],
    )
