"""Which column of a table names the patients, and whether it can be believed."""

from collections.abc import Mapping
from typing import NamedTuple

from demur.cohorts.tables import Table


class PatientColumn(NamedTuple):
    ids: list[str]
    notes: list[str]
    questions: list[str]
    spare_group: list[str] | None


def is_placeholder(patient_id: str) -> bool:
    return patient_id.casefold() in ("anonymous", "unknown")


def read_patients(table: Table, columns: Mapping[str, str]) -> PatientColumn:
    if not any(table.text("patient")) or ("group" in columns and "patient" not in columns):
        return PatientColumn(table.text("group"), [], [], None)
    return PatientColumn(table.text("patient"), [], [], table.text("group") if "group" in table.roles else None)
