"""Inputs with two readings stop with a question, and those with one read as the clean file does."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import TWO_FOLDS, read, save, save_dicom, texture
from PIL import Image
from pydicom import dcmread, encaps, uid

import demur
from demur.data.boxes import Box
from demur.errors import InputError, LimitError
from demur.io.images.decoding import read_image
from demur.io.tables.cells import Upload
from demur.io.tables.table import read_table

LESION, OTHER = np.s_[20:50, 30:70], np.s_[60:90, 90:120]


def masked(folder, mask, **options):
    save(folder / "a.png")
    save(folder / "m.png", mask)
    (folder / "cohort.csv").write_text("image,mask\na.png,m.png\n")
    return [views[0] for views in read(folder / "cohort.csv", **options).views]


@pytest.mark.parametrize(("saved", "given"), [("utf-8-sig", "cp1252"), ("utf-16", "gbk"), ("cp1252", "utf-8")])
def test_all_that_excel_saves_reads_alike_and_a_mark_outranks_the_option(saved, given):
    table = read_table(Upload("m.txt", "patient\timage\r\nMüller\ta.png\r\n".encode(saved)), ["patient"], {}, given)
    assert table.roles == {"patient": ["Müller"]} and bool(table.notes) == (saved == "cp1252")


def test_a_row_of_dashes_is_set_aside_and_too_many_rows_are_refused_unread(monkeypatch):
    table = read_table(Upload("m.csv", "image,label,x\na.png,0,1\n -,,–\n".encode()), ["image", "label"], {})
    assert table.roles["image"] == ["a.png"] and len(table.set_aside) == 1
    monkeypatch.setattr("demur.io.tables.table.text_rows", None)
    with pytest.raises(LimitError):
        read_table(Upload("m.csv", b"image\n" + b"a\n" * 5_000_001), ["image"], {})


@pytest.mark.parametrize("value", [255, 128])
def test_a_mask_of_two_things_is_a_question(tmp_path, value):
    mask = np.zeros((96, 128), np.uint8)
    mask[LESION], mask[OTHER] = 255, value
    assert "mask_cases='components'" in masked(tmp_path, mask)[0].fault
    assert [own.box for own in masked(tmp_path, mask, mask_cases="components")] == [(30, 20, 70, 50), (90, 60, 120, 90)]
    assert [own.box for own in masked(tmp_path, mask, mask_cases="whole")] == [(30, 20, 120, 90)]


@pytest.mark.parametrize(("rim", "ground", "lesion"), [(255, (200, 0, 0), 255), (255, 0, 255), (0, (68, 1, 84), 250)])
@pytest.mark.parametrize("width", [1, 4])
def test_a_rim_round_a_mask_is_no_lesion(tmp_path, rim, ground, lesion, width):
    mask = np.full((96, 128, 3), rim, np.uint8)
    mask[width:-width, width:-width] = ground
    mask[LESION] = lesion
    assert [own.box for own in masked(tmp_path, mask)] == [Box(30, 20, 70, 50)]


def test_a_line_round_a_lesion_and_a_patch_beside_a_rimmed_one_are_questions(tmp_path):
    lined, rimmed = np.zeros((2, 96, 128), np.uint8)
    lined[5:90, 10:120] = rimmed[18:52, 28:72] = rimmed[OTHER] = 255
    lined[6:89, 11:119], lined[LESION], rimmed[LESION] = 0, 255, 1
    assert all("several things" in masked(tmp_path, own)[0].fault for own in (lined, rimmed))


def test_an_empty_mask_beside_a_table_means_no_lesion(model, tmp_path):
    for name, value in (("a", 255), ("b", 0)):
        (mask := np.zeros((96, 128), np.uint8))[LESION] = value
        save(tmp_path / f"images/{name}.png")
        save(tmp_path / f"masks/{name}.png", mask)
    (tmp_path / "m.csv").write_text("image\nimages/a.png\nimages/b.png\n")
    assert demur.read_cohort(tmp_path / "m.csv").has_box.tolist() == [True, False]
    assert model.predict(tmp_path / "m.csv").probability.notna().all()


def test_a_flat_tiff_with_a_scale_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="flat TIFF"):
        model.predict(save(tmp_path / "flat.tif"), mpp=0.5)


@pytest.mark.parametrize("label", ["unknown", "Pending", "-99"])
def test_a_label_that_may_mean_missing_is_a_question(rows, tmp_path, label):
    rows.loc[:5, "label"] = label
    for command, table in ((demur.train, rows), (demur.assess, rows.assign(probability=0.5))):
        with pytest.raises(InputError, match="may mean that there is none"):
            command(table, tmp_path / "out", positive="malignant")
    assert not demur.read_cohort(rows, label_map={label: label}).questions


def test_an_external_split_and_a_lesion_with_two_labels_are_questions(model, rows, new_rows, tmp_path):
    rows, options = rows[:40], {"overrides": TWO_FOLDS}
    with pytest.raises(InputError, match="'external' meant as a test"):
        demur.train(rows.assign(split=["train", "external"] * 20), tmp_path / "a", **options)
    twice = pd.concat([new_rows[:20], new_rows[:1].assign(label="benign"), new_rows[:1].assign(label="malignant")])
    with pytest.raises(InputError, match="one box on one picture"):
        demur.train(twice, tmp_path / "b", **options)
    with pytest.raises(InputError, match="one box on one picture"):
        demur.evaluate(model, twice, tmp_path / "c")
    assert demur.evaluate(model, twice, tmp_path / "c", skip_bad=True).predictions.label.isna().sum() == 3


def test_a_dicom_frame_with_an_unknown_jfif_version_is_read(tmp_path):
    Image.fromarray(texture()).save(frame := io.BytesIO(), "JPEG", quality=95)
    dataset = dcmread(save_dicom(tmp_path / "a.dcm", texture()))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.PixelData = encaps.encapsulate([frame.getvalue().replace(b"JFIF\0\x01\x01", b"JFIF\0\x02\x01")])
    dataset.save_as(tmp_path / "a.dcm")
    assert np.array_equal(read_image(tmp_path / "a.dcm").image.convert("L"), Image.open(frame))
