"""Copies within a cohort, and copies shared with another."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from demur.data.cohort import Cohort, Problem
from demur.data.patients import Numbers, patient_groups
from demur.io.dicom.header import read_header
from demur.io.images.near_copies import near_duplicates
from demur.io.tables.patient_ids import is_placeholder
from demur.studies.audit.survey import Survey

_SERIAL_NAME = re.compile(r"(dicom-patient|group)-\d{1,7}")
"""Names that demur numbers within one run, so that two cohorts share them by chance."""


@dataclass(frozen=True)
class Copies:
    """`group` joins cases by patient, identical picture and near duplicate. `near` has pairs of cases."""

    problems: list[Problem]
    identical_groups: int
    near: list[tuple[int, int, float]]
    group: Numbers


def _cases_by_picture(survey: Survey) -> dict[str, list[int]]:
    found = defaultdict(list)
    for case, digests in enumerate(survey.digests):
        for digest in dict.fromkeys(digests):
            found[digest].append(case)
    return found


def _identical(survey: Survey, cases_of: dict[str, list[int]]) -> tuple[list[Problem], int]:
    """Several boxes on one file are not copies."""
    ids, problems, groups = survey.cohort.cases.id.tolist(), [], 0
    for cases in cases_of.values():
        shown = {(view.path, view.frame) for case in cases for view in survey.cohort.views[case][:1]}
        boxes = {survey.cohort.views[case][0].box for case in cases}
        if len(cases) > 1 and (len(shown) > 1 or len(boxes) < len(cases)):
            groups += 1
            members = sorted(ids[case] for case in cases)
            detail = f"Identical group {groups}: {', '.join(members if len(members) <= 8 else [*members[:8], '...'])}."
            problems += [Problem(ids[case], "exact_duplicate", detail) for case in cases]
    return problems, groups


def _patient_ids(cohort: Cohort) -> list[set[str]]:
    """Every id that a case's patient goes by: in its table, in a table that it was audited from, and in DICOM."""
    earlier = cohort.extra.get("source_patient", [""] * len(cohort))
    found = []
    for named, before, views in zip(cohort.cases.patient, earlier, cohort.views, strict=True):
        given = {name for name in (named, before) if not _SERIAL_NAME.fullmatch(name)}
        headers = [read_header(view.path) for view in views]
        given |= {own for header in headers for own in (header.patient, header.study)}
        found.append({name.casefold() for name in given if name and not is_placeholder(name)})
    return found


def _shared(survey: Survey, other: Survey, links: dict[str, dict[str, float]]) -> list[Problem]:
    theirs, their_ids = _cases_by_picture(other), other.cohort.cases.id.tolist()
    their_patients = {name: case for case, names in enumerate(_patient_ids(other.cohort)) for name in names}
    same_file, problems = survey.cases.seen_in(other.cases.fingerprints), []
    own = zip(survey.cohort.cases.id, survey.digests, _patient_ids(survey.cohort), same_file, strict=True)
    for case, digests, patients, in_their_files in own:
        twins = [twin for digest in digests for twin in links[digest]]
        how = [
            *(f"is identical to {their_ids[theirs[digest][0]]}" for digest in digests if digest in theirs),
            *(f"is a near duplicate of {their_ids[theirs[twin][0]]}" for twin in twins if twin in theirs),
            *(
                f"has the patient id of {their_ids[their_patients[name]]}"
                for name in sorted(patients & their_patients.keys())
            ),
        ]
        if in_their_files:
            how.append("is of a cine or a slide that is also")
        if how:
            problems.append(Problem(case, "overlap", f"{case} {how[0]} in {other.cohort.name}."))
    return problems


def _across_splits(survey: Survey, group: Numbers) -> list[Problem]:
    cases = survey.cohort.cases.assign(group=group).query("split != ''")
    leaking = cases[cases.groupby("group").split.transform("nunique") > 1]
    return [
        Problem(
            case.id, "split_leak", f"{case.id} is in {case.split}, and its patient or a copy of it is in another split."
        )
        for case in leaking.itertuples()
    ]


def find_copies(survey: Survey, other: Survey | None) -> Copies:
    pictures = survey.pictures | (other.pictures if other else {})
    names, cases_of, ids = list(pictures), _cases_by_picture(survey), survey.cohort.cases.id.tolist()
    links: dict[str, dict[str, float]] = defaultdict(dict)
    for one, two, correlation in near_duplicates(np.array(list(pictures.values()))):
        links[names[one]][names[two]] = links[names[two]][names[one]] = correlation
    problems, identical_groups = _identical(survey, cases_of)
    keys, near = [list(check.fingerprints) for check in survey.cases.checks], []
    for case, digests in enumerate(survey.digests):
        twins = [
            (score, twin)
            for digest in digests
            for twin, score in links[digest].items()
            if cases_of.get(twin, [case]) != [case]
        ]
        keys[case] += [twin for _, twin in twins]
        if twins:
            score, twin = max(twins)
            closest = next(number for number in cases_of[twin] if number != case)
            near.append((case, closest, score))
            problems.append(
                Problem(
                    ids[case],
                    "near_duplicate",
                    f"{ids[case]} matches {ids[closest]} once aligned (correlation {score:.2f}).",
                )
            )
    group = patient_groups(survey.cohort.keys, keys)
    problems += _across_splits(survey, group) + (_shared(survey, other, links) if other else [])
    return Copies(problems, identical_groups, near, group)
