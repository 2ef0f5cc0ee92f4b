"""Which exam or patient each image belongs to, and the cases that they are joined into."""

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, UltrasoundImageStorage, generate_uid

import demur
from demur.data.checked import refuse_chosen
from demur.data.exams import exam_rows, joined
from demur.data.patients import patient_groups
from demur.errors import InputError
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.io.sites import Naming
from demur.progress import Notices


def read(source, per="exam", positive=(), naming=None, **options):
    """The image cases, the joined ones, and the notices."""
    notices, sources = Notices(quiet=True), source if isinstance(source, list) else [source]
    images = read_cohort(sources, ReadOptions(**options), notices, Purpose(positive, naming=naming, per=per))
    return images, joined(images, per, positive), " ".join(notices)


def sizes(cohort):
    return dict(zip(cohort.cases.id, map(len, cohort.views), strict=True))


def labels(cohort):
    return dict(zip(cohort.cases.id, cohort.cases.label, strict=True))


def table(header, *rows):
    """A manifest with an image of its own for each row."""
    frame = pd.DataFrame([row.split(",") for row in rows], columns=header.split(","))
    return frame.assign(image=[f"{number}.png" for number in range(len(frame))])


def pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(root / name)
    return root


def dicom(path, patient, study, **tags):
    data = pydicom.Dataset()
    data.update({"PatientID": patient, "StudyInstanceUID": f"1.2.3.{study}", **tags})
    data.SOPClassUID, data.SOPInstanceUID = UltrasoundImageStorage, generate_uid()
    data.set_pixel_data(np.zeros((8, 8), np.uint8), "MONOCHROME2", 8)
    data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)


VISITS = table(
    "patient,Exam,lesion,label", "A,1,1,benign", "a,1.0,1,", "A,2,1,malignant", "B,1,1,normal", "B,1,2,benign"
)


def test_an_exam_lies_within_a_patient_and_a_lesion_within_an_exam():
    images, exams, _ = read(VISITS)
    assert exam_rows(images, "exam") == [[0], [1], [2, 3]]
    assert sizes(exams) == {"A/1": 2, "A/2": 1, "B/1": 2}
    assert labels(exams) == {"A/1": "benign", "A/2": "malignant", "B/1": "benign"}
    assert patient_groups(exams.keys).tolist() == [0, 0, 1]
    assert [view.part.label for view in exams.views[2]] == ["normal", "benign"]
    assert sizes(joined(images.take([3, 1]), "exam")) == {"B/1": 1, "A/2": 1}


def test_a_patient_is_positive_if_any_image_is():
    assert labels(read(VISITS.drop(columns="lesion"), "patient")[1]) == {"A": "malignant", "B": "benign"}
    assert labels(read(VISITS.drop(columns="lesion"), "patient", ["normal"])[1])["B"] == "normal"


def test_a_class_that_the_model_lacks_is_not_hidden_by_a_negative_one():
    images, _, _ = read(table("exam,label", "1,benign", "1,malignnat"))
    assert labels(joined(images, "exam", known=["benign", "malignant"])) == {"1": "malignnat"}


def test_the_order_of_the_rows_changes_no_exam():
    rows = table("patient,exam,side,label,note", "A,1,L,0,x", "a,1,l,1,y", "A,1,R,0,", "B,1,,,z", "B,1,,0,w")
    one, other = (read(own)[1] for own in (rows, rows[::-1]))
    other = other.take(np.argsort(other.cases.id.to_numpy()))
    assert one.cases.equals(other.cases) and one.extra.equals(other.extra)
    assert (one.views, one.keys) == (other.views, other.keys)


@pytest.mark.parametrize(
    ("rows", "label"),
    [
        (["benign,1", ",1"], ""),
        (["malignant,1", ",1"], "malignant"),
        (["benign,1", ","], "benign"),
        (["benign,", ",1", ",1"], "benign"),
        (["normal,", "normal,", ",1"], ""),
    ],
)
def test_a_lesion_with_no_label_may_be_the_cancer(rows, label):
    rows = table("label,xmin", *rows).assign(exam="E")
    exams = read(rows.assign(ymin=rows.xmin, xmax=rows.xmin * 2, ymax=rows.xmin * 2))[1]
    assert labels(exams) == {"E": label}
    assert exams.has_box.tolist() == [True]


def test_one_unblinded_row_unblinds_its_exam():
    exams = read(table("exam,Labelled blind,grade", "1,yes,", "1,No,4", "2,yes,3"))[1]
    assert exams.extra.to_numpy().tolist() == [["1", "No", "4"], ["2", "yes", "3"]]


