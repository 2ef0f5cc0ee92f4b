"""Which column of a table names the patients, and whether its ids can be believed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from demur.data.labels import class_key, is_spreadsheet_error, listed
from demur.errors import InputError
from demur.io.tables.id_faults import is_placeholder
from demur.io.tables.table import Table

__all__ = ["PatientColumn", "is_placeholder", "read_patients"]

_ARM_WORD = re.compile(
    r"(case|control|ctrl|patient|healthy|normal|abnormal|disease|diseased|benign|malignant|cancer|tumou?r|positive"
    r"|negative|treatment|treated|untreated|placebo|intervention|experimental|study|train|training|val|validation"
    r"|test|testing|internal|external)s?([ _-]?(group|arm|cohort|set))?|.{1,4}组"
)
_CATEGORY = re.compile(r"\D+|((group|grp|arm|cohort|class|grade|stage|site|dose)[ _-]?)?\d")
# (At most this many names, each on at least this many rows on average.)
_FEW_AND_LARGE = ((4, 2), (12, 10))


class PatientColumn(NamedTuple):
    ids: list[str]
    """One for each row. Empty where it is missing, a placeholder, or in doubt."""
    notes: list[str]
    questions: list[str]
    spare_group: list[str] | None
    """A group column that was not taken for the patient, to keep among the other columns."""
    are_groups: bool
    """The ids are a group column's."""


def _looks_like_arms(groups: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether groups are a study's arms or classes. Patients and slides are many, and have numbers in their names."""
    filled = [group.casefold() for group in groups if group]
    names = set(filled)
    if not names:
        return False
    if all(map(_ARM_WORD.fullmatch, names)):
        return True
    pairs = {(group.casefold(), label) for group, label in set(zip(groups, labels, strict=True)) if group and label}
    classes = {(group, class_key(label)) for group, label in pairs}
    if classes and len(filled) > len(names) and all(class_key(group) == label for group, label in classes):
        return True
    if len(filled) >= 2 * len(names) and 1 < len(names) == len(classes) == len({label for _, label in classes}):
        return True
    is_few = any(len(names) <= most and len(filled) >= rows * len(names) for most, rows in _FEW_AND_LARGE)
    return is_few and all(map(_CATEGORY.fullmatch, names))


def _damage(table: Table, role: str) -> tuple[list[int], str]:
    """The rows whose id in this role a spreadsheet changed, and what to tell the user."""
    damaged = table.damaged_ids(role)
    if not damaged:
        return [], ""
    cells = table.written(role)
    rows = [index for index, cell in enumerate(cells) if cell in damaged]
    first = cells[rows[0]]
    return rows, (
        f"{table.where(rows[0])}: {role} {first} looks like an id that a spreadsheet {damaged[first]}, so different "
        f"ids may have become one ({len(rows)} of {len(cells)} rows). Export the table again with that column as "
        f"text, or do without it: --column {role}=none."
    )


def _fillers(table: Table, role: str) -> list[str]:
    """What stands in a column's cells in the place of an id."""
    errors = {cell for cell in set(table.roles.get(role, ())) if is_spreadsheet_error(cell)}
    return sorted(errors | table.placeholder_ids(role))


def _filler_question(table: Table, role: str) -> str:
    if not (fillers := _fillers(table, role)) or any(table.text(role)) or table.damaged_ids(role):
        return ""
    return (
        f"{table.name}: the {role} column holds no ids, only {listed(fillers)}. Fill it in, or say that there are "
        f"none with --column {role}=none."
    )


def _arm_question(table: Table) -> str:
    groups, header = table.written("group"), table.role_headers["group"]
    if not _looks_like_arms(table.text("group"), table.text("label")):
        return ""
    return (
        f"{table.name}: the column {header} holds {listed(sorted(set(groups) - {''}))}, which look like classes or a "
        f"study's arms, and each would count as one patient. If they are patients, add --column patient={header}; "
        "if not, add --column group=none."
    )


def _refuse_to_merge(ids: Sequence[str], doubted: Sequence[int], doubt: str, lesions: list[str]) -> None:
    """Rows of one patient and lesion become one case with one tier, so a doubt about either can't wait."""
    if not doubted or not any(lesions):
        return
    cases = [(patient.casefold(), lesion) for patient, lesion in zip(ids, lesions, strict=True)]
    uses = Counter(cases)
    for index in doubted:
        if lesions[index] and uses[cases[index]] > 1:
            raise InputError(
                f"{doubt} As it is, {uses[cases[index]]} rows with lesion {lesions[index]} would be joined into one "
                "case. Unless they do show one lesion, mend the table or add --column lesion=none too."
            )


def _patient_role(table: Table, columns: Mapping[str, str]) -> str:
    if "group" not in table.roles:
        return "patient"
    if "group" in columns and ("patient" not in columns or "patient" not in table.roles):
        return "group"
    has_patients = any(table.text("patient")) or table.damaged_ids("patient") or _filler_question(table, "patient")
    return "patient" if has_patients else "group"


def read_patients(table: Table, columns: Mapping[str, str]) -> PatientColumn:
    """Each row's `patient`, or else its `group`, with the doubts about these and about `lesion` and `id`.

    `columns` is what `--column` gave. A doubt is raised at once if it would join rows into one case.
    """
    role = _patient_role(table, columns)
    ids, no_lesion = table.text(role), table.placeholder_ids("lesion")
    lesions = ["" if cell in no_lesion else cell for cell in table.written("lesion")]
    notes, spare_group = [], None
    if role == "patient" and "group" in table.roles:
        spare_group = table.written("group")
        if any(ids):
            notes.append(f"{table.name} has both a patient and a group column. Cases are grouped by patient.")

    column_doubt = _filler_question(table, role)
    if role == "group" and "group" not in columns and not column_doubt and (column_doubt := _arm_question(table)):
        ids, spare_group = [""] * len(ids), table.written("group")
    doubts = [(list(range(len(ids))), column_doubt)] if column_doubt else [_damage(table, role)]
    doubts.append(_damage(table, "lesion"))
    for rows, doubt in doubts:
        _refuse_to_merge(ids, rows, doubt, lesions)
    doubts.append(_damage(table, "id"))

    for checked in ("lesion",) if column_doubt else (role, "lesion"):
        if stand_ins := table.placeholder_ids(checked):
            count = sum(cell in stand_ins for cell in table.written(checked))
            notes.append(
                f"{table.name}: the {checked} is a placeholder ({listed(sorted(stand_ins))}) in {count} of "
                f"{len(ids)} rows, and is read as missing."
            )
    return PatientColumn(ids, notes, [doubt for _, doubt in doubts if doubt], spare_group, role == "group")
