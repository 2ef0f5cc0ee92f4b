"""`demur screen`: compare backbones under one recipe, as in the thyroid paper's Table 5."""

from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.cohorts.cells import write_csv
from demur.cohorts.reading import read_cohort
from demur.errors import FitError, InputError, WeightsError
from demur.files import PathLike
from demur.findings.cases import Finding
from demur.inference.model import RANDOM_WEIGHTS
from demur.progress import Notices, say
from demur.report.screening import screening_report
from demur.schema.settings import Overrides, load_recipe
from demur.stats.arrays import Floats
from demur.stats.calibration import positive_share
from demur.stats.discrimination import confusion
from demur.stats.metrics import auroc_difference, discrimination
from demur.stats.reliability import brier, ece
from demur.training.cache import Cache
from demur.training.material import Material, gather, set_test_split_aside
from demur.training.members import Trainer, check_resources
from demur.training.partitions import fold_tests, partition
from demur.training.trunks import store_trunks
from demur.workflows.options import Names, Reading, names, read_options
from demur.workflows.output import Result, document, output_folder

PAPER_BACKBONES = (
    "convnext_tiny.fb_in1k",
    "tf_efficientnetv2_s.in1k",
    "densenet121.tv_in1k",
    "resnet18.a1_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
)


def _ranked(validation: Material, scores: dict[str, Floats]) -> list[Finding]:
    label, group, rows = validation.label, validation.group, []
    for backbone, probability in scores.items():
        table = confusion(label, probability >= 0.5)
        rates = {name: table[name] for name in ("accuracy", "sensitivity", "specificity", "mcc")}
        calibration = {"ece": ece(label, probability), "brier": brier(label, probability)}
        rows.append({"backbone": backbone} | discrimination(label, probability, group) | rates | calibration)
    rows.sort(key=lambda row: -row["auroc"].value)  # type: ignore[union-attr]
    best = scores[str(rows[0]["backbone"])]
    return [
        row | {"behind_best": auroc_difference(label, best, scores[str(row["backbone"])], group)["difference"]}
        for row in rows
    ]


def screen(
    cohort: PathLike,
    out: PathLike,
    *,
    backbone: Names = None,
    recipe: PathLike = "fast",
    overrides: Overrides = None,
    positive: Names = None,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    cluster: str | None = None,
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Train one member on each backbone, and score it, uncalibrated, on the recipe's first fold."""
    backbones = list(dict.fromkeys(names(backbone) or PAPER_BACKBONES))
    plan, notices = (load_recipe(recipe, overrides).model_copy(update={"members": 1, "more_crops": []}), Notices())
    check_resources(plan.model_copy(update={"backbone": backbones}), cluster)
    with output_folder(out, [cohort], force, ["results.csv"]) as output:
        read, store = (
            read_cohort([Path(cohort)], read_options(reading), notices, plan.mask_cases == "components"),
            Cache(cache),
        )
        output.spare(read.files)
        material = set_test_split_aside(
            gather(read, plan, names(positive), store, skip_bad, notices), plan.test_split, notices
        )[0]
        part = partition(material, plan, "screening", fold_tests(material, plan)[0])
        if plan.weights == "random":
            notices.add(RANDOM_WEIGHTS)
        scores, skipped = {}, {}
        for name in backbones:
            own = plan.model_copy(update={"backbone": [name]})
            try:
                trainer = Trainer(material, own, store_trunks(own, store), store)
                trainer.run(jobs := trainer.jobs(part), cluster)
            except (WeightsError, FitError, InputError) as error:
                skipped[name] = str(error)
                say(f"Skipping {name}. {error}")
                continue
            logits = trainer.logits(part, jobs)[part.test]
            scores[name] = np.asarray(positive_share(softmax(logits, axis=2), material.positive_kinds).mean(axis=1))
        if not scores:
            raise WeightsError("No backbone could be run, for the reasons above.")
        validation = material.take(part.test)
        findings = {
            "cases": len(validation),
            "cohort": read.name,
            "recipe": plan.name,
            "trained_on": len(part.train),
            "positive": material.positive,
        }
        found = document(
            "screen",
            findings | {"backbones": _ranked(validation, scores), "skipped": skipped, "left_out": material.left_out},
            notices,
        )
        write_csv(pd.json_normalize(found["backbones"], sep="_"), output.staging / "results.csv")
        table = validation.cohort.cases[["id", "image"]].assign(
            label=validation.label.astype(int), patient=validation.cohort.cases.patient
        )
        table = table.assign(**{f"probability_{name}": score for name, score in scores.items()})
        return output.publish(found, screening_report(found), table, images)
