"""What a report says of several sites."""

from functools import partial
from typing import TYPE_CHECKING

from demur.data.performance import Interval
from demur.report.blocks import Block, Chart, Section, Table
from demur.report.figures import BLUE, GREY, ORANGE, panels
from demur.report.findings.sites import POOLED, SiteResult, Sites
from demur.report.text import NONE, TIER_NAMES, counted, estimate, goal_in_words, number, share, threshold

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STANDINGS = {"holds": "holds", "fails": "fails", "too_few": "too few to tell", "closed": "closed"}
_LIMITS = {"auroc": (0.5, 1.0), "calibration_slope": (0.0, 2.5), "observed_expected": (0.0, 2.5)}


def _bar(axis: "Axes", row: int, found: Interval | None, colour: str, mark: str) -> None:
    if found is None or found.value is None:
        return
    if found.low is not None and found.high is not None:
        axis.plot([found.low, found.high], [row, row], color=colour, linewidth=1.4)
    axis.plot(found.value, row, mark, color=colour, markersize=6, clip_on=False)


def _forest(found: Sites) -> "Figure":
    sites, predicts = found.results, any(own.new_site for own in found.pooled.values())
    titles = [f"{site.name} (n = {site.cases})" for site in sites]
    titles += ["Mean over sites"] * bool(found.pooled) + ["A new site"] * predicts
    figure, axes = panels(len(POOLED), 1.1 + 0.32 * len(titles))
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
    counts = f"{site.cases} ({site.positives})"
    return [
        site.name,
        counts,
        estimate(own.auroc),
        *calibration,
        _STANDINGS[site.calibration.verdict],
        share(site.triage.by_case.decided.value),
    ]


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
    rows = [
        [
            POOLED[metric].title,
            str(len(own.inputs)),
            estimate(own.mean),
            number(own.tau),
            estimate(own.new_site) if own.new_site else "needs three sites",
        ]
        for metric, own in found.pooled.items()
    ]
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
    header = ["Site", "Cases (positive)", "AUROC", "Calibration slope", "Observed : expected", "Calibration", "Decided"]
    targets = [row for site in found.results for row in _target_rows(site)]
    caption = "Forest plot, with 95% intervals; the dotted line is perfect. An interval may run past its axis."
    blocks: list[Block] = [
        opening,
        Table("Discrimination and calibration, over every case.", header, list(map(_metrics_row, found.results))),
        Table(
            "The targets, over one case for each patient.",
            ["Site", "Target", "Threshold", "Observed (95% CI)", "Verdict"],
            targets,
            2,
        ),
        Chart("forest", caption, partial(_forest, found)),
    ]
    return Section("Sites", [*blocks, _pooled_table(found)] if found.pooled else blocks)
