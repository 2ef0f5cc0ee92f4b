"""What `audit` looks for: bad pictures, copies, and things other than the disease that tell the classes apart."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import ImageStat
from pydantic import Field
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.checked import CheckedCohort, rings_by_digest
from demur.data.cohort import Cohort, Problem
from demur.data.labels import unify
from demur.data.near_copies import NearCopies, near_copies, rings
from demur.data.patients import Numbers, assign_parts, patient_groups
from demur.data.performance import Interval, Record
from demur.data.recipe import Recipe
from demur.io.dicom.header import read_header
from demur.io.images.crops import region
from demur.io.loading import examine
from demur.io.slides import SlideSetupError, expand
from demur.io.tables.patient_ids import is_placeholder
from demur.model.bags import BagReader, commonest_encoder
from demur.progress import track
from demur.report.findings.breakdown import as_numbers, column
from demur.stats.arrays import Bools, Floats
from demur.stats.metrics import Ranking, bootstrap
from demur.workers import parallel_map

_TILES_PER_SLIDE = 4

_SERIAL_NAME = re.compile(r"(dicom-patient|group)-\d{1,7}")
"""Names that demur numbers within one run, so that two cohorts share them by chance."""

SUSPICIOUS_AUROC = 0.7
_FOLDS = 5
_BINS = 8
_MAX_CLASSES = 10


@dataclass(frozen=True)
class Survey:
    """In key order."""

    cases: CheckedCohort
    first_views: list[View | None]
    """Each case's first view or tile, if it has one."""
    colour: NDArray[np.float64]

    @property
    def cohort(self) -> Cohort:
        return self.cases.cohort

    @property
    def digests(self) -> list[list[str]]:
        """Blank pictures are left out: they are all alike, and that says nothing."""
        return [[view.digest for view in check.views if view.usable] for check in self.cases.checks]


def survey(cohort: Cohort, recipe: Recipe) -> Survey:
    tiling, crop = recipe.slides.model_copy(update={"max_tiles": _TILES_PER_SLIDE}), recipe.crop
    colour, encoder = np.full((len(cohort), 3), np.nan), commonest_encoder(cohort)
    first_views: list[View | None] = [None] * len(cohort)

    def look(case: int) -> CaseCheck:
        if encoder:
            return CaseCheck(tuple(BagReader(encoder, None, tiling)(view).check for view in cohort.views[case]))
        try:
            pieces = [piece for view in cohort.views[case] for piece in expand(view, tiling)]
        except SlideSetupError as error:
            pieces = [("unreadable", str(error))]
        checks, colours = [], []
        for piece in pieces:
            if not isinstance(piece, View):
                checks.append(ViewCheck(dict([piece])))
                continue
            check, image = examine(piece, crop, True)
            checks.append(check)
            first_views[case] = first_views[case] or piece
            if image and check.box and check.usable:
                colours.append(ImageStat.Stat(image.crop(region(check.box, crop, image.size))).mean)
                check.rings = rings(image) if piece.tile else check.rings
        if colours:
            colour[case] = np.mean(colours, axis=0)
        return CaseCheck(tuple(checks))

    checks = list(track(parallel_map(look, range(len(cohort))), f"Reading {cohort.name}", len(cohort)))
    cases = CheckedCohort.of(cohort, checks, {}, recipe.seed)
    return Survey(cases, [first_views[row] for row in cases.row], colour[cases.row])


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


def _shared(survey: Survey, other: Survey, links: NearCopies) -> list[Problem]:
    theirs, their_ids = _cases_by_picture(other), other.cohort.cases.id.tolist()
    their_patients = {name: case for case, names in enumerate(_patient_ids(other.cohort)) for name in names}
    same_file, problems = survey.cases.seen_in(other.cases.fingerprints), []
    own = zip(survey.cohort.cases.id, survey.digests, _patient_ids(survey.cohort), same_file, strict=True)
    for case, digests, patients, in_their_files in own:
        twins = [twin for digest in digests for twin in links.get(digest, {})]
        shared = sorted(patients & their_patients.keys())
        how = [
            *(f"is identical to {their_ids[theirs[digest][0]]}" for digest in digests if digest in theirs),
            *(f"is a near duplicate of {their_ids[theirs[twin][0]]}" for twin in twins if twin in theirs),
            *(f"has the patient id of {their_ids[their_patients[name]]}" for name in shared),
        ]
        if in_their_files:
            how.append("is of a cine or a slide that is also")
        if how:
            problems.append(Problem(case, "overlap", f"{case} {how[0]} in {other.cohort.name}."))
    return problems


def _across_splits(survey: Survey, group: Numbers) -> list[Problem]:
    cases = survey.cohort.cases.assign(group=group).query("split != ''")
    leaking = cases[cases.groupby("group").split.transform("nunique") > 1]
    detail = "and its patient or a copy of it is in another split."
    return [Problem(case.id, "split_leak", f"{case.id} is in {case.split}, {detail}") for case in leaking.itertuples()]


