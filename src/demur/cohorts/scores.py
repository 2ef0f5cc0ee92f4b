"""A table of anyone's scores, for `assess`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit

from demur.cohorts.cohort import Problem
from demur.cohorts.labels import listed, unify
from demur.cohorts.rows import ReadOptions
from demur.cohorts.tables import Table, is_missing, read_table
from demur.errors import InputError

_ROLES = ("label", "probability", "member_", "id", "patient", "group", "fold", "split", "reason")
_UNSCORED = ("blank", "unreadable")


@dataclass(frozen=True)
class Scores:
    """`cases` has the text columns id, label, patient, fold and reason. Unscored cases carry NaN."""

    cases: pd.DataFrame
    extra: pd.DataFrame
    probability: NDArray[np.float64]
    members: NDArray[np.float64] | None
    has_folds: bool
    problems: list[Problem]


def _column(table: Table, role: str, logits: bool) -> NDArray[np.float64]:
    """One column as probabilities. Its declared kind is enforced, never guessed."""
    cells = table.roles[role]
    try:
        values = np.array(cells, dtype=float)
        doubtful = np.flatnonzero(~np.isfinite(values))
    except ValueError:
        values, doubtful = np.empty(len(cells)), np.arange(len(cells))
    for index in doubtful.tolist():
        values[index] = np.nan if is_missing(cells[index]) else table.number(role, index)
    if logits:
        return np.asarray(expit(values))
    if len(outside := np.flatnonzero((values < 0) | (values > 1))):
        raise InputError(
            f"{table.where(int(outside[0]))}: {role} is {cells[outside[0]]}, outside 0 to 1. If these are "
            "logits, add --logits; if they are percentages, divide them by 100."
        )
    return values


def read_scores(path: Path, options: ReadOptions, logits: bool, keep: Sequence[str]) -> Scores:
    """`keep` names the other columns to hold. `probability` wins over the members' mean."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    table = read_table(path, _ROLES, options.columns, options.encoding, keep)
    names = sorted((role for role in table.roles if role.startswith("member_")), key=lambda role: int(role[7:]))
    if "label" not in table.roles:
        raise table.lacks("label")
    if "probability" not in table.roles and not names:
        raise table.lacks("probability")
    if not table.rows:
        raise InputError(f"{path.name} has a header and no rows.")
    members = np.column_stack([_column(table, name, logits) for name in names]) if names else None
    if members is not None and "probability" not in table.roles:
        probability = members.mean(axis=1)
    else:
        probability = _column(table, "probability", logits)
    cases = pd.DataFrame({role: table.text(role) for role in ("patient", "fold", "reason", "split")}, dtype=object)
    if "patient" not in table.roles:
        cases["patient"] = table.text("group")
    cases["id"] = [name or f"row {number}" for name, number in zip(table.text("id"), table.rows, strict=True)]
    cases["label"] = unify(table.text("label"), options.label_map)
    kept = np.full(len(cases), True)
    if options.split is not None:
        kept = (cases.split.str.casefold() == options.split.casefold()).to_numpy()
        if not kept.any():
            raise InputError(f"There is no split {options.split!r}. Found: {listed(sorted(set(cases.split)))}.")
    faults = {
        ("missing_label", "the label is empty"): cases.label == "",
        ("missing_score", "a score is empty"): np.isnan(probability) & ~cases.reason.isin(_UNSCORED),
    }
    problems = [
        Problem(cases.id[index], kind, f"{table.where(int(index))}: {what}.")
        for (kind, what), faulty in faults.items()
        for index in np.flatnonzero(faulty & kept)
    ]
    for faulty in faults.values():
        kept = kept & ~faulty.to_numpy()
    grouping = {role: table.roles[role] for role in ("fold", "split", "group") if role in table.roles}
    extra = pd.DataFrame(table.others | grouping, index=cases.index, dtype=object)
    cases, extra = (frame[kept].reset_index(drop=True) for frame in (cases, extra))
    return Scores(
        cases, extra, probability[kept], None if members is None else members[kept], "fold" in table.roles, problems
    )
