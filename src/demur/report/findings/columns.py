"""A cohort's other columns, as numbers, grades or subgroups."""

import re

import numpy as np
import pandas as pd

from demur.data.labels import listed, unify
from demur.errors import InputError
from demur.io.tables.table import is_missing, key
from demur.stats.arrays import Floats

_MAX_LEVELS = 30
_MAX_NUMERIC_LEVELS = 8
_CODES_FOR_MISSING = (-999, -99, -9, 88, 99, 999)
_HIGHEST_GRADE = 20
_MISSING = "(missing)"
_GRADE = re.compile(r"[a-z\s:-]*?(\d+)[\s-]*([a-z]?)")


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


def as_grade(cell: str) -> tuple[int, str] | None:
    """`BI-RADS 4a` as 4 and a."""
    match = _GRADE.fullmatch(cell.strip().casefold().removesuffix(".0"))
    return (int(match[1]), match[2]) if match else None


def _is_incomplete(name: str, cell: str) -> bool:
    return "birads" in key(name) and as_grade(cell) == (0, "")


def _refuse_codes(name: str, numbers: Floats) -> None:
    known = numbers[np.isfinite(numbers)]
    is_code = np.isin(known, _CODES_FOR_MISSING)
    if is_code.any() and np.all(np.abs(known[~is_code]) <= _HIGHEST_GRADE) and not np.any(known % 1):
        raise InputError(f"--compare {name}: {known[is_code][0]:g} looks like a code for no grade. Empty those cells.")


def grade_notes(extra: pd.DataFrame, name: str) -> list[str]:
    """What the user must know of how a column's grades were ordered."""
    order, notes = other_score(extra, name)[1], []
    if incomplete := sum(_is_incomplete(name, cell) for cell in column(extra, name, "--compare")):
        notes.append(f"0 in {name} means incomplete, so those {incomplete} cases are left out of that comparison.")
    for number in sorted({number for number, letter in order if letter and (number, "") in order}):
        notes.append(
            f"{name} has a plain {number} beside its subgrades. For AUROC it ranks just under them, which may "
            "understate the reader."
        )
    return notes


def other_score(extra: pd.DataFrame, name: str) -> tuple[Floats, list[tuple[int, str]]]:
    """Numbers, or the ranks of grades such as 3, 4a and TR5, with those grades in order. Higher is more positive."""
    cells = ["" if _is_incomplete(name, cell) else cell for cell in column(extra, name, "--compare")]
    if not any(cells):
        raise InputError(f"--compare {name}: the column is empty.")
    if (numbers := as_numbers(cells)) is not None:
        _refuse_codes(name, numbers)
        return numbers, []
    grades = {}
    for cell in sorted(set(cells) - {""}):
        if not (grade := as_grade(cell)):
            raise InputError(
                f"--compare {name}: {cell!r} is neither a number nor a grade such as 4a, so it has no order."
            )
        grades[cell] = grade
    order = sorted(set(grades.values()))
    return np.array([order.index(grades[cell]) if cell else np.nan for cell in cells]), order
