"""What labelling tools write: VOC, COCO, YOLO, LabelMe, CVAT and Label Studio."""

import math
import tempfile
from pathlib import Path

import pytest
from helpers import DATA, needs_data
from hypothesis import given, settings
from hypothesis import strategies as st
from tool_samples import (
    EXPECTED,
    MASK,
    OBJECT,
    RECTANGLE,
    SAMPLES,
    TWO_OBJECTS,
    VOC,
    YOLO,
    as_text,
    coco,
    cvat,
    cvat_box,
    cvat_image,
    damaged,
    labelme,
    lay_out,
    region,
    run_lengths,
    shape,
    task,
)

from demur.errors import DemurError, InputError
from demur.io import limits
from demur.io.layouts.shapes import coco_counts
from demur.io.layouts.tools import SUFFIXES, read_tool_file, read_tool_folder
from demur.io.locating import files_under
from demur.io.rows import ReadOptions

NAMES = "names: [benign, malignant]\n"
BOX = (10, 20, 60, 70)


def read(path, **options):
    if path.is_dir():
        return read_tool_folder(path, files_under(path), ReadOptions(**options))
    return read_tool_file(path, ReadOptions(**options))


@pytest.fixture
def export(tmp_path):
    """Read a folder of these files and `a.png`."""
    return lambda files, **options: read(lay_out(tmp_path, {"a.png": None} | files), **options)


def boxes(listing):
    return [(row.label, row.box and tuple(round(edge, 1) for edge in row.box)) for row in listing.rows]


def splits(listing):
    return {row.image: row.split for row in listing.rows}


def reasons(listing):
    return [own.reason for own in listing.set_aside]


def said(listing):
    return " ".join(listing.notes)


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_tool_gives_the_same_lesions_as_a_folder_or_a_file(tmp_path, sample):
    root = lay_out(tmp_path / "download" / "nested", SAMPLES[sample] | {"a.png": None})
    for source in [tmp_path, *(root / name for name in SAMPLES[sample] if name.endswith(SUFFIXES))]:
        listing = read(source)
        assert boxes(listing) == EXPECTED and not listing.questions
        assert all(row.path.samefile(root / "a.png") and not row.fault for row in listing.rows)
    assert read(tmp_path).annotations == {root / name for name in SAMPLES[sample]}


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_images_may_be_elsewhere(tmp_path, sample):
    lay_out(tmp_path / "far/away/pictures", {"a.png": None})
    root = lay_out(tmp_path / "work/export", SAMPLES[sample])
    assert boxes(read(root, image_dir=tmp_path / "far/away/pictures")) == EXPECTED


@pytest.mark.parametrize("sample", SAMPLES)
@settings(derandomize=True, max_examples=20, deadline=None)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_file_gives_sound_boxes_or_a_message(sample, random):
    files = dict(SAMPLES[sample])
    name = random.choice(sorted(files))
    for _ in range(random.randint(1, 3)):
        files[name] = damaged(as_text(files[name]), random)
    with tempfile.TemporaryDirectory() as folder:
        root = lay_out(Path(folder) / "export", files | {"a.png": None})
        for source in (root, root / name) if name.endswith(SUFFIXES) else (root,):
            try:
                listing = read(source)
            except DemurError:
                continue
            found = [row.box for row in listing.rows if row.box] if listing else []
            assert all(math.isfinite(box.area) and box.area > 0 for box in found)


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"benign/a.txt": "A report.", "README.txt": "1 2 3 4 5"},
        {"benign/a.json": {"age": 4}, "meta.json": "{broken", "benign/a.xml": "<metadata/>"},
        {"old.json": coco({}, names=["gone.png"])},
    ],
)
def test_other_folders_are_not_claimed(tmp_path, others):
    assert read(lay_out(tmp_path, {"benign/a.png": None} | others)) is None


