"""A table as people save one: find its header, match columns to roles, read its numbers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

from demur.data.cohort import SetAside
from demur.data.labels import is_missing, is_spreadsheet_error, listed, missing_labels
from demur.errors import InputError, option
from demur.io import limits
from demur.io.tables.cells import (
    DELIMITERS,
    FRAME_NAME,
    UNCOMPUTED,
    WINDOWS_TEXT,
    NumberedRow,
    Sheet,
    Upload,
    frame_rows,
    read_text,
    read_workbook,
    text_rows,
    tidy,
)
from demur.io.tables.stray_rows import may_be_stray, stray_rows

TableSource: TypeAlias = Path | Upload | pd.DataFrame
_RoleOf: TypeAlias = Callable[[str], str | None]

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
OTHER_ROLES = ("exam", "side", "spacing", "spacing_x", "spacing_y")
"""A manifest's roles whose columns also stay among its other columns."""
_HEADER_WITHIN = 50
_NO_COLUMN = "none"
_IDENTIFIERS = ("patient", "group", "lesion")
_ALIASES = {"patientid": "patient", "lesionid": "lesion"}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_DASHES = re.compile(r"[-\u2010-\u2015\u2212\uff0d_ ]+")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def key(header: str) -> str:
    """A header without letter case, spaces, hyphens and underscores."""
    return "".join(tidy(header).casefold().split()).replace("_", "").replace("-", "")


def column_option(role: str, header: str = "NAME") -> str:
    """The option that gives a role to a column, as this user would write it."""
    return option("columns", {role: header})


def other_column(headers: Sequence[str], role: str, columns: Mapping[str, str], usual: Sequence[str] = ()) -> str:
    """The header for one of `OTHER_ROLES`: the one that `columns` names, else a `usual` one, else empty text."""
    wanted = [columns[role]] if role in columns else usual or [role]
    found = [header for name in wanted for header in headers if key(header) == key(name)]
    if not found and role in columns and key(columns[role]) != _NO_COLUMN:
        raise InputError(
            f"{column_option(role, columns[role])}: there is no such column, or it has another role. The other "
            f"columns are: {', '.join(headers) or 'none'}."
        )
    return found[0] if found else ""


