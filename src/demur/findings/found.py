"""How well lesions are found, and how the model does with the boxes that it finds."""

from collections.abc import Sequence

import numpy as np

from demur.findings.cases import proportion
from demur.findings.sites import Sites
from demur.findings.targets import Thresholds
from demur.findings.verdict import Verdict
from demur.images.boxes import Box
from demur.schema.findings import Performance, Proportion, Record
from demur.schema.model import BoxKind
from demur.stats.arrays import Floats
from demur.stats.decisions import Decisions, Placement

GOOD_OVERLAP, WRONG_PLACE = 0.5, 0.1


class Localisation(Record):
    """Over the cases that came with a box. `overlapping` and `misplaced` are of those that got one."""

    boxed: Proportion
    overlapping: Proportion
    misplaced: Proportion


class EmptyFrames(Record):
    boxed: Proportion
    ruled_in: Proportion
    ruled_out: Proportion


class FoundBoxes(Thresholds, Performance):
    """Out of fold, with every given box hidden."""

    localisation: Localisation
    empty_frames: EmptyFrames | None
    sites: Sites | None
    localisation_by_site: dict[str, Localisation]


def overlaps(placements: Sequence[Placement], given: Sequence[Box | None]) -> Floats:
    """The IoU of each found box with the given one; NaN where either is lacking."""
    pairs = zip(placements, given, strict=True)
    return np.array([own.box.overlap(box) if own.box and box else np.nan for own, box in pairs])


def _share(marks: Sequence[bool] | np.ndarray) -> Proportion:
    return proportion(np.sum(marks), len(marks), interval=False)


def localisation(placements: Sequence[Placement], given: Sequence[Box | None]) -> Localisation:
    overlap = overlaps(placements, given)[[box is not None for box in given]]
    found = overlap[np.isfinite(overlap)]
    return Localisation(
        boxed=_share(np.isfinite(overlap)),
        overlapping=_share(found >= GOOD_OVERLAP),
        misplaced=_share(found < WRONG_PLACE),
    )


def empty_frames(decisions: Decisions) -> EmptyFrames:
    return EmptyFrames(
        boxed=_share([own.source == "found" for own in decisions.placement]),
        ruled_in=_share(decisions.tier == "rule_in"),
        ruled_out=_share(decisions.tier == "rule_out"),
    )


def certificate_verdict(boxes: BoxKind, command: str) -> Verdict:
    other = "found" if boxes == "given" else "given"
    rest = "is left as it was" if command == "adapt" else "plays no part"
    return Verdict(
        "info", f"This concerns the model's certificate for {boxes} boxes. The one for {other} boxes {rest}."
    )
