"""The figures that several reports share, in Okabe and Ito's colours, which colour-blind readers can tell apart."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from demur.data.performance import Metrics
from demur.data.policy import Policy
from demur.report.findings.performance import Triaged, uncertainty_scores
from demur.report.findings.targets import LabellingForecast
from demur.report.text import SCORE_NAMES, TIER_NAMES, estimate
from demur.stats.arrays import Bools, Floats
from demur.stats.binomial import exact_interval
from demur.stats.metrics import Curve, bin_of, net_benefit
from demur.stats.uncertainty import RiskCoverage

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#7a8796"
DASHES = ("-", "--", "-.", ":")

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "demur",
    # A class called "$5 to $10" is text, not a formula.
    "text.parse_math": False,
    "text.usetex": False,
}
_CURVE_POINTS = 600
SERIES = (BLUE, ORANGE, GREEN, PINK)
TIER_COLOURS = {"rule_out": BLUE, "review": GREY, "rule_in": ORANGE}


def _blank(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and a prediction draws nothing.

    return Figure(figsize=(width, height), layout="constrained")


def panels(count: int, height: float = 3.4, width: float | None = None) -> tuple["Figure", list["Axes"]]:
    figure = _blank(width or min(4.6 * count + 1, 9.6), height)
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def thinned(*series: Any) -> list[Any]:
    """At most a few hundred evenly spaced points of a long curve, with both its ends."""
    kept = np.unique(np.linspace(0, len(series[0]) - 1, _CURVE_POINTS).round().astype(int))
    return [np.asarray(values)[kept] for values in series]


def roc_and_precision(cases: Triaged, metrics: Metrics) -> "Figure":
    figure, (roc, precision) = panels(2)
    curve = Curve.of(cases.label, cases.ranking)
    false, found, precise = thinned(curve.false_positive_rate, curve.sensitivity, curve.precision)
    roc.plot([0, *false], [0, *found], color=BLUE, label=f"AUROC {estimate(metrics.auroc)}")
    roc.plot([0, 1], [0, 1], ":", color=GREY, label="Chance")
    roc.set(xlabel="1 - specificity", ylabel="Sensitivity", title="ROC curve")
    label = f"Average precision {estimate(metrics.average_precision)}"
    precision.step([0, *found], [precise[0], *precise], where="pre", color=BLUE, label=label)
    precision.axhline(cases.label.mean(), linestyle=":", color=GREY, label="Prevalence")
    precision.set(
        xlabel="Sensitivity (recall)", ylabel="PPV (precision)", title="Precision-recall curve", ylim=(0, 1.03)
    )
    roc.legend(loc="lower right")
    precision.legend(loc="lower left")
    return figure


def reliability(label: Bools, probabilities: Mapping[str, Floats]) -> "Figure":
    figure, axes = panels(len(probabilities))
    for axis, (title, probability) in zip(axes, probabilities.items(), strict=True):
        _, bins, cases = np.unique(bin_of(probability), return_inverse=True, return_counts=True)
        positives, predicted = np.bincount(bins, label), np.bincount(bins, probability) / cases
        limits = np.array([exact_interval(int(k), int(n)) for k, n in zip(positives, cases, strict=True)]).T
        axis.plot([0, 1], [0, 1], ":", color=GREY)
        axis.errorbar(
            predicted, positives / cases, np.abs(limits - positives / cases), fmt="o-", color=BLUE, ms=4, elinewidth=0.8
        )
        for x, count in zip(predicted, cases, strict=True):
            axis.text(x, 1.04, str(count), ha="center", fontsize=6.5, color=GREY)
        axis.set(xlabel="Predicted probability", ylabel="Share of cases that are positive", title=title)
        axis.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.1))
    return figure


def risk_distribution(cases: Triaged, policy: Policy) -> "Figure":
    figure, (axis,) = panels(1, 3, width=8)
    edges = np.linspace(0, 1, 51).tolist()
    axis.hist(
        cases.probability[~cases.label], edges, color=BLUE, alpha=0.55, label="Negative by the reference standard"
    )
    axis.hist(cases.probability[cases.label], edges, color=ORANGE, histtype="step", linewidth=1.6, label="Positive")
    for (name, tier), dashes in zip(policy.tiers.items(), ("--", "-."), strict=True):
        if tier.threshold is not None:
            axis.axvline(
                tier.threshold, linestyle=dashes, color="black", linewidth=1, label=f"{TIER_NAMES[name]} threshold"
            )
    axis.set(xlabel="Predicted probability", ylabel="Cases", xlim=(0, 1))
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def risk_coverage(cases: Triaged) -> "Figure":
    figure, (selective, generalised) = panels(2)
    # With two classes, entropy ranks cases exactly as MSP does.
    scores = {name: score for name, score in uncertainty_scores(cases).items() if name != "entropy"}
    for (name, score), colour, dashes in zip(scores.items(), SERIES, DASHES, strict=False):
        curve = RiskCoverage.of(cases.wrong, score)
        coverage, risk = thinned(curve.coverage, curve.risk)
        if name == "random":
            colour, dashes = GREY, ":"
        selective.plot(coverage, risk, dashes, color=colour, label=SCORE_NAMES[name])
        generalised.plot(coverage, risk * coverage, dashes, color=colour, label=SCORE_NAMES[name])
    kept = "Coverage: share of cases kept"
    selective.set(xlabel=kept, ylabel="Error rate among the kept cases", title="Selective risk (AURC)")
    generalised.set(xlabel=kept, ylabel="Kept and wrong, as a share of all", title="Generalised risk (AUGRC)")
    generalised.legend()
    return figure


def decision_curve(cases: Triaged) -> "Figure":
    figure, (axis,) = panels(1, 3, width=7)
    thresholds = np.linspace(0.01, 0.95, 95)
    model, everyone = net_benefit(cases.label, cases.probability, thresholds)
    axis.plot(thresholds, model, color=BLUE, label="Act on the model")
    axis.plot(thresholds, everyone, "--", color=ORANGE, label="Act on every case")
    axis.axhline(0, linestyle=":", color=GREY, label="Act on none")
    top = cases.label.mean()
    axis.set(xlabel="Risk at which you would act", ylabel="Net benefit", ylim=(-0.15 * top, 1.1 * top))
    axis.legend(loc="lower left", bbox_to_anchor=(0, 0.13))
    return figure


def flow(steps: Sequence[tuple[str, str, int, int]]) -> "Figure":
    """A falling staircase: each step, as (tier, text, positives, negatives), takes cases from those left."""
    figure, (axis,) = panels(1, 0.9 + 0.38 * len(steps), width=8.5)
    left = total = sum(positives + negatives for _, _, positives, negatives in steps)
    for row, (tier, _, positives, negatives) in enumerate(steps):
        taken = positives + negatives
        axis.barh(row, left - taken, color="#e8ecf1")
        axis.barh(row, taken, left=left - taken, color=TIER_COLOURS[tier])
        axis.text(left + 0.01 * total, row, f"{taken} ({positives} positive)", va="center", fontsize=8)
        left -= taken
    axis.set_yticks(range(len(steps)), [text for _, text, _, _ in steps])
    axis.set(xlabel="Cases", xlim=(0, 1.28 * total), ylim=(len(steps) - 0.4, -0.6))
    return figure


def learning_curves(histories: Sequence[Sequence[Mapping[str, float]]], monitor: str) -> "Figure":
    shown = {
        "loss": "Training loss",
        "stop_loss": "Validation loss",
        "monitored": f"Validation {monitor.replace('_', ' ')}",
    }
    shown = {name: title for name, title in shown.items() if name in histories[0][0]}
    figure, axes = panels(len(shown), 2.8)
    for axis, (name, title) in zip(axes, shown.items(), strict=True):
        for history in histories:
            epochs, values = [line["epoch"] for line in history], [line[name] for line in history]
            axis.plot(epochs, values, ".-", color=BLUE, alpha=0.5, linewidth=1)
        axis.set(xlabel="Epoch", ylabel=title)
        axis.locator_params(axis="x", integer=True)
    return figure


def labelling_forecast(forecast: LabellingForecast) -> "Figure":
    figure, (decided, opens) = panels(2, 3.1)
    decided.plot(forecast.patients, forecast.decided, "o-", color=BLUE, ms=3)
    for (name, chances), marks in zip(forecast.opens.items(), ("o-", "s--"), strict=True):
        opens.plot(forecast.patients, chances, marks, color=TIER_COLOURS[name], ms=3, label=TIER_NAMES[name])
    for axis, title in ((decided, "Cases decided without review"), (opens, "Chance that the tier opens")):
        axis.axvline(forecast.have, linestyle=":", color=GREY, label="Labelled so far")
        axis.set(xscale="log", xlabel="Patients labelled", ylabel=title, ylim=(-0.03, 1.03))
        axis.xaxis.set_major_formatter("{x:,.0f}")
        axis.xaxis.set_minor_formatter("")
        axis.yaxis.set_major_formatter("{x:.0%}")
        axis.legend()
    return figure


def picture_panel(columns: Sequence[tuple[str, Sequence[object]]]) -> "Figure":
    """Pictures in titled columns."""
    rows = len(columns[0][1])
    figure = _blank(2.2 * len(columns), 2.2 * rows + 0.4)
    for axes, (title, pictures) in zip(figure.subplots(rows, len(columns), squeeze=False).T, columns, strict=True):
        axes[0].set_title(title, fontsize=8.5)
        for axis, picture in zip(axes, pictures, strict=True):
            axis.imshow(picture)
            axis.set_axis_off()
    return figure
