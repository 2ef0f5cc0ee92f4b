"""Few-shot tasks: a few labelled examples of each class, and queries from other patients."""

from typing import NamedTuple

import numpy as np

from demur.data.patients import Numbers
from demur.errors import InputError

_ATTEMPTS = 50


class Episode(NamedTuple):
    """`support` is `(ways, shots)` rows. `answers` gives each query's place in `classes`."""

    classes: Numbers
    support: Numbers
    query: Numbers
    answers: Numbers


def _attempt(
    classes: Numbers, groups: Numbers, chosen: Numbers, shots: int, queries: int | None, rng: np.random.Generator
) -> Episode | None:
    # Taking whole patients in turn uses up as few of them as it can, which leaves more to query.
    patient = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((rng.random(len(groups)), rng.permutation(patient.max() + 1)[patient]))
    support = [order[classes[order] == kind][:shots] for kind in chosen]
    free = ~np.isin(groups, groups[np.concatenate(support)])
    query = [rng.permutation(np.flatnonzero(free & (classes == kind)))[:queries] for kind in chosen]
    if not all(map(len, query)):
        return None
    answers = np.repeat(np.arange(len(chosen)), list(map(len, query)))
    return Episode(chosen, np.stack(support), np.concatenate(query), answers)


def draw_episode(
    classes: Numbers, groups: Numbers, ways: int, shots: int, queries: int | None, rng: np.random.Generator
) -> Episode:
    """Up to `queries` queries for each class; None takes all. Support and query never share a patient."""
    present = np.unique(classes)
    for _ in range(_ATTEMPTS if len(present) >= ways else 0):
        if episode := _attempt(classes, groups, np.sort(rng.choice(present, ways, replace=False)), shots, queries, rng):
            return episode
    raise InputError(
        f"A {ways}-way {shots}-shot task needs {ways} classes, each with {shots} cases and one more from another "
        f"patient. These classes have {', '.join(str(np.sum(classes == kind)) for kind in present)} cases."
    )
