"""Take each case's clinical variables from a cohort's other columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from demur.data.cohort import Cohort
from demur.data.covariates import Values, Variable, number_in
from demur.data.labels import is_missing, listed
from demur.errors import InputError
from demur.io.tables.table import key

_MOST_LEVELS = 12
_WORDS_FOR_MISSING = ("unknown", "unk", "missing", "not reported", "not recorded", "not available")
_CODES_FOR_MISSING = (-9999, -999, -99, -9, -1, 999, 9999)


def as_value(cell: str) -> str:
    value = " ".join(cell.casefold().split())
    return "" if is_missing(cell) or value in _WORDS_FOR_MISSING else value


def named_values(given: Mapping[str, object], names: Sequence[str]) -> Values:
    """One case's values, in the order of `names`. It must have each of them, even if as None, and no other."""
    if sorted(map(key, given)) != sorted(map(key, names)):
        raise InputError(
            f"The model's inputs are {listed(names) or 'none'}, and these are {listed(list(given)) or 'none'}."
        )
    by_key = {key(name): "" if value is None else as_value(str(value)) for name, value in given.items()}
    return tuple(by_key[key(name)] for name in names)


def _cells(cohort: Cohort, name: str) -> list[str]:
    if not (found := [header for header in cohort.extra if key(header) == key(name)]):
        others = listed(list(cohort.extra)) or "none"
        raise InputError(
            f"The model takes {name} beside the image, so give a manifest with that column. The other columns of "
            f"{cohort.name} are: {others}."
        )
    return list(map(as_value, cohort.extra[found[0]]))


def _refuse_doubtful(name: str, cells: Sequence[str]) -> None:
    """For a column that is to be learned from."""
    counts = Counter(filter(None, cells))
    if len(counts) < 2:
        raise InputError(f"The input {name} is empty or the same in every case, so there is nothing to learn from it.")
    numbers = {cell: number for cell in counts if (number := number_in(cell)) is not None}
    if (words := sorted(counts.keys() - numbers.keys())) and len(counts) > _MOST_LEVELS:
        raise InputError(
            f"The input {name} is neither numbers nor up to {_MOST_LEVELS} categories: it has {listed(words[:3])}. "
            "Write numbers with no unit and no thousands separator, and leave unknown ones empty."
        )
    if short := [(one, other) for one in words for other in words if len(one) == 1 < len(other) and other[0] == one]:
        raise InputError(f"The input {name} has both {short[0][0]!r} and {short[0][1]!r}. Spell each category one way.")
    ordinary = [own for own in numbers.values() if own not in _CODES_FOR_MISSING]
    for cell, code in numbers.items() if len(ordinary) > 1 else ():
        if code in _CODES_FOR_MISSING and (
            code > 2 * max(ordinary) or code < 0 <= min(ordinary) or code < -2 * np.abs(ordinary).max()
        ):
            raise InputError(f"The input {name} has {cell}, which looks like a code for unknown. Empty those cells.")


def _refuse_unknown(variable: Variable, cells: Sequence[str]) -> None:
    """A few odd cells only send their cases to review."""
    filled = list(filter(None, cells))
    if 2 * len(odd := [cell for cell in filled if not variable.understands(cell)]) > len(filled):
        known = listed(list(variable.levels)) if variable.levels else "plain numbers"
        raise InputError(f"The column {variable.name} has {listed(sorted(set(odd))[:3])}. The model knows {known}.")
    if not filled and len(cells) > _MOST_LEVELS:
        raise InputError(
            f"The column {variable.name} is empty, and the model's certificate rests on cases that have it."
        )


def with_values(cohort: Cohort, names: Sequence[str], known: Sequence[Variable] | None = None) -> Cohort:
    """The cohort with those columns in its views. `known` are a trained model's variables."""
    if not names:
        return cohort
    columns = [_cells(cohort, name) for name in names]
    for place, (name, cells) in enumerate(zip(names, columns, strict=True)):
        if known:
            _refuse_unknown(known[place], cells)
        else:
            _refuse_doubtful(name, cells)
    cases = zip(cohort.views, zip(*columns, strict=True), strict=True)
    return replace(cohort, views=[tuple(replace(view, values=values) for view in own) for own, values in cases])
