"""The report of `audit`."""

from collections.abc import Sequence

from PIL import Image

from demur.cohorts.cohort import Problem
from demur.findings.cases import Finding
from demur.report.blocks import Block, Bullets, Gallery, Report, Section, Table, Verdict
from demur.report.text import estimate, number

Pictures = Sequence[tuple[Image.Image, str]]

_EXAMPLES = 5
_MEANINGS = {
    "missing_file": "The file is not there",
    "unreadable": "The file can't be decoded",
    "too_large": "The file is past a size limit",
    "blank": "The image or its box is one flat shade",
    "bad_annotation": "The box, mask or row can't be used",
    "box_outside": "The box lies largely outside the image",
    "missing_label": "There is no label",
    "box_clipped": "The box overhangs the image, and is clipped",
    "size_mismatch": "The annotation states another image size",
    "exact_duplicate": "Identical pixels appear more than once",
    "near_duplicate": "A flipped, rotated or re-encoded copy exists",
    "conflicting_labels": "The same box has two labels",
    "split_leak": "A patient or a copy is in two splits",
    "overlap": "Also in the other cohort",
}


def _verdicts(found: Finding) -> list[Verdict]:
    counts, bad = found["problems"], found["cases"] - found["usable"]
    verdicts = [
        Verdict("fails", f"{bad} of {found['cases']} cases can't be trained on, and are left out of the new manifest.")
        if bad
        else Verdict("holds", f"All {found['cases']} cases can be read.")
    ]
    if found["identical_groups"]:
        verdicts.append(
            Verdict(
                "too_few",
                f"{counts['exact_duplicate']} cases fall into {found['identical_groups']} groups of identical images.",
            )
        )
    if "near_duplicate" in counts:
        text = (
            f"{counts['near_duplicate']} cases have near duplicates. Unless they are grouped, copies land on both "
            "sides of a split."
        )
        verdicts.append(Verdict("fails", f"{text} The new manifest groups them."))
    for kind in ("box_clipped", "size_mismatch", "conflicting_labels", "split_leak", "overlap"):
        if kind in counts:
            verdicts.append(
                Verdict("too_few", f"{_MEANINGS[kind]}: {counts[kind]} {'case' if counts[kind] == 1 else 'cases'}.")
            )
    if found["against"] and "overlap" not in counts:
        verdicts.append(Verdict("holds", f"No image or patient id is shared with {found['against']}."))
    return verdicts + [
        Verdict("fails", f"Possible shortcut: {probe['probe']} alone gives AUROC {number(probe['auroc']['value'])}.")
        for probe in found["shortcuts"]
        if probe["suspicious"]
    ]


def _problem_blocks(found: Finding, problems: Sequence[Problem]) -> list[Block]:
    if not found["problems"]:
        return ["None was found."]
    kinds = [kind for kind in _MEANINGS if kind in found["problems"]]
    examples = [
        problem for kind in kinds for problem in [item for item in problems if item.problem == kind][:_EXAMPLES]
    ]
    return [
        Table(
            "By kind.",
            ["Problem", "Meaning", "Cases"],
            [[kind, _MEANINGS[kind], str(found["problems"][kind])] for kind in kinds],
            2,
        ),
        Table(
            f"Up to {_EXAMPLES} of each kind. findings.csv has them all.", ["Case", "Problem", "Detail"], examples, 3
        ),
    ]


def audit_report(found: Finding, problems: Sequence[Problem], sheet: Pictures, twins: Pictures) -> Report:
    classes = [[row["class"] or "(no label)", str(row["cases"]), str(row["patients"])] for row in found["classes"]]
    probes = [
        [probe["probe"], probe["class"], estimate(probe["auroc"]), "yes" if probe["suspicious"] else "no"]
        for probe in found["shortcuts"]
    ]
    caption = (
        "Five-fold AUROC of a logistic model that sees one thing only, with copies and patients kept together. A high "
        "value may be a true sign, such as a nodule's shape, or an accident of collection that a network will learn."
    )
    sections = [
        Section("Problems", _problem_blocks(found, problems)),
        Section(
            "Classes, and what they could certify",
            [
                Table(
                    "Usable cases. A group is a patient, joined by any copies.", ["Class", "Cases", "Groups"], classes
                ),
                Bullets(found["capacity"]),
            ],
        ),
        Section(
            "Shortcuts",
            [
                Table(caption, ["Probe", "Class", "AUROC (95% CI)", "Suspicious"], probes, 2)
                if probes
                else "Probes need labels of two classes."
            ],
        ),
        Section(
            "Contact sheet",
            [Gallery("A seeded sample of the crops, as the model will see them.", sheet)] if sheet else [],
        ),
        Section(
            "Near duplicates",
            [Gallery("The least certain matches, in pairs. If these are copies, the rest are too.", twins)]
            if twins
            else [],
        ),
    ]
    return Report("Cohort audit", found["cohort"], _verdicts(found), sections, found["notices"])
