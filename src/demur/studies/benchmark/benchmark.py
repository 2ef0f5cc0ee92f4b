"""`demur benchmark`: train each uncertainty method once, then test it on every shifted cohort."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache as remembered
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.arguments import command
from demur.data.crop import Crop, Tiling
from demur.data.performance import Interval
from demur.data.recipe import Recipe
from demur.errors import InputError
from demur.files import file_digest
from demur.io.images.pixels import Pixels
from demur.model.cache import Cache
from demur.model.decide import Measured
from demur.model.predictor import RANDOM_WEIGHTS
from demur.model.runtime import PLAIN
from demur.model.scoring import Instance, ScoredCase, Scorer
from demur.options import BenchmarkOptions
from demur.progress import Notices, say
from demur.report.figures import BLUE, panels
from demur.report.findings.performance import Triaged
from demur.report.findings.study import class_table
from demur.report.model_card import left_out_table
from demur.report.page import Block, Chart, Gallery, Pictures, Report, Section, Table
from demur.report.text import NONE, estimate, number, rate, threshold
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import nearest_neighbour_distance
from demur.stats.uncertainty import energy, msp_uncertainty
from demur.studies.benchmark.suite import (
    FEW_SHOT,
    INTERNAL,
    MEAN_COLOUR,
    Benchmark,
    Cropped,
    Measure,
    Outcome,
    Row,
    Suite,
    SuiteCohort,
    SuiteData,
    benchmark_verdicts,
    crop_suite,
    few_shot_rows,
    load_suite,
    read_suite_cohorts,
    shift_rows,
)
from demur.studies.output import Result, Run, started
from demur.training.crossval import Fitted, HeldOut, cross_validate, fit_distance, train_members, with_given_boxes
from demur.training.freeze import network_of
from demur.training.members import Trainer, check_resources
from demur.training.nets.few_shot import draw_episode, embed_crops, episode_logits
from demur.training.nets.trunk import Trunk
from demur.training.partitions import Partition
from demur.training.trunks import store_trunks
from demur.workers import parallel_map

_COLUMNS = ["method", "cohort", "subset", "metric", "value", "low", "high"]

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


@dataclass(frozen=True)
class Classifier:
    """`training` are the training cases' embeddings."""

    score: Callable[[Cropped], list[ScoredCase]]
    fitted: Fitted
    training: Floats

    def test(self, cohort: Cropped) -> Outcome:
        """Neither a missing box nor a missing certificate stops a case: how a method copes is what is measured."""
        scored, decider = self.score(cohort), self.fitted.decider
        measured = self.fitted.measure(scored)
        measured = replace(Measured.of(measured.logits, measured.unfamiliarity), region=measured.region)
        decisions, embeddings = decider.decide(measured), np.concatenate([case.embeddings for case in scored])
        ood_scores = {"entropy": decisions.entropy, "msp": msp_uncertainty(decisions.probability)}
        if measured.logits.shape[1] > 1:
            ood_scores["mutual_information"] = decisions.mutual_information
        ood_scores |= {
            "energy": energy(measured.logits),
            "nearest_neighbour": nearest_neighbour_distance(embeddings, self.training),
            "unfamiliarity": measured.unfamiliarity,
        }
        ungated = replace(decider, cutoff=None).decide(measured).tier
        classes = cohort.cases.cohort.cases.label.to_numpy()
        return Outcome(Triaged.of(cohort.cases, decisions), classes, ungated, ood_scores)


def network_method(trainer: Trainer, part: Partition) -> Classifier:
    ((held_out,),) = train_members(trainer, [[part]])
    fitted, network = with_given_boxes(trainer, [held_out], trainer.runtime).final, network_of(held_out.jobs)
    scorer = Scorer.of(network, list(map(file_digest, network.trunk_files)), trainer.runtime).with_cache(trainer.cache)

    def score(cohort: Cropped) -> list[ScoredCase]:
        say(f"Scoring {cohort.cases.cohort.name}")
        return cohort.table.score(scorer, cohort.cases.row)

    return Classifier(score, fitted, trainer.embeddings(fitted.jobs)[part.train])


