"""A suite's cohorts: found and checked before anything trains, and kept apart from the training cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demur.data.checked import CheckedCohort, training_cases, usable_cases
from demur.data.cohort import Cohort
from demur.data.crop import Crop, Tiling
from demur.data.labels import class_key, class_names, listed, positive_classes
from demur.data.patients import split
from demur.errors import InputError
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices
from demur.studies.benchmark.suite import INTERNAL, Source, Suite
from demur.training.crop_table import CropTable, crop_cohort
from demur.training.partitions import Partition


def _read(source: Source, root: Path, notices: Notices) -> Cohort:
    image_dir, mask_dir = (root / folder if folder else None for folder in (source.image_dir, source.mask_dir))
    options = ReadOptions(
        source.split, source.columns, source.encoding, {}, source.mpp, image_dir, mask_dir, source.class_level
    )
    cohort = read_cohort([root / source.cohort], options, notices, Purpose(source.positive, source.classes))
    present = class_names(cohort.cases.label)
    if absent := [
        name for name in (*source.classes, *source.positive) if class_key(name) not in map(class_key, present)
    ]:
        raise InputError(f"{source.cohort} has no class {listed(absent)}. It has {listed(present) or 'no labels'}.")
    if source.classes:
        cohort = cohort.take(cohort.cases.label.map(class_key).isin(set(map(class_key, source.classes))).to_numpy())
    if not source.positive and not {class_key(name) for name in class_names(cohort.cases.label)} <= {"0", "1"}:
        raise InputError(
            f"Which classes of {source.cohort} are positive? Add positive = [...] with some of {listed(present)}."
        )
    return cohort


def read_suite_cohorts(suite: Suite, notices: Notices) -> dict[str, Cohort]:
    """The training cohort, under the name `internal`, then the shifts."""
    root, sources = (Path(suite.data_root), {INTERNAL: suite.train} | {shift.name: shift for shift in suite.shifts})
    if missing := dict.fromkeys(str(root / s.cohort) for s in sources.values() if not (root / s.cohort).exists()):
        raise InputError(
            f"These cohorts do not exist: {', '.join(missing)}. Point to your data with --set data_root=DIR."
        )
    return {name: _read(source, root, notices) for name, source in sources.items()}


def _unseen(
    shifted: CheckedCohort, name: str, training: CheckedCohort, same_file: bool, notices: Notices
) -> CheckedCohort:
    """Leave out a shifted cohort's cases that share an image with training, or a patient of the same file."""
    seen = shifted.seen_in(training.fingerprints)
    if same_file:
        patients = {key.patient for key in training.cohort.keys} - {""}
        seen |= np.array([key.patient in patients for key in shifted.cohort.keys], dtype=bool)
    seen = shifted.same_patient_as(seen)
    if seen.all():
        raise InputError(f"Every case of the shift {name} is in the training cohort.")
    if seen.any():
        notices.add(
            f"{seen.sum()} cases of {name} share an image or a patient with the training or validation cases, "
            "and are left out."
        )
    return shifted.take(~seen)


class Cropped(NamedTuple):
    cases: CheckedCohort
    table: CropTable


class SuiteData(NamedTuple):
    """The training cohort with its partition, and the cohorts to test on."""

    training: Cropped
    part: Partition
    tests: dict[str, Cropped]


def crop_suite(
    suite: Suite,
    cohorts: dict[str, Cohort],
    crops: Sequence[Crop],
    tiling: Tiling,
    scratch: Path,
    skip_bad: bool,
    notices: Notices,
) -> SuiteData:
    checks, table = crop_cohort(cohorts[INTERNAL], crops, tiling, scratch)
    cases = training_cases(cohorts[INTERNAL], checks, suite.train.positive, suite.seed, skip_bad, notices)
    shares = [1 - suite.validation - suite.test, suite.validation, suite.test]
    side = split(
        cases.class_index, cases.group, shares, suite.seed, cases.classes, "training, validation and test subsets"
    )
    train, stop, test = (np.flatnonzero(side == number) for number in range(3))
    tests, used, root = {INTERNAL: Cropped(cases.take(test), table)}, cases.take(side < 2), Path(suite.data_root)
    for shift in suite.shifts:
        cohort = cohorts[shift.name]
        checks, own_table = crop_cohort(cohort, crops, tiling, scratch)
        classes = class_names(cohort.cases.label)
        positive = positive_classes(classes, shift.positive)
        shifted = usable_cases(cohort, checks, suite.seed, skip_bad, notices)
        shifted = replace(shifted, outcome={name: name in positive for name in classes})
        same_file = (root / shift.cohort).samefile(root / suite.train.cohort)
        tests[shift.name] = Cropped(_unseen(shifted, shift.name, used, same_file, notices), own_table)
    return SuiteData(Cropped(cases, table), Partition("benchmark", train, stop, stop[:0], test), tests)
