"""A batch of predictions against a model's reference."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from demur.data.cohort import Problem
from demur.data.performance import Number, Record
from demur.data.policy import Policy, Reference
from demur.model.card import ModelCard
from demur.report.figures import BLUE, GREY, ORANGE, panels
from demur.report.model_card import card_rows, card_section, descriptions, left_out_table
from demur.report.page import Chart, Report, Section, Table
from demur.report.text import DRIFT_NAMES, Verdict, number, percent, share
from demur.stats import drift
from demur.stats.drift import Batch, DriftTest

_SMALL_BATCH = 30


class PrevalenceEstimate(Record):
    estimate: Number
    reference: float
    valid_only_if: str = "nothing but the prevalence has changed"
    contradicted: bool


class Drift(Record):
    patients: int
    alarm: bool
    false_alarm_rate: float
    tests: list[DriftTest]
    prevalence: PrevalenceEstimate


def drift_findings(batch: drift.Batch, reference: Reference, images: Sequence[int] = ()) -> Drift:
    tests = drift.drift_tests(reference, batch, images=images)
    prevalence = PrevalenceEstimate(
        estimate=drift.em_prevalence(batch.probability[~batch.stopped], reference.prevalence),
        reference=reference.prevalence,
        contradicted=any(test.alarm for test in tests if test.name in ("unfamiliarity", "stopped")),
    )
    return Drift(
        patients=len(batch),
        alarm=any(test.alarm for test in tests),
        false_alarm_rate=drift.FALSE_ALARM_RATE,
        tests=tests,
        prevalence=prevalence,
    )


def _distributions(batch: Batch, card: ModelCard) -> Figure:
    figure, axes = panels(2, 3.1)
    shown = {
        "Unfamiliarity": (card.certificate.reference.unfamiliarity, batch.unfamiliarity),
        "Probability": (card.certificate.reference.probability, batch.probability),
    }
    for axis, (title, (reference, own)) in zip(axes, shown.items(), strict=True):
        axis.ecdf(reference, color=BLUE, label="Reference")
        if len(values := own[np.isfinite(own)]):
            axis.ecdf(np.sort(values)[:: max(len(values) // 2000, 1)], color=ORANGE, linestyle="--", label="This batch")
        axis.set(xlabel=title, ylabel="Share of patients at or below")
    if card.certificate.gate.enabled:
        axes[0].axvline(card.certificate.gate.cutoff, linestyle=":", color=GREY, label="The gate's cut-off")
    axes[0].legend(loc="lower right")
    return figure


def _test_row(test: DriftTest) -> list[str]:
    title = DRIFT_NAMES[test.name].capitalize()
    if test.name in ("unfamiliarity", "probability", "images"):
        compared = [f"{title} (median)", number(test.reference), number(test.batch)]
    else:
        compared = [title, share(test.reference), share(test.batch)]
    p_value = f"{test.p_value:.2g}" if test.p_value >= 1e-6 else "<0.000001"
    effects = number(test.effect, 2), number(test.min_effect, 2)
    return [*compared, *effects, p_value, "alarm" if test.alarm else "no alarm"]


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


class Monitoring(Drift):
    cases: int
    cohort: str
    model: str
    policy: Policy
    left_out: list[Problem]


def monitoring_verdicts(found: Monitoring) -> list[Verdict]:
    if moved := [DRIFT_NAMES[test.name] for test in found.tests if test.alarm]:
        text = f"Alarm: this batch differs from the model's reference in {'; '.join(moved)}."
        verdicts = [Verdict("fails", f"{text} Label some of its cases and run demur evaluate.")]
    else:
        verdicts = [Verdict("holds", f"No alarm in {found.patients} patients.")]
        if found.patients < _SMALL_BATCH:
            verdicts.append(Verdict("too_few", "With so few patients, only a gross change would raise one."))
    limits = (
        f"If nothing has changed, at most {percent(found.false_alarm_rate)} of batches raise an alarm, over all "
        "the tests together.",
        "No alarm is no proof of accuracy: a model can go wrong on images that look as they always did. "
        "Only labels can show that.",
    )
    return verdicts + [Verdict("info", text) for text in limits]


def monitoring_report(found: Monitoring, batch: Batch, card: ModelCard) -> Report:
    caption = (
        f"One case per patient, against at least {card.certificate.reference.patients} reference patients. "
        "A test alarms only if "
        f"its effect is large enough and its p-value is at most {found.tests[0].level:g}. The effect is the "
        "Kolmogorov-Smirnov distance for distributions, and the difference for shares."
    )
    header = ["Test", "Reference", "This batch", "Effect", "Least effect", "p-value", "Result"]
    alarms = [at for at, test in enumerate(found.tests) if test.alarm]
    table = Table(caption, header, list(map(_test_row, found.tests)), marked=alarms)
    caption = "The further the dashed line lies from the solid one, the more the batch has moved."
    sections = [
        Section("Tests", [table, Chart("drift", caption, partial(_distributions, batch, card))]),
        Section("Prevalence", [_prevalence(found.prevalence)]),
        Section("Unscored cases", [left_out_table("They count as stopped.", found.left_out)]),
        card_section(card_rows(card)),
    ]
    return Report(
        "Drift check", f"{card.name}, on {found.cohort}", monitoring_verdicts(found), sections, descriptions(card, None)
    )