def _per_case(cohort: Cropped, describe: Callable[[Sequence[Pixels]], Floats], batch: int) -> Floats:
    """The mean over each case's views of what `describe` makes of their first crops."""
    crops, (rows, case) = cohort.table.pixels(cohort.table.crops[0]), cohort.table.rows_of(cohort.cases.row)
    described = parallel_map(lambda at: describe(list(crops[rows[at : at + batch]])), range(0, len(rows), batch))
    views = np.bincount(case)
    return np.asarray(np.add.reduceat(np.concatenate(list(described)), views.cumsum() - views) / views[:, None])


def _mean_colour(cohort: Cropped) -> Floats:
    return _per_case(cohort, lambda crops: np.mean(crops, axis=(1, 2)), 64)


def colour_method(trainer: Trainer, part: Partition) -> Classifier:
    """Logistic regression on three numbers. A network that does no better has learnt little else."""
    training, recipe = Cropped(trainer.cases, trainer.table), trainer.recipe
    cases, colour = training.cases, _mean_colour(training)
    model = make_pipeline(StandardScaler(), LogisticRegression(C=100, max_iter=1000))
    model.fit(colour[part.train], cases.class_index[part.train])

    def score(cohort: Cropped) -> list[ScoredCase]:
        own = _mean_colour(cohort)
        values = model.decision_function(own)
        logits = values if values.ndim == 2 else np.column_stack([-values / 2, values / 2])
        rows = zip(cohort.cases.checks, logits, own, strict=True)
        return [ScoredCase(check, [Instance(None, logit[None])], mean[None]) for check, logit, mean in rows]

    held_out = HeldOut(part, [], fit_distance(cases, recipe, part, colour), dict(enumerate(score(training))))
    fitted = cross_validate(cases, recipe.model_copy(update={"dropout_passes": 0}), PLAIN, [held_out]).final
    return Classifier(score, fitted, colour[part.train])


def _tasks(trainer: Trainer, trunk: Trunk, cohort: Cropped) -> tuple[list[tuple[Ints, Floats]], bool]:
    """Tasks drawn from the cohort itself, and whether they set its positives against its negatives."""
    cases, settings, runtime = cohort.cases, trainer.recipe.few_shot, trainer.runtime
    embeddings = _per_case(cohort, lambda crops: embed_crops(trunk, crops, runtime), runtime.batch)
    binary = settings.ways == 2 and len(np.unique(cases.label)) == 2
    classes = cases.label.astype(int) if binary else cases.class_index
    rng, tasks = np.random.default_rng(trainer.recipe.seed), []
    for _ in range(settings.test_tasks):
        episode = draw_episode(classes, cases.group, settings.ways, settings.shots, None, rng)
        tasks.append((episode.answers, softmax(episode_logits(embeddings, episode).astype(float), axis=1)))
    return tasks, binary


def _measures(method: str, cohort: str, rows: Iterable[Row]) -> Iterator[Measure]:
    for subset, metric, (value, low, high) in rows:
        yield Measure(method=method, cohort=cohort, subset=subset, metric=metric, value=value, low=low, high=high)


def _few_shot(trainer: Trainer, part: Partition, tests: dict[str, Cropped], notices: Notices) -> Iterator[Measure]:
    job = trainer.few_shot_job(part)
    trainer.run([job])
    trunk = Trunk.load(job.trunk.spec, job.trunk_file).freeze(trainer.runtime)
    for name in (name for name in tests if name != INTERNAL):
        try:
            tasks = _tasks(trainer, trunk, tests[name])
        except InputError as error:
            notices.add(f"Few-shot has no result on {name}. {error}")
            continue
        yield from _measures(FEW_SHOT, name, few_shot_rows(*tasks))


