"""The part of `train` that learns to find lesions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from demur.data.boxes import GOOD_OVERLAP, Box
from demur.data.case import UNUSABLE
from demur.data.checked import CheckedCohort, file_problems, refuse
from demur.data.cohort import Cohort
from demur.data.crop import Crop, VariedFrame
from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.io.images.crops import outlined, region
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.io.slides import is_slide
from demur.model.decide import Decisions
from demur.model.runtime import Runtime
from demur.options import TrainOptions
from demur.progress import Notices
from demur.report.page import Pictures
from demur.stats.arrays import Bools, Floats
from demur.studies.develop.found_boxes import FoundBoxes, Localisation, empty_frames, localisation, overlaps
from demur.studies.develop.scopes import Validated, left_out_sites
from demur.studies.output import Run
from demur.training.crop_table import crop_cohort
from demur.training.crossval import CrossValidation, HeldOut, OutOfFold
from demur.training.exams import TrainingExams
from demur.training.finder import FinderJob, FinderTrainer, FrameSet
from demur.training.freeze import FrozenFinder
from demur.training.members import Trainer
from demur.training.partitions import Partition
from demur.training.trunks import StoredTrunk, store_frame_trunk

FOUND_FILES = "found_predictions.csv", "found_site_predictions.csv"
_FEWEST_BOXES, _MOST_COPIES = 20, 5
_GALLERY, _GALLERY_CROP = 12, Crop(size=224, margin=0.05)


class BoxSearch(NamedTuple):
    """What learning to find boxes needs besides the cohort. `empty` are the frames without a lesion."""

    trunk: StoredTrunk
    crops: list[Crop]
    """The whole frame, and then its varied copies."""
    empty: Cohort | None


def frames_without_a_lesion(options: TrainOptions, recipe: Recipe, cohort: Cohort, run: Run) -> Cohort | None:
    """Read those that were given, and refuse a study that can't teach a finder. Their labels play no part."""
    no_lesion, empty = option("no_lesion"), None
    if not recipe.find_lesions:
        if options.no_lesion is None:
            return None
        raise InputError(f"{no_lesion} teaches the finder, so it needs {option('overrides', {'find_lesions': True})}.")
    if options.no_lesion is not None:
        empty = read_cohort([options.no_lesion], ReadOptions(), run.notices, Purpose(rests_on_labels=False))
        run.output.spare(empty.files)
    if empty and empty.boxed:
        raise InputError(
            f"{no_lesion}: {empty.boxed} of the frames in {empty.name} have a box or a mask with a lesion."
        )
    if options.cropped or any(is_slide(view.path) for views in cohort.views for view in views):
        raise InputError(
            f"find_lesions learns from whole frames, so it takes neither {option('cropped', True)} nor slides."
        )
    if cohort.boxed < _FEWEST_BOXES:
        raise InputError(f"find_lesions needs at least {_FEWEST_BOXES} cases with a box, and there are {cohort.boxed}.")
    return empty


def box_search(recipe: Recipe, cohort: Cohort, members: StoredTrunk, empty: Cohort | None) -> BoxSearch:
    trunk = store_frame_trunk(recipe, members, recipe.finder.size, recipe.finder.depths)
    copies = VariedFrame.of(trunk.spec.crop, min(math.ceil(recipe.finder.varied_frames / cohort.boxed), _MOST_COPIES))
    return BoxSearch(trunk, [trunk.spec.crop, *copies], empty)


def _finder_trainer(
    search: BoxSearch, trainer: Trainer, cases: CheckedCohort, known: Sequence[str], skip_bad: bool, notices: Notices
) -> FinderTrainer:
    """`known` are the hashes of all the cohort's pictures."""
    (trunk, crops, empty), table = search, trainer.table
    extractor = trainer.extractor(trunk, trainer.runtime)
    if unboxed := len(cases) - len(trainer.cases):
        notices.add(
            f"{unboxed} cases have no box. They train no network, but help to set the thresholds for found boxes."
        )
    empty_set = None
    if empty is not None:
        checks, own_table = crop_cohort(empty, crops, trainer.recipe.slides, table.records.path.parent, trainer.results)
        bad = [problem for problem in file_problems(empty.cases.id, checks) if problem.problem in UNUSABLE]
        if not skip_bad or len({problem.id for problem in bad}) == len(empty):
            refuse(bad)
        elif bad:
            notices.add(f"{len(bad)} frames without a lesion can't be used, and are left out, such as: {bad[0].detail}")
        checked = CheckedCohort.of(empty, checks, {}, trainer.recipe.seed)
        if (both := checked.seen_in(known)).any():
            raise InputError(
                f"{option('no_lesion')}: {min(checked.cohort.cases.image[both])} is also a case of the cohort."
            )
        empty_set = FrameSet.of(checked.take([not check.status for check in checked.checks]), own_table, extractor)
    return FinderTrainer(trainer, trunk, FrameSet.of(cases, table, extractor), empty_set)


