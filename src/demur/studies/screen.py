"""`demur screen`: compare backbones under one recipe, as in the thyroid paper's Table 5."""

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
from demur.model.cache import Cache
from demur.model.predictor import RANDOM_WEIGHTS
from demur.options import ScreenOptions
from demur.progress import say
from demur.report.figures import BLUE, panels
from demur.report.findings.performance import confusion_at
from demur.report.model_card import left_out_table
from demur.report.page import Block, Chart, Report, Section, Table
from demur.report.text import Verdict, estimate, number, share
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.metrics import auroc, auroc_difference, brier, discrimination, ece
from demur.studies.output import Result, started
from demur.studies.study import read_for_recipe, recipe_files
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


def _backbone_row(name: str, probability: Floats, best: Floats, label: Bools, patient: Ints) -> BackboneRow:
    areas, table = discrimination(label, probability, patient), confusion_at(label, probability)
    return BackboneRow(
        backbone=name,
        auroc=Interval.of_estimate(areas["auroc"]),
        average_precision=Interval.of_estimate(areas["average_precision"]),
        accuracy=table.accuracy,
        sensitivity=table.sensitivity,
        specificity=table.specificity,
        mcc=table.mcc,
        ece=ece(label, probability),
        brier=brier(label, probability),
        behind_best=Interval.of_estimate(auroc_difference(label, best, probability, patient)["difference"]),
    )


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


def _cells(row: BackboneRow) -> dict[str, str]:
    return {
        "Backbone": row.backbone,
        "AUROC": estimate(row.auroc),
        "Behind the best": estimate(row.behind_best),
        "Average precision": estimate(row.average_precision),
        "Accuracy": share(row.accuracy),
        "Sensitivity": share(row.sensitivity),
        "Specificity": share(row.specificity),
        "MCC": number(row.mcc, 4),
        "ECE": number(row.ece, 4),
        "Brier score": number(row.brier, 4),
    }


def screening_report(found: Screening) -> Report:
    cells = list(map(_cells, found.backbones))
    caption = (
        f"One uncalibrated member each, trained on {found.trained_on} cases and scored on {found.cases} others, with "
        f"class {', '.join(found.positive)} positive and rates at 0.5. Choosing on these cases makes a later "
        "cross-validation of the winner a little optimistic."
    )
    blocks: list[Block] = [
        Table(caption, list(cells[0]), [list(row.values()) for row in cells]),
        Chart("backbones", "AUROC with its 95% interval. Further right is better.", partial(_forest, found.backbones)),
        left_out_table("Cases left out.", found.left_out),
    ]
    subject = f"{found.cohort}, recipe {found.recipe}"
    return Report("Backbone screening", subject, screening_verdicts(found), [Section("Backbones", blocks)])


@command(ScreenOptions)
def screen(options: ScreenOptions) -> Result:
    """Train one member on each backbone, and score it, uncalibrated, on the recipe's first fold."""
    backbones, store = list(dict.fromkeys(names(options.backbone) or PAPER_BACKBONES)), Cache(options.cache)
    plan = load_recipe(options.recipe, options.overrides).model_copy(update={"members": 1, "more_crops": []})
    check_resources(plan.model_copy(update={"backbone": backbones}), options)
    inputs = [options.cohort, *recipe_files(options.recipe, plan)]
    with started("screen", options, inputs, "results.csv") as run, store.in_use() as scratch:
        read, notices = read_for_recipe(run, [options.cohort], options, plan), run.notices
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
        ranked = sorted(scores, key=lambda name: -auroc(tested.label, scores[name]))
        best = scores[ranked[0]]
        found = Screening(
            cases=len(tested),
            cohort=read.name,
            recipe=plan.name,
            trained_on=len(part.train),
            positive=cases.positive,
            backbones=[_backbone_row(name, scores[name], best, tested.label, tested.group) for name in ranked],
            skipped=skipped,
            left_out=cases.left_out,
        )
        run.write(pd.json_normalize([row.model_dump() for row in found.backbones], sep="_"), "results.csv")
        predictions = tested.cohort.cases[["id", "image"]].assign(
            label=tested.label.astype(int),
            patient=tested.cohort.cases.patient,
            **{f"probability_{name}": score for name, score in scores.items()},
        )
        return run.publish(found, screening_report(found), predictions.iloc[tested.input_order])
