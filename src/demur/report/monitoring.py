"""The report of `monitor`."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from demur.findings.cases import Finding
from demur.findings.targets import percent
from demur.report.blocks import Chart, Report, Section, Table, Verdict
from demur.report.model_card import card_rows, closing_sections, left_out_table
from demur.report.style import BLUE, GREY, ORANGE, panels
from demur.report.text import number, share
from demur.schema.model import ModelCard

_TESTS = {
    "unfamiliarity": "Unfamiliarity (median)",
    "probability": "Probability (median)",
    "rule_out": "Share ruled out",
    "rule_in": "Share ruled in",
    "stopped": "Share unfamiliar, blank or unreadable",
}
_SMALL_BATCH = 30


def _distributions(batch: pd.DataFrame, card: ModelCard) -> Figure:
    figure, axes = panels(2, 3.1)
    for axis, name in zip(axes, ("unfamiliarity", "probability"), strict=True):
        axis.ecdf(getattr(card.reference, name), color=BLUE, label="Reference")
        if len(values := batch[name].dropna()):
            axis.ecdf(np.sort(values)[:: max(len(values) // 2000, 1)], color=ORANGE, linestyle="--", label="This batch")
        axis.set(xlabel=name.capitalize(), ylabel="Share of patients at or below")
    if card.gate.enabled:
        axes[0].axvline(card.gate.cutoff, linestyle=":", color=GREY, label="The gate's cut-off")
    axes[0].legend(loc="lower right")
    return figure


def _verdicts(found: Finding) -> list[Verdict]:
    moved = [_TESTS[test["name"]].partition(" (")[0].lower() for test in found["tests"] if test["alarm"]]
    if moved:
        return [
            Verdict(
                "fails",
                f"Alarm: this batch differs from the model's reference in {'; '.join(moved)}. Label some of "
                "its cases and run demur evaluate.",
            )
        ]
    verdicts = [Verdict("holds", f"No alarm in {found['patients']} patients.")]
    if found["patients"] < _SMALL_BATCH:
        verdicts.append(Verdict("too_few", "With so few patients, only a gross change would raise one."))
    return verdicts


def monitoring_report(found: Finding, batch: pd.DataFrame, card: ModelCard) -> Report:
    rows = []
    for test in found["tests"]:
        shown = number if test["name"] in ("unfamiliarity", "probability") else share
        rows.append(
            [
                _TESTS[test["name"]],
                *(shown(test[side]) for side in ("reference", "batch")),
                *(number(test[size], 2) for size in ("effect", "min_effect")),
                f"{test['p_value']:.2g}" if test["p_value"] >= 1e-6 else "<0.000001",
                "alarm" if test["alarm"] else "no alarm",
            ]
        )
    caption = (
        f"One case per patient, against at least {card.reference.patients} reference patients. A test alarms only if "
        "its effect is "
        f"large enough and its p-value is at most {found['tests'][0]['level']:g}. The effect is the "
        "Kolmogorov-Smirnov "
        "distance for the two distributions, and the difference for shares."
    )
    header = ["Test", "Reference", "This batch", "Effect", "Least effect", "p-value", "Result"]
    prevalence = found["prevalence"]
    guess = (
        f"The prevalence in this batch is estimated at {share(prevalence['estimate'], 0)}, against "
        f"{share(prevalence['reference'], 0)} "
        "in the reference, by expectation-maximisation. It is valid only if nothing but the prevalence moved"
        + (
            ". The images themselves seem to have changed here, so do not rely on it."
            if prevalence["contradicted"]
            else ", which these tests can't prove."
        )
    )
    verdicts = [
        *_verdicts(found),
        Verdict(
            "info",
            f"If nothing has changed, at most {percent(found['false_alarm_rate'])} of batches raise an "
            "alarm, over all the tests together.",
        ),
        Verdict(
            "info",
            "No alarm is no proof of accuracy: a model can go wrong on images that look as they always did. "
            "Only labels can show that.",
        ),
    ]
    chart = Chart(
        "drift",
        "The further the dashed line lies from the solid one, the more the batch has moved.",
        partial(_distributions, batch, card),
    )
    sections = [
        Section(
            "Tests",
            [
                Table(caption, header, rows, marked=[at for at, test in enumerate(found["tests"]) if test["alarm"]]),
                chart,
            ],
        ),
        Section(
            "Prevalence",
            [guess if prevalence["estimate"] is not None else "No case passed the gates, so there is no estimate."],
        ),
        Section("Unscored cases", left_out_table("They count as stopped.", found)),
        closing_sections(card_rows(card))[0],
    ]
    return Report("Drift check", f"Model {found['model']} on {found['cohort']}", verdicts, sections, found["notices"])
