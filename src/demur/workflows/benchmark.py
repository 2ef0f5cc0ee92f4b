"""`demur benchmark`: compare uncertainty methods under dataset shift."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from demur.benchmarking.cohorts import read_suite_cohorts, suite_material
from demur.benchmarking.measures import few_shot_rows, shift_rows
from demur.benchmarking.methods import FewShotMethod, colour_method, network_method
from demur.benchmarking.report import shift_report
from demur.cohorts.cells import write_csv
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Finding
from demur.findings.performance import class_table
from demur.inference.model import RANDOM_WEIGHTS
from demur.progress import Notices, say
from demur.schema.settings import Overrides
from demur.schema.suite import FEW_SHOT, INTERNAL, MEAN_COLOUR, Suite, load_suite
from demur.stats.arrays import Floats
from demur.training.cache import Cache
from demur.training.material import Material
from demur.training.members import Trainer, check_resources
from demur.training.partitions import Partition
from demur.training.trunks import store_trunks
from demur.workflows.output import Result, document, output_folder

_COLUMNS = ["method", "cohort", "subset", "metric", "value", "low", "high"]


def _few_shot(method: FewShotMethod, tests: dict[str, Material], notices: Notices) -> Iterator[tuple[object, ...]]:
    for name in (name for name in tests if name != INTERNAL):
        try:
            tasks = method.tasks(tests[name])
        except InputError as error:
            notices.add(f"Few-shot has no result on {name}. {error}")
            continue
        yield from ((FEW_SHOT, name, subset, metric, *estimate) for subset, metric, estimate in few_shot_rows(*tasks))


def _cohort_table(suite: Suite, material: Material, part: Partition, tests: dict[str, Material]) -> list[Finding]:
    kinds = {INTERNAL: "internal test"} | {shift.name: f"{shift.kind} shift" for shift in suite.shifts}
    parts = [
        ("training", "training", material.take(part.train)),
        ("validation", "validation", material.take(part.stop)),
    ]
    return [
        {
            "name": name,
            "purpose": purpose,
            "positive": own.positive,
            "classes": class_table(own.cohort.cases.label.tolist(), own.group),
        }
        for name, purpose, own in [*parts, *((name, kinds[name], own) for name, own in tests.items())]
    ]


def _gallery(tests: dict[str, Material]) -> list[tuple[Image.Image, str]]:
    pictures = []
    for name, material in tests.items():
        crops = material.prepared.crops.read()["crop0"]
        for kind, case in zip(*np.unique(material.kind, return_index=True), strict=True):
            rows = material.prepared.rows[case]
            pictures.append(
                (Image.fromarray(crops[rows[len(rows) // 2]].squeeze()), f"{name}: {material.classes[kind]}")
            )
    return pictures


def benchmark(
    suite: PathLike,
    out: PathLike,
    *,
    overrides: Overrides = None,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    cluster: str | None = None,
    force: bool = False,
) -> Result:
    """Run a suite file, and write `results.csv` and a report. Members already in the cache are reused."""
    (plan, recipes), notices = load_suite(Path(suite), overrides), Notices()
    for recipe in recipes.values():
        check_resources(recipe, cluster)
    with output_folder(out, [suite], force, ["results.csv"]) as output:
        cohorts, store = read_suite_cohorts(plan, notices), Cache(cache)
        output.spare(file for cohort in cohorts.values() for file in cohort.files)
        trunks = {name: store_trunks(recipe, store) for name, recipe in recipes.items() if name != MEAN_COLOUR}
        data = {
            name: suite_material(plan, cohorts, recipe, store, skip_bad, notices) for name, recipe in recipes.items()
        }
        if any(trunk.spec.source == "random" for own in trunks.values() for trunk in own):
            notices.add(RANDOM_WEIGHTS)
        rows: list[tuple[object, ...]] = []
        entropies: dict[str, dict[str, Floats]] = {}
        policies = {}
        for name, recipe in recipes.items():
            say(f"Method {name}")
            material, part, tests = data[name]
            trainer, part = Trainer(material, recipe, trunks.get(name, []), store), replace(part, name=name)
            if name == FEW_SHOT:
                rows.extend(_few_shot(FewShotMethod.trained(trainer, part, cluster), tests, notices))
                continue
            method = (
                colour_method(material, recipe, part) if name == MEAN_COLOUR else network_method(trainer, part, cluster)
            )
            outcomes = {cohort: method.meet(own) for cohort, own in tests.items()}
            entropies[name] = {cohort: outcome.scores["entropy"] for cohort, outcome in outcomes.items()}
            policies[name] = method.decider.policy
            for cohort, outcome in outcomes.items():
                rows.extend(
                    (name, cohort, subset, metric, *found)
                    for subset, metric, found in shift_rows(outcome, outcomes[INTERNAL])
                )
        results = pd.DataFrame(rows, columns=_COLUMNS)
        write_csv(results, output.staging / "results.csv")
        findings = {
            "cases": len(material),
            "suite": Path(suite).name,
            "cohorts": _cohort_table(plan, material, part, tests),
            "methods": {
                name: recipe.model_dump(mode="json", exclude={"weights", "more_crops"})
                for name, recipe in recipes.items()
            },
            "policies": policies,
            "results": results.to_dict("records"),
            "left_out": [problem for own in tests.values() for problem in own.left_out],
        }
        found = document("benchmark", findings, notices)
        return output.publish(found, shift_report(found, entropies, _gallery(tests) if images else []), None, images)
