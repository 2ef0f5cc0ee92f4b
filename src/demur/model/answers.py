"""One case's answer as plain values, for the API, the worklist and the DICOM node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.problems import MIDDLE_FRAME
from demur.model.found import cine_notices
from demur.model.predictor import Predictor
from demur.model.scoring import CaseScore
from demur.model.table import answer_columns

Answer = dict[str, Any]
"""The answer columns of `predictions.csv`, with `model` and `notices`."""


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value) if np.isfinite(value) else None
    return value


def answer_for(predictor: Predictor, views: Sequence[View], score: CaseScore, cropped_option: str) -> Answer:
    """`cropped_option` is how this user would say that an image is a crop."""
    has_box = np.array([all(view.box for view in views)])
    decisions = predictor.decider.decide(predictor.measure([score], has_box))
    notices = [detail for _, detail in score.check.problems] + predictor.box_notices(has_box, cropped_option)
    notices += cine_notices([score])
    if score.check.middle_frame:
        notices.append(MIDDLE_FRAME)
    columns = {name: _plain(values[0]) for name, values in answer_columns(decisions, predictor.card.classes).items()}
    return columns | {"model": predictor.id, "notices": [*notices, *predictor.notices]}


def as_answered(view: View, answer: Answer) -> View:
    """The first view of a case, with the box that was found for it, if one was."""
    if answer.get("box_source") != "found":
        return view
    frame = None if answer["box_frame"] is None else int(answer["box_frame"])
    return replace(view, box=Box(*(answer[edge] for edge in Box._fields)), frame=frame)
