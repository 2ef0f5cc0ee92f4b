"""A suite's cohorts: found and checked before anything trains, and kept apart from the training cases."""

from pathlib import Path

import numpy as np

from demur.cohorts.cohort import Cohort
from demur.cohorts.labels import class_key, class_names, listed, positive_classes
from demur.cohorts.reading import read_cohort
from demur.cohorts.rows import ReadOptions
from demur.cohorts.splits import split
from demur.errors import InputError
from demur.progress import Notices
from demur.schema.recipe import Recipe
from demur.schema.suite import INTERNAL, Source, Suite
from demur.training.cache import Cache
from demur.training.material import Material, gather, grouped, usable_cases
from demur.training.partitions import Partition


def _read(source: Source, root: Path, notices: Notices) -> Cohort:
    options = ReadOptions(source.split, source.columns, source.encoding, mpp=source.mpp)
    cohort = read_cohort([root / source.cohort], options, notices)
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


def _unseen(shifted: Material, name: str, training: Material, notices: Notices) -> Material:
    """Leave out a shifted cohort's cases that share an image with training, or a patient of the same file."""
    hashes = {digest for digests in training.prepared.digests for digest in digests}
    seen = np.array([not hashes.isdisjoint(digests) for digests in shifted.prepared.digests])
    if shifted.cohort.sources == training.cohort.sources:
        seen |= shifted.cohort.cases.patient.isin(set(training.cohort.cases.patient) - {""}).to_numpy()
    seen = np.isin(shifted.group, shifted.group[seen])
    if seen.all():
        raise InputError(f"Every case of the shift {name} is in the training cohort.")
    if seen.any():
        notices.add(
            f"{seen.sum()} cases of {name} share an image or a patient with the training or validation cases, "
            "and are left out."
        )
    return shifted.take(~seen)


def suite_material(
    suite: Suite, cohorts: dict[str, Cohort], recipe: Recipe, cache: Cache, skip_bad: bool, notices: Notices
) -> tuple[Material, Partition, dict[str, Material]]:
    """The training cohort with its partition, and the cohorts to test on, cropped as `recipe` crops."""
    material = gather(cohorts[INTERNAL], recipe, suite.train.positive, cache, skip_bad, notices)
    shares = [1 - suite.validation - suite.test, suite.validation, suite.test]
    side = split(
        material.kind, material.group, shares, suite.seed, material.classes, "training, validation and test subsets"
    )
    train, stop, test = (np.flatnonzero(side == number) for number in range(3))
    tests, used = {INTERNAL: material.take(test)}, material.take(side < 2)
    for shift in suite.shifts:
        prepared, left_out = usable_cases(cohorts[shift.name], recipe, cache, skip_bad, notices)
        classes = class_names(cohorts[shift.name].cases.label)
        shifted = grouped(prepared, classes, positive_classes(classes, shift.positive), left_out)
        tests[shift.name] = _unseen(shifted, shift.name, used, notices)
    return material, Partition("benchmark", train, stop, stop[:0], test), tests
