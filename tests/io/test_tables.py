"""Manifests as people save them: the clean file's result, or a message that names the cause."""

import datetime
import io
import re
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
from helpers import DATA, needs_data, read, save
from hypothesis import given
from hypothesis import strategies as st

from demur.data.labels import positive_classes, unify
from demur.errors import InputError, LimitError
from demur.io import limits
from demur.io.layouts.manifest import ROLES
from demur.io.rows import ReadOptions
from demur.io.tables.cells import as_text, tidy, write_csv
from demur.io.tables.patient_ids import is_placeholder, read_identifiers
from demur.io.tables.scores import read_scores
from demur.io.tables.table import read_table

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


@pytest.mark.parametrize("encoding", ["utf-16-le", "gbk"])
def test_other_encodings_are_named_and_can_be_given(manifest, encoding):
    with pytest.raises(InputError, match=r"not readable text.*encoding"):
        read(manifest(f"{CLEAN}丂", encoding))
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
        ('5,6,"1,050",60', "may mean 1.05 or 1050"),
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
        with pytest.raises(InputError, match="positive"):
            positive_classes(classes, [])


@given(st.text("=+-@'a1", min_size=1))
def test_escaped_text_reads_back_as_it_was(text):
    assert tidy(as_text(text)) == text


def test_written_cells_are_never_formulas(tmp_path):
    write_csv(pd.DataFrame({"=a": ["=1+1", "@b", "-2+3"], "x": [-1.5, 0, 1]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines() == ["'=a,x", "'=1+1,-1.5", "'@b,0.0", "'-2+3,1.0"]


def table_of(tmp_path, text, **columns):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    return read_table(tmp_path / "t.csv", ROLES, columns)


def with_columns(tmp_path, chosen=None, **cells):
    count = len(next(iter(cells.values())))
    pd.DataFrame({"image": [f"{row}.png" for row in range(count)], **cells}).to_csv(tmp_path / "t.csv", index=False)
    return read_table(tmp_path / "t.csv", ROLES, chosen or {})


def scores_of(tmp_path, text, **options):
    (tmp_path / "s.csv").write_text(text, encoding="utf-8")
    return read_scores(tmp_path / "s.csv", ReadOptions(**options), False, [], 0)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def saved(book, tmp_path, replace=(b"", b"")):
    """`replace` edits the XML, for what openpyxl can't write."""
    book.save(packed := io.BytesIO())
    with zipfile.ZipFile(packed) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(*replace, source.read(name)))
    return tmp_path / "t.xlsx"


MISSING = (
    "#NULL! . .a .Z ._ NA <NA> None NaT nan NULL \\N -- — / #N/A #DIV/0! #NAME? #WERT! #NV #¡VALOR! #\u041d/\u0414 ####"
)


@pytest.mark.parametrize("cell", [*MISSING.split(), " ", "Err:502"])
def test_a_missing_value_is_no_class_patient_or_score(tmp_path, cell):
    table = with_columns(tmp_path, label=["benign", "malignant", cell], patient=["a", cell, cell])
    assert table.text("label") == ["benign", "malignant", ""] and read_identifiers(table, {}).patients == ["a", "", ""]
    scores = scores_of(tmp_path, f"label,probability\n0,0.1\n1,{cell}\n{cell},0.5\n")
    assert [problem.problem for problem in scores.problems] == ["missing_label", "missing_score"]


@pytest.mark.parametrize("labels", [["None", "Mild", "Severe"], ["+", "-"], ["#1", "#A", ".5", "N"]])
def test_classes_that_look_like_missing_values_stay(tmp_path, labels):
    assert with_columns(tmp_path, label=labels).text("label") == labels


@pytest.mark.parametrize("code", ["-99", "999", "9", "-1", "Unknown", "none"])
def test_a_class_that_may_mean_missing_is_named_and_can_be_mapped(tmp_path, code):
    text = f"label,probability\n0,0.1\n1,0.9\n{code},0.5\n"
    with pytest.raises(InputError, match=f"label_map={ {code: 'NA'} }"):
        scores_of(tmp_path, text)
    assert code in set(scores_of(tmp_path, text, label_map={code: code}).cases.label)
    assert set(scores_of(tmp_path, text, label_map={code: "NA"}).cases.label) == {"0", "1", ""}


DAMAGED = ["2.02401E+11", "2,02401E+11", "1E+12", "202401000000", "110101199003071000", "2-Jan", "Mar-01", "02. Jan"]


@pytest.mark.parametrize("cell", DAMAGED)
@pytest.mark.parametrize("role", ["patient", "group", "id"])
def test_ids_that_a_spreadsheet_changed_are_a_question(tmp_path, role, cell):
    table = with_columns(tmp_path, **{role: [cell, cell, cell, "P4"]})
    read = read_identifiers(table, {})
    (question,) = read.questions
    assert f"row 2: {role} {cell}" in question and f"columns={ {role: 'none'} }" in question
    assert (read.ids if role == "id" else read.patients) == ["", "", "", "P4"]


@pytest.mark.parametrize(
    "cells",
    [
        {"patient": ["2.02401E+11", "2.02402E+11"], "lesion": [1, 1]},
        {"patient": ["p", "p"], "lesion": ["2.02401E+11", "2.02401E+11"]},
        {"patient": ["01/02/2024", "01/02/2024"], "lesion": [1, 1]},
        {"patient": ["ANONYMOUS", "ANONYMOUS"], "lesion": [1, 1]},
        {"group": ["case", "control"], "lesion": [1, 1]},
    ],
)
def test_a_doubt_that_would_join_rows_is_an_error(tmp_path, cells):
    with pytest.raises(InputError, match=r"2 rows with lesion .* would be joined"):
        read_identifiers(with_columns(tmp_path, **cells), {})
    chosen = {"lesion": "none"}
    assert with_columns(tmp_path, chosen, **cells).text("lesion") == ["", ""]


@pytest.mark.parametrize(
    "ids",
    [
        ["0", "0", "1"],
        ["0000", "0001"],
        ["1e+05", "99998"],
        ["12e345", "1E5"],
        ["MAR-01", "DEC-12"],
        ["2024-01-15", "2024-01-57"],
        ["110101199003071230", "110101199003071000", "110101199003071234"],
        ["ANON001", "Anonymous2"],
    ],
)
def test_ids_that_only_look_faulty_are_kept(tmp_path, ids):
    read = read_identifiers(with_columns(tmp_path, patient=ids), {})
    assert read.patients == ids and not (read.notes or read.questions or read.are_groups)


@pytest.mark.parametrize("value", [110101199003071234, 9007199254740993, datetime.datetime(2024, 1, 2)])
def test_workbook_ids_stored_as_long_numbers_or_dates_are_a_question(tmp_path, value):
    book = workbook(["image", "patient"], ["a.png", value], ["b.png", 123456789012345])
    patients = read_identifiers(read_table(saved(book, tmp_path), ROLES, {}), {})
    assert patients.patients == ["", "123456789012345"] and "a spreadsheet" in patients.questions[0]


@pytest.mark.parametrize(
    "groups",
    [["Case", "Control"], ["patient", "control"], ["A", "B"] * 3, [1, 2, 3] * 2, ["G1", "G2"] * 3, ["x1", "x2", "x1"]],
)
def test_arms_are_not_taken_for_patients_unasked(tmp_path, groups):
    cells = {"Group": groups, "label": (["x1", "x2"] * 3)[: len(groups)]}
    patients = read_identifiers(with_columns(tmp_path, **cells), {})
    assert not any(patients.patients) and patients.spare_group == list(map(str, groups))
    assert "{'patient': 'Group'}" in patients.questions[0] and "{'group': 'none'}" in patients.questions[0]
    for chosen, is_named in (({"patient": "Group"}, True), ({"group": "none"}, False)):
        table = with_columns(tmp_path, chosen, **cells)
        settled = read_identifiers(table, chosen)
        assert not settled.questions and any(settled.patients) == is_named and ("Group" in table.others) != is_named


def test_a_few_slides_are_groups(tmp_path):
    table = with_columns(tmp_path, group=["val01", "val02"] * 30, label=[0, 0, 1] * 20)
    read = read_identifiers(table, {})
    assert read.patients == ["val01", "val02"] * 30 and read.are_groups and not (read.notes or read.questions)


@needs_data
@pytest.mark.parametrize("name", ["wsss4luad/cohort.csv", "lc25000/lung.csv", "lc25000/colon.csv", "breast/egypt.csv"])
def test_real_groups_are_not_questioned(name):
    patients = read_identifiers(read_table(DATA / name, ROLES, {}), {})
    assert all(patients.patients) and not patients.questions


@pytest.mark.parametrize("cell", ["ANONYMOUS", "Anonymized", "Anonymous^Patient", "unknown", "000000", "XXX", "-99"])
def test_placeholders_are_nobody(tmp_path, cell):
    some = read_identifiers(with_columns(tmp_path, patient=[cell, "p1", cell]), {})
    assert is_placeholder(cell) and some.patients == ["", "p1", ""] and "2 of 3" in some.notes[0] and not some.questions
    text = f"patient,label,probability\n{cell},0,0.1\n{cell},1,0.9\n"
    with pytest.raises(InputError, match="'patient': 'none'"):
        scores_of(tmp_path, text)
    assert not scores_of(tmp_path, text, columns={"patient": "none", "group": "none"}).cases.patient.any()


def test_a_column_really_called_none_can_have_a_role(tmp_path):
    assert table_of(tmp_path, "image,None\na.png,p1\n", patient="none").text("patient") == ["p1"]


BODY = "image,label,xmin\na.png,0,1\nb.png,1,2\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (BODY + "Total,1,3\n", "totals"),
        (BODY + "\n,Mean:,1.5\n", "totals"),
        (BODY + "合计,2,\n", "totals"),
        (BODY.replace("b.png", "Subtotal,,1\nb.png"), "totals"),
        (BODY + "* Read twice, by two readers, in 2024, blind\n", "note"),
        (BODY + "Exported by the registry\n", "note"),
        (BODY.replace("b.png", "\ufeffImage,Label,xmin\nb.png"), "repeated header"),
        (BODY.replace("a.png", ",(0/1),px\na.png"), "units"),
        (BODY.replace("a.png", "-----,-----,----\na.png"), "ruled line"),
        (BODY.replace("a.png", ",,from the left\na.png"), "units"),
        ("```csv\n" + BODY + "```\n", "ruled line"),
        (BODY + ",,,,x\n", "outside"),
    ],
)
def test_rows_that_are_no_case_are_set_aside(tmp_path, text, reason):
    table = table_of(tmp_path, text)
    (aside,) = table.set_aside
    assert table.text("image") == ["a.png", "b.png"] and len(table.rows) == 2 and reason in aside.reason