def test_two_formats_need_a_choice_only_if_they_differ(tmp_path):
    files = {"images/a.png": None, "annotations/a.xml": TWO_OBJECTS, "labels/a.txt": YOLO, "set.yaml": NAMES}
    assert "the same annotations in YOLO" in reasons(read(lay_out(tmp_path, files)))
    lay_out(tmp_path, {"set.yaml": "names: [malignant, benign]"})
    with pytest.raises(InputError, match="differ: Pascal VOC and YOLO"):
        read(tmp_path)
    assert boxes(read(tmp_path / "annotations")) == EXPECTED
    assert read(tmp_path / "set.yaml").rows[0].label == "malignant"


@pytest.mark.parametrize(
    "files",
    [
        {"one.json": coco({}), "two.json": [task([region("benign")], image="a.png")]},
        {"annotations/a.xml": TWO_OBJECTS, "xml/a.xml": TWO_OBJECTS},
        {"reader1/a.json": labelme(image="../a.png"), "reader2/a.json": labelme(image="../a.png")},
    ],
)
def test_two_accounts_of_one_image_are_asked_about(export, files):
    with pytest.raises(InputError, match=r"both annotate a\.png"):
        export(files)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", {"a.png12": {"filename": "a.png", "regions": []}}, "VIA"),
        ("x.json", [{"data_row": {}}], "Labelbox"),
        ("x.json", {"size": {}, "objects": []}, "Supervisely"),
        ("x.json", {"markups": []}, "3D Slicer"),
        ("x.json", {"items": [], "categories": {}}, "Datumaro"),
        ("x.json", [1], "not COCO JSON"),
        ("x.json", "[" * 100_000, "nested too deeply"),
        ("x.json", "9" * 5000, "thousands of digits"),
        ("x.xml", cvat("<track/>"), "CVAT for video"),
        ("x.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + cvat(), "entities"),
        ("x.yaml", "seed: 1", "not a YOLO data file"),
        ("x.yaml", "names: " + "[" * 400 + "]" * 400 + " #" * 2**20, "limit is"),
        (
            "x.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)) + "names: *a60",
            "no readable list",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_files_are_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(lay_out(tmp_path, {name: content}) / name)


def test_nested_voc_with_overlapping_splits_and_class_lists(tmp_path):
    lists = {"train": "a\r\n", "val": "b.JPG\n", "trainval": "a\nb\ngone\n", "benign_val": "b  1", "cat_val": "b -1"}
    files = {f"ImageSets/Main/{name}.txt": own for name, own in lists.items()}
    files |= {f"JPEGImages/{name}.JPG": None for name in "abc"} | {"SegmentationClass/a.png": None}
    files |= {"Annotations/a.xml": TWO_OBJECTS, "Annotations/b.xml": VOC.format(""), "Annotations/._a.xml": "junk"}
    lay_out(tmp_path / "zip/zip/zip", files)
    listing = read(tmp_path)
    assert boxes(listing) == EXPECTED + [("", None)] * 3
    assert list(splits(listing).values()) == ["train", "val", "", "trainval"]
    assert list(splits(listing)) == [f"JPEGImages/{name}" for name in ("a.JPG", "b.JPG", "c.JPG", "gone.jpg")]
    assert reasons(listing) == ["a list of one class's images"] * 2
    assert [row.split for row in read(tmp_path, split="trainval").rows].count("trainval") == 4


@pytest.mark.parametrize(
    ("notes", "images"),
    [("annotations", "images"), ("XML", "Images"), ("boxes", "pics"), ("Annotations/val", "img/val")],
)
def test_voc_in_folders_of_other_names(tmp_path, notes, images):
    lay_out(tmp_path, {f"{notes}/a.xml": TWO_OBJECTS, f"{images}/a.png": None, "masks/a.png": None})
    assert boxes(read(tmp_path)) == EXPECTED and list(splits(read(tmp_path))) == [f"{images}/a.png"]


def test_a_missing_voc_image_is_not_replaced_by_another_splits(tmp_path):
    files = {f"{name}.xml": TWO_OBJECTS for name in ("train/annotations/a", "train/annotations/b")}
    listing = read(lay_out(tmp_path, files | {"train/images/b.png": None, "test/images/a.png": None}))
    assert not listing.rows[0].path.exists() and (listing.rows[-1].split, listing.rows[-1].label) == ("test", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO_OBJECTS[:-9], "not readable XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]>' + TWO_OBJECTS, "not readable XML"),
        (TWO_OBJECTS + " " * 2000, "limit is"),
        (TWO_OBJECTS.replace("11", "1,1"), "not a plain number"),
        (TWO_OBJECTS.replace("11", "nan"), "no place or size"),
    ],
    ids=range(5),
)
def test_a_bad_voc_file_keeps_its_case(export, monkeypatch, text, message):
    monkeypatch.setattr(limits, "XML_BYTES", 2000)
    row = export({"a.xml": text}).rows[0]
    assert message in row.fault and row.image == "a.png"


def test_voc_parts_polygons_and_cvats_rotation(export):
    part = OBJECT.format("calcification", 41).replace("object", "part")
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    polygon = "<polygon><x1>30</x1><y1>20</y1><x2>60</x2><y2>25</y2><x3>40</x3><y3>70</y3></polygon>"
    first = OBJECT.format("0", 31).replace("<bndbox>", f"<difficult>1</difficult>{part}{turn}<bndbox>")
    listing = export({"a.xml": VOC.format(f"{first}<object><name>1</name>{polygon}</object>")})
    assert boxes(listing) == [("0", (20, 30, 70, 60)), ("1", (30, 20, 60, 70))]
    assert [row.extra for row in listing.rows] == [{"difficult": "1"}, {"difficult": "0"}]
    assert reasons(listing) == ["a part of another object"]


@needs_data
def test_tn5000():
    rows = read(DATA / "tn5000").rows
    assert (len(rows), sum(row.label == "1" for row in rows), sum(row.split == "val" for row in rows)) == (
        4000,
        2843,
        500,
    )


@pytest.mark.parametrize(
    "names", [{"classes.txt": "benign\nmalignant\n"}, {"thyroid.yml": "names:\n  1: malignant\n  0: benign"}]
)
def test_yolo_names_are_found_from_any_folder_of_the_set(tmp_path, names):
    lay_out(tmp_path, names | {"test/images/a.png": None, "test/labels/a.txt": YOLO})
    assert boxes(read(tmp_path)) == boxes(read(tmp_path / "test")) == EXPECTED
    assert splits(read(tmp_path)) == {"test/images/a.png": "test"} and "above" in said(read(tmp_path / "test"))
    with pytest.raises(InputError, match="class names differ"):
        read(lay_out(tmp_path, {"obj.names": "malignant\nbenign"}))


def test_bare_yolo_numbers_are_not_a_diagnosis(export):
    listing = export({"a.txt": YOLO})
    assert [row.label for row in listing.rows] == ["class 0", "class 1"] and "No list of class names" in said(listing)
    assert [row.label for row in export({}, label_map={"0": "malignant"}).rows] == ["0", "class 1"]


@pytest.mark.parametrize(
    ("first", "second", "files"),
    [
        (
            "one/a",
            "one/b",
            {"d.yaml": NAMES + "train: x.txt\ntest: y.txt", "x.txt": "./one/a.png", "y.txt": "/c/one/b.png"},
        ),
        ("one/a", "two/b", {"d.yaml": NAMES + "path: /content/set\ntrain: ../one\ntest: [/content/set/two]"}),
        ("one/a", "one/b", {"classes.txt": "a\nb", "train.txt": "data/one/a.png", "test.txt": "data/one/b.png"}),
        ("obj_train_data/a", "obj_test_data/a", {"obj.names": "a\nb"}),
    ],
)
def test_yolo_splits(tmp_path, first, second, files):
    lay_out(tmp_path, files | {f"{first}.png": None, f"{second}.png": None, f"{first}.txt": YOLO})
    for source in [tmp_path, *tmp_path.glob("*.yaml")]:
        assert splits(read(source)) == {f"{first}.png": "train", f"{second}.png": "test"}


@pytest.mark.parametrize(
    ("line", "data", "fault"),
    [
        ("0 .175 .45 .25 .5 .1 .3 .2 .6", "kpt_shape: [2, 2]", ""),
        ("0 .175 .45 .25 .5 .1 .3 2 0 0 0", "", ""),
        ("0 .175 .45 .25 .5 .91", "", ""),
        ("0 .05 .45 .175 .2 .3 .45 .175 .7", "", ""),
        ("0 .05 .45 .175 .2 .3 .45 .175 .7 .91", "", ""),
        ("0 .6 .6 .2 .2 .55 .55 .65 .65", "", "could be a polygon, or a box with keypoints"),
        ("0 .175 .45 .25 .5 .1 .3", "kpt_shape: [2, 3]", "6 numbers for keypoints"),
        ("0 .175 .45 .25 .5 45", "", "no confidence"),
        ("0 10 20 60 70", "", "Are these pixels?"),
        ("7 .175 .45 .25 .5", "", "not among the 2"),
    ],
)
def test_kinds_of_yolo_line(export, line, data, fault):
    listing = export({"labels/a.txt": line, "data.yaml": NAMES + data}, checked_boxes=True)
    assert boxes(listing) == [("", None) if fault else EXPECTED[0]] and fault in listing.rows[0].fault


def test_yolo_labels_with_no_image_are_counted(export):
    assert reasons(export({"labels/a.txt": YOLO, "labels/b.txt": YOLO})) == ["a label file with no image"]


@pytest.mark.parametrize(
    ("annotation", "expected", "fault"),
    [
        ({"bbox": [50, 30, 80, 20], "attributes": {"rotation": 90}}, ("benign", (80, 0, 100, 80)), ""),
        ({"category_id": None}, ("", BOX), ""),
        ({"category_id": 2}, ("", BOX), ""),
        ({"category_id": 9}, ("", None), "not listed"),
        ({"iscrowd": 1}, ("benign", None), "iscrowd"),
        ({"iscrowd": 1, "segmentation": {}, "attributes": {"occluded": False}}, ("benign", BOX), ""),
        ({"bbox": [1, 2, 30, 40, 45]}, ("benign", None), "5 numbers"),
        ({"bbox": [1, 2, float("inf"), 40]}, ("benign", None), "inf"),
        ({"bbox": [], "segmentation": {"size": [9, 9], "counts": run_lengths(MASK.ravel())}}, ("benign", None), "fit"),
    ],
)
def test_kinds_of_coco_annotation(export, annotation, expected, fault):
    listing = export({"x.json": coco(annotation, classes=["benign", None])})
    assert (
        boxes(listing) == [expected] and fault in listing.rows[0].fault and bool(fault) == bool(listing.rows[0].fault)
    )


def test_cocos_packed_counts():
    assert coco_counts("T33l0O", "x") == [100, 3, 28, 2]


def test_roboflows_project_category_is_no_class(export):
    document = coco({"category_id": 0}, {})
    document["categories"] = [
        {"id": 0, "name": "nodules", "supercategory": "none"},
        {"id": 1, "name": "benign", "supercategory": "nodules"},
    ]
    assert boxes(export({"x.json": document})) == [("", BOX), ("benign", BOX)]


@pytest.mark.parametrize("name", ["C:\\export\\a.png", "../../media/upload/a.png", "a.png"])
def test_coco_names_from_another_machine(tmp_path, name):
    lay_out(tmp_path, {"images/a.png": None, "annotations/instances_default.json": coco({}, names=[name])})
    (row,) = read(tmp_path / "annotations/instances_default.json").rows
    assert row.path.is_file() and row.image == name.replace("\\", "/")


def test_a_missing_coco_image_stays_missing(export):
    listing = export({"images/p1/a.png": None, "x.json": coco({}, names=["p1/a.png", "p2/a.png"])})
    assert [row.path.is_file() for row in listing.rows] == [True, False]


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}.json", "images/{}"),
        ("annotations/{}.json", "{}"),
    ],
)
def test_a_coco_file_for_each_split_is_one_cohort(tmp_path, file, folder):
    for split, category in (("train2017", 1), ("val2017", 2)):
        lay_out(tmp_path, {file.format(split): coco({"category_id": category}), f"{folder.format(split)}/a.png": None})
    rows = read(lay_out(tmp_path, {f"{folder.format('val2017')}/new.png": None})).rows
    assert [(row.label, row.split) for row in rows] == [
        ("benign", "train2017"),
        ("malignant", "val2017"),
        ("", "val2017"),
    ]
    assert all(row.path == tmp_path / row.image and row.path.parent.name == row.split for row in rows)
    with pytest.raises(InputError, match="not readable JSON"):
        read(lay_out(tmp_path, {file.format("train2017"): as_text(coco({}))[:-5]}))


