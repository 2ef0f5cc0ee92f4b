"""Join scored images into one case: an exam, a patient, or the frames of a cine.

The constants here are part of what an exam's certificate covers, so they must never change.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from demur.data.case import CaseCheck
from demur.data.cohort import Cohort
from demur.errors import option
from demur.model.card import Unit
from demur.model.scoring import Instance, ScoredCase
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import NO_LESION_LEEWAY, Familiarity

REPEAT = 0.99
"""Views whose whitened embeddings have this cosine are one frame, sent twice."""
SAME_LESION = 0.5
"""Views with this mean cosine show one lesion. About one pair of different lesions in a hundred reaches it."""
WIDEST_GAP = 3.0
"""Views whose log odds differ by more are never one lesion, however alike they look."""

_SET_ASIDE = {
    "doppler": "show Doppler flow",
    "wrong_exam": "are of another organ or modality",
    "blank": "are blank",
    "no_box": "have no box, in an exam where others have one",
}


class _Sighting(NamedTuple):
    """One lesion, as one image case shows it."""

    instances: Sequence[Instance]
    embedding: Floats

    @property
    def logits(self) -> Floats:
        """`(classes,)`, over its views and the members."""
        return np.asarray(np.mean([own.logits for own in self.instances], axis=(0, 1)))


def _sightings(frames: Iterable[ScoredCase]) -> list[_Sighting]:
    """The most confident first, in an order that does not depend on the frames'."""
    found = [
        _Sighting([own for own in frame.instances if own.lesion == lesion], embedding)
        for frame in frames
        for lesion, embedding in enumerate(frame.embeddings)
    ]
    return sorted(found, key=lambda own: (-own.instances[0].confidence, *own.logits.tolist()))


def _lesion_numbers(likeness: Floats, logits: Floats) -> Ints:
    """Each view's lesion, by average linkage, numbered from 0 in order of first appearance."""
    if len(logits) == 1:
        return np.zeros(1, dtype=int)
    gap = np.ptp(logits[:, None] - logits, axis=2)
    distance = np.clip(1 - likeness, 0, 2) + len(logits) ** 2 * (gap > WIDEST_GAP)
    tree = scipy.cluster.hierarchy.linkage(distance[np.triu_indices(len(logits), 1)], "average")
    clusters = scipy.cluster.hierarchy.fcluster(tree, 1 - SAME_LESION, "distance").tolist()
    order = list(dict.fromkeys(clusters))
    return np.array([order.index(own) for own in clusters])


def _as_lesions(frames: Sequence[ScoredCase], familiarity: Familiarity) -> tuple[list[Instance], Floats]:
    """The frames' instances without repeats, numbered by lesion, and each lesion's least familiar embedding."""
    sightings = _sightings(frames)
    embeddings = np.stack([own.embedding for own in sightings])
    likeness, logits = familiarity.likeness(embeddings), np.stack([own.logits for own in sightings])
    is_repeat = np.tril((likeness >= REPEAT) & (np.ptp(logits[:, None] - logits, axis=2) <= WIDEST_GAP), -1).any(axis=1)
    kept = np.flatnonzero(~is_repeat)
    lesion = _lesion_numbers(likeness[np.ix_(kept, kept)], logits[kept])
    instances = [
        own._replace(lesion=number)
        for place, number in zip(kept.tolist(), lesion.tolist(), strict=True)
        for own in sightings[place].instances
    ]
    distance = familiarity.distance(embeddings)
    of_lesions = (kept[lesion == number] for number in range(lesion.max() + 1))
    return instances, embeddings[[views[distance[views].argmax()] for views in of_lesions]]


def _objection(frames: Sequence[ScoredCase], usable: Sequence[ScoredCase], shows_a_lesion: bool) -> str:
    """Why the exam can get no tier, if the frames that were set aside leave too little of it."""
    if any(frame.unit != "image" for frame in usable):
        return "no_certificate"
    needed = [] if shows_a_lesion else [own for own in frames if own.objection and not (usable and own.no_lesion)]
    return min((own.objection for own in needed), default="")


def joined_case(parts: Sequence[ScoredCase], unit: Unit, familiarity: Familiarity) -> ScoredCase:
    """One case of all the lesions that its parts show. A part that can't be read makes it unreadable."""
    seen = [part for part in parts if part.check.status != "blank"] or parts
    check = CaseCheck(tuple(view for part in seen for view in part.check.views))
    frames = [frame for part in seen for frame in part.parts or [part]]
    usable = [frame for frame in frames if not frame.check.status and not frame.objection]
    with_lesions = [frame for frame in usable if not frame.no_lesion]
    boxes = min((frame.boxes for frame in frames), key=("found", "given", "none").index)
    objection = _objection(frames, usable, bool(with_lesions))
    nothing = Instance(None, np.full_like(frames[0].instances[0].logits, np.nan), confidence=np.nan)
    case = ScoredCase(check, [nothing], frames[0].embeddings[:1] * np.nan, boxes, "", objection, unit, parts)
    case = replace(case, values=parts[0].values)
    if check.status or not usable:
        return case
    searched = [frame.embeddings for frame in usable if frame.no_lesion == "no_lesion_found"]
    background = np.concatenate(searched) if searched else case.embeddings[:0]
    distance = familiarity.distance(background)
    case = replace(case, background=float(distance.max(initial=0)) / NO_LESION_LEEWAY)
    if with_lesions:
        instances, embeddings = _as_lesions(with_lesions, familiarity)
        return replace(case, instances=instances, embeddings=embeddings)
    if not searched:
        return replace(case, no_lesion="no_box")
    # With no lesion to go by, the middle one of its frames must itself be familiar.
    typical = background[[np.argsort(distance)[len(distance) // 2]]]
    return replace(case, embeddings=typical, no_lesion="no_lesion_found")


def set_aside_notices(cases: Iterable[ScoredCase]) -> Iterator[str]:
    """A sentence for each reason why images play no part in their exam's score."""
    parts = (part for case in cases if case.unit != "cine" and case.no_lesion != "no_box" for part in case.parts)
    reasons = Counter(part.check.status or part.objection or part.no_lesion for part in parts)
    for reason, in_words in _SET_ASIDE.items():
        if reasons[reason]:
            yield f"Images that {in_words} are kept out of the score. The table of images marks them {reason}."


def several_frames_notice(cohort: Cohort) -> Iterator[str]:
    """A warning against adding up the tiers of one patient's images."""
    files = {(key.source, key.patient, views[0].path) for key, views in zip(cohort.keys, cohort.views, strict=True)}
    counts = Counter((source, patient) for source, patient, _ in files if patient)
    if not cohort.views[0][0].part and (several := sum(count > 1 for count in counts.values())):
        yield (
            f"{several} {'patient has' if several == 1 else 'patients have'} several images. Each tier is about one "
            "image, and they do not add up to the patient's: the more images, the more often one is wrong. For one "
            f"answer each, add {option('per', 'exam')} or {option('per', 'patient')}."
        )