@pytest.mark.parametrize(
    "text",
    [
        BODY + "total.png,,\n",
        BODY + "my lost image.png\n",
        "image,label\na,0\nb,1\ntotal,1\n",
        "image\na\nb\nb copy\n",
        "patient,image\nAnn,1\nBo,2\nMax,3\n",
        "group,label,image\nx,0,a.png\nx,1,b.png\npatient,lesion,c.png\n",
    ],
)
def test_cases_that_look_like_stray_rows_stay(tmp_path, text):
    table = table_of(tmp_path, text)
    assert len(table.rows) == 3 and not table.set_aside


def test_a_score_table_sets_its_totals_aside(tmp_path):
    scores = scores_of(tmp_path, "id,label,probability\na,0,0.1\ntotal,1,0.7\nb,1,0.9\nSum,2,1.7\nMean,0.67,0.57\n")
    assert sorted(scores.cases.id) == ["a", "b", "total"]
    assert [aside.what for aside in scores.set_aside] == ["s.csv, row 5", "s.csv, row 6"]


def test_a_second_header_in_another_order_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 4 is a second header"):
        table_of(tmp_path, BODY + "image,xmin,label\nc.png,1,0\n")


def test_the_sheet_and_hidden_rows_are_named(tmp_path):
    book = workbook(["image"], ["a.png"], ["b.png"])
    book.active.row_dimensions[3].hidden = True
    book.create_sheet("Key").sheet_state = "hidden"
    table = read_table(saved(book, tmp_path), ROLES, {})
    assert len(table.rows) == 2 and "'Sheet' was read, and not 'Key'" in table.notes[0] and "1 of 2" in table.notes[1]


