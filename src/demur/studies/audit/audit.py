"""`demur audit`: all that is wrong with a cohort, and a manifest to train on. It needs no network and no weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from demur.arguments import command, names
from demur.data.case import UNUSABLE
from demur.data.checked import (
    MIDDLE_FRAME,
    CheckedCohort,
    file_problems,
    label_conflicts,
    missing_labels,
    nothing_usable,
)
from demur.data.cohort import Cohort, Problem, SetAside
from demur.data.crop import Crop
from demur.data.labels import amount, class_key, class_names, positive_classes
from demur.data.patients import Patients
from demur.data.performance import Record, Standing
from demur.data.recipe import Recipe
from demur.data.settings import load_recipe
from demur.errors import option
from demur.files import content_key
from demur.io.locating import is_file
from demur.io.reading import Purpose, read_cohort, shown
from demur.io.rows import ReadOptions
from demur.io.sites import Naming
from demur.options import AuditOptions
from demur.progress import Notices, say
from demur.report.findings.study import ClassCount, class_table
from demur.report.findings.targets import capacity
from demur.report.model_card import problem_rows
from demur.report.page import Block, Bullets, Gallery, Pictures, Report, Section, Table
from demur.report.text import Verdict, estimate, number, worst_first
from demur.stats.arrays import Bools
from demur.studies.audit.checks import Copies, Shortcut, Survey, find_copies, shortcuts, survey
from demur.studies.output import Result, Run, relative_path, started, view_cells
from demur.studies.study import read_for_recipe, recipe_files

_SHEET = 48
_PAIRS = 6

_EXAMPLES = 5

_NEARLY_PERFECT = 0.99
_CLINICAL = re.compile(r"rads|grade|shape|margin|echo|calcif|composition|(?<![a-z])age(?![a-z])", re.IGNORECASE)
_HOSPITAL = re.compile(r"^site$|^column (hospital|cent(re|er)|institution)([ _-]?(name|id))?$", re.IGNORECASE)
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
    "relabelled_copy": "A near copy has another label, so check both",
    "conflicting_labels": "The same box has two labels",
    "split_leak": "A patient or a copy is in two splits",
    "overlap": "Also in the other cohort",
}


def _group_names(cases: CheckedCohort, patients: Patients) -> list[str]:
    """Named by their pictures, so that two audited manifests can be joined without merging strangers.

    A case that may be any patient's gets no name, so that no bound counts it later either.
    """
    pictures: dict[int, set[str]] = defaultdict(set)
    for group, check in zip(patients.group, cases.checks, strict=True):
        pictures[group] |= check.fingerprints
    names = {group: f"group-{content_key(min(own))[:12]}" for group, own in pictures.items()}
    return list(pd.Series(patients.group).map(names).mask(patients.unattributed, ""))


def audited_manifest(cases: CheckedCohort, patients: Patients, folder: Path) -> pd.DataFrame:
    """A row for each view of these usable cases. Masks have become boxes, and `group` stands in for the patient."""
    cohort, groups, rows = cases.cohort, _group_names(cases, patients), []
    records, extras = list(cohort.cases.itertuples()), cohort.extra.to_numpy()
    for place in cases.input_order:
        case, views = records[place], cohort.views[place]
        for view in views:
            shown = view_cells(view, folder)
            row = {
                "image": shown["image"],
                "id": case.id,
                "label": case.label,
                "group": groups[place],
                "lesion": case.id if len(views) > 1 else "",
                "split": case.split,
                "source_patient": case.patient,
                **shown,
            }
            for name, value in zip(cohort.extra, extras[place], strict=True):
                row[f"source_{name}" if name.casefold() in row else name] = value
            rows.append(row)
    table = pd.DataFrame(rows, dtype=object)
    return table.loc[:, (table != "").any() | (table.columns == "image")]


def file_table(cohort: Cohort, folder: Path) -> pd.DataFrame:
    """What each file was taken for, and why any file or row was set aside. Paths start from `folder`."""
    account = cohort.account
    images = (view.path for views in cohort.views for view in views if is_file(view.path))
    used = {"case": dict.fromkeys(images), "mask": sorted(account.masks), "annotation": sorted(account.annotations)}
    rows = [(relative_path(folder, path), role, "") for role, paths in used.items() for path in paths]
    rows += [
        (relative_path(folder, what) if isinstance(what, Path) else what, "set_aside", reason)
        for what, reason in account.set_aside
    ]
    return pd.DataFrame(rows, columns=["file", "role", "reason"])


def _positive(classes: list[str], named: list[str]) -> list[str]:
    """A cohort is never refused for its class names, so none may be positive."""
    return positive_classes(classes, named) if named or {class_key(name) for name in classes} <= {"0", "1"} else []


def _capacity(labels: pd.Series, patients: Patients, positive: list[str], recipe: Recipe) -> list[str]:
    units = labels[patients.independent]
    choices = [positive] if positive else [[name] for name in class_names(labels)[:5]]
    return [
        f"With {', '.join(choice)} positive: "
        f"{' '.join(capacity(int(units.isin(choice).sum()), len(units), recipe.policy))}"
        for choice in choices
    ]


def _case_problems(cases: CheckedCohort, notices: Notices) -> list[Problem]:
    cohort = cases.cohort
    problems = file_problems(cohort.cases.id, cases.checks) + label_conflicts(cohort, cases.checks)
    if cohort.cases.label.any():
        problems += missing_labels(cohort)
    else:
        notices.add("No case has a label. That is enough for predict and monitor, but not for train.")
    if any(check.middle_frame for check in cases.checks):
        notices.add(MIDDLE_FRAME)
    if cases.patients.unattributed.any():
        notices.add(*cases.patients.caveats(cohort.keys))
    return problems


def _contact_sheet(seen: Survey, kept: Bools, recipe: Recipe, run: Run) -> list[tuple[Image.Image, str]]:
    cases, crop = seen.cohort.cases[kept], recipe.crop
    each = max(_SHEET // max(cases.label.nunique(), 1), 1)
    sample = cases.groupby("label").head(each).head(_SHEET).sort_values("label")
    return [
        (shown, f"{case.id}: {case.label or 'no label'}")
        for case in sample.itertuples()
        if (view := seen.first_views[case.Index]) and (shown := run.crop_to_show(view, crop))
    ]


def _twins(seen: Survey, copies: Copies, run: Run) -> list[tuple[Image.Image, str]]:
    pairs = sorted({(score, min(one, other), max(one, other)) for one, other, score in copies.near})[:_PAIRS]
    return [
        (shown, f"Pair {place}: {seen.cohort.cases.id[case]}")
        for place, (_, *pair) in enumerate(pairs, 1)
        for case in pair
        if (view := seen.first_views[case]) and (shown := run.crop_to_show(view, Crop(size=224, resize="letterbox")))
    ]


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
    if _HOSPITAL.search(probe.probe):
        return Verdict(
            "fails",
            f"The {found}. A model can learn a hospital's scanner or stain in place of the disease, so folds that mix "
            f"hospitals will flatter it. Train with {option('site')}, and go by the results at left-out sites.",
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
    verdicts += [_probe_verdict(probe) for probe in found.shortcuts if probe.suspicious]
    if found.set_aside:
        text = f"Files or rows that are not cases were set aside: {sum(found.set_aside.values())}. files.csv says why."
        verdicts.append(Verdict("info", text))
    if found.identical_groups:
        groups = amount(found.identical_groups, "group")
        text = f"{counts['exact_duplicate']} cases fall into {groups} of identical images."
        verdicts.append(Verdict("too_few", text))
    if near := counts.get("near_duplicate"):
        text = f"{near} cases have near duplicates. Unless they are grouped, copies land on both sides of a split."
        verdicts.append(Verdict("fails", f"{text} The new manifest groups them."))
    for kind in ("overlap", "split_leak", "conflicting_labels", "relabelled_copy", "box_clipped", "size_mismatch"):
        if count := counts.get(kind):
            verdicts.append(Verdict("too_few", f"{MEANINGS[kind]}: {count} {'case' if count == 1 else 'cases'}."))
    if found.against and "overlap" not in counts:
        verdicts.append(Verdict("holds", f"No image or patient id is shared with {found.against}."))
    return worst_first(verdicts)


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


@command(AuditOptions)
def audit(options: AuditOptions) -> Result:
    """Write a report, `findings.csv`, `files.csv`, and `manifest.csv`: the usable cases with their copies grouped."""
    plan, second = load_recipe(options.recipe, options.overrides), None
    inputs = [options.cohort, options.against, *recipe_files(options.recipe, plan)]
    with started("audit", options, inputs, "findings.csv", "manifest.csv", "files.csv") as run:
        read = read_for_recipe(run, [options.cohort], options, plan, Naming(options.site))
        output, notices = run.output, run.notices
        if options.against is not None:
            reading = ReadOptions(encoding=options.encoding, mpp=options.mpp)
            second = read_cohort([options.against], reading, notices, Purpose(rests_on_labels=False))
            output.spare(second.files)
        positives = _positive(class_names(read.cases.label), names(options.positive))
        seen = survey(read, plan)
        problems = _case_problems(seen.cases, notices)
        bad = {
            problem.id for problem in problems if problem.problem in (*UNUSABLE, "missing_label", "conflicting_labels")
        }
        kept = ~seen.cohort.cases.id.isin(bad).to_numpy()
        if not kept.any():
            raise nothing_usable(read.name, [problem for problem in problems if problem.id in bad])
        say("Looking for copies and shortcuts.")
        copies = find_copies(seen, survey(second, plan) if second else None)
        place = {case: row for row, case in enumerate(read.cases.id)}
        problems = sorted(problems + copies.problems, key=lambda problem: place[problem.id])
        usable, patients = seen.cases.take(kept), Patients.of(copies.group, seen.cohort.unnamed)[kept]
        found = Audit(
            cases=len(read),
            cohort=read.name,
            against=second.name if second else None,
            layout=read.account.layout,
            masks=len(read.account.masks),
            annotations=len(read.account.annotations),
            set_aside=Counter(reason for _, reason in read.account.set_aside),
            usable=int(np.sum(kept)),
            problems=Counter(kind for _, kind in {(problem.id, problem.problem) for problem in problems}),
            identical_groups=copies.identical_groups,
            classes=class_table(usable.cohort.cases.label.tolist(), patients),
            capacity=_capacity(usable.cohort.cases.label, patients, positives, plan),
            shortcuts=shortcuts(seen, kept, copies.group, positives, plan.seed),
        )
        problems += [
            Problem("", "shortcut", f"{probe.probe} alone gives AUROC {number(probe.auroc.value)} for {probe.target}.")
            for probe in found.shortcuts
            if probe.suspicious
        ]
        run.write(pd.DataFrame(problem_rows(problems), columns=["id", "problem", "detail"]), "findings.csv")
        run.write(audited_manifest(usable, patients, output.folder), "manifest.csv")
        run.write(file_table(read, output.folder), "files.csv")
        pictures = _contact_sheet(seen, kept, plan, run), _twins(seen, copies, run)
        result = run.publish(found, audit_report(found, problems, read.account.set_aside, *pictures))
        return replace(result, summary=[*result.summary, f"Manifest for train: {output.folder / 'manifest.csv'}"])
