"""Users' text in a written CSV stays one cell, is never a formula, and reads back."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demur
from demur.io.tables.cells import as_text, read_text, text_rows, tidy, write_csv

AWKWARD = ["a\r=1+1", "a\n=1+1", "a\r\n=1+1", "\r=1+1", "\n=1+1", " =1+1", "\u00a0@a", "\t=1+1", 'a"\r=1+1', "a\rb"]
SPLIT_ELSEWHERE = ["a;=1+1", "a\t=1+1", "a; +b()", 'a;"=1+1', "a;-2+3", "=a;@b", "a;'=1+1"]


def cells(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


def formulas(rows):
    return [cell for row in rows for cell in row if cell.strip().startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize("text", AWKWARD + SPLIT_ELSEWHERE)
@pytest.mark.parametrize("where", ["header", "first part", "appended part"])
def test_awkward_text_is_one_cell_and_reads_back(tmp_path, text, where):
    header, first, second = (text if where == part else "x" for part in ("header", "first part", "appended part"))
    write_csv(pd.DataFrame({"n": [0.5], header: [first]}), path := tmp_path / "t.csv")
    write_csv(pd.DataFrame({"n": [np.nan], header: [second]}), path, append=True)
    assert [len(row) for row in cells(path)] == [2, 2, 2] and not formulas(cells(path))
    if text in SPLIT_ELSEWHERE:
        assert not formulas(cells(path, ";") + cells(path, "\t"))
    found = [[tidy(cell) for cell in row] for _, row in text_rows(read_text(path), ",")]
    assert found == [["n", header], ["0.5", first], ["", second]]


@given(st.text("=+-@'\";\t\r\n 1a", max_size=8))
def test_any_text_reads_back_but_for_spaces_at_its_ends(text):
    assert tidy(as_text(text)).strip() == text.strip()


def test_an_id_with_a_carriage_return_is_one_row_of_predictions(model, rows, tmp_path):
    ids = ["a\r=1+1", "b;=1+1", "c"]
    rows[:3].assign(id=ids).to_csv(tmp_path / "m.csv", index=False, quoting=csv.QUOTE_ALL)
    result = demur.predict(model, tmp_path / "m.csv", out=tmp_path / "out.csv")
    assert len(cells(result.out)) == 1 + 3 and not formulas(cells(result.out))
    assert result.predictions.id.tolist() == ids and result.predictions.probability.notna().all()


def test_an_ordinary_table_is_written_as_pandas_writes_it(tmp_path):
    text = ["a; b", "1;-2.5", "it's", 'a "b", c', "one\n- two", "one\r\ntwo", "-1.5", " a", "", None, "é\tb"]
    table = pd.DataFrame({"text": text, "number": np.float32(-0.1), "gap": np.nan, "whole": 1})
    write_csv(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes() == table.to_csv(index=False).encode()
