"""Results within the values of a column, and against another score."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from demur.cohorts.labels import listed, unify
from demur.cohorts.tables import is_missing, key
from demur.errors import InputError
from demur.findings.cases import Triaged
from demur.findings.performance import counts, headline, rates
from demur.schema.findings import Counts, Headline, Interval, Rates, Record
from demur.stats.arrays import Floats
from demur.stats.metrics import auroc_difference

_MAX_LEVELS = 30
_MAX_NUMERIC_LEVELS = 8
_MISSING = "(missing)"
_GRADE = re.compile(r"[a-z\s-]*?(\d+)\s*([a-z]?)")


class Subgroup(Headline, Counts):
    level: str
    triage: Rates


class Comparison(Record):
    """`order` has the other score's grades, if it is graded."""

    cases: int
    left_out: int
    order: list[str]
    model: Interval
    other: Interval
    difference: Interval


class Breakdown(Record):
    subgroups: dict[str, list[Subgroup]]
    comparisons: dict[str, Comparison]


def column(extra: pd.DataFrame, name: str, flag: str) -> list[str]:
    found = [header for header in extra if key(header) == key(name)]
    if not found:
        raise InputError(
            f"{flag} {name}: no such column. The cohort's other columns are: {listed(list(extra)) or 'none'}."
        )
    return ["" if is_missing(cell) else cell for cell in extra[found[0]]]


def as_numbers(cells: list[str]) -> Floats | None:
    """NaN for empty cells; None if any other is not a number."""
    try:
        values = np.array([cell.replace(",", ".") or "nan" for cell in cells], dtype=float)
    except ValueError:
        return None
    return np.where(np.isfinite(values), values, np.nan)


def levels(extra: pd.DataFrame, name: str) -> pd.Categorical:
    """A column's subgroups, in order. A number with many values, such as age, is cut at its quartiles."""
    cells = unify(column(extra, name, "--by"))
    numbers = as_numbers(cells)
    if numbers is not None and len(set(cells)) > _MAX_NUMERIC_LEVELS:
        quarter = pd.qcut(numbers, 4, labels=False, duplicates="drop")
        names = {
            q: f"{numbers[quarter == q].min():g} to {numbers[quarter == q].max():g}"
            for q in np.unique(quarter[np.isfinite(quarter)])
        }
        if names:
            return pd.Categorical([names.get(q, _MISSING) for q in quarter], [*names.values(), _MISSING])
    if len(set(cells)) > _MAX_LEVELS:
        raise InputError(f"--by {name}: it has {len(set(cells))} different values, and the limit is {_MAX_LEVELS}.")
    return pd.Categorical([cell or _MISSING for cell in cells], [*sorted(set(cells) - {"", _MISSING}), _MISSING])


def subgroups(cases: Triaged, groups: pd.Categorical) -> list[Subgroup]:
    """The same case stands for each patient as in the whole cohort, so that the subgroups' counts add up to it."""
    rows = []
    for level in groups.remove_unused_categories().categories:
        part = cases[np.asarray(groups == level)]
        triage = rates(part.units.label, part.units.tier, interval=True)
        rows.append(Subgroup(**counts(part).fields(), **headline(part).fields(), level=level, triage=triage))
    return rows


def other_score(extra: pd.DataFrame, name: str) -> tuple[Floats, list[str]]:
    """Numbers, or grades such as 3, 4a and TR5, with the order that grades were given. Higher is more positive."""
    cells = column(extra, name, "--compare")
    if (numbers := as_numbers(cells)) is not None:
        return numbers, []
    grades = {}
    for cell in sorted(set(cells) - {""}):
        if not (match := _GRADE.fullmatch(cell.casefold())):
            raise InputError(
                f"--compare {name}: {cell!r} is neither a number nor a grade such as 4a, so it has no order."
            )
        grades[cell] = int(match[1]), match[2]
    order = sorted(set(grades.values()))
    ranks = np.array([order.index(grades[cell]) if cell else np.nan for cell in cells])
    return ranks, [f"{number}{letter}" for number, letter in order]


def comparison(cases: Triaged, score: Floats, order: list[str]) -> Comparison:
    """AUROCs on the cases that have both scores, with a paired interval for their difference."""
    both = np.isfinite(score) & cases.has_score
    part = cases[both]
    found = auroc_difference(part.label, part.ranking, score[both], part.patient)
    areas = {name: Interval.of_estimate(estimate) for name, estimate in found.items()}
    return Comparison(cases=len(part), left_out=int(np.sum(~both)), order=order, **areas)


def check_columns(extra: pd.DataFrame, by: Sequence[str], compare: Sequence[str]) -> None:
    """Refuse a column that can't serve, before any slow work."""
    for name in by:
        levels(extra, name)
    for name in compare:
        other_score(extra, name)


def breakdown(cases: Triaged, extra: pd.DataFrame, by: Sequence[str], compare: Sequence[str]) -> Breakdown:
    return Breakdown(
        subgroups={name: subgroups(cases, levels(extra, name)) for name in by},
        comparisons={name: comparison(cases, *other_score(extra, name)) for name in compare},
    )
