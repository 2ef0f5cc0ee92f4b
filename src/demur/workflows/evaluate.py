"""`demur evaluate`: the external test of a frozen model."""

from typing import Unpack

import numpy as np
from PIL import Image

from demur.errors import InputError
from demur.files import PathLike
from demur.findings.subgroups import comparison, levels, other_score, subgroups
from demur.findings.triage import frozen_findings
from demur.images.loading import load_view
from demur.images.slides import is_slide
from demur.inference.model import Model, Predictor
from demur.progress import Notices, say
from demur.report.external import evaluation_report
from demur.workflows.labelled import Labelled, keep_labelled, predict_labelled
from demur.workflows.options import Names, Reading, names, read_options
from demur.workflows.output import Result, document, output_folder

_GALLERY = 12


def _mistakes(predictor: Predictor, labelled: Labelled) -> list[tuple[Image.Image, str]]:
    cases, crop, pictures = labelled.judged, predictor.network.crops[0], []
    wrong = np.flatnonzero(cases.wrong & np.isfinite(cases.probability))
    for row in wrong[np.argsort(-np.abs(cases.probability[wrong] - 0.5), kind="stable")][:_GALLERY]:
        view, case = labelled.cohort.views[row][0], labelled.cohort.cases.iloc[row]
        if not is_slide(view.path) and (crops := load_view(view, [crop])[1]):
            tier = getattr(predictor.card.wording, cases.tier[row])
            pictures.append(
                (
                    Image.fromarray(crops[crop].squeeze()),
                    f"{case.id}: {case.label}, p = {cases.probability[row]:.2f}. {tier}.",
                )
            )
    return pictures


def _overlap_warnings(predictor: Predictor, labelled: Labelled) -> list[str]:
    sets = {
        "training set": predictor.card.training_images,
        "set that it was adapted on": predictor.card.adaptation_images,
    }
    return [
        f"Warning: {count} of these {len(labelled.table)} cases have an image that was in the model's {name}. "
        "This is not an external test, and the results are too good."
        for name, hashes in sets.items()
        if (count := int(labelled.seen_in(hashes).sum()))
    ]


def evaluate(
    model: Model | PathLike,
    cohort: PathLike,
    out: PathLike,
    *,
    positive: Names = None,
    by: Names = None,
    compare: Names = None,
    resize: str | None = None,
    skip_bad: bool = False,
    images: bool = True,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Test a model as it is. `by` names columns for subgroups, and `compare` columns with other scores."""
    if resize not in (None, "stretch", "letterbox"):
        raise InputError(f"--resize is stretch or letterbox, not {resize!r}.")
    predictor, notices = Predictor(model, device, precision), Notices()
    card = predictor.card
    if resize and any(crop.resize != resize for crop in predictor.network.crops):
        predictor = predictor.resized(resize)
        notices.add(
            f"Crops are resized by {resize}, as asked, which is not how the model was trained or how predict cuts them."
        )
    with output_folder(out, [cohort, predictor.model.path], force) as output:
        read = predictor.read([cohort], read_options(reading), notices, skip_bad=skip_bad)
        output.spare(read.files)
        read, left_out = keep_labelled(read, skip_bad, notices)
        columns = read.extra.assign(split=read.cases.split, **{"class": read.cases.label})
        groups = {name: levels(columns, name) for name in names(by)}
        others = {name: other_score(read.extra, name) for name in names(compare)}
        labelled = predict_labelled(predictor, read, left_out, names(positive), notices)
        cases, warnings = labelled.judged, _overlap_warnings(predictor, labelled)
        for warning in warnings:
            say(warning)
        findings = frozen_findings(cases, card.policy, card.seed) | labelled.description
        findings |= {
            "model": predictor.model.id,
            "policy": card.policy,
            "development": card.provenance.findings,
            "warnings": warnings,
            "subgroups": {name: subgroups(cases, group, card.seed) for name, group in groups.items()},
            "comparisons": {name: comparison(cases, *other) for name, other in others.items()},
        }
        found = document("evaluate", findings, notices)
        report = evaluation_report(found, cases, card, _mistakes(predictor, labelled) if images else [])
        return output.publish(found, report, labelled.table, images)
