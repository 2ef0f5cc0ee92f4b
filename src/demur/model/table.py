"""Answers as users get them: the rows of `predictions.csv`, or one case's plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.data.boxes import Box
from demur.data.case import View, image_cases
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.model.card import ModelCard
from demur.model.decide import Decisions
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.stats.arrays import Ints

IMAGE_TABLE = "image_predictions.csv"

Answer = dict[str, Any]
"""The answer columns of `predictions.csv`, with `model` and `notices`."""


def _box_columns(decisions: Decisions) -> dict[str, NDArray[Any]]:
    """Only a model that finds lesions has them: they would clash with a manifest's in a program that joins both."""
    regions = decisions.region
    edges = np.array([own.box or [np.nan] * 4 for own in regions], dtype=float)
    return {
        **dict(zip(Box._fields, edges.T, strict=True)),
        "box_source": np.array([own.source for own in regions], dtype=object),
        "box_confidence": np.array([own.confidence for own in regions]),
        "box_frame": np.array([np.nan if own.frame is None else own.frame for own in regions], dtype=float),
        "lesions": decisions.lesions,
    }


def _estimates_only(decisions: Decisions) -> Decisions:
    """A case in which nothing was found has a lowest rank, which must not pass for a probability."""
    figures = "probability", "by_class", "members", "mutual_information", "variance", "entropy"
    shown = {name: getattr(decisions, name).copy() for name in figures}
    for values in shown.values():
        values[decisions.nothing_found] = np.nan
    return replace(decisions, **shown, predicted_class=np.where(decisions.nothing_found, "", decisions.predicted_class))


def answer_columns(decisions: Decisions, card: ModelCard) -> dict[str, NDArray[Any]]:
    decisions = _estimates_only(decisions)
    columns: dict[str, NDArray[Any]] = {
        "probability": decisions.probability,
        "predicted_class": decisions.predicted_class,
        "mutual_information": decisions.mutual_information,
        "variance": decisions.variance,
        "entropy": decisions.entropy,
        "unfamiliarity": decisions.unfamiliarity,
        "tier": decisions.tier,
        "reason": decisions.reason,
    }
    columns |= {f"member_{number}": column for number, column in enumerate(decisions.members.T, 1)}
    if len(card.classes) > 2:
        columns |= {
            f"probability_{name}": column for name, column in zip(card.classes, decisions.by_class.T, strict=True)
        }
    if card.inputs.encoder:
        counts = np.array([own.tiles for own in decisions.region]).T
        columns |= dict(zip(("tiles", "blurred_tiles", "pen_marked_tiles"), counts, strict=True))
    if card.inputs.trained_on_boxes:
        columns["size_mm"] = decisions.size_mm.round(1)
    return columns | (_box_columns(decisions) if card.finds_lesions else {})


def prediction_table(
    cohort: Cohort, outcome: Mapping[str, bool], decisions: Decisions, card: ModelCard, fold: Ints | None = None
) -> pd.DataFrame:
    """Each case's id, image, label, patient and any fold, then its answers. Unknown labels are empty.

    An exam has the number of its `images`, and its `deciding_image`, in place of an image.
    """
    table = _table(cohort.cases, outcome, decisions, card, fold)
    if not cohort.views[0][0].part:
        return table
    table.insert(4, "images", [len({(view.path, view.frame) for view in views}) for views in cohort.views])
    table.insert(5, "deciding_image", [own.image for own in decisions.region])
    return table.drop(columns="image")


def image_table(
    predictor: Predictor, exams: Cohort, scored: Sequence[ScoredCase], outcome: Mapping[str, bool]
) -> pd.DataFrame | None:
    """The rows that the exams' images would get by themselves, each with its exam. None if the cases are images."""
    rows = [
        (part.id, part.image, part.label, exam.patient, exam.id)
        for exam, views in zip(exams.cases.itertuples(), exams.views, strict=True)
        for part in image_cases(views)
    ]
    if not rows:
        return None
    images = pd.DataFrame(rows, columns=["id", "image", "label", "patient", "exam"], dtype=object)
    table = _table(images, outcome, predictor.decide([part for case in scored for part in case.parts]), predictor.card)
    table.insert(4, "exam", images.exam)
    return table


def _table(
    cases: pd.DataFrame, outcome: Mapping[str, bool], decisions: Decisions, card: ModelCard, fold: Ints | None = None
) -> pd.DataFrame:
    front = cases[["id", "image"]].assign(label=cases.label.map(outcome).astype("Int64"), patient=cases.patient)
    if fold is not None:
        front["fold"] = fold
    table = pd.concat([front, pd.DataFrame(answer_columns(decisions, card))], axis=1)
    if card.finds_lesions:
        table["ranked_lowest"] = decisions.nothing_found.astype(int)
    if len(card.classes) > 2:
        table["class"] = cases.label
    return table


def table_in_input_order(
    checked: CheckedCohort, decisions: Decisions, card: ModelCard, fold: Ints | None = None
) -> pd.DataFrame:
    table = prediction_table(checked.cohort, checked.outcome, decisions, card, fold)
    return table.iloc[checked.input_order].reset_index(drop=True)


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value) if np.isfinite(value) else None
    return int(value) if isinstance(value, np.integer) else value


def answer_for(predictor: Predictor, views: Sequence[View], case: ScoredCase, cropped_option: str) -> Answer:
    """`cropped_option` is how this user would say that an image is a crop."""
    notices = [
        *(detail for _, detail in case.check.problems),
        *predictor.box_notices(np.array([(any if views[0].part else all)(view.box for view in views)]), cropped_option),
        *predictor.scope_notices([case]),
        *predictor.notices,
    ]
    columns = answer_columns(predictor.decide([case]), predictor.card)
    return {name: _plain(values[0]) for name, values in columns.items()} | {"model": predictor.id, "notices": notices}


def as_answered(view: View, answer: Answer) -> View:
    """The first view of a case, with the box that was found for it, if one was."""
    if answer.get("box_source") != "found":
        return view
    frame = None if answer["box_frame"] is None else int(answer["box_frame"])
    return replace(view, box=Box(*(answer[edge] for edge in Box._fields)), frame=frame)
