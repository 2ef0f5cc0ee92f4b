"""Any table is read or refused with a message, and a table that demur writes reads back as it was."""

import contextlib
import io
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demur.errors import DemurError
from demur.io.layouts.manifest import ROLES
from demur.io.rows import ReadOptions
from demur.io.tables.cells import DELIMITERS, write_csv
from demur.io.tables.patient_ids import read_identifiers
from demur.io.tables.scores import read_scores
from demur.io.tables.table import read_table

HEADER = ["image", "label", "probability", "patient", "group", "lesion", "id", "xmin", "member_1"]
WORDS = [
    "",
    "0",
    "1",
    "0.5",
    "1,050",
    "1e999",
    "²",
    "٣",
    "a.png",
    "Total",
    "#REF!",
    "None",
    "2E+11",
    "2-Jan",
    '"',
    "px",
]
CELLS = st.sampled_from(WORDS + HEADER) | st.text(max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def parts():
    book = openpyxl.Workbook()
    for row in (HEADER, ["a.png", 1, 0.7, 7], ["b.png", False, 0.2]):
        book.active.append(row)
    book.active["D2"].number_format = "000"
    book.active.merge_cells("D2:D3")
    book.save(packed := io.BytesIO())
    with zipfile.ZipFile(packed) as archive:
        return {
            name: archive.read(name) for name in archive.namelist() if not name.startswith(("docProps", "xl/theme"))
        }


def read_every_way(path):
    with contextlib.suppress(DemurError):
        scores = read_scores(path, ReadOptions(), False, [], 0)
        assert not ((scores.probability < 0) | (scores.probability > 1)).any()
        assert len(scores.cases) == len(scores.probability)
    with contextlib.suppress(DemurError):
        table = read_table(path, ROLES, {})
        assert len(read_identifiers(table, {}).patients) == len(table.rows)
        for index in range(len(table.roles.get("xmin", []))):
            assert abs(table.number("xmin", index, may_be_thousands=True)) < float("inf")


@settings(max_examples=150)
@given(st.permutations(HEADER), st.lists(st.lists(CELLS, max_size=9), max_size=5), st.sampled_from(DELIMITERS))
def test_any_text_is_read_or_refused(folder, header, rows, delimiter):
    (folder / "t.csv").write_bytes("\n".join(map(delimiter.join, [header, *rows])).encode())
    read_every_way(folder / "t.csv")


@settings(max_examples=150)
@given(st.data(), st.sampled_from([b"", b"0", b"-1", b"1e999", b"nan", b"99999999999", b"A:A", b"ZZZ9", b"d", b"<"]))
def test_a_workbook_with_any_value_changed_is_read_or_refused(folder, parts, data, value):
    name = data.draw(st.just("xl/worksheets/sheet1.xml") | st.sampled_from(sorted(parts)))
    spans = [found.span() for found in re.finditer(rb'(?<==")[^"]*|(?<=>)[^<>]+', parts[name])]
    start, end = data.draw(st.sampled_from(spans))
    with zipfile.ZipFile(folder / "t.xlsx", "w") as archive:
        for part, content in (parts | {name: parts[name][:start] + value + parts[name][end:]}).items():
            archive.writestr(part, content)
    read_every_way(folder / "t.xlsx")


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.text("a1 \"',;\t\r\n=-é", max_size=6).map(str.strip)] * 2), min_size=1, max_size=4))
def test_a_written_table_reads_back(folder, rows):
    written = pd.DataFrame(rows, columns=["one", "two"]).assign(image="a.png", label="1")
    write_csv(written, folder / "w.csv")
    table = read_table(folder / "w.csv", ROLES, {})
    assert table.others | table.roles == written.to_dict("list")