def _cohort_table(suite: Suite, data: SuiteData) -> list[SuiteCohort]:
    purposes = {INTERNAL: "internal test"} | {shift.name: f"{shift.kind} shift" for shift in suite.shifts}
    parts = [
        ("training", "training", data.training.cases.take(data.part.train)),
        ("validation", "validation", data.training.cases.take(data.part.stop)),
        *((name, purposes[name], own.cases) for name, own in data.tests.items()),
    ]
    return [
        SuiteCohort(
            name=name,
            purpose=purpose,
            positive=own.positive,
            classes=class_table(own.cohort.cases.label.tolist(), own.patients),
        )
        for name, purpose, own in parts
    ]


def _gallery(tests: dict[str, Cropped], run: Run) -> list[tuple[Image.Image, str]]:
    pictures = []
    for name, (cases, table) in tests.items():
        for index, case in zip(*np.unique(cases.class_index, return_index=True), strict=True):
            view = table.views[table.views_of[cases.row[case]][0]]
            if shown := view and run.crop_to_show(view, table.crops[0]):
                pictures.append((shown, f"{name}: {cases.classes[index]}"))
    return pictures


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


@command(BenchmarkOptions)
def benchmark(options: BenchmarkOptions) -> Result:
    """Run a suite file, and write `results.csv` and a report. Members already in the cache are reused."""
    plan, recipes = load_suite(Path(options.suite), options.overrides)
    store = Cache(options.cache)
    for recipe in recipes.values():
        check_resources(recipe, options)
    inputs = [options.suite, *(recipe.weights for recipe in recipes.values() if recipe.weights)]
    with started("benchmark", options, inputs, "results.csv") as run, store.in_use() as scratch:
        cohorts, notices = read_suite_cohorts(plan, run.notices), run.notices
        run.output.spare(file for cohort in cohorts.values() for file in cohort.files)
        trunks = {
            name: [] if name == MEAN_COLOUR else store_trunks(recipe, store, notices)
            for name, recipe in recipes.items()
        }
        if any(trunk.spec.source == "random" for own in trunks.values() for trunk in own):
            notices.add(RANDOM_WEIGHTS)

        @remembered
        def cropped(crops: tuple[Crop, ...], tiling: Tiling) -> SuiteData:
            return crop_suite(plan, cohorts, crops, tiling, scratch, options.skip_bad, notices)

        crops = {name: [trunk.spec.crop for trunk in trunks[name]] or own.crops for name, own in recipes.items()}
        data_of = {name: cropped(tuple(dict.fromkeys(crops[name])), own.slides) for name, own in recipes.items()}
        results: list[Measure] = []
        entropies, policies = {}, {}
        for name, recipe in recipes.items():
            say(f"Method {name}")
            data = data_of[name]
            trainer = Trainer(*data.training, recipe, trunks[name], store, options.cluster)
            part = replace(data.part, name=name)
            if name == FEW_SHOT:
                results += _few_shot(trainer, part, data.tests, notices)
                continue
            method = (colour_method if name == MEAN_COLOUR else network_method)(trainer, part)
            outcomes = {cohort: method.test(own) for cohort, own in data.tests.items()}
            entropies[name] = {cohort: outcome.scores["entropy"] for cohort, outcome in outcomes.items()}
            policies[name] = method.fitted.decider.policy
            for cohort, outcome in outcomes.items():
                results += _measures(name, cohort, shift_rows(outcome, outcomes[INTERNAL]))
        run.write(pd.DataFrame([row.model_dump() for row in results], columns=_COLUMNS), "results.csv")
        found = Benchmark(
            cases=len(data.training.cases),
            suite=Path(options.suite).name,
            cohorts=_cohort_table(plan, data),
            methods={
                name: own.model_dump(mode="json", exclude={"weights", "more_crops"}) for name, own in recipes.items()
            },
            policies=policies,
            results=results,
            left_out=[problem for own in data.tests.values() for problem in own.cases.left_out],
        )
        report = shift_report(found, recipes, entropies, _gallery(data.tests, run))
        return run.publish(found, report)