def test_labelme_groups_and_shapes_without_area(export):
    parts = [shape("benign", points=own, group_id=0) for own in ([[10, 20], [30, 40]], [[40, 50], [60, 70]])]
    listing = export({"a.json": labelme(*parts, shape("benign"), shape("caliper", "line"), shape("tip", "point"))})
    assert boxes(listing) == [("benign", BOX)] * 2 and len(listing.set_aside) == 2 and "group id" in said(listing)


def test_labelme_files_that_name_another_image_or_none(export):
    listing = export({"b.png": None, "a.json": labelme(shape("x"), image="b.png"), "c.json": labelme(image="c.png")})
    assert "its imagePath is" in listing.rows[0].fault and "labelme_export_json" in listing.rows[1].fault


def test_cvat_subsets_turns_and_tags(tmp_path):
    turned = '<ellipse label="n" cx="50" cy="50" rx="30" ry="10" rotation="90"/><points label="n" points="1,2"/>'
    first = cvat_image(cvat_box("n", more='rotation="45"') + '<tag label="benign"/>', more='subset="Train"')
    second = cvat_image(turned + '<tag label="malignant"/>', more='subset="Test"')
    files = {"annotations.xml": cvat(first, second), "images/Train/a.png": None, "images/Test/a.png": None}
    listing = read(lay_out(tmp_path, files))
    assert boxes(listing) == [("benign", (-0.4, 9.6, 70.4, 80.4)), ("malignant", (40, 20, 60, 80))]
    assert [(row.split, row.path.parent.name) for row in listing.rows] == [("Train", "Train"), ("Test", "Test")]
    assert len(listing.set_aside) == 1


