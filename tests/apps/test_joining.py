"""Labels from a pathology or registry table."""

import pytest
from dicom_tools import ultrasound
from workbench import Reader, as_upload, opened

EXAMS = [("007", "A1", ""), ("8", "A2", ""), ("8", "A3", ""), ("9", "A4", "L"), ("9", "A4", "R"), ("10", "A5", "")]
CLASSES = {"Papillary carcinoma": "malignant"}


@pytest.fixture
def ada(workspace, new_rows, tmp_path):
    files = {}
    for at, (patient, accession, side) in enumerate([*EXAMS, EXAMS[0]]):
        header = {"AccessionNumber": accession, "StudyInstanceUID": f"1.{accession[1]}", "Laterality": side}
        files[f"{at}.dcm"] = ultrasound(tmp_path / f"{at}.dcm", [new_rows.image[at]], patient, **header)
    (reader := Reader(workspace, blind=False)).drop(files)
    return reader


def join(reader, rows, apply=False, source="biopsy"):
    table = as_upload("pathology.csv", f"Accession No.;Patient ID;Side;Diagnosis;Source\n{rows}".encode())
    return reader.answering(None, "join", table=table, settings={"classes": CLASSES, "source": source}, apply=apply)


@pytest.mark.parametrize(
    ("rows", "labels", "words"),
    [
        ("a2;;;Benign;", {"A2": "benign"}, ""),
        (";7;;Papillary carcinoma;", {"A1": "malignant"}, "leading zeros"),
        (";8;;benign;", {}, "Give its accession number"),
        ("A4;;;benign;", {}, "Give its side"),
        ("A4;9;Rt;benign;", {"A4 right": "benign"}, ""),
        ("A5;8;;benign;", {}, "under another patient id"),
        ("A9;10;;benign;", {}, "Nothing in the list has this accession"),
        ("1,23E+11;;;benign;", {}, "rounded"),
        ("A5;;;atypia;", {}, "has no class"),
        ("A5;;;benign;\nA5;;;Papillary carcinoma;", {"A5": "malignant"}, "Row 3 is positive"),
        ("A5;;;benign;\nA5;;;pending;", {}, "another result"),
    ],
)
def test_a_row_labels_only_the_one_exam_that_it_names(ada, rows, labels, words):
    preview = join(ada, rows)
    assert words in str(preview["lines"]) and preview["labelled"] == len(labels)
    assert not any(own["label"] for own in ada.entries().values())
    join(ada, rows, apply=True)
    assert {name: own["label"] for name, own in ada.entries().items() if own["label"]} == labels


def test_a_result_outranks_a_reading_conflicts_with_another_and_its_source_is_exported(ada, tmp_path):
    for name in ("A1", "A2"):
        ada.label(ada.entries()[name]["number"], "benign")
    assert join(ada, "A1;;;malignant;", source="")["labelled"] == 0
    rows = "A1;;;malignant;Surgery\nA3;;;benign;follow up\nA5;;;benign;"
    assert "takes the place of a reading" in str(join(ada, rows, apply=True))
    assert "already" in str(join(ada, rows, apply=True)) and len(ada.entries()["A3"]["opinions"]) == 1
    assert "must settle" in str(join(ada, "A5;;;malignant;", apply=True))
    exams = ada.export(tmp_path / "exams.csv", "exams").groupby("exam").first()
    assert exams.loc[["A1", "A2", "A3", "A5"], ["label", "label_source", "label_withheld"]].values.tolist() == [
        ["malignant", "surgery", ""],
        ["benign", "reading", ""],
        ["benign", "follow-up", ""],
        ["", "", "conflict"],
    ]
    assert ada.post(f"cases/{ada.entries()['A5']['number']}/undo").json()["label"] == "benign"


def test_a_manifests_side_date_and_accession_guard_a_join_and_a_corrected_id_undoes_it(workspace, new_rows, tmp_path):
    listed = {"exam": "EEFG", "patient": "1123", "Accession No": ["A1", "A1", "A2", "A3"], "side": "LRLL"}
    table = new_rows[["image"]][:4].assign(**{name: list(cells) for name, cells in listed.items()}, date="2024-03-01")
    opened(workspace, table, tmp_path / "m.csv")
    ada = Reader(workspace, blind=False)
    rows = "A1;;right;;malignant\nA1;;L;;benign\nA2;;R;;malignant\nA2;;beide;;malignant\n;3;;1/2/2015;benign"
    upload = as_upload("pathology.csv", f"Accession;MRN;Side;Date;Result\n{rows}".encode())
    ada.answering(None, "join", table=upload, settings={"source": "biopsy"}, apply=True)

    def labels():
        return {name: own["label"] for name, own in ada.entries().items() if own["label"]}

    assert labels() == {"E right": "malignant", "E left": "benign"}
    assert {own["details"]["date"] for own in ada.entries().values()} == {"2024-03-01"}
    table.loc[1, "Accession No"] = "A7"
    assert "set aside" in str(opened(workspace, table, tmp_path / "m.csv")) and labels() == {"E left": "benign"}


def test_a_label_that_follows_another_readers_is_marked(ada, workspace, tmp_path):
    number, bo = ada.entries()["A2"]["number"], Reader(workspace, "Bo")
    ada.label(number, "benign")
    for label in ("malignant", "benign"):
        bo.label(number, label)
    assert "Ada and Bo (revised)" in ada.export(tmp_path / "exams.csv", "exams").labelled_by.tolist()