@dataclass(frozen=True)
class TextTable:
    """Columns of text. Those with a role are under the role's name, the others under their header."""

    name: str
    rows: list[int]
    roles: dict[str, list[str]]
    others: dict[str, list[str]]
    headers: list[str]
    delimiter: str | None
    set_aside: list[SetAside] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    role_headers: dict[str, str] = field(default_factory=dict)
    """Each role's header, as the file spells it."""
    maybe_thousands: set[str] = field(default_factory=set)
    """A workbook's text cells, such as 1.050, whose point nothing shows to be decimal."""

    def where(self, index: int) -> str:
        return f"{self.name}, row {self.rows[index]}"

    def text(self, role: str) -> list[str]:
        """A column with its missing values empty; all empty if the table lacks it."""
        if role not in self.roles:
            return [""] * len(self.rows)
        distinct = set(self.roles[role])
        missing = missing_labels(distinct) if role == "label" else {"None", *filter(is_missing, distinct)}
        cells = ["" if cell in missing else cell for cell in self.roles[role]]
        if role not in _IDENTIFIERS:
            return cells
        # A column of numeric ids with a gap in it is often saved as floats, and 7.0 is patient 7.
        return [cell[:-2] if cell[-2:] in (".0", ",0") and cell[:-2].isdigit() else cell for cell in cells]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Marks that the file's style, or a cell that can't be read as thousands, shows to be decimal."""
        marks = {"."} if self.delimiter != ";" else set()
        for cell in (cell for cells in self.roles.values() for cell in cells):
            if _NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell):
                marks |= set(cell) & {".", ","}
        return marks

    def number(self, role: str, index: int, may_be_thousands: bool = False) -> float:
        """One cell as a number, with a decimal point or a decimal comma."""
        cell = self.roles[role][index].replace("\u2212", "-")
        if not _NUMBER.fullmatch(cell) or abs(value := float(cell.replace(",", "."))) == float("inf"):
            found = f"{cell!r}, not a plain number" if cell else "empty"
            raise InputError(f"{self.where(index)}: {role} is {found}.")
        has_three_decimals = may_be_thousands and _MAYBE_THOUSANDS.fullmatch(cell)
        if has_three_decimals and (cell in self.maybe_thousands or cell[-4] not in self._decimal_marks):
            raise InputError(
                f"{self.where(index)}: {role} {cell} may mean {value:g} or {value * 1000:.0f}. "
                "Write it without a thousands separator."
            )
        return value

    def lacks(self, role: str) -> InputError:
        return InputError(
            f"{self.name} has no {role} column. Its columns are: {', '.join(self.headers) or 'none'}. "
            f"Name the right one with {column_option(role)}."
        )


def _role_matcher(roles: Sequence[str], columns: Mapping[str, str | None]) -> _RoleOf:
    """Match a header to a role. A role that ends in `_` stands for a numbered series, as in `member_1`.

    A role that `columns` gives None matches no header.
    """
    plain = {key(role): role for role in roles if not role.endswith("_")}
    series = [role for role in roles if role.endswith("_")]
    chosen = {key(header): role for role, header in columns.items() if header is not None}
    if len(chosen) < sum(header is not None for header in columns.values()):
        raise InputError(f"{option('columns')} gives one column two roles.")

    def role_of(header: str) -> str | None:
        name = key(header)
        if name in chosen:
            return chosen[name]
        for role in series:
            if numbered := re.fullmatch(rf"{key(role)}(\d{{1,9}})", name):
                return f"{role}{int(numbered[1])}"
        found = plain.get(_ALIASES.get(name, name))
        return None if found in columns else found

    return role_of


def _best_header(rows: Iterable[NumberedRow], role_of: _RoleOf) -> tuple[int, int, int]:
    """(Roles matched, cells filled, minus the row number) of the likeliest header among the first rows."""
    scores = (
        (len({role_of(cell) for cell in row} - {None}), sum(bool(cell.strip()) for cell in row), -number)
        for number, row in islice(rows, _HEADER_WITHIN)
    )
    return max(scores, default=(0, 0, 0))


class _Located(NamedTuple):
    rows: Iterable[NumberedRow]
    header_at: int
    delimiter: str | None = None
    notes: Sequence[str] = ()
    sheet: Sheet | None = None


def _locate_in_workbook(path: Path | Upload, role_of: _RoleOf) -> _Located:
    visible, titles = read_workbook(path)
    scored = [(_best_header(sheet.rows(), role_of), sheet) for sheet in visible]
    (matched, _, minus_row), best = max(scored, key=lambda pair: pair[0])
    if len(rivals := [sheet.title for score, sheet in scored if score[0] >= max(matched, 1)]) > 1:
        raise InputError(f"{path.name}: the sheets {', '.join(rivals)} could each be the table. Keep one.")
    notes = []
    if unread := [title for title in titles if title != best.title]:
        notes.append(f"{path.name}: the sheet {best.title!r} was read, and not {listed(unread)}.")
    return _Located(best.rows(), -minus_row, None, notes, best)


def _locate(path: TableSource, role_of: _RoleOf, encoding: str) -> _Located:
    if isinstance(path, pd.DataFrame):
        return _Located(frame_rows(path), -1)
    if path.suffix.lower() == ".xls":
        raise InputError(f"{path.name} is in Excel's old format. Save it as XLSX or CSV.")
    if path.suffix.lower() == ".xlsx":
        return _locate_in_workbook(path, role_of)
    text, notes = read_text(path, encoding), []
    limits.check(max(map(text.content.count, "\r\n")) - 1, limits.ROWS, "rows or more", path.name)
    if text.encoding == WINDOWS_TEXT != encoding:
        notes.append(f"{path.name} is read as Western Windows text. If letters look wrong, give {option('encoding')}.")
    scores = {mark: _best_header(text_rows(text, mark, strict=False), role_of) for mark in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return _Located(text_rows(text, best), -scores[best][2], best, notes)


def has_column(path: Path | Upload, role: str) -> bool:
    """Whether a text's first rows hold that header, even if the rest of it can't be read."""
    try:
        text = read_text(path)
        rows = (row for mark in DELIMITERS for _, row in islice(text_rows(text, mark, strict=False), _HEADER_WITHIN))
        return any(key(cell) == role for row in rows for cell in row)
    except InputError:
        return False


def _add_columns(
    table: TextTable, headers: Sequence[str], role_of: _RoleOf, keep: Sequence[str] | None
) -> dict[int, list[str]]:
    """Give the table its empty columns, and return them by their position in a row."""
    wanted = None if keep is None else {key(name) for name in keep}
    held = {}
    for position, header in enumerate(headers):
        role = role_of(header)
        if role in table.roles:
            raise InputError(f"{table.name} has two columns for {role}. Rename or remove one.")
        if role:
            held[position] = table.roles[role] = []
            table.role_headers[role] = header
        elif header and (wanted is None or key(header) in wanted):
            name = header
            while name in table.others:
                name = f"{name} ({position + 1})"
            held[position] = table.others[name] = []
    return held


def _repeats_header(where: str, row: Sequence[str], header_roles: Sequence[str | None], role_of: _RoleOf) -> bool:
    """Whether a row is the header of a second table, pasted below. One with other columns is refused."""
    found = [role_of(cell) for cell in row]
    roles = set(header_roles) - {None}
    shared = roles.intersection(found)
    # A case may hold a role's name or two, such as the label "lesion".
    if not shared or len(shared) < min(2, len(roles)) or 2 * len(shared) < len(roles):
        return False
    if any(role != expected and cell for role, expected, cell in zip_longest(found, header_roles, row)):
        raise InputError(
            f"{where} is a second header, with other columns or another order. Give the rows below it the columns "
            "of the first, or save them as a table of their own."
        )
    return True


def _add_rows(
    table: TextTable, rows: Iterable[NumberedRow], headers: Sequence[str], held: dict[int, list[str]], role_of: _RoleOf
) -> None:
    """Fill the table's columns with the rows that are cases, and set the others aside."""
    width = max((position + 1 for position, header in enumerate(headers) if header), default=0)
    header_roles = [role_of(header) for header in headers]
    header_words = {key(name) for name in (*table.headers, *table.roles, *_ALIASES)}
    suspects: dict[int, list[str]] = {}
    too_wide, too_short, reasons, padding = [], [], {}, 0
    for number, row in rows:
        cells = list(map(tidy, row))
        if not (filled := list(filter(None, cells))):
            continue
        if width and not any(cells[:width]):
            reasons[number] = "a cell outside the table's columns"
            continue
        if len(cells) > 1 and all(map(_DASHES.fullmatch, filled)):
            reasons[number] = "a ruled line"
            continue
        where = f"{table.name}, row {number}"
        if key(filled[0]) in header_words and _repeats_header(where, cells, header_roles, role_of):
            reasons[number] = "a repeated header"
            continue
        if may_be_stray(filled, is_first=not table.rows):
            suspects[len(table.rows)] = filled
        if any(cells[width:]):
            too_wide.append(number)
        if table.delimiter and len(cells) < width:
            too_short.append(number)
        table.rows.append(number)
        limits.check(len(table.rows), limits.ROWS, "rows or more", table.name)
        if len(cells) < len(headers):
            padding += len(headers) - len(cells)
            limits.check(padding, 10 * limits.ROWS, "empty cells or more", table.name)
            cells += [""] * (len(headers) - len(cells))
        for position, column in held.items():
            column.append(cells[position])

    if strays := stray_rows(table.roles, len(table.rows), suspects):
        reasons |= {table.rows[index]: reason for index, reason in strays.items()}
        table.rows[:] = [number for index, number in enumerate(table.rows) if index not in strays]
        for column in held.values():
            column[:] = [cell for index, cell in enumerate(column) if index not in strays]
    table.set_aside.extend(SetAside(f"{table.name}, row {number}", reasons[number]) for number in sorted(reasons))
    if table.roles and (too_wide := [number for number in too_wide if number not in reasons]):
        # In text, a cell too many may have shifted the others.
        if table.delimiter:
            raise InputError(
                f"{table.name}, row {too_wide[0]}: more cells than the header's {width}. Does a value, such as a "
                "decimal comma, hold the delimiter without quotes, or has a column no name?"
            )
        table.notes.append(f"{table.name}: cells with no header above them are not read, as in row {too_wide[0]}.")
    if too_short := [number for number in too_short if number not in reasons]:
        table.notes.append(
            f"{table.name}: {len(too_short)} rows have fewer cells than the header, such as row {too_short[0]}. Their "
            "last columns are read as empty. If a cell is missing further left, the others have moved: mend it."
        )