def test_a_point_in_a_workbooks_text_may_part_thousands(tmp_path):
    table = read_table(saved(workbook(["image", "xmin"], ["a.png", 1.125], ["b.png", "1.050"]), tmp_path), ROLES, {})
    assert table.number("xmin", 0, may_be_thousands=True) == 1.125
    with pytest.raises(InputError, match=r"may mean 1.05 or 1050"):
        table.number("xmin", 1, may_be_thousands=True)


def test_formulas_need_a_stored_value(tmp_path):
    book, empty = workbook(["image", "label"], ["a.png", "=1+0"]), rb"<v ?/>|<v></v>"
    for stored in (b"<v/>", b"<v>0</v>"):
        with pytest.raises(InputError, match="row 2: label is a formula whose value was never stored"):
            read_table(saved(book, tmp_path, (empty, stored)), ROLES, {})
    unused = read_table(saved(book, tmp_path), ROLES, {"label": "none"})
    assert unused.others == {"label": [""]} and "no stored value" in unused.notes[0]
    book.calculation.fullCalcOnLoad = None
    assert read_table(saved(book, tmp_path, (empty, b"<v>0</v>")), ROLES, {}).text("label") == ["0"]
    assert read_table(saved(book, tmp_path, (b'r="B2"', b'r="B2" t="str"')), ROLES, {}).text("label") == [""]


def test_a_far_cell_and_a_long_merge_cost_little(tmp_path):
    book = workbook(["image", "patient"], ["a.png", "p"], ["b.png"])
    book.active.merge_cells("B2:B3")
    book.active["XFD1048576"] = "x"
    path = saved(book, tmp_path, (b"B2:B3", b"B2:B1000000"))
    tracemalloc.start()
    table = read_table(path, ROLES, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.text("patient") == ["p", "p"] and len(table.set_aside) == 1 and peak < 5 * 2**20


def test_spaces_inside_a_quoted_cell_stay(tmp_path):
    table = table_of(tmp_path, 'image,a,b,c\n"x.png" ,"a"" ,b" ,5" ,"one\n"" ,two" \n')
    assert table.others == {"a": ['a" ,b'], "b": ['5"'], "c": ['one\n" ,two']}
