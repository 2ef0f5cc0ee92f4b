"""A cohort whose files have been decoded and checked: what is wrong with it, and the cases that training may use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from demur.data.case import UNUSABLE, CaseCheck
from demur.data.cohort import Cohort, Problem
from demur.data.labels import amount, class_names, listed, positive_classes
from demur.data.near_copies import NearCopies, Rings, near_copies
from demur.data.patients import Marks, Numbers, Patients, find_patients, key_order
from demur.errors import InputError, option
from demur.progress import Notices

MIDDLE_FRAME = "Some files have several frames, and the middle one was used. A frame column picks another."
_SAME_BOX = 0.5
_SHOWN = 8
_FOR_DEVELOPMENT = re.compile(r"(train|val|dev|tun|cal)[a-z+_ -]*\d*|(fold|cv)?[ _-]?\d+", re.IGNORECASE)

PLANNED_ID = re.compile(r"((?:chosen|random)-[0-9a-f]{8})-(\d+)")
_PLANNED = re.compile(r"(chosen|random)-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)
_CHOSEN = re.compile(r"chosen-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)


def _elsewhere() -> str:
    return f"If the images are elsewhere, name their folder with {option('image_dir', 'DIR')}."


def refuse(problems: Sequence[Problem], instead: str = "go on without them") -> None:
    """Stop with the first few problems, if there are any."""
    if not problems:
        return
    count = len({problem.id for problem in problems})
    lines = [f"  {problem.detail}" for problem in problems[:_SHOWN]] + ["  ..."] * (len(problems) > _SHOWN)
    opening = f"{count} {'case' if count == 1 else 'cases'} can't be used:"
    if 2 * sum(problem.problem == "missing_file" for problem in problems) > max(len(problems), _SHOWN):
        lines.append(_elsewhere())
    raise InputError("\n".join([opening, *lines, f"Fix them, or add {option('skip_bad', True)} to {instead}."]))


def nothing_usable(name: str, problems: Sequence[Problem]) -> InputError:
    lines = [f"  {problem.detail}" for problem in problems[:_SHOWN]]
    if any(problem.problem == "missing_file" for problem in problems):
        lines.append(_elsewhere())
    return InputError("\n".join([f"No case could be read from {name}:", *lines]))


def summarise(problems: Iterable[Problem]) -> list[str]:
    """One sentence for each kind of problem."""
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.problem].append(problem)
    return [
        f"{kind.replace('_', ' ').capitalize()}, in {len(found)} {'case:' if len(found) == 1 else 'cases, such as:'} "
        f"{found[0].detail}"
        for kind, found in by_kind.items()
    ]


def missing_labels(cohort: Cohort) -> list[Problem]:
    unlabelled = cohort.cases[cohort.cases.label == ""]
    faulty = {row for row in unlabelled.index if any(view.fault for view in cohort.views[row])}
    return [
        Problem(case.id, "missing_label", f"{case.image or case.id} has no label.")
        for case in unlabelled.itertuples()
        if case.Index not in faulty
    ]


def file_problems(ids: Iterable[str], checks: Iterable[CaseCheck]) -> list[Problem]:
    return [Problem(name, *problem) for name, check in zip(ids, checks, strict=True) for problem in check.problems]


def label_conflicts(cohort: Cohort, checks: Sequence[CaseCheck]) -> list[Problem]:
    """Cases with different labels on overlapping boxes of one picture. Other boxes may be other lesions."""
    ids, labels, by_image = cohort.cases.id.tolist(), cohort.cases.label.tolist(), defaultdict(list)
    for case, check in enumerate(checks):
        for view in check.views:
            if view.usable and view.digest and view.box and labels[case]:
                by_image[view.digest].append((case, view.box))
    found: dict[int, Problem] = {}
    for copies in (copies for copies in by_image.values() if len({labels[case] for case, _ in copies}) > 1):
        for (one, box), (other, other_box) in combinations(copies, 2):
            if labels[one] != labels[other] and box.overlap(other_box) >= _SAME_BOX:
                detail = f"{ids[one]} ({labels[one]}) and {ids[other]} ({labels[other]}) are one box on one picture."
                found |= {case: Problem(ids[case], "conflicting_labels", detail) for case in (one, other)}
    return list(found.values())


def planned_id(plan: str, place: int) -> str:
    """The mark is in the id, as that is the one column that every table of predictions keeps."""
    return f"{plan}-{place + 1:04}"


def _marks(ids: Iterable[str], extra: pd.DataFrame) -> list[str]:
    return [*ids, *(cell for name in extra if name.casefold().endswith("plan") for cell in extra[name])]


def plan_of(case: str, extra: Mapping[str, str]) -> str:
    """The name of the plan that drew a case, if one did."""
    marks = [case, *(cell for name, cell in extra.items() if name.casefold().endswith("plan"))]
    return next((mark[:15].casefold() for mark in marks if _PLANNED.fullmatch(mark)), "")


def drawn_by_a_plan(ids: Iterable[str], extra: pd.DataFrame) -> bool:
    """Also by one that drew a plain random sample."""
    return any(map(_PLANNED.fullmatch, _marks(ids, extra)))


def refuse_chosen(ids: Iterable[str], extra: pd.DataFrame) -> None:
    if first := next(filter(_CHOSEN.fullmatch, _marks(ids, extra)), None):
        raise InputError(
            f"Cases such as {first} were chosen by demur plan for their scores, so they are no fair sample, and "
            f"every figure and bound from them would be biased. Use them in adapt, with {option('plan', 'plan.json')}."
        )


def rings_by_digest(checks: Iterable[CaseCheck]) -> dict[str, Rings]:
    """The fine detail of each distinct usable picture."""
    return {view.digest: view.rings for own in checks for view in own.views if view.usable and view.rings is not None}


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
    near_copies: NearCopies = field(default_factory=dict)

    @classmethod
    def of(cls, cohort: Cohort, checks: Sequence[CaseCheck], outcome: Mapping[str, bool], seed: int) -> "CheckedCohort":
        order = key_order(cohort.keys, [check.content for check in checks], cohort.cases.label.tolist(), seed)
        cohort, checks = cohort.take(order), [checks[row] for row in order]
        copies = near_copies(rings_by_digest(checks))
        patients = find_patients(cohort.keys, [check.fingerprints for check in checks], copies, cohort.unnamed)
        return cls(cohort, order, checks, patients, outcome, near_copies=copies)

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
    def unlabelled(self) -> Marks:
        return np.asarray(self.cohort.cases.label == "", dtype=bool)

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


def usable_cases(
    cohort: Cohort, checks: Sequence[CaseCheck], seed: int, skip_bad: bool, notices: Notices
) -> CheckedCohort:
    """The usable, labelled cases, with no outcomes yet. A bad case is an error, or with `skip_bad` is left out."""
    found = file_problems(cohort.cases.id, checks)
    bad = [problem for problem in found if problem.problem in UNUSABLE] + missing_labels(cohort)
    bad += label_conflicts(cohort, checks)
    bad_ids = {problem.id for problem in bad}
    if len(bad_ids) == len(cohort) and cohort.cases.label.any():
        raise nothing_usable(cohort.name, bad)
    if not skip_bad:
        refuse(bad)
    elif bad:
        notices.add(f"Left out, and listed in the report: {amount(len(bad_ids), 'bad case')}.")
    everything = CheckedCohort.of(cohort, checks, {}, seed)
    checked = replace(everything.take(~everything.cohort.cases.id.isin(bad_ids).to_numpy()), left_out=bad)
    minor = [problem for problem in found if problem.problem not in UNUSABLE]
    notices.add(*summarise(minor))
    if any(check.middle_frame for check in checked.checks):
        notices.add(MIDDLE_FRAME)
    return checked


def training_outcome(cohort: Cohort, named: Sequence[str]) -> dict[str, bool]:
    """Whether each class is positive. There must be some of each."""
    classes = class_names(cohort.cases.label)
    if len(classes) < 2:
        message = f"Training needs at least two classes, and {cohort.name} has "
        if classes:
            raise InputError(f"{message}only {listed(classes)}.")
        others, named = list(cohort.extra), option("columns", {"label": "NAME"})
        hint = f" Its other columns are {listed(others)}; use {named}." if others else ""
        raise InputError(f"{message}no labels.{hint}")
    positive = positive_classes(classes, named)
    if len(positive) == len(classes):
        raise InputError(f"{option('positive')} names every class, which leaves no negatives to train on.")
    return {name: name in positive for name in classes}


def check_classes_early(cohort: Cohort, positive: Sequence[str]) -> None:
    """Raise `training_outcome`'s errors before any image is decoded, unless a faulty row may hide a class."""
    if not any(view.fault for views in cohort.views for view in views):
        training_outcome(cohort, positive)


