"""`demur screen`: compare backbones under one recipe, as in the thyroid paper's Table 5."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from demur.arguments import command, names
from demur.data.checked import check_classes_early, set_test_split_aside, training_cases
from demur.data.cohort import Problem
from demur.data.performance import Interval, Number, Record
from demur.data.settings import load_recipe
from demur.errors import FitError, InputError, WeightsError
from demur.io.reading import Purpose, paths_among, read_cohort
from demur.io.rows import ReadOptions
from demur.io.tables.cells import write_csv
from demur.model.cache import Cache
from demur.model.predictor import RANDOM_WEIGHTS
from demur.options import ScreenOptions
from demur.progress import Notices, say
from demur.report.figures import BLUE, panels
from demur.report.findings.performance import confusion_at
from demur.report.model_card import left_out_table
from demur.report.page import Chart, Report, Section, Table
from demur.report.text import Verdict, estimate, number, share
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.metrics import auroc, auroc_difference, brier, discrimination, ece
from demur.studies.folders import output_folder
from demur.studies.output import Result, publish
from demur.studies.study import recipe_files
from demur.training.crop_table import crop_cohort
from demur.training.crossval import scope_of, uncalibrated
from demur.training.members import Trainer, check_resources
from demur.training.partitions import Partition, fold_tests, partition
from demur.training.trunks import store_trunks

PAPER_BACKBONES = (
    "convnext_tiny.fb_in1k",
    "tf_efficientnetv2_s.in1k",
    "densenet121.tv_in1k",
    "resnet18.a1_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
)

_HEADER = (
    "Backbone",
    "AUROC",
    "Behind the best",
    "Average precision",
    "Accuracy",
    "Sensitivity",
    "Specificity",
    "MCC",
    "ECE",
    "Brier score",
)


def _probabilities(trainer: Trainer, part: Partition) -> Floats:
    jobs = trainer.jobs(part)
    trainer.run(jobs)
    scored = trainer.score(jobs, part.test, trainer.runtime)
    calibration = uncalibrated(trainer.cases, scope_of(scored, trainer.recipe, trainer.runtime))
    return np.asarray(calibration.members(calibration.logits(scored)).mean(axis=1))


class BackboneRow(Record):
    backbone: str
    auroc: Interval
    average_precision: Interval
    accuracy: Number
    sensitivity: Number
    specificity: Number
    mcc: Number
    ece: Number
    brier: Number
    behind_best: Interval


class Screening(Record):
    cases: int
    cohort: str
    recipe: str
    trained_on: int
    positive: list[str]
    backbones: list[BackboneRow]
    skipped: dict[str, str]
    left_out: list[Problem]


def ranked_backbones(label: Bools, patient: Ints, scores: Mapping[str, Floats]) -> list[BackboneRow]:
    """The best first."""
    order, rows = sorted(scores, key=lambda name: -auroc(label, scores[name])), []
    for name in order:
        probability = scores[name]
        areas, table = discrimination(label, probability, patient), confusion_at(label, probability)
        rows.append(
            BackboneRow(
                backbone=name,
                auroc=Interval.of_estimate(areas["auroc"]),
                average_precision=Interval.of_estimate(areas["average_precision"]),
                accuracy=table.accuracy,
                sensitivity=table.sensitivity,
                specificity=table.specificity,
                mcc=table.mcc,
                ece=ece(label, probability),
                brier=brier(label, probability),
                behind_best=Interval.of_estimate(
                    auroc_difference(label, scores[order[0]], probability, patient)["difference"]
                ),
            )
        )
    return rows


def _forest(rows: list[BackboneRow]) -> Figure:
    figure, (axis,) = panels(1, 1 + 0.4 * len(rows), width=7)
    for place, row in enumerate(rows):
        low, value, high = np.array([row.auroc.low, row.auroc.value, row.auroc.high], dtype=float)
        axis.plot([low, high], [place, place], color=BLUE)
        axis.plot(value, place, "o", color=BLUE)
    axis.set_yticks(range(len(rows)), [row.backbone for row in rows])
    axis.set(xlabel="Validation AUROC", ylim=(len(rows) - 0.5, -0.5))
    return figure


def screening_verdicts(found: Screening) -> list[Verdict]:
    best, *others = found.backbones
    verdicts = [Verdict("info", f"{best.backbone} has the highest AUROC: {estimate(best.auroc)}.")]
    if close := [row.backbone for row in others if (row.behind_best.low or 0) <= 0]:
        verdicts.append(Verdict("too_few", f"These cases can't tell it from {', '.join(close)}."))
    return verdicts + [Verdict("closed", f"{name} was not run. {why}") for name, why in found.skipped.items()]


def screening_report(found: Screening) -> Report:
    cells = [
        [
            row.backbone,
            *map(estimate, (row.auroc, row.behind_best, row.average_precision)),
            *map(share, (row.accuracy, row.sensitivity, row.specificity)),
            *(number(value, 4) for value in (row.mcc, row.ece, row.brier)),
        ]
        for row in found.backbones
    ]
    caption = (
        f"One uncalibrated member each, trained on {found.trained_on} cases and scored on {found.cases} others, with "
        f"class {', '.join(found.positive)} positive and rates at 0.5. Choosing on these cases makes a later "
        "cross-validation of the winner a little optimistic."
    )
    blocks = [
        Table(caption, _HEADER, cells),
        Chart("backbones", "AUROC with its 95% interval. Further right is better.", partial(_forest, found.backbones)),
        *left_out_table("Cases left out.", found.left_out),
    ]
    subject = f"{found.cohort}, recipe {found.recipe}"
    return Report("Backbone screening", subject, screening_verdicts(found), [Section("Backbones", blocks)])


@command(ScreenOptions)
def screen(options: ScreenOptions) -> Result:
    """Train one member on each backbone, and score it, uncalibrated, on the recipe's first fold."""
    backbones, notices, store = (
        list(dict.fromkeys(names(options.backbone) or PAPER_BACKBONES)),
        Notices(),
        Cache(options.cache),
    )
    plan = load_recipe(options.recipe, options.overrides).model_copy(update={"members": 1, "more_crops": []})
    check_resources(plan.model_copy(update={"backbone": backbones}), options.cluster)
    inputs = [*paths_among([options.cohort]), *recipe_files(options.recipe, plan)]
    with output_folder(options.out, inputs, options.force, ["results.csv"]) as output, store.in_use() as scratch:
        read = read_cohort(
            [options.cohort],
            ReadOptions.of(options),
            notices,
            Purpose(names(options.positive), mask_components=plan.mask_cases == "components"),
        )
        output.spare(read.files)
        check_classes_early(read, names(options.positive))
        checks, table = crop_cohort(read, plan.crops, plan.slides, scratch)
        checked = training_cases(read, checks, names(options.positive), plan.seed, options.skip_bad, notices)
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
                scores[name] = _probabilities(Trainer(cases, crops, own, [trunk], store, options.cluster), part)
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
            output,
            "screen",
            found,
            screening_report(found),
            notices,
            predictions.iloc[tested.input_order],
            options.images,
        )
