"""`demur benchmark`: train each uncertainty method once, then test it on every shifted cohort."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache as remembered
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.arguments import command
from demur.data.crop import Crop, Tiling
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
from demur.report.findings.performance import Triaged
from demur.report.findings.study import class_table
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import nearest_neighbour_distance
from demur.stats.uncertainty import energy, msp_uncertainty
from demur.studies.benchmark.report import shift_report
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
    crop_suite,
    few_shot_rows,
    load_suite,
    read_suite_cohorts,
    shift_rows,
)
from demur.studies.output import Result, started
from demur.training.crossval import Fitted, HeldOut, cross_validate, fit_distance, train_members, with_given_boxes
from demur.training.freeze import network_of
from demur.training.members import Trainer, check_resources
from demur.training.nets.fewshot import draw_episode, embed_crops, episode_logits
from demur.training.nets.trunk import Trunk
from demur.training.partitions import Partition
from demur.training.trunks import store_trunks
from demur.workers import parallel_map

_COLUMNS = ["method", "cohort", "subset", "metric", "value", "low", "high"]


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
        measured = Measured.of(measured.logits, measured.unfamiliarity)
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


def _gallery(tests: dict[str, Cropped]) -> list[tuple[Image.Image, str]]:
    pictures = []
    for name, (cases, table) in tests.items():
        for index, case in zip(*np.unique(cases.class_index, return_index=True), strict=True):
            pixels = table.pixels(table.crops[0])[table.views_of[cases.row[case]][0]]
            pictures.append((Image.fromarray(pixels.squeeze()), f"{name}: {cases.classes[index]}"))
    return pictures


@command(BenchmarkOptions)
def benchmark(options: BenchmarkOptions) -> Result:
    """Run a suite file, and write `results.csv` and a report. Members already in the cache are reused."""
    plan, recipes = load_suite(Path(options.suite), options.overrides)
    store = Cache(options.cache)
    for recipe in recipes.values():
        check_resources(recipe, options.cluster)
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
        report = shift_report(found, recipes, entropies, _gallery(data.tests) if options.images else [])
        return run.publish(found, report)
