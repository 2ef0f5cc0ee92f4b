"""Rows of text from CSV and TSV files and DataFrames, and CSV that a spreadsheet opens as text."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pandas as pd

from demur.errors import InputError, option

NumberedRow = tuple[int, list[str]]

DELIMITERS = (",", ";", "\t", "|")
_FORMULA = re.compile(r"['\s\u200b]*[=+\-@]|'*[\t\r]")
# Where semicolons or tabs part the cells, quotes in mid-line mean nothing, so what follows one starts a cell.
_INNER_START = r'([;\t][ "]*)'
_INNER_SIGN = r"(?='*(?:[=+@]|-(?![\d.]+(?:[;\t]|\s*$))))"
_NUMBER = re.compile(r"-\d+(\.\d+)?")

FRAME_NAME = "The DataFrame"
_INNER_FORMULA = re.compile(_INNER_START + _INNER_SIGN)
_INNER_ESCAPE = re.compile(_INNER_START + "'" + _INNER_SIGN)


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


def read_text(path: Path | Upload, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a text file, without a byte-order mark."""
    try:
        with io.TextIOWrapper(path.open("rb"), encoding, newline="") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{path.name} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding with "
            f"{option('encoding')} (such as cp1252, utf-16 or gbk)."
        ) from None
    except LookupError:
        raise InputError(f"{option('encoding', encoding)} is not a known text encoding.") from None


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


def text_rows(path: Path | Upload, delimiter: str, encoding: str, strict: bool = True) -> Iterator[NumberedRow]:
    """Each row with its line number. `strict` refuses a quote that never closes and would swallow rows."""
    start = 1

    def lines() -> Iterator[str]:
        for number, line in enumerate(read_text(path, encoding), 1):
            yield _close_up_quotes(line, delimiter, in_quotes=number > start) if '" ' in line else line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if reader.line_num > start and _swallows_rows(row, delimiter):
                raise InputError(
                    f"{path.name}, rows {start} to {reader.line_num}: two quotation marks make these rows into one "
                    "cell. Remove the marks, or save the table again from a spreadsheet."
                )
            yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, row {start}: a cell does not end where it should. Is a quotation mark left open?"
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
    text = cell.strip().strip("\u200b")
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


def write_csv(table: pd.DataFrame, path: Path | IO[str], append: bool = False) -> None:
    """Write one row for each of the table's, with no cell that a spreadsheet would run."""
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