def test_label_studio_turns_about_the_corner_in_pixels(export):
    turned = region("benign", value={"x": 30, "y": 20, "width": 15, "height": 10, "rotation": 90})
    assert boxes(export({"x.json": [task([turned])]})) == [("benign", (50, 20, 60, 50))]


@pytest.mark.parametrize(
    ("annotations", "label", "fault"),
    [
        ([], "", ""),
        ([{"result": [region("malignant")], "was_cancelled": True}, [region("benign")]], "benign", ""),
        ([[region("benign")], [region("benign", value=RECTANGLE | {"x": 6})]], "benign", ""),
        ([[region("benign")], {"result": [region("malignant")], "ground_truth": True}], "malignant", ""),
        ([[region("benign")], [region("malignant")]], "", "2 annotators disagree"),
        ([[region("benign")], [region("benign", value=RECTANGLE | {"x": 60})]], "", "2 annotators disagree"),
        ([[region("benign", image_rotation=90)]], "benign", "image turned"),
        ([[{"from_name": "kind", "value": {"choices": ["tumour"]}}]], "tumour", ""),
        ([[region("n"), {"id": "n", "from_name": "dx", "value": {"choices": ["Benign"]}}]], "Benign", ""),
    ],
)
def test_label_studios_annotations(tmp_path, annotations, label, fault):
    document = [task(*annotations, predictions=[{"result": [region("malignant")]}])]
    listing = read(lay_out(tmp_path, {"0a1b2c3d-a.png": None, "x.json": document}) / "x.json")
    (row,) = listing.rows
    assert row.label == label and fault in row.fault and bool(fault) == bool(row.fault)
    assert "a model's prediction" in reasons(listing)


