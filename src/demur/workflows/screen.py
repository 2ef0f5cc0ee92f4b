"""`demur screen`: compare backbones under one recipe, as in the thyroid paper's Table 5."""

from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.arguments import checks_arguments
from demur.cohorts.cells import write_csv
from demur.cohorts.reading import CohortSource, Purpose, paths_among, read_cohort
from demur.cohorts.rows import Reading, ReadOptions
from demur.documented import documented
from demur.errors import FitError, InputError, WeightsError
from demur.features.cache import Cache
from demur.files import PathLike
from demur.findings.screening import Screening, ranked_backbones
from demur.inference.predictor import RANDOM_WEIGHTS
from demur.progress import Notices, say
from demur.report.screening import screening_report
from demur.schema.settings import Overrides, load_recipe
from demur.stats.arrays import Floats
from demur.stats.calibration import positive_share
from demur.training.cases import check_classes_early, set_test_split_aside, training_cases
from demur.training.crop_table import crop_cohort
from demur.training.members import Trainer, check_resources
from demur.training.partitions import Partition, fold_tests, partition
from demur.training.trunks import store_trunks
from demur.workflows.folders import output_folder
from demur.workflows.options import Names, names, recipe_files
from demur.workflows.output import publish
from demur.workflows.result import Result

PAPER_BACKBONES = (
    "convnext_tiny.fb_in1k",
    "tf_efficientnetv2_s.in1k",
    "densenet121.tv_in1k",
    "resnet18.a1_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
)


def _probabilities(trainer: Trainer, part: Partition) -> Floats:
    jobs = trainer.jobs(part)
    trainer.run(jobs)
    logits = trainer.logits(part, jobs)[part.test]
    return np.asarray(positive_share(softmax(logits, axis=2), trainer.cases.positive_indices).mean(axis=1))


@checks_arguments
@documented(backbone="timm backbones. Default: the thyroid paper's five.")
def screen(
    cohort: CohortSource,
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
    backbones, notices, store = list(dict.fromkeys(names(backbone) or PAPER_BACKBONES)), Notices(), Cache(cache)
    plan = load_recipe(recipe, overrides).model_copy(update={"members": 1, "more_crops": []})
    check_resources(plan.model_copy(update={"backbone": backbones}), cluster)
    inputs = [*paths_among([cohort]), *recipe_files(recipe, plan)]
    with output_folder(out, inputs, force, ["results.csv"]) as output, store.in_use() as scratch:
        read = read_cohort(
            [cohort],
            ReadOptions.of(reading),
            notices,
            Purpose(names(positive), mask_components=plan.mask_cases == "components"),
        )
        output.spare(read.files)
        check_classes_early(read, names(positive))
        checks, table = crop_cohort(read, plan.crops, plan.slides, scratch)
        checked = training_cases(read, checks, names(positive), plan.seed, skip_bad, notices)
        cases = set_test_split_aside(checked, plan.test_split, notices)[0]
        part = partition(cases, plan, "screening", fold_tests(cases, plan)[0])
        if plan.weights == "random":
            notices.add(RANDOM_WEIGHTS)
        scores, skipped = {}, {}
        for name in backbones:
            own = plan.model_copy(update={"backbone": [name]})
            try:
                (trunk,) = store_trunks(own, store, notices)
                fits = trunk.spec.crop in table.crops  # A transformer fits the size to its patches.
                crops = table if fits else crop_cohort(read, [trunk.spec.crop], plan.slides, scratch)[1]
                scores[name] = _probabilities(Trainer(cases, crops, own, [trunk], store, cluster), part)
            except (WeightsError, FitError, InputError) as error:
                skipped[name] = str(error)
                say(f"Skipping {name}. {error}")
        if not scores:
            raise WeightsError("No backbone could be run, for the reasons above.")
        tested = cases.take(part.test)
        found = Screening(
            cases=len(tested),
            cohort=read.name,
            recipe=plan.name,
            trained_on=len(part.train),
            positive=cases.positive,
            backbones=ranked_backbones(tested.label, tested.group, scores),
            skipped=skipped,
            left_out=cases.left_out,
        )
        results = pd.json_normalize([row.model_dump() for row in found.backbones], sep="_")
        write_csv(results, output.staging / "results.csv")
        predictions = tested.cohort.cases[["id", "image"]].assign(
            label=tested.label.astype(int),
            patient=tested.cohort.cases.patient,
            **{f"probability_{name}": score for name, score in scores.items()},
        )
        return publish(
            output, "screen", found, screening_report(found), notices, predictions.iloc[tested.input_order], images
        )
