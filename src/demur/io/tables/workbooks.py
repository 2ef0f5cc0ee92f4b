"""The sheets of an XLSX workbook as rows of text, at a cost in proportion to the cells that exist."""

import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element

from defusedxml.ElementTree import iterparse

from demur.errors import InputError
from demur.io import limits
from demur.io.tables.cells import NumberedRow, Upload, number_text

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


def _cell_text(sheet: Any, parsed: dict[str, Any]) -> str:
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
                    row, column, text = parsed["row"], parsed["column"], _cell_text(source, parsed)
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
    """The visible sheets, and the titles of all sheets."""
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