def _account_for_sheet(table: TextTable, sheet: Sheet) -> None:
    """Note hidden rows. A formula with no stored value is refused in a column with a role, and is empty in another."""
    remedy = "Open the workbook in Excel or LibreOffice, let it calculate, and save it"
    for role, cells in table.roles.items():
        if UNCOMPUTED in cells:
            raise InputError(
                f"{table.where(cells.index(UNCOMPUTED))}: {role} is a formula whose value was never stored. "
                f"{remedy}, or do without the column: {column_option(role, _NO_COLUMN)}."
            )
    for header, cells in table.others.items():
        if UNCOMPUTED in cells:
            cells[:] = ["" if cell == UNCOMPUTED else cell for cell in cells]
            table.notes.append(f"{table.name}: {header} has formulas with no stored value, read as missing. {remedy}.")
    if hidden := len(sheet.hidden_rows.intersection(table.rows)):
        table.notes.append(
            f"{table.name}: rows that are hidden or filtered out are read like the others ({hidden} of "
            f"{len(table.rows)}). Delete them to leave them out."
        )
    if all(map(_MAYBE_THOUSANDS.fullmatch, sheet.typed_numbers)):
        table.maybe_thousands.update(sheet.typed_numbers)


def _value_notes(table: TextTable) -> list[str]:
    """Notes on error values that were read as missing."""
    notes = []
    for role, cells in table.roles.items():
        errors = Counter(cell for cell in cells if ("#" in cell or ":" in cell) and is_spreadsheet_error(cell))
        if errors:
            notes.append(
                f"{table.name}: {role} is an error value ({listed(sorted(errors))}) in {errors.total()} of "
                f"{len(cells)} rows, and is read as missing."
            )
    if "None" in missing_labels(table.roles.get("label", ())):
        notes.append(f"{table.name}: the label None is read as missing. If it is a class, write it as none.")
    return notes


