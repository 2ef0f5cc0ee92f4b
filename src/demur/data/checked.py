"""A cohort whose files have been looked at: what training, testing and monitoring all work on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from demur.data.case import CaseCheck
from demur.data.cohort import Cohort, Problem
from demur.data.patients import Marks, Patients, key_order, patient_groups
from demur.data.splits import Numbers


@dataclass(frozen=True)
class CheckedCohort:
    """Cases in key order, so that nothing worked out from them depends on the order of the input."""

    cohort: Cohort
    row: Numbers
    """Each case's place in the cohort as it was read."""
    checks: list[CaseCheck]
    patients: Patients
    outcome: Mapping[str, bool]
    """Whether each class is positive."""
    left_out: list[Problem] = field(default_factory=list)

    @classmethod
    def of(cls, cohort: Cohort, checks: Sequence[CaseCheck], outcome: Mapping[str, bool], seed: int) -> "CheckedCohort":
        order = key_order(cohort.keys, [check.content for check in checks], cohort.cases.label.tolist(), seed)
        cohort, checks = cohort.take(order), [checks[row] for row in order]
        group = patient_groups(cohort.keys, (check.fingerprints for check in checks))
        return cls(cohort, order, checks, Patients.of(group, cohort.unnamed), outcome)

    def __len__(self) -> int:
        return len(self.row)

    def take(self, cases: Any) -> "CheckedCohort":
        kept = np.arange(len(self))[cases]
        checks = [self.checks[case] for case in kept]
        return replace(
            self, cohort=self.cohort.take(kept), row=self.row[kept], checks=checks, patients=self.patients[kept]
        )

    def without(self, dropped: Marks, problem: str, detail: str) -> "CheckedCohort":
        """The other cases, with these added to those left out."""
        listed = [Problem(case, problem, detail) for case in sorted(self.cohort.cases.id[dropped])]
        return replace(self.take(~dropped), left_out=self.left_out + listed)

    @property
    def input_order(self) -> Numbers:
        """Puts the cases back as the user listed them, for writing."""
        return np.argsort(self.row)

    @property
    def group(self) -> Numbers:
        return self.patients.group

    @property
    def classes(self) -> list[str]:
        return list(self.outcome)

    @property
    def positive(self) -> list[str]:
        return [name for name, is_positive in self.outcome.items() if is_positive]

    @property
    def positive_indices(self) -> list[int]:
        return [self.classes.index(name) for name in self.positive]

    @property
    def class_index(self) -> Numbers:
        """Each case's place in `classes`."""
        places = {name: index for index, name in enumerate(self.classes)}
        return np.array([places[name] for name in self.cohort.cases.label], dtype=int)

    @property
    def label(self) -> Marks:
        return np.asarray(self.cohort.cases.label.isin(self.positive), dtype=bool)

    @property
    def fingerprints(self) -> list[str]:
        return sorted({own for check in self.checks for own in check.fingerprints})

    def seen_in(self, fingerprints: Iterable[str]) -> Marks:
        """Which cases show a picture, a cine or a slide that is among `fingerprints`."""
        known = set(fingerprints)
        return np.array([not known.isdisjoint(check.fingerprints) for check in self.checks], dtype=bool)

    @property
    def at_two_sites(self) -> int:
        """How many cases share a patient or an image with a case of another site."""
        return int((self.cohort.cases.site.groupby(self.group).transform("nunique") > 1).sum())

    def same_patient_as(self, cases: Marks) -> Marks:
        return np.isin(self.group, self.group[cases])
