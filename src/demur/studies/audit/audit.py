"""`demur audit`: all that is wrong with a cohort, and a manifest to train on. It needs no network and no weights."""

from collections import Counter, defaultdict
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
from demur.data.cohort import Cohort, Problem
from demur.data.labels import class_key, class_names, positive_classes
from demur.data.patients import Patients
from demur.data.recipe import Recipe
from demur.data.settings import load_recipe
from demur.files import content_key
from demur.io.loading import load_view, picture
from demur.io.locating import is_file
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.options import AuditOptions
from demur.progress import Notices, say
from demur.report.findings.study import class_table
from demur.report.findings.targets import capacity
from demur.report.model_card import problem_rows
from demur.report.text import number
from demur.stats.arrays import Bools
from demur.studies.audit.checks import Copies, Survey, find_copies, shortcuts, survey
from demur.studies.audit.report import Audit, audit_report
from demur.studies.output import Result, relative_path, started, view_cells
from demur.studies.study import read_for_recipe, recipe_files

_SHEET = 48
_PAIRS = 6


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


def _contact_sheet(seen: Survey, kept: Bools, recipe: Recipe) -> list[tuple[Image.Image, str]]:
    cases, crop = seen.cohort.cases[kept], recipe.crop
    each = max(_SHEET // max(cases.label.nunique(), 1), 1)
    sample = cases.groupby("label").head(each).head(_SHEET).sort_values("label")
    return [
        (Image.fromarray(load_view(view, [crop])[1][crop].squeeze()), f"{case.id}: {case.label or 'no label'}")
        for case in sample.itertuples()
        if (view := seen.first_views[case.Index])
    ]


def _twins(seen: Survey, copies: Copies) -> list[tuple[Image.Image, str]]:
    pairs = sorted({(score, min(one, other), max(one, other)) for one, other, score in copies.near})[:_PAIRS]
    return [
        (picture(view).image, f"Pair {place}: {seen.cohort.cases.id[case]}")
        for place, (_, *pair) in enumerate(pairs, 1)
        for case in pair
        if not seen.cases.checks[case].status and (view := seen.first_views[case])
    ]


@command(AuditOptions)
def audit(options: AuditOptions) -> Result:
    """Write a report, `findings.csv`, `files.csv`, and `manifest.csv`: the usable cases with their copies grouped."""
    plan, second = load_recipe(options.recipe, options.overrides), None
    inputs = [options.cohort, options.against, *recipe_files(options.recipe, plan)]
    with started("audit", options, inputs, "findings.csv", "manifest.csv", "files.csv") as run:
        read, output, notices = read_for_recipe(run, [options.cohort], options, plan), run.output, run.notices
        if options.against is not None:
            reading = ReadOptions(encoding=options.encoding, mpp=options.mpp)
            second = read_cohort([options.against], reading, notices, Purpose(rests_on_labels=False))
            output.spare(second.files)
        positives = _positive(class_names(read.cases.label), names(options.positive))
        seen = survey(read, plan)
        problems = _case_problems(seen.cases, notices)
        bad = {problem.id for problem in problems if problem.problem in (*UNUSABLE, "missing_label")}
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
        pictures = (_contact_sheet(seen, kept, plan), _twins(seen, copies)) if options.images else ([], [])
        result = run.publish(found, audit_report(found, problems, read.account.set_aside, *pictures))
        return replace(result, summary=[*result.summary, f"Manifest for train: {output.folder / 'manifest.csv'}"])
