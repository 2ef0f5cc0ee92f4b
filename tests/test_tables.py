"""Manifests as people save them: the clean file's result, or a message that names the cause."""

import openpyxl
import pandas as pd
import pytest
from helpers import DATA, needs_data, read, save
from hypothesis import given
from hypothesis import strategies as st

from demur.cohorts.cells import as_text, tidy, write_csv
from demur.cohorts.labels import positive_classes, unify
from demur.errors import InputError, LimitError
from demur.images import limits

CLEAN = "image,label,patient,xmin,ymin,xmax,ymax\nim/é 1.png,1,007,10.5,20,60,70\nim/b.png,0,王芳,5,6,50,60\n"
VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace("10.5", "10,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "title rows": "Thyroid study, 2024\nImage\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "headers": CLEAN.replace("image,label,patient,xmin", " Image , LABEL,Patient ID,X_min"),
    "stray spaces": CLEAN.replace(",", " , "),
    "quotes and spaces": CLEAN.replace(",007,", ', "007" ,'),
    "1.0 for 1": CLEAN.replace(",1,", ",1.0,"),
    "7.0 for an id": CLEAN.replace("007", "007.0"),
    "Windows paths": CLEAN.replace("im/", ".\\IM\\"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.fixture
def manifest(tmp_path):
    save(tmp_path / "im" / "é 1.png")
    save(tmp_path / "im" / "b.png")

    def write(text, encoding="utf-8"):
        (tmp_path / "m.csv").write_bytes(text.encode(encoding))
        return tmp_path / "m.csv"

    return write


def assert_clean(cohort):
    assert cohort.cases[["label", "patient"]].to_numpy().tolist() == [["1", "007"], ["0", "王芳"]]
    assert [view.box for (view,) in cohort.views] == [(10.5, 20, 60, 70), (5, 6, 50, 60)]
    assert all(view.path.is_file() for (view,) in cohort.views)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_as_the_clean_file(manifest, name):
    assert_clean(read(manifest(VARIANTS[name])))


def test_workbooks(manifest, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Study"],
        [],
        CLEAN.split("\n")[0].split(","),
        ["im/é 1.png", 1.0, 7, 10.5, 20, 60, 70],
        ["im/b.png", 0, "王芳", 5, 6, 50, 60],
    ]:
        book.active.append(row)
    book.active["C4"].number_format = "000"
    book.create_sheet("Notes").append(["Typed by the resident"])
    book.save(tmp_path / "m.xlsx")
    assert_clean(read(tmp_path / "m.xlsx"))
    book.active.merge_cells("C4:C5")
    book.save(tmp_path / "m.xlsx")
    assert read(tmp_path / "m.xlsx").cases.patient.tolist() == ["007", "007"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gbk"])
def test_other_encodings_are_named_and_can_be_given(manifest, encoding):
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        read(manifest(CLEAN, encoding))
    assert_clean(read(manifest(CLEAN, encoding), encoding=encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("image", "File Name"), "no image column.*File Name, label"),
        (CLEAN.replace("ymax", "height"), "no ymax column"),
        (CLEAN.replace("patient", "Label"), "two columns for label"),
        (CLEAN.replace("10.5", "10,5"), "row 2: more cells"),
        (CLEAN.replace("007", '"007'), "row 2.*quotation mark"),
        ("", "no image column"),
        (CLEAN.split("\n")[0], "holds no images"),
    ],
)
def test_unreadable_tables_name_the_cause(manifest, text, message):
    with pytest.raises(InputError, match=message):
        read(manifest(text))


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("212,6,40,60", "row 3: xmax 40 is left of xmin 212. Are these x, y, width, height?"),
        ("0.1,0.1,0.5,0.6", "pixels, not fractions"),
        ("5,,50,60", "ymin is empty"),
        ('5,6,"1,050",60', "decimal or a thousand"),
        ("5,6,50px,60", "not a plain number"),
    ],
)
def test_bad_boxes_keep_their_case_and_name_the_cause(manifest, edges, message):
    assert message in read(manifest(CLEAN.replace("5,6,50,60", edges))).views[1][0].fault


@needs_data
def test_dhmcs_headers_can_be_mapped():
    columns = {"image": "File Name", "label": "class", "mpp": "Microns Per Pixel"}
    cohort = read(DATA / "formats/slides/DHMC_MetaData_head.csv", columns=columns)
    assert (cohort.cases.id[0], cohort.cases.label[0], cohort.views[0][0].mpp) == ("DHMC_0001", "solid", 0.5028)


def test_the_row_limit(manifest, monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 1)
    with pytest.raises(LimitError, match="limit is 1"):
        read(manifest(CLEAN))


def test_labels_have_one_spelling_and_the_positive_is_never_guessed():
    assert (
        unify(["Benign ", "benign.", "0", "MALIGNANT", "Cyst", "Cyst", "cyst"])
        == ["benign"] * 3 + ["malignant"] + ["Cyst"] * 3
    )
    assert positive_classes(["benign", "malignant"], []) == ["malignant"]
    for classes in (["NORMAL", "PNEUMONIA"], ["1", "2"]):
        with pytest.raises(InputError, match="--positive"):
            positive_classes(classes, [])


@given(st.text("=+-@'a1", min_size=1))
def test_escaped_text_reads_back_as_it_was(text):
    assert tidy(as_text(text)) == text


def test_written_cells_are_never_formulas(tmp_path):
    write_csv(pd.DataFrame({"=a": ["=1+1", "@b", "-2+3"], "x": [-1.5, 0, 1]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines() == ["'=a,x", "'=1+1,-1.5", "'@b,0.0", "'-2+3,1.0"]
