"""The part of `train` that makes exams or patients of a cohort's images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from demur.arguments import names
from demur.data.case import CaseCheck
from demur.data.checked import CheckedCohort, set_test_split_aside, training_cases, training_outcome
from demur.data.cohort import Cohort
from demur.data.exams import Per, exam_rows, joined
from demur.data.labels import amount
from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.io.tables.covariates import with_values
from demur.model.card import ModelCard
from demur.model.table import table_in_input_order
from demur.options import TrainOptions
from demur.progress import Notices
from demur.training.crossval import OutOfFold
from demur.training.exams import TrainingExams
from demur.training.partitions import Partition


def _joined_check(images: Sequence[CaseCheck]) -> CaseCheck:
    """As in prediction, an exam can do without a blank image, but not without one that can't be read."""
    seen = [image for image in images if image.status != "blank"] or images
    return CaseCheck(tuple(view for image in seen for view in image.views))


def training_exams(
    read: Cohort, checks: Sequence[CaseCheck], options: TrainOptions, recipe: Recipe, notices: Notices
) -> tuple[TrainingExams, CheckedCohort | None]:
    """The exams that train, and those of the user's own test split if there is one."""
    per, outcome = cast(Per, options.per), training_outcome(read, names(options.positive))
    positive = [name for name in outcome if outcome[name]]
    cohort = with_values(joined(read, per, positive), recipe.inputs)
    of_exams = [_joined_check([checks[row] for row in rows]) for rows in exam_rows(read, per)]
    present = [name for name in positive if name in set(cohort.cases.label)]
    cases = training_cases(cohort, of_exams, present or positive, recipe.seed, options.skip_bad, notices)

    by_boxes = read.boxed > 0 and not options.cropped
    is_scored = np.array([not (own.status or any(map(recipe.expects.objection, own.views))) for own in checks])
    teaches = is_scored & read.has_box if by_boxes else is_scored
    classes = {*cases.classes, *read.cases.label[teaches]}
    cases = replace(cases, outcome={name: outcome[name] for name in outcome if name in classes})
    cases, test = set_test_split_aside(cases, recipe.test_split, notices)
    if by_boxes and (unboxed := len(cases) - cases.cohort.boxed):
        fate = "They train no network, but help to set the thresholds for found boxes."
        if not recipe.find_lesions:
            fate = f"They are left out. With {option('overrides', {'find_lesions': True})} they would be searched."
            cases = cases.without(~cases.cohort.has_box, "no_box", "None of its images has a box.")
        notices.add(f"There is no box in {amount(unboxed, per)}. {fate}")
    if by_boxes:
        notices.add(f"Only images with a box train the networks. The thresholds are set on whole {per}s.")
    else:
        notices.add(
            f"Every image trains with its {per}'s label, unless it has its own. That is weak supervision: a normal "
            f"frame of a positive {per} is taught as positive. The certificate still holds, but boxes train better."
        )
    return TrainingExams.of(cases, read, checks, teaches), test


def check_teaching(images: CheckedCohort, parts: Sequence[Partition]) -> None:
    """Exams are split by their own labels, which does not ensure that the images that teach have both outcomes."""
    if lacking := [part.name for part in parts if len(np.unique(images.label[part.train])) < 2]:
        raise InputError(
            f"The images that would train {lacking[0]} are not both positive and negative. Where some images have a "
            "box, only those train: box lesions of both kinds, in more patients, or give no boxes."
        )


def images_table(tested: OutOfFold, exams: TrainingExams, card: ModelCard) -> pd.DataFrame:
    """A row for each of the images of `exams`, with the label that it would train with."""
    table = table_in_input_order(tested.cases, tested.decisions, card, tested.fold)
    exam = dict(zip(exams.images.cohort.cases.id, exams.cases.cohort.cases.id[exams.exam_of], strict=True))
    table.insert(4, "exam", table.id.map(exam))
    return table
