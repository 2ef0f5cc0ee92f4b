"""`demur benchmark`: compare uncertainty methods under dataset shift."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache as remembered
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from demur.arguments import command
from demur.data.crop import Crop, Tiling
from demur.errors import InputError
from demur.io.tables.cells import write_csv
from demur.model.cache import Cache
from demur.model.predictor import RANDOM_WEIGHTS
from demur.options import BenchmarkOptions
from demur.progress import Notices, say
from demur.report.findings.study import class_table
from demur.studies.benchmark.cohorts import Cropped, SuiteData, crop_suite, read_suite_cohorts
from demur.studies.benchmark.measures import Benchmark, Measure, Row, SuiteCohort, few_shot_rows, shift_rows
from demur.studies.benchmark.methods import FewShotMethod, colour_method, network_method
from demur.studies.benchmark.report import shift_report
from demur.studies.benchmark.suite import FEW_SHOT, INTERNAL, MEAN_COLOUR, Suite, load_suite
from demur.studies.folders import output_folder
from demur.studies.output import Result, publish
from demur.training.members import Trainer, check_resources
from demur.training.trunks import store_trunks

_COLUMNS = ["method", "cohort", "subset", "metric", "value", "low", "high"]


def _measures(method: str, cohort: str, rows: Iterable[Row]) -> Iterator[Measure]:
    for subset, metric, (value, low, high) in rows:
        yield Measure(method=method, cohort=cohort, subset=subset, metric=metric, value=value, low=low, high=high)


def _few_shot(method: FewShotMethod, tests: dict[str, Cropped], notices: Notices) -> Iterator[Measure]:
    for name in (name for name in tests if name != INTERNAL):
        try:
            tasks = method.tasks(tests[name])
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
    (plan, recipes), notices, store = (
        load_suite(Path(options.suite), options.overrides),
        Notices(),
        Cache(options.cache),
    )
    for recipe in recipes.values():
        check_resources(recipe, options.cluster)
    inputs = [options.suite, *(recipe.weights for recipe in recipes.values() if recipe.weights)]
    with output_folder(options.out, inputs, options.force, ["results.csv"]) as output, store.in_use() as scratch:
        cohorts = read_suite_cohorts(plan, notices)
        output.spare(file for cohort in cohorts.values() for file in cohort.files)
        trunks = {
            name: [] if name == MEAN_COLOUR else store_trunks(recipe, store, notices)
            for name, recipe in recipes.items()
        }
        if any(trunk.spec.source == "random" for own in trunks.values() for trunk in own):
            notices.add(RANDOM_WEIGHTS)

        @remembered
        def cropped(crops: tuple[Crop, ...], tiling: Tiling) -> SuiteData:
            return crop_suite(plan, cohorts, crops, tiling, scratch, options.skip_bad, notices)

        data_of = {
            name: cropped(
                tuple(dict.fromkeys([trunk.spec.crop for trunk in trunks[name]] or recipe.crops)), recipe.slides
            )
            for name, recipe in recipes.items()
        }
        results: list[Measure] = []
        entropies, policies = {}, {}
        for name, recipe in recipes.items():
            say(f"Method {name}")
            data = data_of[name]
            trainer, part = (
                Trainer(*data.training, recipe, trunks[name], store, options.cluster),
                replace(data.part, name=name),
            )
            if name == FEW_SHOT:
                results += _few_shot(FewShotMethod.trained(trainer, part), data.tests, notices)
                continue
            method = (
                colour_method(data.training, recipe, part) if name == MEAN_COLOUR else network_method(trainer, part)
            )
            outcomes = {cohort: method.meet(own) for cohort, own in data.tests.items()}
            entropies[name] = {cohort: outcome.scores["entropy"] for cohort, outcome in outcomes.items()}
            policies[name] = method.decider.policy
            for cohort, outcome in outcomes.items():
                results += _measures(name, cohort, shift_rows(outcome, outcomes[INTERNAL]))
        write_csv(pd.DataFrame([row.model_dump() for row in results], columns=_COLUMNS), output.staging / "results.csv")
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
        return publish(output, "benchmark", found, report, notices, None, options.images)
