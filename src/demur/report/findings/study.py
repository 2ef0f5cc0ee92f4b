"""Which cases a result rests on: their classes, sources and characteristics, and where their labels came from."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from pydantic import Field

from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort, Problem
from demur.data.labels import unify
from demur.data.patients import Patients
from demur.data.performance import Record
from demur.data.policy import NOT_RECORDED, label_source
from demur.io.sites import FEW_SITES
from demur.io.tables.table import key
from demur.model.card import Source
from demur.report.findings.breakdown import Breakdown, as_numbers, column
from demur.report.findings.performance import Triaged
from demur.report.findings.sites import Sites
from demur.report.text import NONE, share
from demur.stats.arrays import Bools, Floats, Words

_MOST_LEVELS = 12
_MOST_NUMERIC_LEVELS = 6
_LARGEST_MEASUREMENT = 10_000
_IDENTIFIES = re.compile(
    r"(?<![a-z])(u?id|mrn|name|surname|accession|date|dob|birth|file|path|phone|address|zip)(?![a-z])|(?-i:[a-z]ID)$",
    re.IGNORECASE,
)


_Line = tuple[str, Callable[[Bools], str]]


class ClassCount(Record):
    name: str = Field(serialization_alias="class")
    cases: int
    patients: int


def sources(name: str, site: pd.Series, identified: Bools, descriptions: Mapping[str, str]) -> list[Source]:
    """`site` has each case's, and is empty where the cohort has none."""
    by_site = pd.Series(~identified).groupby(site.replace("", name).to_numpy())
    return [
        Source(name=own, description=descriptions.get(own, ""), cases=len(unnamed), without_patient=int(unnamed.sum()))
        for own, unnamed in by_site
    ]


class CohortDescription(Record):
    cohort: str
    classes: list[ClassCount]
    positive: list[str]
    left_out: list[Problem]
    sources: list[Source]
    """The sites, or else the cohort as a whole."""
    descriptions: dict[str, str]

    @property
    def without_patient(self) -> int:
        return sum(source.without_patient for source in self.sources)


def class_table(names: Sequence[str], patients: Patients) -> list[ClassCount]:
    """Cases and patients of each class. `names` has each case's class."""
    known = pd.Series(patients.group).mask(patients.unattributed)
    by_class = known.groupby(pd.Series(names, dtype=object))
    return [ClassCount(name=name, cases=len(own), patients=own.nunique()) for name, own in by_class]


def sources_of(cohort: Cohort) -> list[Source]:
    return sources(cohort.name, cohort.cases.site, cohort.identified, cohort.descriptions)


def label_sources(extra: pd.DataFrame) -> list[str]:
    """The distinct values of the column `label_source`, for `Policy.label_sources`. Empty if there are none.

    `extra` has a cohort's other columns, for the cases whose labels set the thresholds.
    """
    cells = {str(cell) for header in extra if key(header) == key("label_source") for cell in extra[header]}
    found = {label_source(cell) or NOT_RECORDED for cell in cells}
    return [] if found == {NOT_RECORDED} else sorted(found)


def describe(cases: CheckedCohort) -> CohortDescription:
    classes = class_table(cases.cohort.cases.label.tolist(), cases.patients)
    return CohortDescription(
        cohort=cases.cohort.name,
        classes=classes,
        positive=cases.positive,
        left_out=cases.left_out,
        sources=sources_of(cases.cohort),
        descriptions=dict(cases.cohort.descriptions),
    )


class Stratum(Record):
    site: str
    outcome: str


class Characteristics(Record):
    """Each row is a characteristic, then a cell for each stratum. `not_shown` are columns of ids or free text."""

    strata: list[Stratum]
    rows: list[list[str]]
    not_shown: list[str]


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
    places = {name: site == name for name in names if 1 < len(names) <= FEW_SITES}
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


class Study(Breakdown, CohortDescription):
    """What every command that has labels says of its cohort."""

    sites: Sites | None
    characteristics: Characteristics
