"""Patients from DICOM headers, for cases whose table names none."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from demur.io.account import amount
from demur.io.dicom.header import Header
from demur.io.rows import Row
from demur.io.tables.patient_ids import is_placeholder

_TABLE = "List the files in a manifest with a patient column"


def _shared_ids(headers: Sequence[Header]) -> set[str]:
    """Ids that stand for no one patient: a stock word, or one id for all, under several names."""
    ids, people = {header.patient for header in headers} - {""}, defaultdict(set)
    for header in headers:
        people[header.patient].add(header.person)
    one_for_all = ids if len(ids) == 1 and all(len(people[own] - {""}) > 1 for own in ids) else set()
    return one_for_all | set(filter(is_placeholder, ids))


def join_named_patients(rows: Sequence[Row], headers: Mapping[Path, Header]) -> list[str]:
    """Give a row with no patient that of the rows whose header has the same id. Gives notes."""
    known = [(row, headers[row.path]) for row in rows if row.path in headers]
    shared, named = _shared_ids([header for _, header in known]) | {""}, defaultdict(set)
    for row, header in known:
        if row.patient and header.patient not in shared:
            named[header.patient].add(row.patient.casefold())
    spelling = {row.patient.casefold(): row.patient for row in rows}
    gaps = [(row, named[header.patient]) for row, header in known if not row.patient and header.patient in named]
    for row, patients in gaps:
        row.patient = spelling[min(patients)]
    notes = [f"{len(gaps)} rows with no patient take that of a row with the same DICOM patient id."] if gaps else []
    if split := [patients for patients in named.values() if len(patients) > 1]:
        one, other, *_ = sorted(split[0])
        notes.append(
            f"{len(split)} DICOM patient ids each belong to several of the table's patients, such as {spelling[one]} "
            f"and {spelling[other]}. The table is believed. If it is wrong, add --column patient=none."
        )
    return notes


def group_by_header(rows: Sequence[Row], headers: Mapping[Path, Header]) -> tuple[list[str], list[str]]:
    """Name each row's patient by a serial number, so that the real id goes no further. Gives notes and questions."""
    known = [(row, headers[row.path]) for row in rows if not row.patient and row.path in headers]
    shared, names, by_study = _shared_ids([header for _, header in known]), dict[str, str](), 0
    for row, header in known:
        own_id = "" if header.patient in shared else header.patient
        row.hidden_patient = own_id or header.study
        by_study += bool(header.study and not own_id)
        if row.hidden_patient:
            row.patient = names.setdefault(row.hidden_patient.casefold(), f"dicom-patient-{len(names) + 1}")
    notes, questions = [], []
    if len(names) and by_study < sum(bool(row.patient) for row, _ in known):
        patients = amount(len(names), "patient")
        notes.append(f"Cases with no patient are grouped by DICOM's patient id: {patients}, renamed here.")
    if by_study:
        notes.append(
            f"{by_study} DICOM files have no patient id of their own, so each study counts as one patient. If a "
            f"patient has several studies, the results are too good. {_TABLE} to say so."
        )
    if anonymous := sum(header.patient in shared for _, header in known):
        stock = next(filter(is_placeholder, sorted(shared)), "")
        found = f"the patient id {stock}" if stock else "one patient id, under several names"
        if anonymous > 1:
            questions.append(
                f"{anonymous} DICOM files have {found}, which tells no patient from another. {_TABLE}, or add "
                "--column patient=none if each study is another patient's."
            )
    return notes, questions
