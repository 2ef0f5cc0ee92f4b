"""Which cases train, stop, calibrate and test each fold's members and the final ones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.data.checked import CheckedCohort
from demur.data.patients import split
from demur.data.recipe import Recipe
from demur.errors import InputError
from demur.io.sites import FEW_SITES, in_a_row
from demur.progress import Notices
from demur.stats.arrays import Bools, Ints

_NONE = np.zeros(0, dtype=int)


@dataclass(frozen=True)
class Partition:
    """Disjoint case numbers. `stop` also sets the thresholds under `holdout`."""

    name: str
    train: Ints
    stop: Ints
    calibrate: Ints
    test: Ints
    step_share: float = 1.0
    """The share of `train` whose number of steps its heads take."""

    @property
    def development(self) -> Ints:
        return np.sort(np.concatenate([self.train, self.stop, self.calibrate]))

    @property
    def held_out(self) -> Ints:
        return np.concatenate([self.stop, self.calibrate, self.test])

    def among(self, kept: Bools) -> "Partition":
        """Of the `kept` cases alone, numbered as they are once the others are gone."""
        number = np.cumsum(kept) - 1
        train, stop, calibrate, test = (
            number[own[kept[own]]] for own in (self.train, self.stop, self.calibrate, self.test)
        )
        return Partition(self.name, train, stop, calibrate, test, self.step_share)


def _split(cases: CheckedCohort, among: Ints, shares: list[float], recipe: Recipe, what: str) -> Ints:
    """A class that only a left-out site has is not looked for."""
    present, classes = np.unique(cases.class_index[among], return_inverse=True)
    return split(classes, cases.group[among], shares, recipe.seed, [cases.classes[at] for at in present], what)


def partition(cases: CheckedCohort, recipe: Recipe, name: str, test: Ints, among: Ints | None = None) -> Partition:
    """Divide the cases that are `among` those given and not in `test`, looking at their labels only."""
    rest = np.setdiff1d(np.arange(len(cases)) if among is None else among, test)
    if recipe.protocol == "holdout":
        shares, what = [recipe.holdout.stop, recipe.holdout.calibrate], "training, early-stopping and calibration"
    elif recipe.method == "finetune":
        shares, what = [recipe.holdout.stop], "training and early-stopping"
    else:
        return Partition(name, rest, _NONE, _NONE, test)
    part = _split(cases, rest, [1 - sum(shares), *shares], recipe, f"{what} subsets")
    return Partition(name, rest[part == 0], rest[part == 1], rest[part == 2], test)


def fold_tests(cases: CheckedCohort, recipe: Recipe, among: Ints | None = None) -> list[Ints]:
    among = np.arange(len(cases)) if among is None else among
    fold = _split(cases, among, [1 / recipe.folds] * recipe.folds, recipe, "folds")
    return [among[fold == number] for number in range(recipe.run_folds or recipe.folds)]


def _as_long_as_a_fold(final: Partition, recipe: Recipe) -> Partition:
    """Under `cross-fit` the folds' scores certify the final heads, so those must not train for longer."""
    return replace(final, step_share=1 - 1 / recipe.folds) if recipe.protocol == "cross-fit" else final


def partitions(cases: CheckedCohort, recipe: Recipe, tests: list[Ints]) -> list[Partition]:
    """A partition for each fold, and last the final model's. A study that leaves folds out keeps its first fold's."""
    folds = [partition(cases, recipe, f"fold {number}", test) for number, test in enumerate(tests, 1)]
    if 0 < recipe.run_folds < recipe.folds:
        return [*folds, folds[0]]
    return [*folds, _as_long_as_a_fold(partition(cases, recipe, "final model", _NONE), recipe)]


def partitions_without(cases: CheckedCohort, recipe: Recipe, sites: Sequence[str]) -> list[Partition]:
    """The same study on the other sites alone. Its final model is tested on these.

    Other sites' cases that share a patient or an image with these take no part.
    """
    here, site = cases.cohort.cases.site.isin(sites).to_numpy(), in_a_row(sites)
    others = np.flatnonzero(~cases.same_patient_as(here))
    if len(np.unique(cases.label[others])) < 2:
        raise InputError("The other sites do not have both positive and negative cases to learn from.")
    tests = fold_tests(cases, recipe, others) if recipe.protocol == "cross-fit" else []
    folds = [partition(cases, recipe, f"without {site}, fold {at}", test, others) for at, test in enumerate(tests, 1)]
    final = partition(cases, recipe, f"without {site}", np.flatnonzero(here), others)
    return [*folds, _as_long_as_a_fold(final, recipe)]


@dataclass(frozen=True)
class SitePlan:
    """The study without each site or group of sites, and why there is none for the others."""

    studies: list[list[Partition]]
    untested: dict[str, str]


def site_groups(site_of_case: Iterable[str], folds: int) -> list[list[str]]:
    """Each site alone, or if they are many, `folds` groups with like numbers of cases. Labels play no part."""
    sizes = Counter(sorted(site_of_case))
    if len(sizes) <= max(FEW_SITES, folds):
        return [[site] for site in sizes]
    groups: list[list[str]] = [[] for _ in range(folds)]
    for site, _ in sizes.most_common():
        min(groups, key=lambda group: sum(map(sizes.__getitem__, group))).append(site)
    return groups


def plan_sites(cases: CheckedCohort, recipe: Recipe, notices: Notices) -> SitePlan:
    plan, sites = SitePlan([], {}), cases.cohort.sites
    if len(sites) == 1:
        notices.add(f"Every case that trains is from one site, {sites[0]}, so none can be left out.")
    if len(sites) < 2:
        return plan
    if leaks := cases.at_two_sites:
        notices.add(
            f"{leaks} cases share an image or a patient with another site. That is a leak, so they do not train the "
            "model that scores that site. demur audit --against lists them, and finds near copies too."
        )
    for group in site_groups(cases.cohort.cases.site, recipe.folds):
        try:
            plan.studies.append(partitions_without(cases, recipe, group))
        except InputError as error:
            plan.untested.update(dict.fromkeys(group, str(error)))
    return plan
