"""How well lesions are found, and how the model does with the boxes that it finds."""

from collections.abc import Sequence

import numpy as np

from demur.data.boxes import GOOD_OVERLAP, WRONG_PLACE, Box
from demur.data.performance import Performance, Proportion, Record
from demur.model.card import Unit
from demur.model.decide import Decisions, Region
from demur.report.comparisons import sites_section
from demur.report.findings.performance import proportion
from demur.report.findings.sites import Sites
from demur.report.findings.targets import Thresholds
from demur.report.page import Block, Gallery, Pictures, Section, Table
from demur.report.sections import evidence_blocks, metrics_table, outcome_blocks
from demur.report.text import WHOLE, Terms, counted
from demur.stats.arrays import Floats


class Localisation(Record):
    """Over the cases that came with a box. `overlapping` and `misplaced` are of those that got one."""

    boxed: Proportion
    overlapping: Proportion
    misplaced: Proportion


class EmptyFrames(Record):
    boxed: Proportion
    ruled_in: Proportion
    ruled_out: Proportion


def overlaps(regions: Sequence[Region], given: Sequence[Box | None]) -> Floats:
    """The IoU of each found box with the given one; NaN where either is lacking."""
    pairs = zip(regions, given, strict=True)
    return np.array([own.box.overlap(box) if own.box and box else np.nan for own, box in pairs])


def _share(marks: Sequence[bool] | np.ndarray) -> Proportion:
    return proportion(np.sum(marks), len(marks), interval=False)


def localisation(regions: Sequence[Region], given: Sequence[Box | None]) -> Localisation:
    overlap = overlaps(regions, given)[[box is not None for box in given]]
    found = overlap[np.isfinite(overlap)]
    return Localisation(
        boxed=_share(np.isfinite(overlap)),
        overlapping=_share(found >= GOOD_OVERLAP),
        misplaced=_share(found < WRONG_PLACE),
    )


def empty_frames(decisions: Decisions) -> EmptyFrames:
    return EmptyFrames(
        boxed=_share([own.source == "found" for own in decisions.region]),
        ruled_in=_share(decisions.tier == "rule_in"),
        ruled_out=_share(decisions.tier == "rule_out"),
    )


class FoundBoxes(Thresholds, Performance):
    """Out of fold, with every given box hidden."""

    localisation: Localisation
    empty_frames: EmptyFrames | None
    sites: Sites | None
    localisation_by_site: dict[str, Localisation]


def _localisation_row(title: str, found: Localisation) -> list[str]:
    return [title, *map(counted, (found.boxed, found.overlapping, found.misplaced))]


def found_sections(
    found: FoundBoxes | None, given: Performance, terms: Terms, misses: Pictures, unit: Unit
) -> list[Section]:
    if found is None:
        return []
    by_site = (_localisation_row(f"{name}, left out", own) for name, own in found.localisation_by_site.items())
    blocks: list[Block] = [
        "Every given box was hidden, and each case got its box from a network that was trained outside its fold. "
        "Found boxes have their own calibration, gate and thresholds, so these bounds cover that network's errors. "
        "Sections that do not name found boxes are of given boxes.",
        Table(
            "Against the given boxes. IoU is the area that two boxes share, over the area that they cover.",
            [
                "Boxed images" if unit in WHOLE else "Cases",
                "Get a box",
                "Of those, IoU 0.5 or more",
                "Wrong place: IoU under 0.1",
            ],
            [_localisation_row("Out of fold", found.localisation), *by_site],
        ),
        metrics_table({"Found boxes": found, "Given boxes": given}),
        *outcome_blocks(found, terms, {"Given boxes": given}, "Found boxes"),
        *evidence_blocks(found.policy),
    ]
    if empty := found.empty_frames:
        row = ["Out of fold", *map(counted, (empty.boxed, empty.ruled_in, empty.ruled_out))]
        caption = "Frames without a lesion" + (
            f", each taken for all the images of one {unit}." if unit in WHOLE else "."
        )
        blocks.append(Table(caption, ["Frames", "Get a box", "Ruled in", "Ruled out"], [row]))
    caption = "Misses, the surest first. The given box is dashed and blue, and the found one orange."
    blocks.append(Gallery(caption, misses))
    return [Section("Found boxes", blocks), Section("Sites, with found boxes", sites_section(found.sites).blocks)]