def training_cases(
    cohort: Cohort, checks: Sequence[CaseCheck], positive: Sequence[str], seed: int, skip_bad: bool, notices: Notices
) -> CheckedCohort:
    checked = usable_cases(cohort, checks, seed, skip_bad, notices)
    checked = replace(checked, outcome=training_outcome(checked.cohort, positive))
    notices.add(*checked.patients.caveats(checked.cohort.keys))
    return checked


def set_test_split_aside(
    checked: CheckedCohort, name: str, notices: Notices
) -> tuple[CheckedCohort, CheckedCohort | None]:
    """Development cases, and the user's own test split if there is one. The test split stays whole."""
    splits = checked.cohort.cases.split
    is_test = np.asarray(splits.str.casefold() == name.casefold(), dtype=bool) & bool(name)
    names = sorted(set(splits[~is_test]) - {""})
    if name and splits.nunique() > 1 and (odd := [own for own in names if not _FOR_DEVELOPMENT.fullmatch(own)]):
        raise InputError(
            f"Is the split {odd[0]!r} meant as a test? If so, add {option('overrides', {'test_split': odd[0]})}. To "
            f"train on every split, add {option('columns', {'split': 'none'})}."
        )
    if is_test.all() or not is_test.any():
        if len(names) > 1:
            notices.add(f"The splits {listed(names)} are all used in cross-validation.")
        return checked, None
    leaks = checked.same_patient_as(is_test)[~is_test]
    notices.add(f"The {is_test.sum()} cases of the split {name!r} are held out, to test the final model.")
    if leaks.any():
        notices.add(f"{leaks.sum()} other cases share a patient or an image with them, and are left out of training.")
    detail = "It shares a patient or an image with the test split."
    return checked.take(~is_test).without(leaks, "in_test_split", detail), checked.take(is_test)
