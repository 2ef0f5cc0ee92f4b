"""The columns of `predictions.csv`. They are an output: no step of demur reads them back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.data.boxes import Box
from demur.data.checked import CheckedCohort
from demur.model.decisions import Decisions, Placement
from demur.stats.arrays import Ints


def _box_columns(decisions: Decisions) -> dict[str, NDArray[Any]]:
    """Only a model with a finder has them, as they would clash with a manifest's in a program that joins the two."""
    placements = [own or Placement("none") for own in decisions.placement]
    edges = np.array([own.box or [np.nan] * 4 for own in placements], dtype=float)
    return {
        **dict(zip(Box._fields, edges.T, strict=True)),
        "box_source": np.array([own.source for own in placements], dtype=object),
        "box_confidence": np.array([own.confidence for own in placements]),
        "box_frame": np.array([np.nan if own.frame is None else own.frame for own in placements], dtype=float),
        "lesions": decisions.lesions,
    }


def answer_columns(decisions: Decisions, classes: Sequence[str]) -> dict[str, NDArray[Any]]:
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
    if len(classes) > 2:
        columns |= {f"probability_{name}": column for name, column in zip(classes, decisions.by_class.T, strict=True)}
    return columns | (_box_columns(decisions) if any(decisions.placement) else {})


def prediction_table(
    cases: pd.DataFrame,
    outcome: Mapping[str, bool],
    decisions: Decisions,
    classes: Sequence[str],
    fold: Ints | None = None,
) -> pd.DataFrame:
    """Each case's id, image, label, patient and any fold, then its answers. Unknown labels are empty."""
    cases = cases.reset_index(drop=True)
    front = cases[["id", "image"]].assign(label=cases.label.map(outcome).astype("Int64"), patient=cases.patient)
    if fold is not None:
        front["fold"] = fold
    table = pd.concat([front, pd.DataFrame(answer_columns(decisions, classes))], axis=1)
    if len(classes) > 2:
        table["class"] = cases.label
    return table


def table_in_input_order(
    checked: CheckedCohort, decisions: Decisions, classes: Sequence[str], fold: Ints | None = None
) -> pd.DataFrame:
    table = prediction_table(checked.cohort.cases, checked.outcome, decisions, classes, fold)
    return table.iloc[checked.input_order].reset_index(drop=True)
