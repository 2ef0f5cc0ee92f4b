"""Public cohorts as they are downloaded: masks among the images, loose names, and folders within folders."""

import numpy as np
import pandas as pd
import pytest
from helpers import read, run, save, save_dicom, texture
from PIL import Image

import demur
from demur.errors import InputError
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices

BOX, SECOND_BOX = (10, 20, 60, 70), (80, 10, 120, 40)


def mask(path, box=BOX):
    pixels = np.zeros((96, 128), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return save(path, pixels)


def images(root, *names):
    for seed, name in enumerate(names):
        save(root / name, texture(seed))


def cases(cohort):
    return sorted(
        (view.path.stem, label, view.box and tuple(view.box))
        for label, (view,) in zip(cohort.cases.label, cohort.views, strict=True)
    )


def set_aside(cohort):
    return {getattr(what, "name", what): reason for what, reason in cohort.account.set_aside}


@pytest.fixture
def busi(tmp_path):
    """Class folders with masks beside the images, a second lesion, and empty masks for normal frames."""
    root = tmp_path / "Dataset_BUSI_with_GT"
    names = [f"{label}/{label} ({number})" for label in ("benign", "malignant", "normal") for number in (1, 10)]
    images(root, *(f"{name}.png" for name in names))
    for name in names:
        mask(root / f"{name}_mask.png", (0, 0, 0, 0) if "normal" in name else BOX)
    mask(root / "benign/benign (1)_mask_1.png", SECOND_BOX)
    return root


@pytest.fixture
def breast(tmp_path):
    """A workbook beside one folder of images, tumour masks and masks of other lesions."""
    folder = tmp_path / "BrEaST-Lesions_USG-images_and_masks"
    images(folder, "case001.png", "case002.png", "case003.png")
    mask(folder / "case001_tumor.png")
    mask(folder / "case001_other1.png", SECOND_BOX)
    mask(folder / "case002_tumor.png", SECOND_BOX)
    table = {
        "CaseID": [1, 2, 3],
        "Image_filename": ["case001.png", "case002.png", "case003.png"],
        "Mask_tumor_filename": ["case001_tumor.png", "case002_tumor.png", None],
        "Mask_other_filename": ["case001_other1.png", None, None],
        "Classification": ["benign", "malignant", "normal"],
    }
    pd.DataFrame(table).to_excel(tmp_path / "clinical-data.xlsx", index=False)
    return tmp_path / "clinical-data.xlsx"


def test_class_folders_with_masks_beside_their_images(busi):
    assert cases(read(busi)) == [
        ("benign (1)", "benign", BOX),
        ("benign (1)", "benign", SECOND_BOX),
        ("benign (10)", "benign", BOX),
        ("malignant (1)", "malignant", BOX),
        ("malignant (10)", "malignant", BOX),
        ("normal (1)", "normal", None),
        ("normal (10)", "normal", None),
    ]


def test_one_line_says_what_was_read(busi, tmp_path, capsys):
    assert run("audit", busi, "--positive", "malignant", "--out", tmp_path / "audit") == 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert (
        "Read Dataset_BUSI_with_GT as class folders: 7 cases, no patient ids, 5 boxes; "
        "3 'benign' (negative), 2 'malignant' (positive), 2 'normal' (negative)."
    ) in said


def test_audit_lists_every_file_once(busi, tmp_path):
    (busi / "README.txt").write_text("Cite us.")
    mask(busi / "benign/benign (7)_mask.png")
    demur.audit(busi, out=tmp_path / "audit")
    files = pd.read_csv(tmp_path / "audit/files.csv")
    assert len(files) == sum(path.is_file() for path in busi.rglob("*"))
    assert files.role.value_counts().to_dict() == {"mask": 7, "case": 6, "set_aside": 2}


@pytest.mark.parametrize("mask_column", [{}, {"mask": "Mask_tumor_filename"}])
@pytest.mark.parametrize("give_the_folder", [False, True])
def test_a_workbook_beside_one_folder_of_images_and_masks(breast, mask_column, give_the_folder):
    columns = {"image": "Image_filename", "label": "Classification", "patient": "CaseID"} | mask_column
    assert cases(read(breast.parent if give_the_folder else breast, columns=columns)) == [
        ("case001", "benign", BOX),
        ("case002", "malignant", SECOND_BOX),
        ("case003", "normal", None),
    ]


@pytest.mark.parametrize(
    ("image", "own_mask", "written"),
    [
        ("images/{}.png", "masks/{}.png", "{}"),
        ("images/{}.jpg", "masks/{}.png", "{}.jpg"),
        ("Images/bus_{}.png", "Masks/mask_{}.png", "bus_{}"),
        ("data/original/{}.png", "data/GT/{}_seg.png", "{}.PNG"),
        ("imagesTr/{}_0000.png", "labelsTr/{}.png", "{}_0000"),
    ],
)
def test_a_table_beside_folders_of_images_and_masks(tmp_path, image, own_mask, written):
    images(tmp_path, image.format("0001"), image.format("0002"))
    mask(tmp_path / own_mask.format("0001"))
    mask(tmp_path / own_mask.format("0002"), SECOND_BOX)
    table = tmp_path / "cohort.csv"
    table.write_text(f"image,label\n{written.format('0001')},benign\n{written.format('0002')},malignant\n")
    for source in (table, tmp_path):
        assert [case[1:] for case in cases(read(source))] == [("benign", BOX), ("malignant", SECOND_BOX)]


@pytest.mark.parametrize(
    ("own", "beside", "box"),
    [
        ("site-a", "site-b-masks", None),
        ("site-a/images", "site-b-masks", None),
        ("images", "masks", BOX),
        ("site-a", "site-a-masks", BOX),
    ],
)
def test_a_table_does_not_get_the_masks_of_a_neighbouring_cohort(tmp_path, own, beside, box):
    images(tmp_path, f"{own}/1.png")
    mask(tmp_path / beside / "1.png")
    table = tmp_path / own.split("/")[0] / "cohort.csv"
    table.write_text("image,label\n1.png,benign\n")
    assert cases(read(table)) == [("1", "benign", box)]
    assert cases(read(table, mask_dir=tmp_path / beside)) == [("1", "benign", BOX)]


def test_folders_of_images_and_masks_are_no_classes(tmp_path):
    for label in ("cyst", "solid"):
        images(tmp_path, f"{label}/images/1.png")
        mask(tmp_path / f"{label}/masks/1.png", BOX if label == "cyst" else SECOND_BOX)
    assert cases(read(tmp_path)) == [("1", "cyst", BOX), ("1", "solid", SECOND_BOX)]
    assert cases(read(tmp_path / "cyst")) == [("1", "", BOX)]


def test_an_image_whose_name_extends_anothers_is_no_mask(tmp_path):
    images(tmp_path, "benign/7.png", "benign/7_left.png", "benign/7_2.png")
    assert [box for *_, box in cases(read(tmp_path))] == [None] * 3


def test_rival_folders_are_asked_about(tmp_path):
    images(tmp_path, "raw/1.png", "denoised/1.png")
    mask(tmp_path / "masks_reader1/1.png")
    mask(tmp_path / "masks_reader2/1.png", SECOND_BOX)
    table = tmp_path / "cohort.csv"
    table.write_text("image,label\n1,benign\n")
    with pytest.raises(InputError, match=r"denoised/1.png or raw/1.png.*image_dir"):
        read(table)
    with pytest.raises(InputError, match=r"mask.dir"):
        read(table, image_dir=tmp_path / "raw")
    cohort = read(table, image_dir=tmp_path / "raw", mask_dir=tmp_path / "masks_reader2")
    assert cases(cohort) == [("1", "benign", SECOND_BOX)]
    assert cohort.views[0][0].path.parent.name == "raw"


def test_a_missing_image_is_not_replaced_by_a_namesake_or_its_mask(tmp_path):
    images(tmp_path, "images/a/1.png", "images/a/2.png")
    mask(tmp_path / "masks/3.png")
    (tmp_path / "cohort.csv").write_text("image\na/1\nb/2\n3\n")
    assert [view.path.exists() for (view,) in read(tmp_path / "cohort.csv").views] == [True, False, False]


def test_a_wildcard_that_names_the_masks_too(busi):
    cohort = read_cohort(sorted((busi / "malignant").iterdir()), ReadOptions(), Notices())
    assert [box for *_, box in cases(cohort)] == [BOX, BOX]


@pytest.mark.parametrize(
    "folder", ["{}", "download/download/{}", "train/{}", "{}/patient 7", "site a/{}", "{}/images", "images/test/{}"]
)
def test_the_level_of_the_classes_is_found(tmp_path, folder):
    images(tmp_path, f"{folder.format('Benign')}/1.png", f"{folder.format('Malignant')}/2.png")
    assert [label.casefold() for _, label, _ in cases(read(tmp_path))] == ["benign", "malignant"]


def test_two_levels_that_could_be_the_classes_are_asked_about(tmp_path):
    images(tmp_path, *(f"{site}/{label}/1.png" for site in ("north", "south") for label in ("cyst", "solid")))
    with pytest.raises(InputError, match=r"class_level=1.*class_level=2"):
        read(tmp_path)
    assert set(read(tmp_path, class_level=2).cases.label) == {"cyst", "solid"}
    named = read_cohort([tmp_path], ReadOptions(), Notices(), Purpose(positive=["solid"]))
    assert set(named.cases.label) == {"cyst", "solid"}
    unlabelled = read_cohort([tmp_path], ReadOptions(), Notices(), Purpose(rests_on_labels=False))
    assert list(unlabelled.cases.label) == [""] * 4


def test_a_stray_image_beside_split_folders_is_set_aside(tmp_path):
    images(tmp_path, "cover.png", *(f"{split}/{label}/1.png" for split in ("train", "test") for label in ("a", "b")))
    cohort = read(tmp_path)
    assert sorted(zip(cohort.cases.split, cohort.cases.label, strict=True)) == [
        (split, label) for split in ("test", "train") for label in "ab"
    ]
    assert set_aside(cohort) == {"cover.png": "an image outside the split folders"}


def test_a_format_that_is_not_read_is_named_with_a_way_out(tmp_path):
    images(tmp_path, "a.png")
    Image.fromarray(texture()).save(tmp_path / "b.gif")
    assert "Save it as PNG" in set_aside(read(tmp_path))["b.gif"]
    with pytest.raises(InputError, match=r"\(\.gif\).*Save it as PNG"):
        read(tmp_path / "b.gif")


@pytest.mark.parametrize("name", ["a_mask.png", "broken.png", "notes.txt"])
def test_an_input_with_no_usable_case_is_an_error(tmp_path, name):
    mask(tmp_path / "in/a_mask.png").rename(tmp_path / "in" / name)
    if "mask" not in name:
        (tmp_path / "in" / name).write_text("Nothing to see.")
    with pytest.raises(InputError, match=name):
        demur.audit(tmp_path / "in", out=tmp_path / "audit")
    assert not (tmp_path / "audit/manifest.csv").exists()


def told(source, **options):
    notices = Notices(quiet=True)
    return read_cohort([source], ReadOptions(**options), notices), " ".join(notices)


@pytest.mark.parametrize(
    ("image", "own_mask"),
    [
        ("{}.jpg", "{}.png"),
        ("img_{}.png", "label_{}.png"),
        ("{}_image.png", "{}_label.png"),
        ("{}_img.png", "{}_mask.png"),
        ("{}_training.png", "{}_manual1.png"),
        ("p{}/image.png", "p{}/mask.png"),
    ],
)
def test_a_series_of_masks_beside_a_series_of_images(tmp_path, image, own_mask):
    for number, box in ((1, BOX), (2, SECOND_BOX)):
        images(tmp_path / "benign", image.format(number))
        mask(tmp_path / "benign" / own_mask.format(number), box)
    assert [case[1:] for case in cases(read(tmp_path))] == [("benign", BOX), ("benign", SECOND_BOX)]


def test_a_damaged_mask_is_a_fault_of_its_image(tmp_path):
    for name in ("benign/1", "malignant/2", "malignant/3"):
        images(tmp_path, f"{name}.png")
        mask(tmp_path / f"{name}_tumor.png")
    (broken := tmp_path / "benign/1_tumor.png").write_bytes(broken.read_bytes()[:60])
    assert ["1_tumor.png" in view.fault for (view,) in read(tmp_path).views] == [True, False, False]


@pytest.mark.parametrize(
    ("second", "value"), [((80, 10, 120, 40), 255), ((60, 5, 120, 90), 2), ((120, 90, 121, 91), 255)]
)
def test_a_mask_of_several_things_is_a_question(tmp_path, second, value):
    images(tmp_path, "a.png", "b.png")
    mask(tmp_path / "a_mask.png")
    pixels = np.zeros((96, 128), np.uint8)
    pixels[second[1] : second[3], second[0] : second[2]] = value
    pixels[20:70, 10:60] = 255 if value == 255 else 1
    save(tmp_path / "b_mask.png", pixels)
    assert "b_mask.png marks several things" in told(tmp_path)[0].views[1][0].fault


def test_a_table_that_contradicts_its_class_folders(tmp_path):
    images(tmp_path, "benign/1.png", "malignant/2.png")
    (table := tmp_path / "t.csv").write_text("image,label\nbenign/1.png,malignant\nmalignant/2.png,benign\n")
    with pytest.raises(InputError, match=r"Give t\.csv itself"):
        read(tmp_path)
    assert "2 rows lie in the folder of another class" in told(table)[1]
    table.write_text("image,label,patient\nbenign/1.png,benign,7\nmalignant/2.png,malignant,7\n")
    assert list(read(tmp_path).cases.patient) == ["7", "7"]


def test_one_class_inside_another_is_asked_about(tmp_path):
    images(tmp_path, "benign/1.png", "malignant/2.png", "malignant/benign/3.png")
    with pytest.raises(InputError, match=r"malignant/benign/3\.png.*class_level=1"):
        read(tmp_path)


@pytest.mark.parametrize("written", ["7", "7.0", "0007"])
def test_a_number_that_a_spreadsheet_rewrote_finds_its_image(tmp_path, written):
    images(tmp_path, "original/0007.png", "original/0070.png")
    (tmp_path / "t.csv").write_text(f"image,label\n{written},benign\n")
    assert read(tmp_path / "t.csv").views[0][0].path.name == "0007.png"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('image,note\n1.png,"2 cm\n2.png,ok\n3.png,3"\n', "rows 2 to 4: two quotation marks"),
        ("image,lesion\n1.png,cyst\n2.png,cyst\n3.png,IDC\n", "'lesion': 'none'"),
    ],
)
def test_rows_never_merge_unannounced(tmp_path, rows, message):
    (tmp_path / "t.csv").write_text(rows)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv")


def test_a_ditto_mark_is_no_patient_and_a_note_may_have_lines(tmp_path):
    (tmp_path / "t.csv").write_text('image,patient,note\n1.png,A,"solid,\nwide, dark, round"\n2.png,"""",\n')
    assert list(read(tmp_path / "t.csv").unnamed) == [False, True]


def test_a_gap_in_the_patient_column_is_filled_from_dicom_headers(tmp_path):
    for number, patient in enumerate(("P0", "P0", "P1", "P2")):
        save_dicom(tmp_path / f"{number}.dcm", texture(number), PatientID=patient)
    (tmp_path / "t.csv").write_text("image,patient\n0.dcm,A\n1.dcm,\n2.dcm,B\n3.dcm,\n")
    assert list(read(tmp_path / "t.csv").cases.patient) == ["A", "A", "B", "dicom-patient-1"]
