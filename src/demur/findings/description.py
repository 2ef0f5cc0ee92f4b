"""Which cases a result rests on."""

from collections.abc import Sequence

import pandas as pd
from pydantic import Field

from demur.cohorts.checked import CheckedCohort
from demur.cohorts.cohort import Problem
from demur.cohorts.identity import Patients
from demur.schema.findings import Record


class ClassCount(Record):
    name: str = Field(serialization_alias="class")
    cases: int
    patients: int


class Description(Record):
    cohort: str
    classes: list[ClassCount]
    positive: list[str]
    left_out: list[Problem]


def class_table(names: Sequence[str], patients: Patients) -> list[ClassCount]:
    """Cases and patients of each class. `names` has each case's class."""
    known = pd.Series(patients.group).mask(patients.unattributed)
    by_class = known.groupby(pd.Series(names, dtype=object))
    return [ClassCount(name=name, cases=len(own), patients=own.nunique()) for name, own in by_class]


def describe(cases: CheckedCohort) -> Description:
    classes = class_table(cases.cohort.cases.label.tolist(), cases.patients)
    return Description(cohort=cases.cohort.name, classes=classes, positive=cases.positive, left_out=cases.left_out)
