"""A table of anyone's scores, for `assess`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from demur.data.cohort import Problem, SetAside
from demur.data.labels import doubtful_labels, is_missing, listed, unify
from demur.data.patients import CaseKey, Marks, Numbers, Patients, find_patients, key_order
from demur.errors import InputError, option
from demur.io.rows import ReadOptions, origin_of
from demur.io.sites import ids_restart_at_sites, sites_in_column
from demur.io.tables.patient_ids import read_identifiers
from demur.io.tables.table import TextTable, read_table
from demur.progress import Notices

_ROLES = (
    "label",
    "probability",
    "member_",
    "id",
    "image",
    "patient",
    "group",
    "fold",
    "split",
    "reason",
    "ranked_lowest",
)
_UNSCORED = ("blank", "unreadable")
_REPEAT_NUMBER = re.compile(r"(?<=.)#\d+$")
_Values = NDArray[np.float64]


@dataclass(frozen=True)
class ScoreTable:
    """Cases in key order. `cases` has the text columns id, label, patient, fold, reason and site.

    Its column ranked_lowest marks demur's exams with no lesion, which get the lowest score. Other unscored cases
    carry NaN. A case with an empty label stays, and is among the `problems` too.
    """

    cases: pd.DataFrame
    extra: pd.DataFrame
    row: Numbers
    keys: list[CaseKey]
    patients: Patients
    identified: Marks
    """Cases with a patient id."""
    probability: _Values
    log_odds: _Values | None
    """Where they were given. Past about 37 they still differ, though their probabilities are all 1."""
    members: _Values | None
    has_folds: bool
    problems: list[Problem]
    set_aside: list[SetAside]
    notes: list[str]


def _column(table: TextTable, role: str, logits: bool) -> NDArray[np.float64]:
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
            f"logits, add {option('logits', True)}; if they are percentages, divide them by 100."
        )
    return values


def _scores(table: TextTable, logits: bool) -> tuple[_Values, _Values | None]:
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


def _rows_to_use(
    table: TextTable, cases: pd.DataFrame, score: _Values, split: str | None
) -> tuple[Numbers, list[Problem]]:
    kept = np.full(len(cases), True)
    if split is not None:
        kept = (cases.split.str.casefold() == split.casefold()).to_numpy()
        if not kept.any():
            raise InputError(f"There is no split {split!r}. Found: {listed(sorted(set(cases.split)))}.")
    lacks_score = np.isnan(score) & ~cases.reason.isin(_UNSCORED)
    faults = {
        ("missing_label", "the label is empty"): cases.label == "",
        ("missing_score", "a score is empty"): lacks_score,
    }
    problems = [
        Problem(cases.id[index], kind, f"{table.where(int(index))}: {what}.")
        for (kind, what), faulty in faults.items()
        for index in np.flatnonzero(faulty & kept)
    ]
    return np.flatnonzero(kept & ~lacks_score), problems


def _links(table: TextTable, ids: Sequence[str], cases: pd.DataFrame, rows: Numbers) -> Iterator[set[str]]:
    """Rows that name no patient are one patient's if they repeat an image or an id, also as `a` and `a#2`."""
    names = {"id": [_REPEAT_NUMBER.sub("", name) for name in ids], "image": table.text("image")}
    patients, sites = cases.patient.tolist(), cases.site.tolist()
    for row in rows:
        yield {f"{sites[row]} {role} {cells[row]}" for role, cells in names.items() if cells[row] and not patients[row]}


