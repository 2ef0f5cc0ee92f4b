"""What a report says of subgroups, of sites, and of the model beside a reader or another score."""

from functools import partial
from textwrap import shorten
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from demur.data.performance import Interval
from demur.io.sites import FEW_SITES, in_a_row
from demur.report.figures import BLUE, GREEN, GREY, ORANGE, panels, thinned
from demur.report.findings.breakdown import (
    Breakdown,
    Comparison,
    ReaderStudy,
    StrategyName,
    Subgroup,
    other_score,
    reader_calls,
)
from demur.report.findings.performance import Triaged
from demur.report.findings.sites import POOLED, SiteResult, Sites
from demur.report.page import Block, Chart, Section, Table
from demur.report.text import NONE, TIER_NAMES, Terms, counted, estimate, goal_in_words, number, rate, share, threshold
from demur.stats.metrics import Curve, Difference, net_benefit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STRATEGIES: dict[StrategyName, str] = {
    "reader": "The reader",
    "model": "The model: all that it does not rule out",
    "model_at_half": "The model, deciding every case at 0.5",
    "both": "Together: the reader's, less those ruled out",
    "either": "Together: the reader's, and those ruled in",
}

_STANDINGS = {"holds": "holds", "fails": "fails", "too_few": "too few to tell", "closed": "closed"}
_LONGEST_NAME = 40
_LIMITS = {"auroc": (0.5, 1.0), "calibration_slope": (0.0, 2.5), "observed_expected": (0.0, 2.5)}


def _subgroup_tables(name: str, levels: list[Subgroup]) -> list[Block]:
    by_case, by_patient = [], []
    for own in levels:
        metrics, triage = (own.metrics.auroc, own.metrics.calibration_intercept), own.triage
        by_case.append([own.level, f"{own.cases} ({own.positives})", *(estimate(metric, 2) for metric in metrics)])
        decided = str(triage.decided.of), share(triage.decided.value)
        by_patient.append([own.level, *decided, rate(triage.sensitivity), rate(triage.ppv)])
    header = [name, "Cases (positive)", "AUROC", "Calibration intercept"]
    caption = "The same, over one case for each patient. No threshold is certified within a subgroup."
    return [
        Table(f"By {name}. A dash is undefined there.", header, by_case),
        Table(caption, [name, "Patients", "Decided", "Sensitivity", "Rule-in PPV"], by_patient),
    ]


def subgroup_section(found: Breakdown) -> Section:
    tables = [table for name, own in found.subgroups.items() for table in _subgroup_tables(name, own)]
    return Section("Subgroups", tables)


def _auroc_table(name: str, compared: Comparison) -> Table:
    caption = f"The model against {name}, on the {compared.cases} cases that have both ({compared.left_out} do not)."
    if compared.order:
        caption += f" Its grades were ordered {' < '.join(compared.order)}."
    row = ["AUROC", estimate(compared.model), estimate(compared.other), estimate(compared.difference)]
    by_site = [[f"At {site}", "", "", estimate(difference)] for site, difference in compared.by_site.items()]
    return Table(caption, ["", "Model", name, "Difference, paired"], [row, *by_site])


def _points(gain: Difference) -> str:
    if gain.value is None or gain.low is None or gain.high is None or gain.p_value is None:
        return NONE
    chance = "p < 0.001" if gain.p_value < 0.001 else f"p = {number(gain.p_value)}"
    return f"{100 * gain.value:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f}), {chance}"


