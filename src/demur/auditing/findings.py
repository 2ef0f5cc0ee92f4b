"""What `audit` finds, and its verdicts."""

import re

from demur.auditing.shortcuts import Shortcut
from demur.findings.description import ClassCount
from demur.findings.text import number
from demur.findings.verdict import Verdict, worst_first
from demur.schema.findings import Record, Standing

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
            "The model never sees it; --compare sets a grade beside the model.",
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
