"""Rows of text from CSV and TSV files, DataFrames and XLSX workbooks, and CSV that a spreadsheet opens as text."""

import csv
import io
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
from defusedxml.ElementTree import iterparse

from demur.errors import InputError, option
from demur.io import limits

NumberedRow = tuple[int, list[str]]

WINDOWS_TEXT = "windows-1252"
_MARKED = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
DELIMITERS = (",", ";", "\t", "|")
_FORMULA = re.compile(r"['\s\u200b]*[=+\-@]|'*[\t\r]")
# Where semicolons or tabs part the cells, quotes in mid-line mean nothing, so what follows one starts a cell.
_INNER_START = r'([;\t][ "]*)'
_INNER_SIGN = r"(?='*(?:[=+@]|-(?![\d.]+(?:[;\t]|\s*$))))"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NUMBER = re.compile(r"-\d+(\.\d+)?")

FRAME_NAME = "The DataFrame"
_INNER_FORMULA = re.compile(_INNER_START + _INNER_SIGN)
_INNER_ESCAPE = re.compile(_INNER_START + "'" + _INNER_SIGN)

UNCOMPUTED = "\0"
"""Stands for a formula with no stored value. XML can't hold this character, so no real cell does."""

_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_POINTED_NUMBER = re.compile(r" *\d+\.\d+ *")
_LAST_COLUMN = 16_384
_WIDEST_PADDING = 255
# openpyxl has no error of its own: a damaged part raises whatever its value happens to cause.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


@dataclass(frozen=True)
class Upload:
    """A file that exists only in memory, with as much of `Path` as reading a table takes."""

    name: str
    content: bytes

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BytesIO(self.content)


class Text(NamedTuple):
    name: str
    content: str
    encoding: str


def read_text(path: Path | Upload, encoding: str = "utf-8") -> Text:
    """By its byte-order mark, else as `encoding`, else as Excel saves CSV on a Western Windows."""
    from bs4 import UnicodeDammit

    with path.open("rb") as file:
        text = UnicodeDammit(file.read(), user_encodings=[encoding, WINDOWS_TEXT])
    content, used = text.unicode_markup or "", text.original_encoding or ""
    is_a_guess = text.contains_replacement_characters or used not in (encoding.lower(), WINDOWS_TEXT, *_MARKED)
    if content and (is_a_guess or "\0" in content):
        raise InputError(f"{path.name} is not readable text. Save it as UTF-8, or give its {option('encoding')}.")
    return Text(path.name, content, used)


def _close_up_quotes(line: str, delimiter: str, in_quotes: bool) -> str:
    """Drop the spaces after a cell's closing quote. `in_quotes` says that the line goes on with a quoted cell."""
    quoted_cell = rf'((?:^|(?<=[{delimiter}])) *+"(?:[^"]|"")*+"?) *'
    return re.sub(quoted_cell, r"\1", f'"{line}')[1:] if in_quotes else re.sub(quoted_cell, r"\1", line)


def _swallows_rows(row: list[str], delimiter: str) -> bool:
    """Whether a cell's last line is the front of another row, up to this cell's own column."""

    def shape(cell: str) -> str:
        return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell.strip()))

    for position, cell in enumerate(row):
        front = cell.splitlines()[-1].split(delimiter)[:-1] if "\n" in cell.strip() else []
        shapes = list(map(shape, front))
        if len(front) == position > 0 and shapes[0] == shape(row[0]) and "0" in "".join(shapes):
            return True
    return False


def text_rows(text: Text, delimiter: str, strict: bool = True) -> Iterator[NumberedRow]:
    """Each row with its line number. `strict` refuses a quote that never closes and would swallow rows."""
    start = 1

    def lines() -> Iterator[str]:
        for number, line in enumerate((found[0] for found in _LINE.finditer(text.content)), 1):
            yield _close_up_quotes(line, delimiter, in_quotes=number > start) if '" ' in line else line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if reader.line_num > start and _swallows_rows(row, delimiter):
                raise InputError(
                    f"{text.name}, rows {start} to {reader.line_num}: two quotation marks make these rows into one "
                    "cell. Remove the marks, or save the table again from a spreadsheet."
                )
            yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{text.name}, row {start}: a cell does not end where it should. Is a quotation mark left open?"
        ) from error


