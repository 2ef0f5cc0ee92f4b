"""The report of `benchmark`: the lung paper's tables, true OOD detection, and what gets past the policy."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from demur.data.performance import Interval
from demur.data.recipe import Recipe
from demur.report.figures import BLUE, panels
from demur.report.model_card import left_out_table
from demur.report.page import Block, Chart, Gallery, Pictures, Report, Section, Table
from demur.report.text import NONE, estimate, number, rate, threshold
from demur.stats.arrays import Floats
from demur.studies.benchmark.suite import FEW_SHOT, MEAN_COLOUR, Benchmark, SuiteCohort, benchmark_verdicts

Results = dict[tuple[str, str, str], dict[str, Interval]]
"""(method, cohort, subset) to each of its metrics."""
Columns = Mapping[str, tuple[str, Callable[[Interval], str]]]

_SCORES = {
    "entropy": "Entropy",
    "msp": "MSP",
    "mutual_information": "MI",
    "energy": "Energy",
    "nearest_neighbour": "Nearest neighbour",
    "unfamiliarity": "Unfamiliarity",
}
_PASSING: Columns = {
    "wrong_unreviewed_count": ("Wrong, unreviewed", lambda row: number(row.value, 0)),
    "wrong_unreviewed": ("As a share of all", rate),
    "reviewed": ("Reviewed", rate),
    "wrong_unreviewed_without_gate": ("Wrong without the gate", rate),
}


def _columns(show: Callable[[Interval], str], **titles: str) -> Columns:
    return {metric: (title, show) for metric, title in titles.items()}


def _by_score(metric: str) -> Columns:
    return {f"ood_{metric}_{name}": (title, partial(estimate, digits=2)) for name, title in _SCORES.items()}


def _title(method: str) -> str:
    return f"{method} †" if method == FEW_SHOT else method


def _table(
    results: Results, note: str, caption: str, columns: Columns, cohorts: Sequence[str], subsets: str = "all"
) -> Table:
    """`subsets` is `all`, `classes` or `both`."""
    wanted = {"all": (True,), "classes": (False,), "both": (True, False)}[subsets]
    keys = [
        key
        for cohort in cohorts
        for key, own in results.items()
        if key[1] == cohort and (key[2] == "all") in wanted and own.keys() & columns
    ]
    labels = 2 if subsets == "all" else 3
    rows = [
        [key[1], _title(key[0]), key[2]][:labels]
        + [show(results[key][name]) if name in results[key] else NONE for name, (_, show) in columns.items()]
        for key in keys
    ]
    header = ["Cohort", "Method", "Subset"][:labels] + [title for title, _ in columns.values()]
    if any(key[0] == FEW_SHOT for key in keys):
        caption += note
    return Table(caption, header, rows, labels)


def _entropy_by_cohort(entropies: Mapping[str, Mapping[str, Floats]]) -> Figure:
    figure, axes = panels(len(entropies), 3.2)
    for axis, (method, cohorts) in zip(axes, entropies.items(), strict=True):
        look = {"medianprops": {"color": BLUE, "linewidth": 2}, "flierprops": {"markersize": 1.5}}
        axis.boxplot(list(cohorts.values()), **look)  # type: ignore[arg-type]
        axis.set_xticks(range(1, len(cohorts) + 1), list(cohorts), rotation=50, ha="right")
        axis.set(title=method, ylim=(-0.02, 0.72), ylabel="Entropy (nats)" if axis is axes[0] else "")
        axis.tick_params(labelleft=axis is axes[0])
    return figure


def _heat_map(results: Results, methods: Sequence[str], cohorts: Sequence[str]) -> Figure:
    shown = {
        "auroc": "Classification AUROC",
        "ood_auroc_entropy": "OOD AUROC: entropy",
        "ood_auroc_unfamiliarity": "OOD AUROC: unfamiliarity",
    }
    figure, axes = panels(len(shown), 1.6 + 0.36 * len(methods))
    for axis, (metric, title) in zip(axes, shown.items(), strict=True):
        cells = [[results.get((method, cohort, "all"), {}).get(metric) for cohort in cohorts] for method in methods]
        grid = np.array([[cell.value if cell else None for cell in line] for line in cells], dtype=float)
        axis.imshow(grid, cmap="cividis", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(grid):
            text, colour = NONE if np.isnan(value) else f"{value:.2f}", "white" if value < 0.55 else "black"
            axis.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
        axis.set_xticks(range(len(cohorts)), cohorts, rotation=40, ha="right")
        axis.set_yticks(range(len(methods)), [_title(method) if axis is axes[0] else "" for method in methods])
        axis.set_title(title)
    return figure


def _classes_in_words(cohort: SuiteCohort) -> str:
    return ", ".join(
        f"{row.name} (positive): {row.cases}" if row.name in cohort.positive else f"{row.name}: {row.cases}"
        for row in cohort.classes
    )


def _design(found: Benchmark, recipes: Mapping[str, Recipe]) -> list[Block]:
    cohorts = [
        [own.name, own.purpose, _classes_in_words(own), str(sum(row.cases for row in own.classes))]
        for own in found.cohorts
    ]
    policies = []
    for name, policy in found.policies.items():
        networks = "none" if name == MEAN_COLOUR else ", ".join(recipes[name].backbone)
        policies.append(
            [name, networks, policy.evidence, *(threshold(tier.threshold) for tier in policy.tiers.values())]
        )
    caption = "The cohorts (the paper's Table 1). Splits keep each patient or source tile on one side."
    header = ["Method", "Networks", "Evidence", "Rule out below", "Rule in from"]
    return [
        Table(caption, ["Cohort", "Purpose", "Classes", "Cases"], cohorts, 3),
        Table("Each method's frozen policy, set on the validation cases.", header, policies, 3),
        left_out_table("Cases left out.", found.left_out),
    ]


def _few_shot_note(recipes: Mapping[str, Recipe]) -> str:
    if FEW_SHOT not in recipes:
        return ""
    few = recipes[FEW_SHOT].few_shot
    return (
        f" † Few-shot saw {few.shots} labelled cases of each class from the shifted cohort; the others saw none. Its "
        f"figures are means over {few.test_tasks} tasks, and its intervals cover only the choice of those cases."
    )


def shift_report(
    found: Benchmark, recipes: Mapping[str, Recipe], entropies: Mapping[str, Mapping[str, Floats]], gallery: Pictures
) -> Report:
    results: Results = {}
    for row in found.results:
        results.setdefault((row.method, row.cohort, row.subset), {})[row.metric] = row
    methods, purposes = list(recipes), {own.name: own.purpose for own in found.cohorts[2:]}
    cohorts, shifts, note = list(purposes), list(purposes)[1:], _few_shot_note(recipes)
    far = [name for name in cohorts if purposes[name].startswith("out")]
    table = partial(_table, results, note)

    caption = (
        "Brighter is better. An OOD AUROC below 0.5 means that the shift looks more familiar than the internal test."
    )
    charts = [Chart("method_by_shift", caption + note, partial(_heat_map, results, methods, cohorts))]
    if entropies:
        caption = "If entropy warned of shift, the shifted cohorts' boxes would lie above the internal one."
        charts.append(Chart("entropy_by_cohort", caption, partial(_entropy_by_cohort, entropies)))

    passing = "Positives ruled out and negatives ruled in by the frozen policy. Intervals are 95%, over patients."
    areas = _columns(estimate, accuracy="Accuracy", auroc="AUROC", aupr="AUPR", fpr="FPR")
    spread = _columns(estimate, entropy="Entropy (nats)", ece="ECE", brier="Brier score", augrc="AUGRC")
    by_class = {**_columns(rate, sensitivity="Sensitivity", specificity="Specificity"), "entropy": spread["entropy"]}
    uncertainty = [
        table("In distribution (the paper's Table 3).", spread, [name for name in cohorts if name not in far]),
        table("Out of distribution (the paper's Table 4).", spread, far),
        table("By class, at 0.5.", by_class, shifts, "classes"),
    ]
    telling = "AUROC for telling shifted cases from the internal test by each score. Higher is better."
    flagged = "The share of internal cases flagged when 95% of the shifted ones are. Lower is better."
    detection = [table(telling, _by_score("auroc"), shifts, "both"), table(flagged, _by_score("fpr"), shifts)]
    examples = Gallery("One case of each class, as the last method saw it (the paper's Figure 1).", gallery)
    sections = [
        Section("Overview", charts),
        Section("Wrong answers that pass unreviewed", [table(passing, _PASSING, cohorts)]),
        Section("Classification", [table("The paper's Tables 2 and 5. FPR is at 95% sensitivity.", areas, cohorts)]),
        Section("Uncertainty", uncertainty),
        Section("Detecting the shift", detection),
        Section("Cohorts and policies", [*_design(found, recipes), examples]),
    ]
    return Report("Uncertainty under shift", found.suite, benchmark_verdicts(found), sections)