def test_two_uploads_of_one_name_are_not_one_image(export):
    uploads = ["11111111-a.png", "22222222-a.png", "33333333-b.png"]
    listing = export({"b.png": None, "x.json": [task([region("n")], image=f"/data/upload/1/{own}") for own in uploads]})
    assert [row.path.is_file() for row in listing.rows[:3]] == [False, False, True]


def with_attributes(*objects):
    annotations = [{"attributes": own} for own in objects]
    return {"x.json": coco(*annotations, classes=["nodule"])}


def test_the_one_attribute_that_holds_a_diagnosis_is_the_label(export):
    listing = export(with_attributes({"dx": "benign", "Patient ID": 7, "split": "x"}, {"dx": "__undefined__"}))
    assert [(row.label, row.patient) for row in listing.rows] == [("benign", "7"), ("", "")]
    assert listing.rows[0].extra == {"split attribute": "x"} and "Labels are taken from 'dx'" in said(listing)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"Pathology": "benign", "reader": "malignant"}, {"Pathology": "malignant"}),
        ({"Pathology": "benign"}, {"Pathology": "borderline"}),
        ({"Pathology": "adenoma"}, {"Pathology": "papillary"}),
    ],
)
def test_a_diagnosis_in_doubt_is_asked_for(export, first, second):
    listing = export(with_attributes(first | {"mrn": "p"}, second))
    assert "{'label': 'NAME'}" in listing.questions[0] and not any(row.label for row in listing.rows)
    chosen = export({}, columns={"label": "pathology", "patient": "mrn"})
    assert [row.label for row in chosen.rows] == [first["Pathology"], second["Pathology"]]
    assert chosen.rows[0].patient == "p" and not chosen.questions
    assert export({}, columns={"label": "object"}).rows[0].label == "nodule"
    with pytest.raises(InputError, match="Its attributes are: Pathology"):
        export({}, columns={"label": "dx"})