def read_table(
    path: TableSource,
    roles: Sequence[str],
    columns: Mapping[str, str],
    encoding: str = "utf-8",
    keep: Sequence[str] | None = None,
    other_roles: Sequence[str] = (),
) -> TextTable:
    """Read a CSV, TSV or XLSX table. `keep` names the columns without a role to hold; None holds all.

    `columns` gives roles their headers. The header "none" leaves a role without a column, unless the table has it.
    It may also name `other_roles`, whose columns stay among the others.
    """
    allowed = [role for role in (*roles, *other_roles) if not role.endswith("_")]
    if unknown := [role for role in columns if role not in allowed]:
        raise InputError(f"{option('columns')}: no such role as {unknown[0]}. The roles are: {', '.join(allowed)}.")
    columns = {role: header for role, header in columns.items() if role not in other_roles}
    source = FRAME_NAME if isinstance(path, pd.DataFrame) else path.name
    named = {role: header for role, header in columns.items() if key(header) != _NO_COLUMN}
    located = _locate(path, _role_matcher(roles, named), encoding)
    below = ((number, row) for number, row in located.rows if number >= located.header_at)
    headers = [tidy(cell) for cell in next(below, (0, []))[1]]
    if UNCOMPUTED in headers:
        raise InputError(
            f"{source}, row {located.header_at}: a header is a formula whose value was never stored. Type its name."
        )
    if _NO_COLUMN in map(key, headers):
        named = dict(columns)
    role_of = _role_matcher(roles, {role: named.get(role) for role in columns})
    table = TextTable(source, [], {}, {}, list(filter(None, headers)), located.delimiter, notes=list(located.notes))
    held = _add_columns(table, headers, role_of, keep)
    for role, header in named.items():
        if role not in table.roles:
            raise InputError(f"{source} has no column {header!r}. Its columns are: {', '.join(table.headers)}.")
    _add_rows(table, below, headers, held, role_of)
    if located.sheet:
        _account_for_sheet(table, located.sheet)
    table.notes.extend(_value_notes(table))
    return table