def test_sides_are_apart_only_if_every_image_says_which():
    rows = table("exam,Laterality", "1,L", "1,left", "1,Right", "2,L", "2,R", "2,", "3,R")
    _, exams, said = read(rows)
    assert sizes(exams) == {"1 left": 2, "1 right": 1, "2": 3, "3": 1}
    assert patient_groups(exams.keys).tolist() == [0, 0, 1, 2]
    assert "In 1 exam only some images say left or right" in said
    assert not exams.identified.any() and not exams.unnamed.any()
    assert sizes(read(rows, columns={"side": "none"})[1]) == {"1": 3, "2": 3, "3": 1}


@pytest.mark.parametrize(
    ("rows", "per", "message"),
    [
        (table("patient,exam", "A,1", "A,"), "exam", "exam is missing in 1 row, such as that of 1.png"),
        (table("patient,exam", "A,1", ",1"), "exam", "fill the patient down"),
        (table("exam", "E1", '"'), "exam", "fill the exam down"),
        (table("exam", "1.23457E+15", "7"), "exam", "rounded"),
        (table("label", "0", "1"), "exam", "Nothing says which exam 0.png"),
        (table("exam", "1", "2"), "patient", "Nothing says which patient"),
        (table("exam,split", "7,train", "7,test"), "exam", "exam 7 disagree on the split: test and train"),
    ],
)
def test_what_is_unknown_is_not_guessed(rows, per, message):
    with pytest.raises(InputError, match=message):
        read(rows, per)


def test_a_split_keeps_whole_exams_and_a_site_cuts_none():
    rows = table("exam,split,centre", "1,test,a", "1,,b", "2,train,a")
    assert sizes(read(rows, split="test")[1]) == {"1": 2}
    with pytest.raises(InputError, match="exam 1 disagree on the site"):
        read(rows, naming=Naming("centre", (), ()))


def test_images_read_one_by_one_ignore_exams():
    images, same, _ = read(VISITS.drop(columns="label"), "image")
    assert same is images and list(images.extra) == ["Exam"]
    assert images.keys == read(VISITS.drop(columns=["label", "Exam"]), "image")[0].keys


def test_with_no_exam_column_a_patient_is_an_exam():
    _, exams, said = read(VISITS.drop(columns=["Exam", "lesion"]))
    assert sizes(exams) == {"A": 3, "B": 2}
    assert "all of a patient's images are one exam" in said


def test_the_same_name_in_two_inputs_is_two_exams():
    exams = read([table("exam", "1", "1"), table("exam", "1")])[1]
    assert sorted(sizes(exams).values()) == [1, 2]
    assert patient_groups(exams.keys).tolist() == [0, 1]


@pytest.mark.parametrize("per", ["exam", "patient"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"exams/E{n}/a.png" for n in range(40)], {f"E{n}": "" for n in range(40)}),
        (["1/images/a.png", "2/images/a.png"], {"1": "", "2": ""}),
        (["benign/E1/a.png", "benign/E1/b.png", "malignant/E2/a.png"], {"E1": "benign", "E2": "malignant"}),
        (["0/1/a.png", "0/2/a.png", "1/1/a.png", "1/2/a.png"], {"0/1": "0", "0/2": "0", "1/1": "1", "1/2": "1"}),
        (["train/benign/E1/a.png", "test/benign/E2/a.png"], {"E1": "benign", "E2": "benign"}),
        (["a.png", "b.png"], {"E9": ""}),
    ],
)
def test_a_folder_for_each(tmp_path, per, names, expected):
    assert labels(read(pictures(tmp_path / "E9", *names), per)[1]) == expected


def test_files_named_one_by_one_are_joined_by_their_folders(tmp_path):
    names = "E1/a.png", "E1/b.png", "E2/a.png"
    assert sizes(read([pictures(tmp_path, name) / name for name in names])[1]) == {"E1": 2, "E2": 1}


@pytest.mark.parametrize("classes", [("benign", "normal"), ("0", "1")])
def test_a_class_folder_is_no_exam(tmp_path, classes):
    with pytest.raises(InputError, match="directly in a class folder"):
        read(pictures(tmp_path, *(f"{name}/a.png" for name in classes)))


def test_visits_are_not_taken_for_patients(tmp_path):
    with pytest.raises(InputError, match="is the patient P1 or may"):
        read(pictures(tmp_path, "P1/may/a.png", "P2/june/a.png"), "patient")


