"""Which column of a table names the patients, and which ids are placeholders or were changed by a spreadsheet."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from demur.data.labels import class_key, is_missing, is_spreadsheet_error, listed
from demur.errors import InputError
from demur.io.tables.table import TextTable, column_option

_ARM_WORD = re.compile(
    r"(case|control|ctrl|patient|healthy|normal|abnormal|disease|diseased|benign|malignant|cancer|tumou?r|positive"
    r"|negative|treatment|treated|untreated|placebo|intervention|experimental|study|train|training|val|validation"
    r"|test|testing|internal|external)s?([ _-]?(group|arm|cohort|set))?|.{1,4}组"
)
_CATEGORY = re.compile(r"\D+|((group|grp|arm|cohort|class|grade|stage|site|dose)[ _-]?)?\d")
# (At most this many names, each on at least this many rows on average.)
_FEW_AND_LARGE = ((4, 2), (12, 10))

_PLACEHOLDER = re.compile(
    r"(patient)?(anon|anonym(ous|e|i[sz]ed|isiert|isé)?|an[oóô]nimo|deidentified|unknown|unidentified)(patient)?(id)?"
    r"|unk|none|nil|missing|removed|redacted|hidden|blank|empty|undefined|unspecified|default|dummy|tbd"
    r"|no(id|name|patientid)|not(available|known|given|specified|applicable|recorded)|patient(id)?"
    r"|unbekannt|inconnu|desconocido|匿名|未知|不详|不明|无|x{3,}|\*+|[\"'〃”„]+|ditto|idem|same(asabove)?"
)
_FILLER_NUMBER = re.compile(r"0{3,}|9{5,}|-1|-9+")
_NUMBERED_NEARBY = 100

_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+))?(?P<e>[eE])\+(?P<power>\d{1,3})")
_DIGITS_KEPT = 15
_DIGITS_SHOWN = 11
_PADDED_ROWS = 3

_MONTH = (
    "(?i:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|mrz|mär|mai|okt|dez|janv|févr|mars|avr|juin|juil|août|déc"
    "|ene|abr|ago|dic|fev|set|out|gen|mag|giu|lug|ott|mrt|mei)(?<![A-Z])"
)
_DAY = r"(0?[1-9]|[12]\d|3[01])"


class Identifiers(NamedTuple):
    """Each row's patient, lesion and id. Empty where it is missing, a placeholder, or in doubt."""

    patients: list[str]
    lesions: list[str]
    ids: list[str]
    notes: list[str]
    questions: list[str]
    spare_group: list[str] | None
    """A group column that was not taken for the patient, to keep among the other columns."""
    are_groups: bool
    """The patients are a group column's."""


def is_placeholder(patient_id: str) -> bool:
    """Whether an id stands for no one in particular, as ANONYMOUS and 000000 do. ANON017 and 0 are someone."""
    if is_missing(patient_id) or _FILLER_NUMBER.fullmatch(patient_id.strip()):
        return True
    return _PLACEHOLDER.fullmatch(re.sub(r"[\s_.^()<>\[\]-]", "", patient_id.casefold())) is not None


def _placeholders(ids: Collection[str]) -> set[str]:
    """The placeholders among a column's distinct ids. 0000 is none where 0001 or the like follows it."""

    def is_in_a_series(filler: str) -> bool:
        if not filler.isdecimal() or len(filler) > _DIGITS_KEPT:
            return False
        alike = (name for name in ids if len(name) == len(filler) and name.isdecimal())
        return any(0 < abs(int(name) - int(filler)) <= _NUMBERED_NEARBY for name in alike)

    return {name for name in ids if name and is_placeholder(name) and not is_in_a_series(name)}


# Written out again in full, a rounded number keeps the 6 digits that were shown, or the 15 that were stored.
_PADDED = ((_DIGITS_SHOWN, re.compile(r"[1-9]\d{5}0+")), (_DIGITS_KEPT, re.compile(r"[1-9]\d{14}0+")))


def _lost_digits(name: str) -> bool:
    if not (number := _SCIENTIFIC.fullmatch(name)):
        return False
    power = int(number["power"])
    if number["e"] == "e" and power < _DIGITS_SHOWN:
        return False  # R writes 100000 as 1e+05, and loses nothing.
    return power >= _DIGITS_KEPT or len(number["decimals"] or "") < power


def _rounded(uses: Counter[str]) -> set[str]:
    found = {name for name in uses if "+" in name and _lost_digits(name)}
    for digits, padded in _PADDED:
        long = [name for name in uses if len(name) > digits and name.isdecimal()]
        if all(map(padded.fullmatch, long)) and sum(uses[name] for name in long) >= _PADDED_ROWS:
            found.update(long)
    return found


_CONVERTED_DATE = re.compile(
    rf"{_DAY}(-|/|\. ?){_MONTH}\.?([- /]\d\d(\d\d)?)?|{_MONTH}\.?[- /]\d\d|\d{{4}}-\d\d-\d\d 00:00:00"
    r"|\d{1,2}月\d{1,2}日|\d{4}年\d{1,2}月(\d{1,2}日)?"
)
_WHOLE_DATE = re.compile(rf"{_DAY}[-/.]{_DAY}[-/.](19|20)\d\d|(19|20)\d\d[-/.](0?[1-9]|1[0-2])[-/.]{_DAY}")


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", name)))


