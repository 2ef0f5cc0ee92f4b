"""Fuzz the table readers, which may raise only DemurError.

    python fuzz/tables.py -max_total_time=240 -rss_limit_mb=1500 [CORPUS_FOLDER]

Takes libFuzzer's flags. An input's first byte picks the options, and whether the rest is a CSV file or one XML part
of a workbook. Seeds are generated into a temporary folder.
"""

import contextlib
import datetime
import io
import random
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris
import numpy  # noqa: F401  Imported early, so that it is not instrumented.
import openpyxl
import pandas  # noqa: F401
import scipy.special  # noqa: F401

with atheris.instrument_imports(include=["demur.cohorts"]):
    from demur.errors import DemurError
    from demur.io.layouts.manifest import ROLES
    from demur.io.rows import ReadOptions
    from demur.io.tables.patient_ids import read_identifiers
    from demur.io.tables.scores import read_scores
    from demur.io.tables.table import read_table

ROWS = [
    ["image", "label", "patient", "group", "lesion", "id", "xmin", "probability", "member_1", "age"],
    ["", "", "", "", "", "", "(px)", "(0-1)", "", "years"],
    ["a.png", 1, 7, "case", 1, "a", 10.5, 0.25, 0.2, 40],
    ["b.png", "benign", "ANONYMOUS", "control", 2, "a#2", "1,050", 0.75, 0.8, "#N/A"],
    ["c.png", "None", "p3", "case", "", "c", 3, 1, 0.9, "."],
    ["Total", 2, "", "", "", "", "", 2],
    ["* Read by the resident"],
]
DAMAGED_IDS = [["d.png", 0, "2.02401E+11", "A", "2-Jan", "1e+05", 1, 0.5], ["e.png", 0, "000000", "B", 1, "e", 1, 0.5]]
VALUE = re.compile(rb'(?<==")[^"<>]+|(?<=>)[^<>]+|(?<=[,;\t\n])[^,;\t\n]+')
EXTREMES = [b"", b"-1", b"1e999", b"-1e308", b"nan", b"9" * 400, b"XFD1048576", b"A1:XFD1048576", b"A:A", b"hidden"]
COLUMNS = [{}, {"patient": "none"}, {"patient": "group"}, {"group": "none", "label": "age"}]


def seed_workbook() -> dict[str, bytes]:
    book = openpyxl.Workbook()
    sheet = book.active
    for row in ROWS:
        sheet.append([None if cell == "" else cell for cell in row])
    sheet["C3"].number_format = "000"
    sheet["J3"], sheet["J5"] = datetime.datetime(2024, 1, 2), "=1+1"
    sheet.merge_cells("D4:D5")
    sheet.row_dimensions[4].hidden = True
    book.create_sheet("Notes").append(["Typed by hand"])
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    del parts["xl/theme/theme1.xml"]
    return parts


PARTS = seed_workbook()
CSV, ZIP = "CSV", "ZIP"
TARGETS = [CSV, ZIP, *sorted(PARTS)]


def zipped(parts: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return packed.getvalue()


def seeds() -> list[bytes]:
    contents = [(ZIP, zipped(PARTS, zipfile.ZIP_DEFLATED)), *PARTS.items()]
    for delimiter in ",;\t":
        for rows in (ROWS, ROWS[:5] + DAMAGED_IDS, ROWS[:4] + ROWS[:4]):
            lines = (delimiter.join(f'"{cell}" ' if "," in str(cell) else str(cell) for cell in row) for row in rows)
            contents.append((CSV, "\n".join(lines).encode()))
    return [bytes([TARGETS.index(target) * len(COLUMNS)]) + content for target, content in contents]


def read_as_manifest(path: Path, columns: dict[str, str]) -> None:
    table = read_table(path, ROLES, columns)
    for role in table.roles:
        assert len(table.text(role)) == len(table.rows)
        for index in range(len(table.rows)):
            with contextlib.suppress(DemurError):
                table.number(role, index, may_be_thousands=True)
    assert len(read_identifiers(table, columns).patients) == len(table.rows)


def read_one(data: bytes, folder: Path) -> None:
    if not data:
        return
    choice, options = divmod(data[0], len(COLUMNS))
    target, columns, content = TARGETS[choice % len(TARGETS)], COLUMNS[options], data[1:]
    path = folder / ("table.csv" if target == CSV else "table.xlsx")
    path.write_bytes(content if target in (CSV, ZIP) else zipped(PARTS | {target: content}))
    with contextlib.suppress(DemurError):
        read_as_manifest(path, columns)
    with contextlib.suppress(DemurError):
        read_scores(path, ReadOptions(columns=columns), options % 2 == 1, ["age"], 0)


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Mostly change one value, since nearly any other change to XML is stopped by its parser."""
    chance = random.Random(seed)
    values = list(VALUE.finditer(data, 1))
    if not values or chance.random() < 0.3:
        return atheris.Mutate(data, max_size)
    old = chance.choice(values)
    new = chance.choice([atheris.Mutate(old[0], len(old[0]) + 16), chance.choice(values)[0], chance.choice(EXTREMES)])
    return (data[: old.start()] + new + data[old.end() :])[:max_size]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="demur-fuzz-") as scratch:
        corpus = Path(scratch, "seeds")
        corpus.mkdir()
        for number, seed in enumerate(seeds()):
            (corpus / str(number)).write_bytes(seed)
        replays_files = any(Path(argument).is_file() for argument in sys.argv[1:])
        atheris.Setup(
            sys.argv if replays_files else [*sys.argv, str(corpus)],
            lambda data: read_one(data, Path(scratch)),
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