def read_scores(
    source: Path | pd.DataFrame,
    options: ReadOptions,
    logits: bool,
    keep: Sequence[str],
    seed: int,
    site: str | None = None,
    positive: Sequence[str] = (),
) -> ScoreTable:
    """`keep` names the other columns to hold, and `site` the one that holds the sites."""
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{source} is not a file.")
    table = read_table(source, _ROLES, options.columns, options.encoding, [*keep, site] if site else keep)
    if "label" not in table.roles:
        raise table.lacks("label")
    score, members = _scores(table, logits)
    if not table.rows:
        raise InputError(f"{table.name} has a header and no rows.")
    given = read_identifiers(table, options.columns)
    if questions := [*given.questions, *doubtful_labels(table.text("label"), [*options.label_map, *positive])]:
        raise InputError("\n".join(questions))
    cases = pd.DataFrame({role: table.text(role) for role in ("fold", "reason", "split")}, dtype=object)
    cases["patient"] = pd.Series(given.patients, dtype=object)
    cases["id"] = [name or f"row {number}" for name, number in zip(given.ids, table.rows, strict=True)]
    cases["label"] = unify(table.text("label"), options.label_map)
    marks = _column(table, "ranked_lowest", logits=True) if "ranked_lowest" in table.roles else 0
    cases["ranked_lowest"] = np.isnan(score) & (marks == 1)
    for values in [score] if members is None else [score, members]:
        values[cases.ranked_lowest] = np.nanmin(values, initial=0)
    rows, problems = _rows_to_use(table, cases, score, options.split)
    cases["site"], notes = "", Notices(quiet=True)
    if site:
        others = pd.DataFrame(table.others, index=cases.index).iloc[rows].to_dict("records") or [{}] * len(rows)
        cases.loc[rows, "site"] = sites_in_column(site, others, cases.id[rows].tolist())
    who, where = [patient.casefold() for patient in cases.patient[rows]], cases.site[rows].tolist()
    restarts = bool(site) and ids_restart_at_sites(where, who, notes)
    images, keys = table.text("image"), []
    for row, place, patient in zip(rows, where, who, strict=True):
        origin = origin_of(images[row], bool(patient))
        keys.append(CaseKey(place if restarts else "", patient, "", (f"{place}/{origin}",) if origin else ()))
    order = key_order(keys, list(map(repr, score[rows].tolist())), cases.label[rows].tolist(), seed)
    rows, keys = rows[order], [keys[place] for place in order]
    named = pd.Series([bool(cell) for cell in (cases.patient if cases.patient.any() else given.ids)])
    unnamed = (~named & named.groupby(cases.site).transform("any")).to_numpy()[rows]
    grouping = {role: table.roles[role] for role in ("fold", "split", "group", "image") if role in table.roles}
    extra = pd.DataFrame(table.others | grouping, index=cases.index, dtype=object)
    if logits and members is not None:
        members = expit(members)
    return ScoreTable(
        cases=cases.iloc[rows].reset_index(drop=True),
        extra=extra.iloc[rows].reset_index(drop=True),
        row=rows,
        keys=keys,
        patients=find_patients(keys, list(_links(table, given.ids, cases, rows)), {}, unnamed),
        identified=(cases.patient != "").to_numpy()[rows] & (not given.are_groups),
        probability=expit(score[rows]) if logits else score[rows],
        log_odds=score[rows] if logits else None,
        members=None if members is None else members[rows],
        has_folds="fold" in table.roles,
        problems=problems,
        set_aside=table.set_aside,
        notes=table.notes + given.notes + notes,
    )


def join_sites(tables: Mapping[str, ScoreTable]) -> ScoreTable:
    """Several tables, by name, as one. Each is a site, unless its rows name theirs. Ids belong to their table."""
    first_rows = np.cumsum([0, *(table.row.max(initial=0) + 1 for table in tables.values())])
    first_row = dict(zip(tables, first_rows, strict=False))
    names = sorted(tables)
    parts = [tables[name] for name in names]
    for (one, first), (other, second) in combinations(tables.items(), 2):
        if np.array_equal(np.sort(first.probability), np.sort(second.probability), equal_nan=True):
            raise InputError(f"{one} and {other} hold the same scores, so they are not two sites.")
    cases = pd.concat(
        [own.cases.assign(site=own.cases.site.replace("", name)) for name, own in zip(names, parts, strict=True)],
        ignore_index=True,
    )
    first_groups = np.cumsum([0, *map(len, (own.cases for own in parts))])
    groups = np.concatenate([own.patients.group + first for own, first in zip(parts, first_groups, strict=False)])
    patients = Patients.of(groups, np.concatenate([own.patients.unattributed for own in parts]))
    members = [own.members for own in parts if own.members is not None]
    log_odds = [own.log_odds for own in parts if own.log_odds is not None]
    same_members = len(members) == len(parts) and len({own.shape[1] for own in members}) == 1
    return ScoreTable(
        cases=cases.assign(label=unify(cases.label.tolist())),
        extra=pd.concat([own.extra for own in parts], ignore_index=True).fillna(""),
        row=np.concatenate([tables[name].row + first_row[name] for name in names]),
        keys=[key._replace(source=f"{name}/{key.source}") for name in names for key in tables[name].keys],
        patients=replace(patients, joined=" ".join(own.patients.joined for own in parts).strip()),
        identified=np.concatenate([own.identified for own in parts]),
        probability=np.concatenate([own.probability for own in parts]),
        log_odds=np.concatenate(log_odds) if log_odds else None,
        members=np.concatenate(members) if same_members else None,
        has_folds=any(own.has_folds for own in parts),
        problems=[problem for own in parts for problem in own.problems],
        set_aside=[entry for own in parts for entry in own.set_aside],
        notes=[note for own in parts for note in own.notes],
    )