def _dates(ids: Collection[str], may_be_days: bool) -> set[str]:
    """An id only looks like a date if another has its shape and is none, as with 2024-01-15 and 2024-01-57."""
    found = {name for name in ids if _CONVERTED_DATE.fullmatch(name)}
    if not may_be_days:
        found |= {name for name in ids if _WHOLE_DATE.fullmatch(name)}
    if not found:
        return found
    own_shapes = {_shape(name) for name in ids if name not in found}
    return {name for name in found if _shape(name) not in own_shapes}


def _damaged(ids: Iterable[str], may_be_days: bool) -> dict[str, str]:
    """What a spreadsheet did to each id that it changed. `may_be_days` lets a date written in full be an id."""
    uses = Counter(ids)
    as_dates = dict.fromkeys(_dates(uses, may_be_days), "turned into a date")
    return as_dates | dict.fromkeys(_rounded(uses), "rounded as a number")


def exam_ids(cells: Sequence[str]) -> list[str]:
    """An exam column's ids, empty where missing or a placeholder. A date is an id, and a rounded number an error."""
    ids = [re.sub(r"^(\d+)[.,]0$", r"\1", cell) for cell in cells]
    if rounded := _rounded(Counter(ids)):
        raise InputError(
            f"The exam {min(rounded)} looks like an id that a spreadsheet rounded as a number, so different exams may "
            "have become one. Export the table again with that column as text."
        )
    placeholders = _placeholders(set(ids))
    return ["" if name in placeholders else name for name in ids]


class _IdColumn:
    """A column of ids. `believed` is `written` without placeholders and the ids that a spreadsheet changed."""

    def __init__(self, table: TextTable, role: str) -> None:
        self.table, self.role, self.written = table, role, table.text(role)
        self.placeholders = set() if role == "id" else _placeholders(set(self.written))
        self.damaged = _damaged(self.written, may_be_days=role in ("group", "id"))
        self.believed = ["" if cell in self.placeholders or cell in self.damaged else cell for cell in self.written]

    def damage(self) -> tuple[list[int], str]:
        """The rows whose id a spreadsheet changed, and what to tell the user."""
        if not (rows := [index for index, cell in enumerate(self.written) if cell in self.damaged]):
            return [], ""
        first = self.written[rows[0]]
        return rows, (
            f"{self.table.where(rows[0])}: {self.role} {first} looks like an id that a spreadsheet "
            f"{self.damaged[first]}, so different ids may have become one ({len(rows)} of {len(self.written)} rows). "
            f"Export the table again with that column as text, or do without it: {column_option(self.role, 'none')}."
        )

    def filler_question(self) -> str:
        """A question, if the column holds nothing but placeholders and error values."""
        errors = set(filter(is_spreadsheet_error, set(self.table.roles.get(self.role, ()))))
        if not (fillers := sorted(errors | self.placeholders)) or any(self.believed) or self.damaged:
            return ""
        return (
            f"{self.table.name}: the {self.role} column holds no ids, only {listed(fillers)}. Fill it in, or say that "
            f"there are none with {column_option(self.role, 'none')}."
        )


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


def _arm_question(table: TextTable, groups: _IdColumn) -> str:
    if not _looks_like_arms(groups.believed, table.text("label")):
        return ""
    header = table.role_headers["group"]
    return (
        f"{table.name}: the column {header} holds {listed(sorted(set(groups.written) - {''}))}, which look like "
        "classes or a study's arms, and each would count as one patient. If they are patients, add "
        f"{column_option('patient', header)}; if not, add {column_option('group', 'none')}."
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
                f"case. Unless they do show one lesion, mend the table or add {column_option('lesion', 'none')} too."
            )


def _patient_column(table: TextTable, columns: Mapping[str, str]) -> _IdColumn:
    """The patient column, or the group column if the user named that or the patient column is empty."""
    patient = _IdColumn(table, "patient")
    is_named = "group" in columns and ("patient" not in columns or "patient" not in table.roles)
    has_patients = any(patient.believed) or patient.damaged or patient.filler_question()
    return _IdColumn(table, "group") if "group" in table.roles and (is_named or not has_patients) else patient


def read_identifiers(table: TextTable, columns: Mapping[str, str]) -> Identifiers:
    """Each row's patient, lesion and id, with the doubts about them. One that would join rows is raised at once.

    `columns` holds the headers that the user gave to roles.
    """
    patient, lesion, case = _patient_column(table, columns), _IdColumn(table, "lesion"), _IdColumn(table, "id")
    patients, are_groups, notes, spare_group = patient.believed, patient.role == "group", [], None
    if "group" in table.roles and not are_groups:
        spare_group = table.text("group")
        if any(patients):
            notes.append(f"{table.name} has both a patient and a group column. Cases are grouped by patient.")

    column_doubt = patient.filler_question()
    if are_groups and "group" not in columns and not column_doubt and (column_doubt := _arm_question(table, patient)):
        patients, spare_group = [""] * len(patients), patient.written
    doubts = [(list(range(len(patients))), column_doubt) if column_doubt else patient.damage(), lesion.damage()]
    lesions = ["" if cell in lesion.placeholders else cell for cell in lesion.written]
    for rows, doubt in doubts:
        _refuse_to_merge(patients, rows, doubt, lesions)

    for column in (lesion,) if column_doubt else (patient, lesion):
        if count := sum(cell in column.placeholders for cell in column.written):
            notes.append(
                f"{table.name}: the {column.role} is a placeholder ({listed(sorted(column.placeholders))}) in {count} "
                f"of {len(patients)} rows, and is read as missing."
            )
    questions = [doubt for _, doubt in (*doubts, case.damage()) if doubt]
    return Identifiers(patients, lesion.believed, case.believed, notes, questions, spare_group, are_groups)
