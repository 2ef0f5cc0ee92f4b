"""Decoding, masks and crops."""

import numpy as np
import pytest
from helpers import DATA, needs_data, save, save_dicom, texture
from PIL import Image
from pydicom.pixels import convert_color_space
from pydicom.uid import RLELossless

from demur.errors import InputError, LimitError
from demur.images import limits
from demur.images.boxes import Box
from demur.images.crops import cut, region
from demur.images.decoding import image_size, read_image
from demur.images.loading import load_view
from demur.images.masks import mask_boxes
from demur.images.views import View
from demur.schema.crop import Crop

GREY = texture() // 2 + 60  # Not the full range, so a min-max stretch would show.
DEEP = GREY.astype(np.uint16)
COLOUR = np.dstack([texture(seed) for seed in range(3)])
WRITERS = {
    "8-bit PNG": lambda path: save(path.with_suffix(".png"), GREY),
    "16-bit PNG": lambda path: save(path.with_suffix(".png"), DEEP * 257),
    "12 bits in a 16-bit TIFF": lambda path: save(path.with_suffix(".tif"), DEEP * 16),
    "float TIFF": lambda path: save(path.with_suffix(".tif"), GREY.astype(np.float32) / 255),
    "BMP": lambda path: save(path.with_suffix(".bmp"), GREY),
    "MONOCHROME2": lambda path: save_dicom(path, GREY),
    "MONOCHROME1": lambda path: save_dicom(path, 4095 - DEEP * 16, "MONOCHROME1", 12),
    "windowed MONOCHROME1": lambda path: save_dicom(
        path, 1255 - DEEP, "MONOCHROME1", 12, WindowCenter=1128, WindowWidth=256
    ),
    "rescaled": lambda path: save_dicom(
        path, DEEP + 900, bits=16, RescaleSlope=2, RescaleIntercept=-1800, WindowCenter=[256, 9], WindowWidth=[512, 9]
    ),
    "RLE": lambda path: save_dicom(path, GREY, compress=RLELossless),
    "the middle of a cine": lambda path: save_dicom(path, np.stack([GREY * 0, GREY, GREY * 0])),
}


def pixels(path, frame=None):
    return np.asarray(read_image(path, frame).image).astype(int)


@pytest.mark.parametrize("name", WRITERS)
def test_one_picture_in_any_container(tmp_path, model, name):
    path = WRITERS[name](tmp_path / "image")
    assert np.abs(pixels(path) - GREY[..., None]).max() <= 1
    found, plain = model.predict(path, save(tmp_path / "plain.png", GREY)).probability
    assert found == pytest.approx(plain, abs=0.02)


def test_dicom_colour(tmp_path):
    ybr = save_dicom(tmp_path / "ybr", convert_color_space(COLOUR, "RGB", "YBR_FULL"), "YBR_FULL")
    assert np.abs(pixels(ybr) - COLOUR).max() <= 2
    ramp, tables = np.arange(256, dtype="<u2") * 257, {}
    for name, table in (("Red", ramp), ("Green", ramp[::-1]), ("Blue", ramp * 0)):
        tables |= {
            f"{name}PaletteColorLookupTableDescriptor": [256, 0, 16],
            f"{name}PaletteColorLookupTableData": table.tobytes(),
        }
    assert (
        pixels(save_dicom(tmp_path / "palette", GREY, "PALETTE COLOR", **tables))
        == np.dstack([GREY, 255 - GREY, GREY * 0])
    ).all()


def test_frames_are_counted_from_zero(tmp_path):
    cine = save_dicom(tmp_path / "cine", np.stack([GREY, GREY * 0]))
    assert (pixels(cine, 0)[..., 0] == GREY).all()
    with pytest.raises(InputError, match="frames are 0 to 1"):
        read_image(cine, 2)


