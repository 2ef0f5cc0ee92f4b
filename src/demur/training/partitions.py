"""Which cases train, stop, calibrate and test each fold's members and the final ones."""

from dataclasses import dataclass

import numpy as np

from demur.cohorts.checked import CheckedCohort
from demur.cohorts.splits import split
from demur.schema.recipe import Recipe
from demur.stats.arrays import Ints

_NONE = np.zeros(0, dtype=int)


@dataclass(frozen=True)
class Partition:
    """Disjoint case numbers. `stop` also sets the thresholds under `holdout`."""

    name: str
    train: Ints
    stop: Ints
    calibrate: Ints
    test: Ints

    @property
    def held_out(self) -> Ints:
        return np.concatenate([self.stop, self.calibrate, self.test])


def partition(cases: CheckedCohort, recipe: Recipe, name: str, test: Ints) -> Partition:
    """Divide the cases that are not in `test`, looking at their labels only."""
    rest = np.setdiff1d(np.arange(len(cases)), test)
    if recipe.protocol == "holdout":
        shares, what = (
            [recipe.holdout.stop, recipe.holdout.calibrate],
            "training, early-stopping and calibration subsets",
        )
    elif recipe.method == "finetune":
        shares, what = [recipe.holdout.stop], "training and early-stopping subsets"
    else:
        return Partition(name, rest, _NONE, _NONE, test)
    part = split(
        cases.class_index[rest], cases.group[rest], [1 - sum(shares), *shares], recipe.seed, cases.classes, what
    )
    return Partition(name, rest[part == 0], rest[part == 1], rest[part == 2], test)


def fold_tests(cases: CheckedCohort, recipe: Recipe) -> list[Ints]:
    fold = split(cases.class_index, cases.group, [1 / recipe.folds] * recipe.folds, recipe.seed, cases.classes, "folds")
    return [np.flatnonzero(fold == number) for number in range(recipe.run_folds or recipe.folds)]


def partitions(cases: CheckedCohort, recipe: Recipe, tests: list[Ints]) -> list[Partition]:
    """A partition for each fold, and last the final model's."""
    folds = [partition(cases, recipe, f"fold {number}", test) for number, test in enumerate(tests, 1)]
    return [*folds, partition(cases, recipe, "final model", _NONE)]
