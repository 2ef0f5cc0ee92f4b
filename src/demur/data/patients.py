"""Which cases are one patient's, and splits that keep them together. Nothing depends on the order of the rows."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from demur.data.labels import amount
from demur.data.near_copies import NearCopies
from demur.errors import InputError, option

Marks = NDArray[np.bool_]

_MOST_UNATTRIBUTED = 0.1
_MOST_PATIENTS_IN_COPIES = 20

Numbers = NDArray[np.integer[Any]]


class CaseKey(NamedTuple):
    """Names belong to their source: patient 1 of one manifest is not patient 1 of another.

    Any part may be empty. `patient` may be DICOM's real id, so a key is never written anywhere.
    """

    source: str
    patient: str
    lesion: str
    origins: tuple[str, ...] = ()
    """The videos or original pictures that its files were made from, where an export tells."""
    exam: str = ""
    """The name of the exam or patient that it is a part of, if the cohort was read so. Those share their `patient`."""


def key_order(keys: Sequence[CaseKey], contents: Sequence[str], labels: Sequence[str], seed: int) -> Numbers:
    """The rows, shuffled by a hash of the seed, each one's key and what it shows (its pixels, or its score).

    Every later step takes the cases in this order, so sorting a table changes nothing. Labels only
    number the rows that are alike in all else, which favours no class.
    """
    repeats: Counter[tuple[str, ...]] = Counter()
    draws = np.empty(len(keys), dtype="S16")
    for row in sorted(range(len(keys)), key=lambda row: (labels[row], keys[row].origins)):
        case = *keys[row][:3], contents[row]
        repeats[case] += 1
        draws[row] = hashlib.blake2b(ascii((seed, *case, repeats[case])).encode(), digest_size=16).digest()
    return np.argsort(draws, kind="stable")


def linked_groups(cases: int, links: Iterable[tuple[int, object]]) -> Numbers:
    """Number the groups of cases that share a key, directly or through others. `links` are (case, key)."""
    first: dict[object, int] = {}
    edges = np.array([(case, first.setdefault(key, case)) for case, key in links], dtype=int).reshape(-1, 2)
    graph = scipy.sparse.coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(cases, cases))
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])


def patient_groups(keys: Sequence[CaseKey], fingerprints: Iterable[Iterable[str]] = ()) -> Numbers:
    """Each case's group: cases are joined by a patient, an origin, or a shared picture, cine or slide."""
    by_patient = [(case, (key.source, key.patient)) for case, key in enumerate(keys) if key.patient]
    by_origin = [(case, (key.source, "from", own)) for case, key in enumerate(keys) for own in key.origins]
    by_picture = [(case, own) for case, known in enumerate(fingerprints) for own in known]
    return linked_groups(len(keys), [*by_patient, *by_origin, *by_picture])


@dataclass(frozen=True)
class Patients:
    """For cases in key order: each one's patient, and the one case that stands for each patient."""

    group: Numbers
    drawn: Marks
    unattributed: Marks
    """Cases with no patient, in a table that names the others'. They may be anyone's."""
    joined: str = ""
    """Tells the user which cases were joined as near copies or as frames of one video."""

    @classmethod
    def of(cls, group: Numbers, unnamed: Marks | None = None) -> "Patients":
        """Patients with their first case drawn, which is a random one, as the key order is a seeded shuffle."""
        drawn = np.zeros(len(group), dtype=bool)
        drawn[np.unique(group, return_index=True)[1]] = True
        named_groups = group if unnamed is None else group[~unnamed]
        return cls(group, drawn, ~np.isin(group, named_groups))

    def __getitem__(self, rows: Any) -> "Patients":
        return replace(Patients.of(self.group[rows], self.unattributed[rows]), joined=self.joined)

    @property
    def independent(self) -> Marks:
        """The cases that an exact bound may count: no two of them can be one patient's."""
        return self.drawn & ~self.unattributed

    @property
    def fairly_drawn(self) -> bool:
        """Whether few enough cases lack a patient. With merged cells, the named rows are no random draw."""
        return bool(self.unattributed.mean() <= _MOST_UNATTRIBUTED)

    def caveats(self, keys: Sequence[CaseKey]) -> list[str]:
        """What the user must know of cases that were joined, and of cases without a patient."""
        joined = [self.joined] if self.joined else []
        if unattributed := int(self.unattributed.sum()):
            return [
                *joined,
                f"{unattributed} of {len(keys)} cases name no patient, though the others do. They may be those "
                "patients' too, so no bound counts them. If cells were merged, fill the patient down; if each is "
                "another patient, give each an id.",
            ]
        if unnamed := sum(not key.patient for key in keys):
            return [
                *joined,
                f"{unnamed} cases name no patient, so each counts as its own unless it shares an image with another. "
                "If some share a patient, the results are too good and the bounds too narrow: add a patient column, "
                f"or name one with {option('columns', {'patient': 'NAME'})}.",
            ]
        return joined


