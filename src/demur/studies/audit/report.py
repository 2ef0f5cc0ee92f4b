"""The report of `audit`."""

import re
from collections.abc import Sequence

from demur.data.cohort import Problem, SetAside
from demur.data.performance import Record, Standing
from demur.errors import option
from demur.io.reading import shown
from demur.report.findings.study import ClassCount
from demur.report.model_card import problem_rows
from demur.report.page import Block, Bullets, Gallery, Pictures, Report, Section, Table
from demur.report.text import Verdict, estimate, number, worst_first
from demur.studies.audit.checks import Shortcut

_EXAMPLES = 5

_NEARLY_PERFECT = 0.99
_CLINICAL = re.compile(r"rads|grade|shape|margin|echo|calcif|composition|(?<![a-z])age(?![a-z])", re.IGNORECASE)
MEANINGS = {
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


class Audit(Record):
    """`problems` counts the cases that have each kind."""

    cases: int
    cohort: str
    against: str | None
    layout: str
    masks: int
    annotations: int
    set_aside: dict[str, int]
    usable: int
    problems: dict[str, int]
    identical_groups: int
    classes: list[ClassCount]
    capacity: list[str]
    shortcuts: list[Shortcut]


def _problem_blocks(found: Audit, problems: Sequence[Problem]) -> list[Block]:
    if not found.problems:
        return ["None was found."]
    kinds = [kind for kind in MEANINGS if kind in found.problems]
    counts = [[kind, MEANINGS[kind], str(found.problems[kind])] for kind in kinds]
    examples = [
        problem for kind in kinds for problem in [item for item in problems if item.problem == kind][:_EXAMPLES]
    ]
    caption = f"Up to {_EXAMPLES} of each kind. findings.csv has them all."
    return [
        Table("By kind.", ["Problem", "Meaning", "Cases"], counts, 2),
        Table(caption, ["Case", "Problem", "Detail"], problem_rows(examples), 3),
    ]


def _reading_blocks(found: Audit, set_aside: Sequence[SetAside]) -> list[Block]:
    rows = [
        ["Cases", "", f"{found.cases:,}"],
        ["Masks", "", f"{found.masks:,}"],
        ["Annotation files and tables", "", f"{found.annotations:,}"],
    ]
    for reason, count in found.set_aside.items():
        examples = sorted(shown(what) for what, own in set_aside if own == reason)[:_EXAMPLES]
        rows.append([f"Set aside: {reason}", ", ".join(examples), f"{count:,}"])
    caption = f"It was read as {found.layout}. files.csv lists every file."
    return [Table(caption, ["Taken for", "Such as", "Count"], rows, 2)]


def _probe_verdict(probe: Shortcut) -> Verdict:
    """Only the image's size can never be a sign of disease, and the model sees no column."""
    found = f"{probe.probe} alone gives AUROC {number(probe.auroc.value)}"
    if probe.probe == "image size":
        return Verdict(
            "fails", f"Shortcut: {found}. That is no sign of disease, so the classes were gathered differently."
        )
    if not probe.probe.startswith("column "):
        status: Standing = "fails" if (probe.auroc.value or 0) >= _NEARLY_PERFECT else "too_few"
        return Verdict(
            status,
            f"Possible shortcut: {found}. The model can see it. demur can't know whether it is a sign of the disease "
            "or comes from how the cases were gathered.",
        )
    if (probe.auroc.value or 0) >= _NEARLY_PERFECT:
        return Verdict("too_few", f"The {found}, so it may be the label by another name. The model never sees it.")
    if _CLINICAL.search(probe.probe):
        return Verdict(
            "info",
            f"The {found}. By its name it is a clinical finding, which ought to predict the outcome, and no leak. "
            f"The model never sees it; {option('compare')} sets a grade beside the model.",
        )
    return Verdict(
        "too_few",
        f"The {found}. The model never sees it. demur can't know whether it is a clinical finding, which is harmless, "
        "or marks a scanner or a source that shows in the images, which is a shortcut.",
    )


def audit_verdicts(found: Audit) -> list[Verdict]:
    counts, verdicts = found.problems, []
    if bad := found.cases - found.usable:
        text = f"{bad} of {found.cases} cases can't be trained on, and are left out of the new manifest."
        verdicts.append(Verdict("fails", text))
    else:
        verdicts.append(Verdict("holds", f"All {found.cases} cases can be read."))
    if found.set_aside:
        text = f"{sum(found.set_aside.values())} files or rows are no cases, and were set aside. files.csv says why."
        verdicts.append(Verdict("info", text))
    if found.identical_groups:
        text = f"{counts['exact_duplicate']} cases fall into {found.identical_groups} groups of identical images."
        verdicts.append(Verdict("too_few", text))
    if near := counts.get("near_duplicate"):
        text = f"{near} cases have near duplicates. Unless they are grouped, copies land on both sides of a split."
        verdicts.append(Verdict("fails", f"{text} The new manifest groups them."))
    for kind in ("box_clipped", "size_mismatch", "conflicting_labels", "split_leak", "overlap"):
        if count := counts.get(kind):
            verdicts.append(Verdict("too_few", f"{MEANINGS[kind]}: {count} {'case' if count == 1 else 'cases'}."))
    if found.against and "overlap" not in counts:
        verdicts.append(Verdict("holds", f"No image or patient id is shared with {found.against}."))
    return worst_first([*verdicts, *(_probe_verdict(probe) for probe in found.shortcuts if probe.suspicious)])


def audit_report(
    found: Audit, problems: Sequence[Problem], set_aside: Sequence[SetAside], sheet: Pictures, twins: Pictures
) -> Report:
    classes = [[row.name or "(no label)", str(row.cases), str(row.patients)] for row in found.classes]
    probes = [
        [probe.probe, probe.target, estimate(probe.auroc), "yes" if probe.suspicious else "no"]
        for probe in found.shortcuts
    ]
    caption = (
        "Five-fold AUROC of a logistic model that sees one thing only, with copies and patients kept together. A high "
        "value may be a true sign, such as a nodule's shape, or an accident of collection that a network will learn."
    )
    shortcuts = Table(caption, ["Probe", "Class", "AUROC (95% CI)", "Suspicious"], probes, 2)
    usable = Table("Usable cases. A group is a patient, joined by any copies.", ["Class", "Cases", "Groups"], classes)
    pairs = Gallery("The least certain matches, in pairs. If these are copies, the rest are too.", twins)
    sections = [
        Section("What was read", _reading_blocks(found, set_aside)),
        Section("Problems", _problem_blocks(found, problems)),
        Section("Classes, and what they could certify", [usable, Bullets(found.capacity)]),
        Section("Shortcuts", [shortcuts if probes else "Probes need labels of two classes."]),
        Section("Contact sheet", [Gallery("A seeded sample of the crops, as the model will see them.", sheet)]),
        Section("Near duplicates", [pairs]),
    ]
    return Report("Cohort audit", found.cohort, audit_verdicts(found), sections)
