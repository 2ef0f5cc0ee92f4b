"""A table as people save one: find its header, match columns to roles, read its numbers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from demur.cohorts.cells import DELIMITERS, NumberedRow, Upload, text_rows, tidy, workbook_sheets
from demur.cohorts.frames import FRAME_NAME, frame_rows
from demur.cohorts.listing import SetAside
from demur.errors import InputError
from demur.images import limits

TableSource: TypeAlias = Path | Upload | pd.DataFrame

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_HEADER_WITHIN = 50
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_IDENTIFIERS = ("patient", "group", "lesion")
_ALIASES = {"patientid": "patient", "lesionid": "lesion"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def key(header: str) -> str:
    """A header without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", tidy(header).casefold())


@dataclass(frozen=True)
class Table:
    """Columns of text. Those with a role are under the role's name, the others under their header."""

    name: str
    rows: list[int]
    roles: dict[str, list[str]]
    others: dict[str, list[str]]
    headers: list[str]
    delimiter: str | None
    set_aside: list[SetAside] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def where(self, index: int) -> str:
        return f"{self.name}, row {self.rows[index]}"

    def text(self, role: str) -> list[str]:
        """A column with its missing values empty; all empty if the table lacks it."""
        cells = ["" if is_missing(cell) else cell for cell in self.roles.get(role, [""] * len(self.rows))]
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
        if may_be_thousands and _MAYBE_THOUSANDS.fullmatch(cell) and cell[-4] not in self._decimal_marks:
            raise InputError(
                f"{self.where(index)}: {role} {cell} could be a decimal or a thousand and more. "
                "Write it without a thousands separator."
            )
        return value

    def lacks(self, role: str) -> InputError:
        return InputError(
            f"{self.name} has no {role} column. Its columns are: {', '.join(self.headers) or 'none'}. "
            f"Name the right one with --column {role}=NAME."
        )


def _role_finder(roles: Sequence[str], columns: Mapping[str, str]) -> Callable[[str], str | None]:
    """Match a header to a role. A role that ends in `_` stands for a numbered series, as in `member_1`."""
    plain = {key(role): role for role in roles if not role.endswith("_")}
    series = [role for role in roles if role.endswith("_")]
    if unknown := [role for role in columns if role not in plain.values()]:
        raise InputError(f"--column {unknown[0]}: no such role. The roles are: {', '.join(plain.values())}.")
    chosen = {key(header): role for role, header in columns.items()}
    if len(chosen) < len(columns):
        raise InputError("--column gives one column two roles.")

    def role_of(header: str) -> str | None:
        name = key(header)
        if name in chosen:
            return chosen[name]
        for role in series:
            if numbered := re.fullmatch(rf"{key(role)}(\d+)", name):
                return f"{role}{int(numbered[1])}"
        found = plain.get(_ALIASES.get(name, name))
        return None if found in columns else found

    return role_of


def _best_header(rows: Iterable[NumberedRow], role_of: Callable[[str], str | None]) -> tuple[int, int, int]:
    """(Roles matched, cells filled, minus the row number) of the likeliest header among the first rows."""
    scores = (
        (len({role_of(cell) for cell in row} - {None}), sum(bool(cell.strip()) for cell in row), -number)
        for number, row in islice(rows, _HEADER_WITHIN)
    )
    return max(scores, default=(0, 0, 0))


def _locate(
    path: TableSource, role_of: Callable[[str], str | None], encoding: str
) -> tuple[Iterable[NumberedRow], int, str | None]:
    """The file's rows, the number of its header row, and its delimiter."""
    if isinstance(path, pd.DataFrame):
        return frame_rows(path), -1, None
    if path.suffix.lower() == ".xls":
        raise InputError(f"{path.name} is in Excel's old format. Save it as XLSX or CSV.")
    if path.suffix.lower() == ".xlsx":
        sheets = workbook_sheets(path)
        scores = {title: _best_header(rows, role_of) for title, rows in sheets.items()}
        best = max(scores, key=scores.__getitem__)
        if len(rivals := [title for title, score in scores.items() if score[0] >= max(scores[best][0], 1)]) > 1:
            raise InputError(f"{path.name}: the sheets {', '.join(rivals)} could each be the table. Keep one.")
        return sheets[best], -scores[best][2], None
    scores = {mark: _best_header(text_rows(path, mark, encoding, strict=False), role_of) for mark in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return text_rows(path, best, encoding), -scores[best][2], best


def read_table(
    path: TableSource,
    roles: Sequence[str],
    columns: Mapping[str, str],
    encoding: str = "utf-8",
    keep: Sequence[str] | None = None,
) -> Table:
    """Read a CSV, TSV or XLSX table. `keep` names the columns without a role to hold; None holds all."""
    source = FRAME_NAME if isinstance(path, pd.DataFrame) else path.name
    role_of = _role_finder(roles, columns)
    rows, header_at, delimiter = _locate(path, role_of, encoding)
    below = ((number, row) for number, row in rows if number >= header_at)
    headers = [tidy(cell) for cell in next(below, (0, []))[1]]
    table = Table(source, [], {}, {}, [header for header in headers if header], delimiter)
    wanted = None if keep is None else {key(name) for name in keep}
    held: list[tuple[int, list[str]]] = []
    for position, header in enumerate(headers):
        role = role_of(header)
        if role in table.roles:
            raise InputError(f"{source} has two columns for {role}. Rename or remove one.")
        if role or (header and (wanted is None or key(header) in wanted)):
            name = role or (f"{header} ({position + 1})" if header in table.others else header)
            held.append((position, (table.roles if role else table.others).setdefault(name, [])))
    for role, header in columns.items():
        if role not in table.roles:
            raise InputError(f"{source} has no column {header!r}. Its columns are: {', '.join(table.headers)}.")
    width = max((position + 1 for position, header in enumerate(headers) if header), default=0)
    for number, row in below:
        if not "".join(row).strip():
            continue
        if table.roles and "".join(row[width:]).strip():
            raise InputError(
                f"{source}, row {number}: more cells than the header's {width}. Does a value, such as a "
                "decimal comma, hold the delimiter without quotes, or has a column no name?"
            )
        table.rows.append(number)
        limits.check(len(table.rows), limits.ROWS, "rows or more", source)
        for position, cells in held:
            cells.append(tidy(row[position]) if position < len(row) else "")
    return table
