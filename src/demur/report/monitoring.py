"""The report of `monitor`."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from demur.findings.commands import Monitoring
from demur.findings.monitoring import DriftCheck, PrevalenceEstimate
from demur.findings.text import DRIFT_NAMES, number, share
from demur.findings.verdicts import monitoring_verdicts
from demur.report.blocks import Chart, Report, Section, Table
from demur.report.model_card import card_rows, closing_sections, descriptions, left_out_table
from demur.report.style import BLUE, GREY, ORANGE, panels
from demur.schema.model import ModelCard
from demur.stats.drift import Batch


def _distributions(batch: Batch, card: ModelCard) -> Figure:
    figure, axes = panels(2, 3.1)
    shown = {
        "Unfamiliarity": (card.reference.unfamiliarity, batch.unfamiliarity),
        "Probability": (card.reference.probability, batch.probability),
    }
    for axis, (title, (reference, own)) in zip(axes, shown.items(), strict=True):
        axis.ecdf(reference, color=BLUE, label="Reference")
        if len(values := own[np.isfinite(own)]):
            axis.ecdf(np.sort(values)[:: max(len(values) // 2000, 1)], color=ORANGE, linestyle="--", label="This batch")
        axis.set(xlabel=title, ylabel="Share of patients at or below")
    if card.gate.enabled:
        axes[0].axvline(card.gate.cutoff, linestyle=":", color=GREY, label="The gate's cut-off")
    axes[0].legend(loc="lower right")
    return figure


def _test_row(test: DriftCheck) -> list[str]:
    title = DRIFT_NAMES[test.name].capitalize()
    if test.name in ("unfamiliarity", "probability"):
        compared = [f"{title} (median)", number(test.reference), number(test.batch)]
    else:
        compared = [title, share(test.reference), share(test.batch)]
    p_value = f"{test.p_value:.2g}" if test.p_value >= 1e-6 else "<0.000001"
    return [
        *compared,
        number(test.effect, 2),
        number(test.min_effect, 2),
        p_value,
        "alarm" if test.alarm else "no alarm",
    ]


def _prevalence(found: PrevalenceEstimate) -> str:
    if found.estimate is None:
        return "No case passed the gates, so there is no estimate."
    text = (
        f"The prevalence in this batch is estimated at {share(found.estimate, 0)}, against {share(found.reference, 0)} "
        "in the reference, by expectation-maximisation. It is valid only if nothing but the prevalence moved"
    )
    if found.contradicted:
        return f"{text}. The images themselves seem to have changed here, so do not rely on it."
    return f"{text}, which these tests can't prove."


def monitoring_report(found: Monitoring, batch: Batch, card: ModelCard) -> Report:
    caption = (
        f"One case per patient, against at least {card.reference.patients} reference patients. A test alarms only if "
        f"its effect is large enough and its p-value is at most {found.tests[0].level:g}. The effect is the "
        "Kolmogorov-Smirnov distance for the two distributions, and the difference for shares."
    )
    header = ["Test", "Reference", "This batch", "Effect", "Least effect", "p-value", "Result"]
    alarms = [at for at, test in enumerate(found.tests) if test.alarm]
    table = Table(caption, header, list(map(_test_row, found.tests)), marked=alarms)
    caption = "The further the dashed line lies from the solid one, the more the batch has moved."
    sections = [
        Section("Tests", [table, Chart("drift", caption, partial(_distributions, batch, card))]),
        Section("Prevalence", [_prevalence(found.prevalence)]),
        Section("Unscored cases", left_out_table("They count as stopped.", found.left_out)),
        closing_sections(card_rows(card))[0],
    ]
    return Report(
        "Drift check", f"{card.name}, on {found.cohort}", monitoring_verdicts(found), sections, descriptions(card, None)
    )
