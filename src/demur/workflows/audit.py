"""`demur audit`: everything that is wrong with a cohort, at once. It needs no network and no weights."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from PIL import Image

from demur.auditing.duplicates import Copies, find_copies
from demur.auditing.report import audit_report
from demur.auditing.shortcuts import shortcuts
from demur.auditing.survey import Survey, survey
from demur.cohorts.cells import write_csv
from demur.cohorts.cohort import Problem
from demur.cohorts.labels import class_key, class_names, positive_classes
from demur.cohorts.problems import MIDDLE_FRAME, file_problems, label_conflicts, missing_labels
from demur.cohorts.reading import read_cohort
from demur.cohorts.splits import Numbers
from demur.files import PathLike
from demur.findings.performance import class_table
from demur.findings.targets import capacity
from demur.images.boxes import Box
from demur.images.loading import UNUSABLE, load_view, picture
from demur.progress import Notices, say
from demur.schema.recipe import Recipe
from demur.schema.settings import Overrides, load_recipe
from demur.stats.arrays import Bools, one_per_patient
from demur.workflows.options import Names, Reading, names, read_options
from demur.workflows.output import Result, document, output_folder

_SHEET = 48
_PAIRS = 6


def _positive(classes: list[str], named: list[str]) -> list[str]:
    """A cohort is never refused for its class names, so none may be positive."""
    return positive_classes(classes, named) if named or {class_key(name) for name in classes} <= {"0", "1"} else []


def _capacity(labels: pd.Series, group: Numbers, positive: list[str], recipe: Recipe) -> list[str]:
    units = labels[one_per_patient(group, recipe.seed)]
    choices = [positive] if positive else [[name] for name in class_names(labels)[:5]]
    return [
        f"With {', '.join(choice)} positive: "
        f"{' '.join(capacity(int(units.isin(choice).sum()), len(units), recipe.policy))}"
        for choice in choices
    ]


def _manifest(seen: Survey, kept: Bools, group: Numbers, folder: Path) -> pd.DataFrame:
    """A row for each view of the usable cases. Masks have become boxes, and `group` stands in for the patient."""
    cohort, rows = seen.cohort, []
    for case, extra, views in zip(cohort.cases.itertuples(), cohort.extra.to_numpy(), cohort.views, strict=True):
        for view in views if kept[case.Index] else ():
            rows.append(
                {
                    "image": Path(os.path.relpath(view.path.resolve(), folder.resolve())).as_posix(),
                    **{"id": case.id, "label": case.label, "group": f"group-{group[case.Index] + 1}"},
                    **{
                        "lesion": case.id if len(views) > 1 else "",
                        "split": case.split,
                        "source_patient": case.patient,
                    },
                    **{
                        name: "" if value is None else f"{value:.10g}"
                        for name, value in (("frame", view.frame), ("mpp", view.mpp))
                    },
                    **dict(
                        zip(Box._fields, [f"{edge:.10g}" for edge in view.box] if view.box else [""] * 4, strict=True)
                    ),
                }
            )
            for name, value in zip(cohort.extra, extra, strict=True):
                rows[-1][f"source_{name}" if name.casefold() in rows[-1] else name] = value
    table = pd.DataFrame(rows, columns=None if rows else ["image"], dtype=object)
    return table.loc[:, (table != "").any() | (table.columns == "image")]


def _contact_sheet(seen: Survey, kept: Bools, recipe: Recipe) -> list[tuple[Image.Image, str]]:
    cases = seen.cohort.cases[kept].sample(frac=1, random_state=recipe.seed)
    sample = (
        cases.groupby("label").head(max(_SHEET // max(cases.label.nunique(), 1), 1)).head(_SHEET).sort_values("label")
    )
    return [
        (
            Image.fromarray(load_view(view, [recipe.crop])[1][recipe.crop].squeeze()),
            f"{case.id}: {case.label or 'no label'}",
        )
        for case in sample.itertuples()
        if (view := seen.views[case.Index][0])
    ]


def _twins(seen: Survey, copies: Copies) -> list[tuple[Image.Image, str]]:
    pairs = sorted({(score, min(one, other), max(one, other)) for one, other, score in copies.near})[:_PAIRS]
    return [
        (picture(view).image, f"Pair {number}: {seen.cohort.cases.id[case]}")
        for number, (_, *pair) in enumerate(pairs, 1)
        for case in pair
        if seen.facts[case][0].usable and (view := seen.views[case][0])
    ]


def audit(
    cohort: PathLike,
    out: PathLike,
    *,
    against: PathLike | None = None,
    recipe: PathLike = "fast",
    overrides: Overrides = None,
    positive: Names = None,
    images: bool = True,
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Write a report, `findings.csv`, and `manifest.csv`: the usable cases with their copies grouped."""
    plan, notices, options = load_recipe(recipe, overrides), Notices(), read_options(reading)
    with output_folder(out, [cohort, *filter(None, [against])], force, ("findings.csv", "manifest.csv")) as output:
        read = read_cohort([Path(cohort)], options, notices, plan.mask_cases == "components")
        second = read_cohort([Path(against)], replace(options, split=None, columns={}), Notices()) if against else None
        output.spare(read.files | (second.files if second else set()))
        positives = _positive(class_names(read.cases.label), names(positive))
        seen = survey(read, plan)
        problems = file_problems(read, seen.facts) + label_conflicts(read, seen.facts)
        if read.cases.label.any():
            problems += missing_labels(read)
        else:
            notices.add("No case has a label. That is enough for predict and monitor, but not for train.")
        if any(view.middle_frame for views in seen.facts for view in views):
            notices.add(MIDDLE_FRAME)
        bad = {problem.id for problem in problems if problem.problem in (*UNUSABLE, "missing_label")}
        kept = ~read.cases.id.isin(bad).to_numpy()
        say("Looking for copies and shortcuts.")
        copies = find_copies(seen, survey(second, plan) if second else None)
        problems += copies.problems
        probes = shortcuts(seen, kept, copies.group, positives, plan.seed)
        findings = {
            "cases": len(read),
            "cohort": read.name,
            "against": second and second.name,
            "usable": int(np.sum(kept)),
            "problems": Counter(kind for _, kind in {problem[:2] for problem in problems}),
            "identical_groups": copies.identical_groups,
            "classes": class_table(read.cases.label[kept].tolist(), copies.group[kept]),
            "capacity": _capacity(read.cases.label[kept], copies.group[kept], positives, plan),
            "shortcuts": probes,
        }
        problems += [
            Problem("", "shortcut", f"{p['probe']} alone gives AUROC {p['auroc'].value:.3f} for {p['class']}.")
            for p in probes
            if p["suspicious"]
        ]
        write_csv(pd.DataFrame(problems, columns=list(Problem._fields)), output.staging / "findings.csv")
        write_csv(_manifest(seen, kept, copies.group, output.folder), output.staging / "manifest.csv")
        found = document("audit", findings, notices)
        pictures = (_contact_sheet(seen, kept, plan), _twins(seen, copies)) if images else ([], [])
        result = output.publish(found, audit_report(found, problems, *pictures), None, images)
        return replace(result, summary=[*result.summary, f"Manifest for train: {output.folder / 'manifest.csv'}"])