def _reader_tables(name: str, study: ReaderStudy, terms: Terms) -> list[Block]:
    counts, gains = [], []
    for who, own in study.strategies.items():
        patients = map(str, (own.procedures, own.spared, own.missed))
        counts.append([_STRATEGIES[who], *patients, rate(own.sensitivity), rate(own.specificity)])
        if who != "reader":
            gains.append([_STRATEGIES[who], _points(own.sensitivity_gain), _points(own.specificity_gain)])
    procedures = terms.procedures[0].upper() + terms.procedures[1:]
    header = ["Who chooses", procedures, "Needless ones spared", f"{terms.positives.capitalize()} missed"]
    caption = (
        f"One case for each of {study.positives} positive and {study.negatives} negative patients. The reader acts "
        f"from {name} {study.acts_from}. If those grades decided who had a reference standard, they flatter the "
        "reader."
    )
    paired = "Each less the reader, in percentage points, with paired 95% intervals and McNemar's exact test."
    return [
        Table(caption, [*header, "Sensitivity", "Specificity"], counts),
        Table(paired, ["Who chooses", "Sensitivity", "Specificity"], gains),
    ]


def _curves(cases: Triaged, extra: pd.DataFrame, name: str, study: ReaderStudy | None) -> "Figure":
    score = other_score(extra, name)[0]
    both = np.isfinite(score) & cases.has_score
    label, (figure, axes) = cases.label[both], panels(2 if study else 1)
    for title, values, colour, dashes in (("Model", cases.ranking, BLUE, "-"), (name, score, ORANGE, "--")):
        curve = Curve.of(label, values[both])
        false, true = thinned(curve.false_positive_rate, curve.sensitivity)
        axes[0].plot([0, *false], [0, *true], dashes, color=colour, label=title)
    axes[0].set(xlabel="1 - specificity", ylabel="Sensitivity", title="ROC curves")
    if study:
        reader, model = reader_calls(extra, name, study.acts_from)[both], cases.tier[both] != "rule_out"
        risks = np.linspace(0.01, 0.6, 60)
        by_probability, everyone = net_benefit(label, cases.probability[both], risks)
        axes[1].plot(risks, by_probability, color=BLUE, label="The model's probability")
        for title, acts, colour, mark, dashes in (
            (f"The reader, from {study.acts_from}", reader, ORANGE, "o", "--"),
            ("The model, unless ruled out", model, GREEN, "s", "-."),
        ):
            axes[0].plot(acts[~label].mean(), acts[label].mean(), mark, color=colour, label=title, clip_on=False)
            axes[1].plot(risks, net_benefit(label, acts.astype(float), risks)[0], dashes, color=colour, label=title)
        axes[1].plot(risks, everyone, ":", color=GREY, label="Act on every case")
        axes[1].set(xlabel="Risk at which you would act", ylabel="Net benefit", title="Decision curves")
        axes[1].set_ylim(0, 1.1 * label.mean())
        axes[1].legend(loc="lower left")
    axes[0].legend(loc="lower right")
    return figure


def comparison_section(
    found: Breakdown, cases: Triaged, extra: pd.DataFrame, terms: Terms, opening: str = ""
) -> Section:
    blocks: list[Block] = [opening] if opening and found.comparisons else []
    for place, (name, compared) in enumerate(found.comparisons.items(), 1):
        blocks.append(_auroc_table(name, compared))
        if compared.reader:
            blocks += _reader_tables(name, compared.reader, terms)
        if compared.difference.value is not None:
            caption = f"The model and {name} on the same cases. The higher curve is the better one."
            blocks.append(Chart(f"comparison_{place}", caption, partial(_curves, cases, extra, name, compared.reader)))
    rows = [
        [in_a_row(own.columns), str(own.cases), *map(estimate, (own.without_image, own.with_image, own.gain))]
        for own in found.added_value
    ]
    caption = "Does the image add anything? The cross-validated AUROC of logistic models, with 95% intervals."
    blocks.append(Table(caption, ["Known already", "Cases", "Without the image", "With it", "Change"], rows))
    return Section("Comparisons", blocks)


def _bar(axis: "Axes", row: int, found: Interval | None, colour: str, mark: str) -> None:
    if found is None or found.value is None:
        return
    if found.low is not None and found.high is not None:
        axis.plot([found.low, found.high], [row, row], color=colour, linewidth=1.4)
    axis.plot(found.value, row, mark, color=colour, markersize=6, clip_on=False)


