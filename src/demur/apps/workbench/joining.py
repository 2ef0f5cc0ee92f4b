"""Labels from a pathology or registry table, joined to the list's entries by accession number or patient id."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from demur.apps.workbench.cases import IS_ENTRY, Case, Opinion, now
from demur.apps.workbench.desk import Desk
from demur.apps.workbench.drops import without_options
from demur.apps.workbench.exams import EXAM_HEADERS, dicom_patient, without_issuer
from demur.data.labels import class_key, is_missing, spelt_as
from demur.data.policy import LABEL_SOURCES, label_source
from demur.errors import InputError
from demur.io.exams import side_named
from demur.io.reading import set_aside_in_words
from demur.io.tables.cells import Upload
from demur.io.tables.table import key, read_table

Role = Literal["accession", "patient", "side", "date", "label", "source"]

_USUAL_HEADERS: dict[Role, str] = {
    "accession": EXAM_HEADERS["accession"] + "|exam(id)?",
    "patient": r"patient(id|no|nr|number)|mrn|pid|patient",
    "side": EXAM_HEADERS["side"],
    "date": r"(biopsy|surgery|result|report|diagnosis|pathology)?date",
    "label": r"label|(final)?(diagnosis|result|pathology|histology|outcome)",
    "source": r"(label)?source",
}
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
_MOST_VALUES = 200


class Settings(BaseModel):
    """What the user has chosen in the preview."""

    columns: dict[Role, str] | None = None
    """None asks for the usual headers."""
    classes: dict[str, str] = {}
    """The class that each of the table's results means."""
    source: str = ""
    """For rows that name none."""


class Line(BaseModel):
    """One row of the table. It gives a label if `problem` is empty."""

    row: int
    names: str
    result: str
    label: str = ""
    source: str = ""
    number: int | None = None
    case: str = ""
    problem: str = ""
    remark: str = ""


class Preview(BaseModel):
    headers: list[str]
    columns: dict[Role, str]
    classes: dict[str, str]
    lines: list[Line]
    labelled: int
    """How many entries get a label."""
    without_a_row: int
    notes: list[str]


class _Row(NamedTuple):
    accession: str
    patient: str
    side: str
    date: str
    label: str
    source: str


def _plain(identifier: str) -> str:
    return re.sub(r"^(\d+)[.,]0$", r"\1", "" if is_missing(identifier) else identifier.casefold())


def _is_before(one: str, other: str) -> bool:
    """Of two dates. In any form but year-month-day only the years are compared, as 01/02 has two meanings."""
    for pattern in (r"\d{4}-\d\d-\d\d", r"\b\d{4}"):
        if (first := re.search(pattern, one)) and (second := re.search(pattern, other)):
            return first[0] < second[0]
    return False


class _Index:
    """Entries by one kind of id. Spreadsheets drop leading zeros, so those count only between two that differ so."""

    def __init__(self, named: Iterable[tuple[str, Case]]) -> None:
        self._by_name: dict[str, dict[int, Case]] = defaultdict(dict)
        self._padded: dict[str, set[str]] = defaultdict(set)
        for name, case in ((_plain(name), case) for name, case in named):
            self._by_name[name][case.number] = case
            self._padded[name.lstrip("0")].add(name)

    def find(self, name: str) -> tuple[list[Case], str]:
        """The entries, and a remark if the match is not exact."""
        if found := self._by_name.get(name) or self._by_name.get(dicom_patient(name)):
            return list(found.values()), ""
        if name.isdecimal() and len(padded := self._padded[name.lstrip("0")] - {""}) == 1:
            return list(
                self._by_name[min(padded)].values()
            ), f"Taken for {min(padded)}, which differs in leading zeros."
        return [], ""


class _Matcher:
    def __init__(self, entries: Sequence[Case]) -> None:
        accessions, patients = [], []
        for case in entries:
            details = case.state.details
            exam = details.id.removesuffix(f" {details.side}") if case.is_exam else ""
            accessions.append((details.accession or exam, case))
            patients += [(details.patient, case), *[(without_issuer(details.patient), case)] * bool(details.study)]
        self._accessions, self._patients = _Index(accessions), _Index(patients)

    def match(self, row: _Row) -> tuple[Case, str]:
        """The one entry that a row is about, and any remark. Raises InputError with the reason if there is none."""
        accession, patient, side = _plain(row.accession), _plain(row.patient), side_named(row.side)
        if not (accession or patient):
            raise InputError("It has no accession number or patient id.")
        if any(map(_ROUNDED.fullmatch, (accession, patient))):
            raise InputError("A spreadsheet has rounded its id. Export the table again, with ids as text.")
        theirs, remark = self._patients.find(patient) if patient else ([], "")
        found, remark = self._accessions.find(accession) if accession else (theirs, remark)
        if not found:
            raise InputError(f"Nothing in the list has this {'accession number' if accession else 'patient id'}.")
        if patient and not (found := [case for case in found if case in theirs]):
            raise InputError("The list has this accession number under another patient id.")
        if side and not (found := [case for case in found if case.state.details.side in ("", side)]):
            raise InputError(f"The list has no exam of the {side} side for it.")
        if not side and not is_missing(row.side) and any(case.state.details.side for case in found):
            raise InputError("Its side is neither left nor right, and the exam is of one side.")
        if not accession and not (found := [own for own in found if not _is_before(row.date, own.state.details.date)]):
            raise InputError("It is dated before this patient's exam.")
        if len(found) > 1:
            by_side = len({case.state.details.side for case in found}) == len(found)
            raise InputError(f"It fits {len(found)} cases. Give its {'side' if by_side else 'accession number'}.")
        return found[0], remark