def test_alpha_palette_and_cmyk(tmp_path):
    assert (pixels(save(tmp_path / "clear.png", np.dstack([COLOUR, GREY * 0]))) == 255).all()
    for mode, name, tolerance in (("P", "p.png", 15), ("CMYK", "c.tif", 1)):
        Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
        assert np.abs(pixels(tmp_path / name) - COLOUR).mean() < tolerance


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_image_box_and_mask_share_the_upright_orientation(tmp_path, suffix):
    upright, exif = np.zeros((96, 128), np.uint8), Image.Exif()
    upright[16:40, 64:120], exif[0x0112] = 255, 6
    path = save(tmp_path / f"turned{suffix}", np.rot90(upright), exif=exif)
    assert image_size(path) == (128, 96) and pixels(path)[16:40, 64:120].min() > 200
    assert mask_boxes(path, (128, 96), False) == [(64, 16, 120, 40)]
    assert (
        "EXIF"
        in load_view(View(path, box=Box(1, 1, 9, 9), stated_size=(96, 128)), [Crop()])[0].problems["bad_annotation"]
    )


@pytest.mark.parametrize(
    ("name", "value", "options"), [("a.png", 1, {}), ("b.png", 255, {}), ("c.jpg", 255, {"quality": 30})]
)
def test_masks(tmp_path, name, value, options):
    mask = np.zeros((96, 128), np.uint8)
    mask[11:31, 13:43] = mask[50:81, 70:101] = value
    path = save(tmp_path / name, mask, **options)
    assert mask_boxes(path, (128, 96), False) == [(13, 11, 101, 81)]
    assert mask_boxes(path, (256, 192), True) == [(26, 22, 86, 62), (140, 100, 202, 162)]
    with pytest.raises(InputError, match="another shape"):
        mask_boxes(path, (96, 128), False)
    with pytest.raises(InputError, match="empty"):
        mask_boxes(save(tmp_path / name, mask * 0), (128, 96), False)


def test_the_papers_crops():
    assert region(Box(100, 50, 200, 100), Crop(), (205, 400)) == (90, 45, 205, 105)
    boxed = cut(Image.new("RGB", (200, 100), "white"), Box(0, 0, 200, 100), Crop(size=40, resize="letterbox"))
    assert (boxed[10:30] == 255).all() and not boxed[:10].any() and not boxed[30:].any()


def test_problems_are_told_apart(tmp_path):
    good = save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:900])
    (tmp_path / "cut.dcm").write_bytes(save_dicom(tmp_path / "whole.dcm", GREY).read_bytes()[:900])
    glass = save(tmp_path / "glass.png", np.random.default_rng(0).integers(240, 245, (64, 64), np.uint8))
    views = [View(tmp_path / name) for name in ("none.png", "cut.jpg", "cut.dcm")]
    views += [View(glass), View(good, box=Box(100, 50, 300, 90)), View(good, box=Box(50, 50, 129, 90))]
    found = [next(iter(load_view(view, [Crop(autocontrast=True)])[0].problems)) for view in views]
    assert found == ["missing_file", "unreadable", "unreadable", "blank", "box_outside", "box_clipped"]


def test_limits_refuse_before_decoding(tmp_path, monkeypatch):
    for elements in ({"Rows": 60000, "Columns": 60000}, {"NumberOfFrames": 10**6}):
        with pytest.raises(LimitError):
            read_image(save_dicom(tmp_path / "claims.dcm", GREY, **elements))
    monkeypatch.setattr(limits, "PIXELS", 1000)
    with pytest.raises(LimitError, match="12,288 pixels"):
        read_image(save(tmp_path / "large.png"))


@needs_data
def test_every_real_dicom_file_decodes():
    found = {path.name: pixels(path) for path in (DATA / "formats/dicom").iterdir()}
    assert len(found) == 8 and all(image.std() > 3 for image in found.values())
    assert (found["color-pl.dcm"] == found["color-px.dcm"]).all()
    assert np.median(found["examples_ybr_color.dcm"], axis=(0, 1)).max() < 20  # Black, and not YBR's green.