def _forest(found: Sites) -> "Figure":
    sites, predicts = found.results, any(own.new_site for own in found.pooled.values())
    titles = [f"{shorten(site.name, _LONGEST_NAME, placeholder='…')} (n = {site.cases})" for site in sites]
    titles += ["Mean over sites"] * bool(found.pooled) + ["A new site"] * predicts
    figure, axes = panels(len(POOLED), 1.1 + (0.32 if len(sites) <= FEW_SITES else 0.19) * len(titles))
    for axis, (metric, scale) in zip(axes, POOLED.items(), strict=True):
        own = [getattr(site.metrics, metric) for site in sites]
        for row, value in enumerate(own):
            _bar(axis, row, value, BLUE, "s")
        if pooled := found.pooled.get(metric):
            _bar(axis, len(sites), pooled.mean, ORANGE, "D")
            _bar(axis, len(sites) + 1, pooled.new_site, GREY, "|")
        values = [*_LIMITS[metric], *(value.value for value in own if value.value is not None)]
        axis.axvline(scale.perfect, linestyle=":", color=GREY)
        axis.set_yticks(range(len(titles)), titles if axis is axes[0] else [""] * len(titles))
        axis.set(xlabel=scale.title, xlim=(min(values), 1.01 * max(values)), ylim=(len(titles) - 0.5, -0.5))
    return figure


def _metrics_row(site: SiteResult) -> list[str]:
    own = site.metrics
    calibration = (estimate(found, 2) for found in (own.calibration_slope, own.observed_expected))
    verdict, decided = _STANDINGS[site.calibration.verdict], share(site.triage.by_case.decided.value)
    return [site.name, f"{site.cases} ({site.positives})", estimate(own.auroc), *calibration, verdict, decided]


def _target_rows(site: SiteResult) -> list[list[str]]:
    return [
        [
            site.name,
            f"{TIER_NAMES[name]}: {goal_in_words(check)}",
            threshold(site.policy.tiers[name].threshold),
            NONE if check.verdict == "closed" else counted(check.observed),
            "fails, by its ceiling" if check.above_ceiling else _STANDINGS[check.verdict],
        ]
        for name, check in site.verdicts.items()
    ]


def _pooled_table(found: Sites) -> Table:
    rows = []
    for metric, own in found.pooled.items():
        new_site = estimate(own.new_site) if own.new_site else "needs three sites"
        rows.append([POOLED[metric].title, str(len(own.inputs)), estimate(own.mean), number(own.tau), new_site])
    caption = (
        "Random effects (REML, Hartung-Knapp), on the logit of AUROC and the log of observed : expected. Tau is the SD "
        "between sites on that scale. A site counts where its figure and variance are defined."
    )
    return Table(caption, ["Metric", "Sites", "Mean (95% CI)", "Tau", "At a new site (95% prediction)"], rows)


def sites_section(found: Sites | None) -> Section:
    if found is None or not found.results:
        return Section("Sites", [])
    opening = "The same thresholds at each site, the worst site first."
    if found.left_out:
        opening = (
            "Each site was scored by members, calibration, a gate and thresholds from the other sites alone. That "
            "tests the recipe; the final model has learned from them all. The worst site is first."
        )
        if len(found.results) > FEW_SITES:
            opening += " Sites were left out in groups. Among so many, about one verdict in twenty may fail by chance."
    header = ["Site", "Cases (positive)", "AUROC", "Calibration slope", "Observed : expected", "Calibration", "Decided"]
    target_header = ["Site", "Target", "Threshold", "Observed (95% CI)", "Verdict"]
    targets = [row for site in found.results for row in _target_rows(site)]
    caption = "Forest plot, with 95% intervals; the dotted line is perfect. An interval may run past its axis."
    blocks: list[Block] = [
        opening,
        Table("Discrimination and calibration, over every case.", header, list(map(_metrics_row, found.results))),
        Table("The targets, over one case for each patient.", target_header, targets, 2),
        Chart("forest", caption, partial(_forest, found)),
    ]
    return Section("Sites", [*blocks, _pooled_table(found)])