def _copy_families(keys: Sequence[CaseKey], pictures: Sequence[Set[str]], copies: NearCopies) -> tuple[Numbers, int]:
    """Each case's family of near copies, and how many cases were left out of theirs.

    A family of very many named patients shares a template, such as a scanner's overlay, and not a picture.
    """
    alike = [{twin for own in shown if own in copies for twin in (own, *copies[own])} for shown in pictures]
    family = linked_groups(len(keys), [(case, own) for case, known in enumerate(alike) for own in known])
    named = Counter(own for own, _ in {(own, key[:2]) for own, key in zip(family, keys, strict=True) if key.patient})
    is_template = np.isin(family, [own for own, count in named.items() if count > _MOST_PATIENTS_IN_COPIES])
    return np.where(is_template, -1 - np.arange(len(keys)), family), int(is_template.sum())


def find_patients(
    keys: Sequence[CaseKey], pictures: Sequence[Set[str]], copies: NearCopies, unnamed: Marks
) -> Patients:
    """The patients of cases in key order, where near copies are one patient's. `pictures` are their fingerprints."""
    family, look_alikes = _copy_families(keys, pictures, copies)
    group = patient_groups(keys, ([*shown, f"family {own}"] for shown, own in zip(pictures, family, strict=True)))
    apart = patient_groups([key._replace(origins=()) for key in keys], pictures)
    parts = np.bincount(group[np.unique(apart, return_index=True)[1]])
    sizes, notes = np.bincount(group)[parts > 1], []
    if len(sizes):
        notes.append(
            f"{sizes.sum():,} cases are near copies of one another, or come from one picture or video. They are "
            f"joined into {amount(len(sizes), 'group')} of up to {sizes.max():,}, and each counts as one patient."
        )
    if look_alikes:
        notes.append(
            f"{look_alikes:,} cases of over {_MOST_PATIENTS_IN_COPIES} patients look like near copies, and their ids "
            "are believed. If they are copies, the results are too good: demur audit shows the matches."
        )
    return replace(Patients.of(group, unnamed), joined=" ".join(notes))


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


def split(
    classes: Numbers, groups: Numbers, shares: Sequence[float], seed: int, names: Sequence[str], what: str
) -> Numbers:
    """`assign_parts`, with no group in two parts and no class missing from one. `what` names the parts in an error."""
    part = assign_parts(classes, groups, shares, seed)
    if len(np.unique(np.stack([groups, part]), axis=1).T) != len(np.unique(groups)):
        raise AssertionError(f"A patient is in two of the {what}.")
    for number, name in enumerate(names):
        if len(np.unique(part[classes == number])) < len(shares):
            raise InputError(
                f"The class {name!r} has too few patients ({len(np.unique(groups[classes == number]))}) to be in "
                f"each of the {len(shares)} {what}. Add cases, merge classes with {option('label_map')}, or use fewer "
                f"folds ({option('overrides', {'folds': 'N'})}). Copies of an image or frames of a video are one "
                "patient."
            )
    return part
