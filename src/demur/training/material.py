"""The labelled cases that a study may use, checked and grouped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.cohorts.cohort import Cohort, Problem
from demur.cohorts.labels import class_names, listed, positive_classes
from demur.cohorts.problems import MIDDLE_FRAME, file_problems, label_conflicts, missing_labels, refuse, summarise
from demur.cohorts.splits import patient_groups
from demur.errors import InputError
from demur.images.loading import UNUSABLE
from demur.progress import Notices
from demur.schema.recipe import Recipe
from demur.stats.arrays import Bools, Ints
from demur.training.cache import Cache
from demur.training.prepare import Prepared, prepare


@dataclass(frozen=True)
class Material:
    """`kind` is each case's place in `classes`. A `group` is a patient, joined by any identical images."""

    prepared: Prepared
    classes: list[str]
    positive: list[str]
    kind: Ints
    group: Ints
    left_out: list[Problem]

    def __len__(self) -> int:
        return len(self.kind)

    def take(self, cases: Any) -> "Material":
        return replace(self, prepared=self.prepared.take(cases), kind=self.kind[cases], group=self.group[cases])

    @property
    def cohort(self) -> Cohort:
        return self.prepared.cohort

    @property
    def positive_kinds(self) -> list[int]:
        return [self.classes.index(name) for name in self.positive]

    @property
    def label(self) -> Bools:
        return np.isin(self.kind, self.positive_kinds)

    @property
    def outcome(self) -> dict[str, bool]:
        return {name: name in self.positive for name in self.classes}


def usable_cases(
    cohort: Cohort, recipe: Recipe, cache: Cache, skip_bad: bool, notices: Notices
) -> tuple[Prepared, list[Problem]]:
    """Run the cheap checks. Bad cases stop everything, or with `skip_bad` are left out and returned."""
    prepared = prepare(cohort, recipe.crops, recipe.slides, cache)
    found = file_problems(cohort, prepared.facts)
    bad = [problem for problem in found if problem.problem in UNUSABLE] + missing_labels(cohort)
    if not skip_bad:
        refuse(bad)
    elif bad:
        notices.add(f"{len({problem.id for problem in bad})} bad cases are left out, and listed in the report.")
    prepared = prepared.take(~cohort.cases.id.isin({problem.id for problem in bad}).to_numpy())
    minor = [problem for problem in found if problem.problem not in UNUSABLE]
    notices.add(*summarise(minor + label_conflicts(prepared.cohort, prepared.facts)))
    if any(view.middle_frame for views in prepared.facts for view in views):
        notices.add(MIDDLE_FRAME)
    return prepared, bad


def _classes(cohort: Cohort, named: Sequence[str]) -> tuple[list[str], list[str]]:
    classes = class_names(cohort.cases.label)
    if len(classes) < 2:
        found = f"only {listed(classes)}" if classes else "no labels"
        columns = f" Its other columns are {listed(list(cohort.extra))}; use --column label=NAME." * bool(
            len(cohort.extra.columns)
        )
        raise InputError(
            f"Training needs at least two classes, and {cohort.name} has {found}.{columns * (not classes)}"
        )
    positive = positive_classes(classes, named)
    if len(positive) == len(classes):
        raise InputError("--positive names every class, which leaves no negatives to train on.")
    return classes, positive


def grouped(prepared: Prepared, classes: list[str], positive: list[str], left_out: list[Problem]) -> Material:
    cases = prepared.cohort.cases
    kind = cases.label.map({name: number for number, name in enumerate(classes)}).to_numpy(dtype=int)
    return Material(
        prepared, classes, positive, kind, patient_groups(cases.patient.tolist(), prepared.digests), left_out
    )


def gather(
    cohort: Cohort, recipe: Recipe, positive: Sequence[str], cache: Cache, skip_bad: bool, notices: Notices
) -> Material:
    if not any(view.fault for views in cohort.views for view in views):
        _classes(cohort, positive)  # Before the slow part, so that a missing --positive is told at once.
    prepared, left_out = usable_cases(cohort, recipe, cache, skip_bad, notices)
    cases = prepared.cohort.cases
    classes, positives = _classes(prepared.cohort, positive)
    if 0 < prepared.cohort.boxed < len(cases):
        notices.add(f"{len(cases) - prepared.cohort.boxed} cases have no box, so their whole image is used.")
    if unnamed := int((cases.patient == "").sum()):
        notices.add(
            f"{unnamed} cases of {cohort.name} name no patient, so each counts as its own, apart from identical "
            "images. If some "
            "share a patient, the results are too good: add a patient column, or map one with --column patient=NAME."
        )
    return grouped(prepared, classes, positives, left_out)


def set_test_split_aside(material: Material, name: str, notices: Notices) -> tuple[Material, Material | None]:
    """Development cases, and the user's own test split if there is one. The test split stays whole."""
    cases = material.cohort.cases
    is_test = (cases.split.str.casefold() == name.casefold()).to_numpy(dtype=bool) & bool(name)
    if is_test.all() or not is_test.any():
        if len(splits := sorted(set(cases.split) - {""})) > 1:
            notices.add(f"The splits {listed(splits)} are all used. --set test_split=NAME holds one out as a test.")
        return material, None
    shared = ~is_test & np.isin(material.group, material.group[is_test])
    leaks = [
        Problem(case, "in_test_split", f"{case} shares a patient or an image with the test split.")
        for case in cases.id[shared]
    ]
    notices.add(f"The {is_test.sum()} cases of the split {name!r} are held out, to test the final model.")
    if leaks:
        notices.add(f"{len(leaks)} other cases share a patient or an image with them, and are left out of training.")
    return replace(material.take(~is_test & ~shared), left_out=material.left_out + leaks), material.take(is_test)