def number_text(value: float) -> str:
    """A whole number has no decimal point. One too large to be stored exactly is written with an exponent."""
    if not float(value).is_integer():
        return repr(value)
    return str(int(value)) if abs(value) < 2**53 else np.format_float_scientific(float(value), trim="-").upper()


def as_text(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula, also after a semicolon or tab."""
    if not isinstance(value, str | Path):
        return value
    text = _INNER_FORMULA.sub(r"\1'", str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")) else text


def tidy(cell: str) -> str:
    """A cell without stray spaces, and without the apostrophes that `as_text` adds."""
    text = cell.strip().strip("\u200b\ufeff")
    if "'" not in text:
        return text
    if text[0] == "'" and _FORMULA.match(cell.lstrip().lstrip("\u200b")):
        text = text[1:]
    return _INNER_ESCAPE.sub(r"\1", text)


def _needs_quotes(value: Any) -> bool:
    """Whether a cell could be split, though Python's writer may see no reason to quote it."""
    if not isinstance(value, str):
        return False
    bare_return = "\r" in value and "\n" not in value
    return bare_return or ("'" in value and _INNER_ESCAPE.search(value) is not None)


def write_csv(table: pd.DataFrame, path: Path | IO[str], append: bool = False, for_excel: bool = False) -> None:
    """Write one row for each of the table's, with no cell that a spreadsheet would run.

    Excel reads UTF-8 only after a byte-order mark, which other programs may take for a part of the first header.
    """
    text = {name: table[name].map(as_text) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    safe = table.assign(**text).rename(columns=as_text)
    # The writer can't be told to quote one cell, so a table with such a cell has all its text quoted.
    quote_text = any(_needs_quotes(cell) for cells in (safe.columns, *text.values()) for cell in cells)
    safe.to_csv(
        path,
        index=False,
        mode="a" if append else "w",
        header=not append,
        quoting=csv.QUOTE_NONNUMERIC if quote_text else csv.QUOTE_MINIMAL,
        encoding="utf-8-sig" if for_excel else "utf-8",
        errors="backslashreplace",
    )


def _cell_text(value: Any) -> str:
    """Numbers keep every digit. True and False are 1 and 0, as a comparison gives labels."""
    if not pd.api.types.is_scalar(value) and not hasattr(value, "__fspath__"):
        raise InputError(
            f"{FRAME_NAME} has a cell of type {type(value).__name__}. Cells are text, numbers or paths; "
            "give arrays and PIL images to Model.predict themselves."
        )
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return number_text(float(value))
    return str(value)


def frame_rows(frame: pd.DataFrame) -> list[NumberedRow]:
    """The header as row -1, then each row under its position, as `iloc` counts. A named index counts as columns."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    rows = ([_cell_text(cell) for cell in row] for row in frame.itertuples(index=False, name=None))
    return [(-1, [str(name) for name in frame.columns]), *enumerate(rows)]


@dataclass
class Sheet:
    """Filled cells by row and column, both from 1."""

    file: str
    title: str
    cells: dict[int, dict[int, str]] = field(default_factory=dict)
    merged_down: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By the row and column of a merged range's first cell, its last row."""
    hidden_rows: set[int] = field(default_factory=set)
    typed_numbers: set[str] = field(default_factory=set)
    """Numbers with a point that are stored as text, where the point may part thousands."""

    def rows(self) -> Iterator[NumberedRow]:
        """The rows that hold something. A cell merged down a column fills each of them."""
        merged: dict[int, tuple[int, str]] = {}
        spanned = 0
        for number in sorted(self.cells):
            merged = {column: (last, text) for column, (last, text) in merged.items() if last >= number}
            cells = self.cells[number] | {column: text for column, (_, text) in merged.items()}
            for column, last in self.merged_down.get(number, {}).items():
                if column in cells:
                    merged[column] = (last, cells[column])
            row = [""] * max(cells)
            spanned += len(row)
            limits.check(spanned, 10 * limits.ROWS, "cells or more", self.file)
            for column, text in cells.items():
                row[column - 1] = text
            yield number, row


def _sheet_cell_text(sheet: Any, parsed: dict[str, Any]) -> str:
    from openpyxl.cell.read_only import ReadOnlyCell

    value = parsed["value"]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    text = number_text(value)
    shown_as = ReadOnlyCell(sheet, **parsed).number_format if parsed["style_id"] else ""
    # An id typed as 7 and shown as 0007 is the text 0007 to its author.
    is_padded = text.isdecimal() and len(shown_as) <= _WIDEST_PADDING and set(shown_as) == {"0"}
    return text.zfill(len(shown_as)) if is_padded else text


def _lacks_its_value(formula_cell: Element) -> bool:
    """A formula that gave empty text is stored with the type `str`."""
    stored = formula_cell.findtext(f"{_MAIN}v")
    return formula_cell.get("t") != "inlineStr" and not stored and (stored is None or formula_cell.get("t") != "str")


def _read_sheet(book: Any, source: Any, file: str, never_calculated: bool) -> Sheet:
    """A sheet's filled cells, by openpyxl's private row parser: its public ones make an object of each empty cell."""
    from openpyxl.utils.cell import range_boundaries
    from openpyxl.worksheet._reader import WorkSheetParser

    parser = WorkSheetParser(None, source._shared_strings, True, book.epoch, book._date_formats)
    sheet, formulas = Sheet(file, source.title), []
    with source._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag == f"{_MAIN}row":
                number, cells = parser.parse_row(element)
                if element.get("hidden") in ("1", "true"):
                    sheet.hidden_rows.add(number)
                for cell, parsed in zip(element, cells, strict=True):
                    row, column, text = parsed["row"], parsed["column"], _sheet_cell_text(source, parsed)
                    if row < 1 or not 1 <= column <= _LAST_COLUMN:
                        raise ValueError("a cell lies outside the sheet")
                    if cell.find(f"{_MAIN}f") is not None:
                        formulas.append((row, column, text))
                        text = UNCOMPUTED if _lacks_its_value(cell) else text
                    if isinstance(parsed["value"], str) and _POINTED_NUMBER.fullmatch(text):
                        sheet.typed_numbers.add(text.strip())
                    if text:
                        sheet.cells.setdefault(row, {})[column] = text
                element.clear()
            elif element.tag == f"{_MAIN}mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                sheet.merged_down[int(first)][int(column)] = int(last)
    # XlsxWriter, which pandas uses, stores 0 for every formula and leaves the work to whatever opens the file.
    if never_calculated and all(text in ("0", "") for _, _, text in formulas):
        for row, column, text in formulas:
            if text:
                sheet.cells[row][column] = UNCOMPUTED
    return sheet


def _asks_to_be_calculated(archive: zipfile.ZipFile) -> bool:
    """Whether the workbook sets `fullCalcOnLoad`. openpyxl reports true where the file says nothing."""
    if "xl/workbook.xml" not in archive.namelist():
        return False
    with archive.open("xl/workbook.xml") as xml:
        settings = (element for _, element in iterparse(xml) if element.tag == f"{_MAIN}calcPr")
        return any(element.get("fullCalcOnLoad") in ("1", "true") for element in settings)


def _read(file: IO[bytes], name: str) -> tuple[list[Sheet], list[str]]:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
        limits.check(unpacked, limits.WORKBOOK_BYTES, "bytes when unpacked", name)
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
            raise zipfile.BadZipFile("a workbook's parts are stored or deflated")
        never_calculated = _asks_to_be_calculated(archive)
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    # Sheets that point at one part would each cost as much as it does.
    if len({sheet._worksheet_path for sheet in visible}) < len(visible):
        raise ValueError("two sheets are stored as one")
    sheets = [_read_sheet(book, sheet, name, never_calculated) for sheet in visible]
    return sheets, [sheet.title for sheet in book.worksheets]


def read_workbook(path: Path | Upload) -> tuple[list[Sheet], list[str]]:
    """The visible sheets, and the titles of all sheets, at a cost in proportion to the cells that exist."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            visible, titles = _read(file, path.name)
        except _DAMAGE as error:
            raise InputError(
                f"{path.name} is not a readable XLSX workbook: it is damaged, has a password, or is another kind of "
                "file. Open it in a spreadsheet and save it again as XLSX or CSV."
            ) from error
    if not visible:
        raise InputError(f"{path.name} has no visible sheet of cells. Unhide the table's sheet, or save it as CSV.")
    return visible, titles
