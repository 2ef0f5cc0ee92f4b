"""A table of anyone's scores, for `assess`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from demur.cohorts.cohort import Problem
from demur.cohorts.identity import CaseKey, Patients, key_order, patient_groups
from demur.cohorts.labels import listed, unify
from demur.cohorts.listing import SetAside
from demur.cohorts.missing import is_missing
from demur.cohorts.patient_ids import read_patients
from demur.cohorts.rows import ReadOptions
from demur.cohorts.splits import Numbers
from demur.cohorts.tables import Table, read_table
from demur.errors import InputError

_ROLES = ("label", "probability", "member_", "id", "image", "patient", "group", "fold", "split", "reason")
_UNSCORED = ("blank", "unreadable")
_REPEAT_NUMBER = re.compile(r"(?<=.)#\d+$")
_Values = NDArray[np.float64]


@dataclass(frozen=True)
class ScoreTable:
    """Cases in key order. `cases` has the text columns id, label, patient, fold and reason.

    Unscored cases carry NaN.
    """

    cases: pd.DataFrame
    extra: pd.DataFrame
    row: Numbers
    keys: list[CaseKey]
    patients: Patients
    probability: _Values
    log_odds: _Values | None
    """Where they were given. Past about 37 they still differ, though their probabilities are all 1."""
    members: _Values | None
    has_folds: bool
    problems: list[Problem]
    set_aside: list[SetAside]
    notes: list[str]


def _column(table: Table, role: str, logits: bool) -> NDArray[np.float64]:
    """One column's numbers. Its declared kind is enforced, never guessed."""
    cells = table.roles[role]
    try:
        values = np.array(cells, dtype=float)
        doubtful = np.flatnonzero(~np.isfinite(values))
    except ValueError:
        values, doubtful = np.empty(len(cells)), np.arange(len(cells))
    for index in doubtful.tolist():
        values[index] = np.nan if is_missing(cells[index]) or cells[index] == "None" else table.number(role, index)
    if not logits and len(outside := np.flatnonzero((values < 0) | (values > 1))):
        raise InputError(
            f"{table.where(int(outside[0]))}: {role} is {cells[outside[0]]}, outside 0 to 1. If these are "
            "logits, add --logits; if they are percentages, divide them by 100."
        )
    return values


def _scores(table: Table, logits: bool) -> tuple[_Values, _Values | None]:
    """Each case's score, and its members', as probabilities or as log odds. `probability` wins over their mean."""
    names = sorted((role for role in table.roles if role.startswith("member_")), key=lambda role: int(role[7:]))
    members = np.column_stack([_column(table, name, logits) for name in names]) if names else None
    if "probability" in table.roles:
        return _column(table, "probability", logits), members
    if members is None:
        raise table.lacks("probability")
    if not logits:
        return members.mean(axis=1), members
    with np.errstate(invalid="ignore"):
        positive, negative = (logsumexp(-np.logaddexp(0, sign * members), axis=1) for sign in (-1, 1))
    return positive - negative, members


def _rows_to_use(table: Table, cases: pd.DataFrame, score: _Values, split: str | None) -> tuple[Numbers, list[Problem]]:
    kept = np.full(len(cases), True)
    if split is not None:
        kept = (cases.split.str.casefold() == split.casefold()).to_numpy()
        if not kept.any():
            raise InputError(f"There is no split {split!r}. Found: {listed(sorted(set(cases.split)))}.")
    faults = {
        ("missing_label", "the label is empty"): cases.label == "",
        ("missing_score", "a score is empty"): np.isnan(score) & ~cases.reason.isin(_UNSCORED),
    }
    problems = [
        Problem(cases.id[index], kind, f"{table.where(int(index))}: {what}.")
        for (kind, what), faulty in faults.items()
        for index in np.flatnonzero(faulty & kept)
    ]
    return np.flatnonzero(kept & ~np.any(list(faults.values()), axis=0)), problems


def _links(table: Table, cases: pd.DataFrame, rows: Numbers) -> Iterator[list[str]]:
    """Rows that name no patient are one patient's if they repeat an image or an id, also as `a` and `a#2`."""
    names = {"id": [_REPEAT_NUMBER.sub("", name) for name in table.text("id")], "image": table.text("image")}
    patients = cases.patient.tolist()
    for row in rows:
        yield [f"{role} {cells[row]}" for role, cells in names.items() if cells[row] and not patients[row]]


def read_scores(
    source: Path | pd.DataFrame, options: ReadOptions, logits: bool, keep: Sequence[str], seed: int
) -> ScoreTable:
    """`keep` names the other columns to hold."""
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{source} is not a file.")
    table = read_table(source, _ROLES, options.columns, options.encoding, keep)
    if "label" not in table.roles:
        raise table.lacks("label")
    score, members = _scores(table, logits)
    if not table.rows:
        raise InputError(f"{table.name} has a header and no rows.")
    patients = read_patients(table, options.columns)
    if patients.questions:
        raise InputError("\n".join(patients.questions))
    cases = pd.DataFrame({role: table.text(role) for role in ("fold", "reason", "split")}, dtype=object)
    cases["patient"] = pd.Series(patients.ids, dtype=object)
    cases["id"] = [name or f"row {number}" for name, number in zip(table.text("id"), table.rows, strict=True)]
    cases["label"] = unify(table.text("label"), options.label_map)
    rows, problems = _rows_to_use(table, cases, score, options.split)
    keys = [CaseKey("", patient.casefold(), "") for patient in cases.patient[rows]]
    order = key_order(keys, list(map(repr, score[rows].tolist())), cases.label[rows].tolist(), seed)
    rows, keys = rows[order], [keys[place] for place in order]
    named = np.array([bool(cell) for cell in (cases.patient if cases.patient.any() else table.text("id"))])
    unnamed = ~named[rows] & named.any()
    grouping = {role: table.roles[role] for role in ("fold", "split", "group", "image") if role in table.roles}
    extra = pd.DataFrame(table.others | grouping, index=cases.index, dtype=object)
    if logits and members is not None:
        members = expit(members)
    return ScoreTable(
        cases=cases.iloc[rows].reset_index(drop=True),
        extra=extra.iloc[rows].reset_index(drop=True),
        row=rows,
        keys=keys,
        patients=Patients.of(patient_groups(keys, _links(table, cases, rows)), unnamed),
        probability=expit(score[rows]) if logits else score[rows],
        log_odds=score[rows] if logits else None,
        members=None if members is None else members[rows],
        has_folds="fold" in table.roles,
        problems=problems,
        set_aside=table.set_aside,
        notes=table.notes + patients.notes,
    )
