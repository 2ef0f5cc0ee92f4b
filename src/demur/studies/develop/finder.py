"""The part of `train` that learns to find lesions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.boxes import GOOD_OVERLAP, Box
from demur.data.case import UNUSABLE
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.problems import file_problems, refuse
from demur.errors import InputError
from demur.io.images.crops import outlined
from demur.io.loading import picture
from demur.io.reading import CohortSource, Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.io.slides import is_slide
from demur.io.tables.cells import write_csv
from demur.model.decisions import Decisions
from demur.model.extraction import Extractor
from demur.model.found import given_placements
from demur.model.table import table_in_input_order
from demur.progress import Notices
from demur.report.findings.cases import Triaged
from demur.report.findings.performance import performance
from demur.report.findings.sites import across_sites, site_result
from demur.report.findings.targets import Trial, thresholds
from demur.studies.develop.found_boxes import FoundBoxes, Pictures, empty_frames, localisation, overlaps
from demur.studies.output import with_cohort_columns
from demur.training.crop_table import CropTable, crop_cohort
from demur.training.crossval import Fitted, OutOfFold
from demur.training.finder import FinderTrainer, FoundStudy, FrameSet
from demur.training.freeze import FrozenFinder, freeze_finder
from demur.training.members import Trainer
from demur.training.trunks import StoredTrunk

FOUND_PREDICTIONS, FOUND_SITE_PREDICTIONS = "found_predictions.csv", "found_site_predictions.csv"
_FEWEST_BOXES = 20
_GALLERY, _GALLERY_SIDE = 12, 224


def read_empty_frames(source: CohortSource | None, find_lesions: bool, notices: Notices) -> Cohort | None:
    """Their labels and any masks, which must be empty, play no part."""
    if source is None:
        return None
    if not find_lesions:
        raise InputError("--no-lesion teaches the finder, so it needs --set find_lesions=true.")
    cohort = read_cohort([source], ReadOptions(), notices, Purpose(rests_on_labels=False))
    if cohort.boxed:
        raise InputError(
            f"--no-lesion: {cohort.boxed} of the frames in {cohort.name} have a box or a mask with a lesion."
        )
    return cohort


def check_can_find(cohort: Cohort, cropped: bool) -> None:
    if cropped or any(is_slide(view.path) for views in cohort.views for view in views):
        raise InputError("find_lesions learns from whole frames with boxes, so it takes neither --cropped nor slides.")
    if cohort.boxed < _FEWEST_BOXES:
        raise InputError(f"find_lesions needs at least {_FEWEST_BOXES} cases with a box, and there are {cohort.boxed}.")


def finder_trainer(
    trainer: Trainer,
    trunk: StoredTrunk,
    cases: CheckedCohort,
    table: CropTable,
    empty: Cohort | None,
    skip_bad: bool,
    notices: Notices,
) -> FinderTrainer:
    """`cases` are all that train, with a box or without."""
    extractor = Extractor(trunk.frozen(trainer.runtime), trunk.digest, 1, trainer.runtime, trainer.cache)
    if unboxed := len(cases) - len(trainer.cases):
        notices.add(
            f"{unboxed} cases have no box. They train no network, but help to set the thresholds for found boxes."
        )
    empty_set = None
    if empty is not None:
        checks, own_table = crop_cohort(empty, [trunk.spec.crop], trainer.recipe.slides, table.records.path.parent)
        bad = [problem for problem in file_problems(empty.cases.id, checks) if problem.problem in UNUSABLE]
        if not skip_bad or len({problem.id for problem in bad}) == len(empty):
            refuse(bad)
        elif bad:
            notices.add(f"{len(bad)} frames without a lesion can't be used, and are left out, such as: {bad[0].detail}")
        checked = CheckedCohort.of(empty, checks, {}, trainer.recipe.seed)
        if (both := checked.seen_in(cases.fingerprints)).any():
            raise InputError(f"--no-lesion: {min(checked.cohort.cases.image[both])} is also a case of the cohort.")
        empty_set = FrameSet.of(checked.take([not check.status for check in checked.checks]), own_table, extractor)
    return FinderTrainer(trainer, trunk, FrameSet.of(cases, table, extractor), empty_set)


def _given_boxes(cases: CheckedCohort) -> list[Box | None]:
    return [
        check.views[0].box if boxed else None for check, boxed in zip(cases.checks, cases.cohort.has_box, strict=True)
    ]


def _table(tested: OutOfFold, kept: Sequence[str]) -> pd.DataFrame:
    table = table_in_input_order(tested.cases, tested.decisions, tested.cases.classes, tested.fold)
    overlap = overlaps(list(tested.decisions.placement), _given_boxes(tested.cases))
    return with_cohort_columns(table.assign(iou=overlap[tested.cases.input_order]), tested.cases, kept)


def _misses(tested: OutOfFold) -> Pictures:
    placements, given, pictures = list(tested.decisions.placement), _given_boxes(tested.cases), []
    overlap = overlaps(placements, given)
    for case in sorted(np.flatnonzero(overlap < GOOD_OVERLAP), key=lambda case: -placements[case].confidence)[
        :_GALLERY
    ]:
        own, view = placements[case], tested.cases.cohort.views[case][0]
        shown = outlined(picture(replace(view, frame=own.frame)).image, [own.box], given[case], _GALLERY_SIDE)
        pictures.append(
            (shown, f"{tested.cases.cohort.cases.id[case]}: IoU {overlap[case]:.2f}, confidence {own.confidence:.2f}")
        )
    return pictures


@dataclass(frozen=True)
class FoundResults:
    findings: FoundBoxes
    finder: FrozenFinder
    tested: OutOfFold
    misses: Pictures


def found_results(
    finders: FinderTrainer,
    study: FoundStudy,
    without: Mapping[str, Fitted],
    kept: Sequence[str],
    images: bool,
    staging: Path,
) -> FoundResults:
    """`without` has the final model of the study that left each site out. It writes the predictions."""
    everyone, settings, (*folds, final) = finders.frames.cases, finders.trainer.recipe.policy, study.fitted
    tested = OutOfFold.of(everyone, folds)
    cases = Triaged.of(tested.cases, tested.decisions)
    write_csv(_table(tested, kept), staging / FOUND_PREDICTIONS)
    sites, by_site = [], {}
    for name, own in without.items():
        there, decisions = everyone.take(own.part.test), own.test_decisions()
        sites.append(site_result(name, Triaged.of(there, decisions), own.decider.policy, settings.rule_out.ceiling))
        by_site[name] = localisation(list(decisions.placement), _given_boxes(there))
    if without:
        write_csv(_table(OutOfFold.of(everyone, list(without.values())), kept), staging / FOUND_SITE_PREDICTIONS)
    trials = [Trial(fold.basis, cases[tested.fold == number].for_policy()) for number, fold in enumerate(folds, 1)]
    own_figures, empty = performance(cases), finders.decide_empty_frames(study)
    findings = FoundBoxes(
        **own_figures.fields(),
        **thresholds(final.decider.policy, Trial(final.basis, final.basis), trials, settings).fields(),
        localisation=localisation(list(tested.decisions.placement), _given_boxes(tested.cases)),
        empty_frames=None if empty is None else empty_frames(empty),
        sites=across_sites(sites, True, {}) if sites else None,
        localisation_by_site=by_site,
    )
    return FoundResults(findings, freeze_finder(finders, study, own_figures), tested, _misses(tested) if images else [])


def with_found_cases(given: OutOfFold, found: OutOfFold) -> OutOfFold:
    """Every case: with its given box if it has one, and else with the found one."""
    has_box = found.cases.cohort.has_box
    own = replace(given.decisions, placement=given_placements(given.cases.checks, has_box[has_box]))
    decisions = Decisions.joined([found.decisions[~has_box], own])[np.argsort(np.argsort(has_box, kind="stable"))]
    return replace(found, decisions=decisions)
