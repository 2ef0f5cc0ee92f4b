"""What a report says of found boxes, and of robustness."""

from collections.abc import Sequence

from PIL import Image

from demur.findings.found import FoundBoxes, Localisation
from demur.findings.robustness import Disturbed
from demur.findings.terms import Terms
from demur.findings.text import NONE, counted, number, share
from demur.report.blocks import Block, Gallery, Section, Table
from demur.report.metric_sections import metrics_table
from demur.report.sites import sites_section
from demur.report.triage_sections import evidence_blocks, outcome_blocks
from demur.schema.findings import Performance

Pictures = Sequence[tuple[Image.Image, str]]


def _localisation_row(title: str, found: Localisation) -> list[str]:
    return [title, *map(counted, (found.boxed, found.overlapping, found.misplaced))]


def found_sections(found: FoundBoxes | None, given: Performance, terms: Terms, misses: Pictures) -> list[Section]:
    if found is None:
        return []
    by_site = (_localisation_row(f"{name}, left out", own) for name, own in found.localisation_by_site.items())
    blocks: list[Block] = [
        "Every given box was hidden, and each case got its box from a finder that was trained outside its fold. "
        "Found boxes have their own calibration, gate and thresholds, so these bounds cover the finder's mistakes.",
        Table(
            "Against the given boxes. IoU is the area that two boxes share, over the area that they cover.",
            ["Cases", "Get a box", "Of those, IoU 0.5 or more", "Wrong place: IoU under 0.1"],
            [_localisation_row("Out of fold", found.localisation), *by_site],
        ),
        metrics_table({"Found boxes": found, "Given boxes": given}),
        *outcome_blocks(found, terms, {"Given boxes": given}),
        *evidence_blocks(found.policy),
    ]
    if empty := found.empty_frames:
        row = ["Out of fold", *map(counted, (empty.boxed, empty.ruled_in, empty.ruled_out))]
        blocks.append(Table("Frames without a lesion.", ["Frames", "Get a box", "Ruled in", "Ruled out"], [row]))
    if misses:
        caption = "Misses, the finder's surest first. The given box is dashed and blue, and the found one orange."
        blocks.append(Gallery(caption, misses))
    return [Section("Found boxes", blocks), Section("Sites, with found boxes", sites_section(found.sites).blocks)]


def robustness_section(found: Sequence[Disturbed]) -> Section:
    if not found:
        return Section("Robustness", [])
    locates = any(own.located is not None for own in found)
    rows = [
        [
            own.change,
            number(own.auroc),
            share(own.tiers_changed),
            str(own.crossed),
            share(own.decided),
            NONE if own.probability_shift is None else f"{100 * own.probability_shift:+.1f}",
            *([share(own.located)] if locates else []),
        ]
        for own in found
    ]
    header = ["Change", "AUROC", "Tiers changed", "From out to in, or back", "Decided", "Mean probability, in points"]
    caption = f"{found[0].cases} cases, scored again with {found[0].boxes} boxes after each change."
    return Section("Robustness", [Table(caption, [*header, *(["Boxed well"] if locates else [])], rows)])
