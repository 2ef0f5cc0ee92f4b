"""Stratified splits that keep a patient, and every copy of an image, on one side."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from demur.errors import InputError

Numbers = NDArray[np.integer[Any]]


def linked_groups(cases: int, links: Iterable[tuple[int, object]]) -> Numbers:
    """Number the groups of cases that share a key, directly or through others. `links` are (case, key)."""
    first: dict[object, int] = {}
    edges = np.array([(case, first.setdefault(key, case)) for case, key in links], dtype=int).reshape(-1, 2)
    graph = scipy.sparse.coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(cases, cases))
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])


def assign_parts(classes: Numbers, groups: Numbers, shares: Sequence[float], seed: int) -> Numbers:
    """Each case's part. Groups go, largest first, to the part that most lacks their classes."""
    group, kind = np.unique(groups, return_inverse=True)[1], np.unique(classes, return_inverse=True)[1]
    counts = np.zeros((group.max() + 1, kind.max() + 1))
    np.add.at(counts, (group, kind), 1)
    order = np.random.default_rng(seed).permutation(len(counts))
    order = order[np.argsort(-counts[order].sum(axis=1), kind="stable")]
    wanted = np.outer(shares, counts.sum(axis=0))
    held, part, left = np.zeros_like(wanted), np.empty(len(counts), dtype=int), (counts > 0).sum(axis=0)
    for index in order:
        count = counts[index]
        fullness = ((held + count / 2) / wanted) @ count
        # The last groups of a class go to parts that still have none of it.
        urgent = (held == 0) & (count > 0) & (left <= (held == 0).sum(axis=0))
        part[index] = np.lexsort((fullness, -urgent.sum(axis=1)))[0]
        held[part[index]] += count
        left -= count > 0
    return part[group]


def check_split(part: Numbers, parts: int, classes: Numbers, groups: Numbers, names: Sequence[str], what: str) -> None:
    """No group may be on two sides, and no class missing from one."""
    if len(np.unique(np.stack([groups, part]), axis=1).T) != len(np.unique(groups)):
        raise AssertionError(f"A patient is in two of the {what}.")
    for number, name in enumerate(names):
        if len(np.unique(part[classes == number])) < parts:
            raise InputError(
                f"The class {name!r} has too few patients ({len(np.unique(groups[classes == number]))}) to be in "
                f"each of the {parts} {what}. Add cases, merge classes with --label-map, or use fewer folds "
                "(--set folds=N). Identical images count as one patient."
            )


def split(
    classes: Numbers, groups: Numbers, shares: Sequence[float], seed: int, names: Sequence[str], what: str
) -> Numbers:
    """`assign_parts`, checked. `names` are the class names, and `what` names the parts in an error."""
    part = assign_parts(classes, groups, shares, seed)
    check_split(part, len(shares), classes, groups, names, what)
    return part
