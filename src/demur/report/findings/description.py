"""Which cases a result rests on."""

from collections.abc import Mapping, Sequence

import pandas as pd
from pydantic import Field

from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort, Problem
from demur.data.patients import Patients
from demur.data.performance import Record
from demur.model.card import Source
from demur.stats.arrays import Bools


class ClassCount(Record):
    name: str = Field(serialization_alias="class")
    cases: int
    patients: int


class Description(Record):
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


def sources(name: str, site: pd.Series, identified: Bools, descriptions: Mapping[str, str]) -> list[Source]:
    """`site` has each case's, and is empty where the cohort has none."""
    by_site = pd.Series(~identified).groupby(site.replace("", name).to_numpy())
    return [
        Source(name=own, description=descriptions.get(own, ""), cases=len(unnamed), without_patient=int(unnamed.sum()))
        for own, unnamed in by_site
    ]


def sources_of(cohort: Cohort) -> list[Source]:
    return sources(cohort.name, cohort.cases.site, cohort.identified, cohort.descriptions)


def describe(cases: CheckedCohort) -> Description:
    classes = class_table(cases.cohort.cases.label.tolist(), cases.patients)
    return Description(
        cohort=cases.cohort.name,
        classes=classes,
        positive=cases.positive,
        left_out=cases.left_out,
        sources=sources_of(cases.cohort),
        descriptions=dict(cases.cohort.descriptions),
    )