def _usual_columns(headers: Sequence[str]) -> dict[Role, str]:
    """Of two headers that fit, such as Patient and Patient ID, the longer."""
    fitting = {
        role: [own for own in headers if re.fullmatch(usual, key(own))] for role, usual in _USUAL_HEADERS.items()
    }
    return {role: max(own, key=len, default="") for role, own in fitting.items()}


def _line(number: int, row: _Row, matcher: _Matcher, classes: Mapping[str, str], usual_source: str) -> Line:
    names = " ".join(filter(None, (row.accession, row.patient, row.side, row.date)))
    source = own if (own := label_source(row.source)) in LABEL_SOURCES else usual_source
    line = Line(row=number, names=names, result=row.label, label=classes.get(row.label, ""), source=source)
    try:
        case, line.remark = matcher.match(row)
    except InputError as error:
        return line.model_copy(update={"problem": str(error)})
    details = case.state.details
    line.number, line.case = (
        case.number,
        " · ".join(dict.fromkeys(filter(None, (details.patient, details.date, details.id)))),
    )
    if not line.label:
        line.problem = "Its result has no class." if row.label in classes else "It has no result."
    elif not line.source:
        line.problem = f"Its source is none of {', '.join(LABEL_SOURCES)}. Choose one for such rows."
    return line


def _settle(lines: Sequence[Line], positive: Sequence[str]) -> Line | None:
    """The one of an entry's rows that labels it. A positive result does; a negative one only if all are."""
    usable = [line for line in lines if not line.problem]
    best = next((line for line in usable if line.label in positive), None)
    if best is None and len(usable) == len(lines) and len({line.label for line in lines}) == 1:
        best = lines[0]
    for line in usable:
        if best is None:
            line.problem = "Another row of this case has another result, or none."
        elif line.label != best.label:
            line.problem = f"Row {best.row} is positive, and so is its case."
    return best


def _with_label(entry: Case, line: Line, table: str) -> Case:
    opinion = Opinion(label=line.label, author=table, at=now(), source=line.source, by_file=True, joined=True)
    if any((class_key(own.label), own.source) == (class_key(line.label), line.source) for own in entry.state.opinions):
        return entry
    return entry._replace(state=entry.state.replace(opinions=(*entry.state.opinions, opinion)))


def _effect(before: Case, after: Case) -> str:
    if after.state.conflict:
        return "It differs from a label that the case has, so someone must settle it."
    if before.state.opinions and class_key(before.state.label) != class_key(after.state.label):
        return "It takes the place of a reading."
    return "The case has this label already." if before == after else ""


def join(desk: Desk, upload: Upload, settings: Settings, apply: bool, agreed: bool) -> Preview:
    """What the table would do to the list. It is done only with `apply`."""
    workspace, card = desk.workspace, desk.workspace.predictor.card
    try:
        table = read_table(upload, (), {})
    except InputError as error:
        raise InputError(without_options(str(error))) from None
    columns = settings.columns or _usual_columns(list(table.others))
    cells = [table.others.get(columns.get(role, ""), [""] * len(table.rows)) for role in _USUAL_HEADERS]
    rows = list(map(_Row._make, zip(*cells, strict=True)))
    results = [
        name for name, _ in Counter(row.label for row in rows if not is_missing(row.label)).most_common(_MOST_VALUES)
    ]
    chosen = {name: settings.classes.get(name, spelt_as(card.classes, name)) for name in results}
    classes = {name: label if label in card.classes else "" for name, label in chosen.items()}
    with workspace.database.transaction():
        entries = {case.number: case for case in workspace.cases.where(f"{IS_ENTRY} AND NOT removed")}
        matcher, of_entries, labelled = _Matcher(list(entries.values())), defaultdict(list), 0
        source = settings.source if settings.source in LABEL_SOURCES else ""
        lines = [_line(number, row, matcher, classes, source) for number, row in zip(table.rows, rows, strict=True)]
        for line in (own for own in lines if own.number):
            of_entries[line.number or 0].append(line)
        unread = (number for number in of_entries if not desk.own_label(entries[number]))
        desk.disclose("The preview shows each case's result.", max(unread, default=0), agreed)
        for number, own in of_entries.items():
            if best := _settle(own, card.positive):
                after, labelled = _with_label(entries[number], best, upload.name), labelled + 1
                best.remark = f"{best.remark} {_effect(entries[number], after)}".strip()
                if apply and after != entries[number]:
                    workspace.cases.change(number, "label", after.state, desk.name)
    return Preview(
        headers=list(table.others),
        columns=columns,
        classes=classes,
        lines=lines,
        labelled=labelled,
        without_a_row=len(entries) - len(of_entries),
        notes=[*map(without_options, table.notes), *set_aside_in_words(table.set_aside)],
    )
