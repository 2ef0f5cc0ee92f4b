"""A paper's first table: who the cases are, by site and outcome."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from demur.data.labels import unify
from demur.data.performance import Record
from demur.report.findings.cases import Triaged
from demur.report.findings.columns import as_numbers, column
from demur.report.text import NONE, share
from demur.stats.arrays import Bools, Floats, Words

_MOST_LEVELS = 12
_MOST_NUMERIC_LEVELS = 6
_LARGEST_MEASUREMENT = 10_000
_IDENTIFIES = re.compile(
    r"(?<![a-z])(u?id|mrn|name|surname|accession|date|dob|birth|file|path|phone|address|zip)(?![a-z])|(?-i:[a-z]ID)$",
    re.IGNORECASE,
)


class Stratum(Record):
    site: str
    outcome: str


class Characteristics(Record):
    """Each row is a characteristic, then a cell for each stratum. `not_shown` are columns of ids or free text."""

    strata: list[Stratum]
    rows: list[list[str]]
    not_shown: list[str]


_Line = tuple[str, Callable[[Bools], str]]


def _quartiles(title: str, values: Floats) -> _Line:
    def cell(chosen: Bools) -> str:
        known = values[chosen & np.isfinite(values)]
        return "{:.4g} ({:.4g} to {:.4g})".format(*np.quantile(known, [0.5, 0.25, 0.75])) if len(known) else NONE

    return f"{title}, median (quartiles)", cell


def _count(title: str, marks: Bools) -> _Line:
    def cell(chosen: Bools) -> str:
        return f"{np.sum(marks & chosen)} ({share(float(marks[chosen].mean()), 0)})" if chosen.any() else NONE

    return title, cell


def _lines_of(name: str, cells: list[str]) -> list[_Line]:
    """None for a column that could name a patient."""
    values, numbers, levels = np.array(cells, dtype=object), as_numbers(cells), sorted(set(cells) - {""})
    if not levels or _IDENTIFIES.search(name):
        return []
    if numbers is not None and len(levels) > _MOST_NUMERIC_LEVELS:
        is_an_id = np.nanmin(numbers) > _LARGEST_MEASUREMENT and not np.nansum(numbers % 1)
        lines = [] if is_an_id else [_quartiles(name, numbers)]
    elif len(levels) <= min(_MOST_LEVELS, np.sum(values != "") / 2):
        lines = [_count(f"{name}: {level}", values == level) for level in levels]
    else:
        lines = []
    return [*lines, _count(f"{name}: missing", values == "")] if lines and "" in cells else lines


def _strata(label: Bools, site: Words) -> Iterator[tuple[Stratum, Bools]]:
    names = sorted(set(site) - {""})
    places = {name: site == name for name in names if len(names) > 1}
    for name, there in (*places.items(), ("All", np.full(len(label), True))):
        yield Stratum(site=name, outcome="negative"), there & ~label
        yield Stratum(site=name, outcome="positive"), there & label


def characteristics(cases: Triaged, site: Words, extra: pd.DataFrame, box_sides: Floats | None) -> Characteristics:
    """`box_sides` has the longer side of each case's box."""
    lines: list[_Line] = [
        ("Cases", lambda chosen: str(chosen.sum())),
        ("Patients, known or assumed", lambda chosen: str(len(np.unique(cases.patient[chosen & cases.attributed])))),
    ]
    if box_sides is not None and np.isfinite(box_sides).any():
        lines.append(_quartiles("Longer side of the box in pixels", box_sides))
    by_column = {name: _lines_of(name, unify(column(extra[[name]], name, "column"))) for name in extra}
    lines += [line for own in by_column.values() for line in own]
    strata = list(_strata(cases.label, site))
    return Characteristics(
        strata=[stratum for stratum, _ in strata],
        rows=[[title, *(cell(chosen) for _, chosen in strata)] for title, cell in lines],
        not_shown=[name for name, own in by_column.items() if not own],
    )