def find_copies(survey: Survey, other: Survey | None) -> Copies:
    cases_of, ids, links = _cases_by_picture(survey), survey.cohort.cases.id.tolist(), survey.cases.near_copies
    if other:
        links = near_copies(rings_by_digest([*survey.cases.checks, *other.cases.checks]))
    problems, identical_groups = _identical(survey, cases_of)
    keys, near = [list(check.fingerprints) for check in survey.cases.checks], []
    labels = survey.cohort.cases.label.tolist()
    for case, digests in enumerate(survey.digests):
        twins = [
            (score, twin)
            for digest in digests
            for twin, score in links.get(digest, {}).items()
            if cases_of.get(twin, [case]) != [case]
        ]
        keys[case] += [twin for _, twin in twins]
        if twins:
            score, twin = max(twins)
            closest = next(number for number in cases_of[twin] if number != case)
            near.append((case, closest, score))
            detail = f"{ids[case]} matches {ids[closest]} once aligned (correlation {score:.2f})."
            problems.append(Problem(ids[case], "near_duplicate", detail))
        matched = (number for _, twin in twins for number in cases_of[twin])
        if labels[case] and (unlike := sorted({own for own in matched if labels[own] not in ("", labels[case])})):
            detail = f"{ids[case]} ({labels[case]}) is a near copy of {ids[unlike[0]]} ({labels[unlike[0]]})."
            problems.append(Problem(ids[case], "relabelled_copy", detail))
    group = patient_groups(survey.cohort.keys, keys)
    problems += _across_splits(survey, group) + (_shared(survey, other, links) if other else [])
    return Copies(problems, identical_groups, near, group)


class Shortcut(Record):
    probe: str
    target: str = Field(serialization_alias="class")
    auroc: Interval
    suspicious: bool


def _probes(survey: Survey, kept: Bools) -> Iterator[tuple[str, Floats | list[str]]]:
    checks = [min(survey.cases.checks[case].views, key=lambda view: view.content) for case in np.flatnonzero(kept)]
    if all(view.tiles[0] for view in checks):
        yield "number of tiles", np.log([view.tiles[:1] for view in checks])
    elif not any(view.tiles[0] for view in checks):
        yield "image size", np.log([view.size for view in checks])
        yield "mean colour", survey.colour[kept]
    if survey.cohort.boxed:
        sides = np.log([(view.box.width, view.box.height) for view in checks if view.box])
        yield "box size and shape", np.column_stack([sides, sides[:, 1] - sides[:, 0]])
    extra, site = survey.cohort.extra[kept], survey.cohort.cases.site[kept].tolist()
    if len(set(site)) > 1:
        yield "site", site
    for name in extra:
        cells = column(extra, name, "column")
        numbers = as_numbers(cells)
        if unify(cells) != site:
            yield f"column {name}", cells if numbers is None else numbers[:, None]


def _design(values: Floats | list[str]) -> sparse.csr_array:
    """Categories one-hot; numbers both as they are and in bins, so a relation need not be a straight line."""
    if isinstance(values, list):
        return sparse.csr_array(OneHotEncoder().fit_transform(np.array(values, dtype=object)[:, None]))
    bins = (pd.DataFrame(values).rank(pct=True).fillna(-1) * _BINS).to_numpy().astype(int)
    with warnings.catch_warnings(action="ignore"):  # A column may be wholly empty.
        scaled = np.nan_to_num(StandardScaler().fit_transform(values))
    return sparse.csr_array(sparse.hstack([scaled, OneHotEncoder().fit_transform(bins)]))


def _out_of_fold(design: sparse.csr_array, label: Bools, fold: Numbers) -> Floats:
    """Balanced weights keep each fold's prevalence out of its scores, which would bias the pooled AUROC."""
    score = np.zeros(len(label))
    for number in np.unique(fold):
        train, test = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        if 0 < label[train].sum() < len(train):
            model = LogisticRegression(max_iter=1000, class_weight="balanced").fit(design[train], label[train])
            score[test] = model.decision_function(design[test]).round(3)
    return score


def shortcuts(survey: Survey, kept: Bools, group: Numbers, positive: Sequence[str], seed: int) -> list[Shortcut]:
    """Each probe's cross-validated AUROC. With no positive class, it is that of the class it picks out best."""
    labels, group = survey.cohort.cases.label[kept], group[kept]
    common = sorted(labels.value_counts().index[:_MAX_CLASSES])
    if len(common) < 2:
        return []
    targets = {", ".join(positive): positive} if positive else {name: [name] for name in common[len(common) == 2 :]}
    fold, found = assign_parts(pd.factorize(labels)[0], group, [1 / _FOLDS] * _FOLDS, seed), []
    for probe, values in _probes(survey, kept):
        design, results = _design(values), []
        for target, names in targets.items():
            label = labels.isin(names).to_numpy()
            ranking = Ranking.of(label, _out_of_fold(design, label, fold))
            results.append((bootstrap(ranking.areas, group, count=500)[0], target))
        auroc, target = max(results)
        suspicious = auroc.value >= SUSPICIOUS_AUROC and auroc.low > 0.5
        found.append(Shortcut(probe=probe, target=target, auroc=Interval.of_estimate(auroc), suspicious=suspicious))
    return found