def test_a_cohort_is_read_as_its_path_would_be(tmp_path, monkeypatch):
    pictures(tmp_path / "exams", *(f"E{n}/{own}.png" for n in range(40) for own in "ab"))
    monkeypatch.chdir(tmp_path)
    cohort = demur.read_cohort("exams")
    monkeypatch.chdir(tmp_path / "exams")
    assert cohort.questions
    assert read(cohort)[1].views == read(tmp_path / "exams")[1].views
    visits = demur.read_cohort(VISITS.rename(columns={"Exam": "visit"}), columns={"exam": "visit"})
    assert sizes(read(visits)[1]) == {"A/1": 2, "A/2": 1, "B/1": 2}


@pytest.fixture
def archive(tmp_path):
    dicom(tmp_path / "a/1.dcm", "MRN77", 1, Laterality="L")
    dicom(tmp_path / "a/2.dcm", "MRN77", 1, ImageLaterality="R")
    dicom(tmp_path / "a/3.dcm", "MRN77", 2)
    dicom(tmp_path / "b/4.dcm", "MRN88", 3)
    dicom(tmp_path / "b/5.dcm", "MRN88", 3)
    return tmp_path


def test_a_dicom_study_is_an_exam_whose_name_hides_its_patient(archive):
    exams, patients = read(archive)[1], read(archive, "patient")[1]
    assert [name.partition(" ")[2] for name in exams.cases.id] == ["left", "right", "", ""]
    assert patient_groups(exams.keys).tolist() == [0, 0, 0, 1]
    assert list(sizes(patients).values()) == [3, 2] and not exams.cases.label.any()
    assert "mrn" not in (exams.cases.to_csv() + patients.cases.to_csv()).casefold()
    listed = pd.DataFrame({"image": sorted(map(str, archive.rglob("*.dcm")), reverse=True)})
    assert (sizes(read(listed)[1]), sizes(read(listed, "patient")[1])) == (sizes(exams), sizes(patients))
    assert list(sizes(read(archive, columns={"side": "none"})[1]).values()) == [2, 1, 2]


def test_a_damaged_file_stays_in_its_exam(archive):
    (archive / "b/6.dcm").write_bytes(b"cut short")
    assert list(sizes(read(archive)[1]).values()) == [1, 1, 1, 3]
    (archive / "a/7.dcm").write_bytes(b"cut short")
    assert list(sizes(read(archive, "patient")[1]).values()) == [4, 3]
    with pytest.raises(InputError, match=r"a/7\.dcm is missing or names no DICOM study"):
        read(archive)


def spacings(cohort):
    return [views[0].fault or views[0].spacing for views in cohort.views]


def test_spacing_is_millimetres_per_pixel(tmp_path):
    path = tmp_path / "cohort.csv"
    path.write_text("image;Spacing;spacing x;spacing y\na.png;0,125;;\nb.png;;0,1;0,2\nc.png;NA;;\n")
    assert spacings(read(path, "image")[0]) == [(0.125, 0.125), (0.1, 0.2), None]
    assert spacings(read(table("spacing", "2"), "image", columns={"spacing": "none"})[0]) == [None]


def test_a_bad_spacing_is_a_fault_only_where_the_column_is_surely_meant():
    rows = table("exam,spacing", "1,0.1", "1,-1")
    images, _, said = read(rows, "image")
    assert spacings(images) == [None, None] and "no row's spacing is read" in said
    for images, _, _ in (read(rows), read(rows, "image", columns={"spacing": "spacing"})):
        assert spacings(images)[0] == (0.1, 0.1) and "spacing is -1" in spacings(images)[1]
    assert spacings(read(table("exam,spacing", "1,wide"))[0]) == [None]


def test_joining_does_not_hide_that_a_plan_chose_the_images():
    exams = read(table("id,patient", "chosen-0123abcd-0001,A", "chosen-0123abcd-0002,B"), "patient")[1]
    with pytest.raises(InputError, match="no fair sample"):
        refuse_chosen(exams.cases.id, exams.extra)


@pytest.mark.parametrize(("name", "kept"), [("IM2", 2), ("1.2.840.7", 2), ("b.heic", 2), ("report.txt", 1)])
def test_a_scan_that_cannot_be_read_stays_in_its_exam(tmp_path, name, kept):
    pictures(tmp_path, "E1/a.png", "E2/a.png")
    (tmp_path / "E1" / name).touch()
    assert sizes(read(tmp_path)[1]) == {"E1": kept, "E2": 1}


def test_a_folder_within_an_exams_is_a_question(tmp_path):
    with pytest.raises(InputError, match="E1/more lies within"):
        read(pictures(tmp_path, "E1/a.png", "E1/more/a.png", "E2/a.png"))


def test_one_label_is_not_given_to_whichever_side_comes_first():
    exams = read(table("patient,exam,side,label", "A,1,L,malignant", "A,1,R,"))[1]
    assert list(labels(exams).values()) == ["", ""]
