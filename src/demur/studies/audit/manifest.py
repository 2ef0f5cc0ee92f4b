"""The tables that `audit` writes: a manifest for training, and what became of every file."""

import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.patients import Patients
from demur.files import content_key
from demur.io.locating import is_file


def _group_names(cases: CheckedCohort, patients: Patients) -> list[str]:
    """Named by their pictures, so that two audited manifests can be joined without merging strangers.

    A case that may be any patient's gets no name, so that no bound counts it later either.
    """
    pictures: dict[int, set[str]] = defaultdict(set)
    for group, check in zip(patients.group, cases.checks, strict=True):
        pictures[group] |= check.fingerprints
    names = {group: f"group-{content_key(min(own))[:12]}" for group, own in pictures.items()}
    return [
        "" if unknown else names[group] for group, unknown in zip(patients.group, patients.unattributed, strict=True)
    ]


def _from(folder: Path, path: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.10g}"


def view_cells(view: View, folder: Path) -> dict[str, str]:
    """The cells that say what a row of a manifest in `folder` shows."""
    cells = {"image": _from(folder, view.path), "frame": _number(view.frame), "mpp": _number(view.mpp)}
    return cells | dict(zip(Box._fields, map(_number, view.box or [None] * 4), strict=True))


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
    table = pd.DataFrame(rows, columns=None if rows else ["image"], dtype=object)
    return table.loc[:, (table != "").any() | (table.columns == "image")]


def file_table(cohort: Cohort, folder: Path) -> pd.DataFrame:
    """What each file was taken for, and why any file or row was set aside. Paths start from `folder`."""
    account = cohort.account
    images = (view.path for views in cohort.views for view in views if is_file(view.path))
    used = {"case": dict.fromkeys(images), "mask": sorted(account.masks), "annotation": sorted(account.annotations)}
    rows = [(_from(folder, path), role, "") for role, paths in used.items() for path in paths]
    rows += [
        (_from(folder, what) if isinstance(what, Path) else what, "set_aside", reason)
        for what, reason in account.set_aside
    ]
    return pd.DataFrame(rows, columns=["file", "role", "reason"])