def test_an_attribute_that_contradicts_the_objects_name_is_a_question(export):
    listing = export({"x.json": coco({"attributes": {"reader": "malignant"}})})
    assert listing.rows[0].label == "" and "'reader'" in listing.questions[0]


def test_a_detectors_output_is_no_truth(export):
    listing = export({"labels/a.txt": "0 .175 .45 .25 .5 .91", "data.yaml": NAMES})
    assert boxes(listing) == [("", None)] and "checked_boxes" in listing.questions[0]


@pytest.mark.parametrize("name", ["score", "confidence"])
def test_a_score_on_any_tools_object_is_a_question(export, name):
    assert "checked_boxes" in export({"x.json": coco({name: 0.3})}).questions[0]


def test_both_diagnoses_at_once_is_a_fault(export):
    (row,) = export({"a.json": labelme(shape("nodule"), flags={"benign": True, "malignant": True})}).rows
    assert "both benign and malignant" in row.fault and not row.label


def test_class_folders_label_objects_of_one_name(tmp_path):
    for name in ("benign", "malignant"):
        lay_out(tmp_path, {f"{name}/a.png": None, f"{name}/a.txt": YOLO.splitlines()[0]})
    assert boxes(read(tmp_path)) == [("benign", BOX), ("malignant", BOX)]


def test_json_min_choices_go_to_regions_only_one_for_one(export):
    (both,) = SAMPLES["label studio min"]["x.json"]
    one_choice = both | {"id": 2, "image": "/data/local-files/?d=site%201/b.png", "diagnosis": "malignant"}
    listing = export({"b.png": None, "x.json": [both, one_choice]})
    assert [row.label for row in listing.rows] == ["benign", "malignant", "", ""]
    second_annotator = both | {"annotation_id": 2, "diagnosis": ["malignant", "malignant"]}
    assert "annotators disagree" in export({"x.json": [both, second_annotator]}).rows[0].fault


def test_class_names_above_an_unrelated_folder_are_not_used(tmp_path):
    lay_out(tmp_path, {"data.yaml": NAMES, "liver images/a.png": None, "liver images/a.txt": YOLO})
    assert read(tmp_path / "liver images").rows[0].label == "class 0"