def _given_boxes(cases: CheckedCohort) -> list[Box | None]:
    return [
        check.views[0].box if boxed else None for check, boxed in zip(cases.checks, cases.cohort.has_box, strict=True)
    ]


def _by_site(tested: OutOfFold) -> dict[str, Localisation]:
    return {
        site: localisation(list(tested.decisions.region[rows]), _given_boxes(tested.cases.take(rows)))
        for site, rows in tested.cases.cohort.cases.groupby("site").indices.items()
    }


def _misses(tested: OutOfFold, run: Run) -> Pictures:
    """Each is a crop that holds both boxes."""
    regions, given, pictures = list(tested.decisions.region), _given_boxes(tested.cases), []
    overlap = overlaps(regions, given)
    for case in sorted(np.flatnonzero(overlap < GOOD_OVERLAP), key=lambda case: -regions[case].confidence)[:_GALLERY]:
        own, view, size = regions[case], tested.cases.cohort.views[case][0], tested.cases.checks[case].views[0].size
        both = Box.round(boxes := list(filter(None, (own.box, given[case]))))
        if shown := run.crop_to_show(replace(view, frame=own.frame, box=both), _GALLERY_CROP):
            shows = Box(*region(both, _GALLERY_CROP, size))
            found, drawn = (box.as_seen_in(shows, shown.size) for box in boxes)
            caption = f"{tested.cases.cohort.cases.id[case]}: IoU {overlap[case]:.2f}, confidence {own.confidence:.2f}"
            pictures.append((outlined(shown, [found], drawn, _GALLERY_CROP.size), caption))
    return pictures


@dataclass(frozen=True)
class FoundResults:
    validated: list[Validated]
    """One for each arithmetic."""
    findings: FoundBoxes
    network: FrozenFinder
    tables: dict[str, tuple[OutOfFold, dict[str, Floats]]]
    """By file name: the cases, and more columns. Images have the IoU of their found and given box."""
    misses: Pictures


def _found_results(
    finders: FinderTrainer,
    exams: TrainingExams | None,
    run: Run,
    studies: Sequence[Sequence[Partition]],
    members: Sequence[Sequence[HeldOut]],
) -> FoundResults:
    """Train the finders and certify their boxes. The first study is of every case, and each other leaves a site out."""
    trainer, recipe = finders.trainer, finders.trainer.recipe

    def searched(
        parts: Sequence[Partition], jobs: Sequence[FinderJob], trained: Sequence[HeldOut], runtime: Runtime
    ) -> CrossValidation:
        if exams is None:
            return finders.with_found_boxes(parts, jobs, trained, runtime)
        return exams.cross_validate(trainer, parts, trained, runtime, list(map(finders.trained, jobs)))

    of_images = [list(map(exams.for_networks, parts)) for parts in studies] if exams else studies
    whole, *without = zip(studies, finders.train(of_images), members, strict=True)
    validated = [Validated.of(searched(*whole, runtime), recipe) for runtime in trainer.runtimes]
    by_site = [searched(*own, trainer.runtime) for own in without]
    (study, tested, *_), jobs = validated[0], whole[1]
    at_sites, left_out = left_out_sites(by_site, {}, recipe)
    empty = finders.decide_empty_frames(study, jobs)
    placed, placed_at_sites = tested, left_out
    if exams:
        placed = exams.images_tested(study.folds, only_teaching=True)
        placed_at_sites = left_out and exams.images_tested([own.final for own in by_site], only_teaching=True)
    findings = FoundBoxes(
        **validated[0].findings(recipe),
        localisation=localisation(list(placed.decisions.region), _given_boxes(placed.cases)),
        empty_frames=None if empty is None else empty_frames(empty),
        sites=at_sites,
        localisation_by_site=_by_site(placed_at_sites) if placed_at_sites else {},
    )
    written = zip(FOUND_FILES, (tested, left_out), strict=True)
    tables = {
        name: (own, {} if exams else {"iou": overlaps(list(own.decisions.region), _given_boxes(own.cases))})
        for name, own in written
        if own
    }
    return FoundResults(validated, findings, finders.frozen(jobs[-1]), tables, _misses(placed, run))


FindBoxes = Callable[[Sequence[Sequence[Partition]], Sequence[Sequence[HeldOut]]], FoundResults]
"""From each study's partitions and its trained members."""


def ready_to_find(
    search: BoxSearch, trainer: Trainer, cases: CheckedCohort, exams: TrainingExams | None, skip_bad: bool, run: Run
) -> FindBoxes:
    """Check the frames before anything trains. `cases` are all that train, with a box or without."""
    finders = _finder_trainer(
        search, trainer, trainer.cases if exams else cases, cases.fingerprints, skip_bad, run.notices
    )
    return partial(_found_results, finders, exams, run)


def with_found_cases(given: OutOfFold, found: OutOfFold, has_box: Bools) -> OutOfFold:
    """Every case: with its given box if it has one, and else with the found one."""
    decisions = Decisions.joined([found.decisions[~has_box], given.decisions])
    return replace(found, decisions=decisions[np.argsort(np.argsort(has_box, kind="stable"))])
