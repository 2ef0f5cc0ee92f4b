"""`demur evaluate`: the external test of a frozen model."""

from typing import Unpack

import numpy as np
import pandas as pd
from PIL import Image

from demur.arguments import checks_arguments
from demur.cohorts.checked import CheckedCohort
from demur.cohorts.cohort import Cohort
from demur.cohorts.reading import CohortSource, paths_among
from demur.cohorts.rows import Reading, ReadOptions
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Triaged
from demur.findings.commands import Evaluation
from demur.findings.description import describe
from demur.findings.subgroups import breakdown, check_columns
from demur.findings.triage import frozen_test
from demur.images.loading import load_view
from demur.images.slides import is_slide
from demur.inference.model import Model, predictor_of
from demur.inference.predictor import Predictor
from demur.inference.table import table_in_input_order
from demur.progress import Notices
from demur.report.external import evaluation_report
from demur.schema.model import ModelCard
from demur.workflows.folders import output_folder
from demur.workflows.options import Names, names
from demur.workflows.output import Result, publish
from demur.workflows.scored import cohort_outcome, contradiction, keep_labelled, score_cohort

_GALLERY = 12


def _mistakes(predictor: Predictor, cohort: Cohort, cases: Triaged) -> list[tuple[Image.Image, str]]:
    crop, pictures = predictor.scorer.crops[0], []
    wrong = np.flatnonzero(cases.wrong & cases.has_score)
    for row in wrong[np.argsort(-np.abs(cases.probability[wrong] - 0.5), kind="stable")][:_GALLERY]:
        view, case = cohort.views[row][0], cohort.cases.iloc[row]
        if not is_slide(view.path) and (crops := load_view(view, [crop])[1]):
            tier = getattr(predictor.card.wording, cases.tier[row])
            caption = f"{case.id}: {case.label}, p = {cases.probability[row]:.2f}. {tier}."
            pictures.append((Image.fromarray(crops[crop].squeeze()), caption))
    return pictures


def _overlap_warnings(card: ModelCard, checked: CheckedCohort) -> list[str]:
    sets = {"training set": card.training_images, "set that it was adapted on": card.adaptation_images}
    return [
        f"Warning: {count} of these {len(checked)} cases have an image that was in the model's {name}. "
        "This is not an external test, and the results are too good."
        for name, fingerprints in sets.items()
        if (count := int(checked.seen_in(fingerprints).sum()))
    ]


def _other_columns(cohort: Cohort) -> pd.DataFrame:
    return cohort.extra.assign(split=cohort.cases.split, **{"class": cohort.cases.label})


@checks_arguments
@documented(resize="`stretch` or `letterbox`, in place of the model's own way.")
def evaluate(
    model: Model | PathLike,
    cohort: CohortSource,
    out: PathLike,
    *,
    positive: Names = None,
    by: Names = None,
    compare: Names = None,
    resize: str | None = None,
    cropped: bool = False,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Test a model as it is, on labelled cases from elsewhere."""
    if resize not in (None, "stretch", "letterbox"):
        raise InputError(f"--resize is stretch or letterbox, not {resize!r}.")
    predictor, notices = predictor_of(model, device, precision, cropped), Notices()
    card = predictor.card
    if resize and any(crop.resize != resize for crop in predictor.scorer.crops):
        predictor = predictor.resized(resize)
        notices.add(
            f"Crops are resized by {resize}, as asked, which is not how the model was trained or how predict cuts them."
        )
    with output_folder(out, paths_among([cohort, predictor.path]), force) as output:
        read = predictor.read([cohort], ReadOptions.of(reading), notices, skip_bad=skip_bad, positive=names(positive))
        output.spare(read.files)
        read, left_out = keep_labelled(read, skip_bad, notices)
        check_columns(_other_columns(read), names(by), names(compare))
        outcome = cohort_outcome(read, card, names(positive))
        if flipped := contradiction(outcome, card):
            notices.add(flipped)
        checked, measured = score_cohort(predictor, read, outcome, left_out, cache, notices)
        decisions = predictor.decider.decide(measured)
        cases = Triaged.of(checked, decisions)
        found = Evaluation(
            **frozen_test(cases, card).fields(),
            **describe(checked).fields(),
            **breakdown(cases, _other_columns(checked.cohort), names(by), names(compare)).fields(),
            model=predictor.id,
            policy=card.policy,
            development=card.provenance.performance,
            warnings=_overlap_warnings(card, checked),
        )
        report = evaluation_report(found, cases, card, _mistakes(predictor, checked.cohort, cases) if images else [])
        table = table_in_input_order(checked, decisions, card.classes)
        return publish(output, "evaluate", found, report, notices, table, images)
