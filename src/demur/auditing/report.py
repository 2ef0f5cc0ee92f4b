"""The report of `audit`."""

from collections.abc import Sequence

from PIL import Image

from demur.auditing.findings import MEANINGS, Audit, audit_verdicts
from demur.cohorts.account import shown
from demur.cohorts.cohort import Problem
from demur.cohorts.listing import SetAside
from demur.findings.text import estimate
from demur.report.blocks import Block, Bullets, Gallery, Report, Section, Table
from demur.report.model_card import problem_rows

Pictures = Sequence[tuple[Image.Image, str]]

_EXAMPLES = 5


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
    return [
        Table(f"It was read as {found.layout}. files.csv lists every file.", ["Taken for", "Such as", "Count"], rows, 2)
    ]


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
    sections = [
        Section("What was read", _reading_blocks(found, set_aside)),
        Section("Problems", _problem_blocks(found, problems)),
        Section(
            "Classes, and what they could certify",
            [
                Table(
                    "Usable cases. A group is a patient, joined by any copies.", ["Class", "Cases", "Groups"], classes
                ),
                Bullets(found.capacity),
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
    return Report("Cohort audit", found.cohort, audit_verdicts(found), sections)
