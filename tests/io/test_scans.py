import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dicom_files import item, plain
from helpers import DATA, needs_data
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.crop import Crop
from demur.io.loading import distinct_frames, examine

BOX = Box(200, 150, 300, 230)
RED, BLUE = (220, 30, 10), (20, 60, 230)


def smooth_noise(rng, shape, grain):
    noise = gaussian_filter(rng.standard_normal(shape), grain)
    return noise / noise.std()


def scan(seed=0, shape=(400, 512)):
    rng = np.random.default_rng(seed)
    layers = 25 * smooth_noise(rng, shape, (2, 14)) + 12 * smooth_noise(rng, shape, 1)
    return (110 + layers).clip(0, 255).astype(np.uint8)


def checked(view):
    return examine(view, Crop())[0]


def as_jpeg(image, box=None):
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return checked(View(Path("a.jpg"), content=file.getvalue(), box=box))


def as_dicom(pixels=None, box=BOX, spacing=None, **elements):
    pixels = scan() if pixels is None else pixels
    content = plain(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", **elements)
    return checked(View(Path("a.dcm"), content=content, box=box, spacing=spacing))


def region(left=0, top=0, right=511, bottom=399, across=0.01, down=0.01, kind=1):
    return item(
        RegionSpatialFormat=1,
        RegionDataType=kind,
        RegionLocationMinX0=left,
        RegionLocationMinY0=top,
        RegionLocationMaxX1=right,
        RegionLocationMaxY1=bottom,
        PhysicalUnitsXDirection=3,
        PhysicalUnitsYDirection=3,
        PhysicalDeltaX=across,
        PhysicalDeltaY=down,
    )


def cine(frames):
    first, *others = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    return View(Path("a.tif"), content=file.getvalue())


def sweep(frames, lesion=(), depth=0):
    """Tissue that slides by a pixel in each frame, under speckle that is new in each."""
    rng = np.random.default_rng(0)
    tissue = 110 + 25 * smooth_noise(rng, (192, 256 + frames), (5, 16))
    for number in range(frames):
        frame = tissue[:, number : number + 256] * (1 + 0.2 * smooth_noise(rng, (192, 256), 0.6))
        frame[90:104, 120:134] -= depth * (number in lesion)
        yield frame.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("lesion", "depth"), [(range(137, 167), 10), (range(141, 143), 70)])
def test_a_sweep_gives_few_frames_but_one_with_a_faint_or_a_brief_lesion(lesion, depth):
    numbers = [view.frame for view in distinct_frames(cine(sweep(300, lesion, depth)))]
    assert len(numbers) < 50
    assert set(numbers) & set(lesion)


def test_a_frozen_cine_gives_one_frame_and_a_still_keeps_no_number():
    assert [view.frame for view in distinct_frames(cine([scan()] * 20))] == [0]
    assert [view.frame for view in distinct_frames(cine([scan()]))] == [None]


def test_a_decoded_frame_is_checked_as_it_would_be_from_its_file(tmp_path):
    frames = np.stack([scan(), 255 - scan()])
    (path := tmp_path / "a.dcm").write_bytes(plain(frames, SequenceOfUltrasoundRegions=[region()]))
    views = list(distinct_frames(View(path, box=BOX)))
    assert [view.frame for view in views] == [0, 1]
    for view in views:
        assert examine(view, Crop(), True)[0] == examine(replace(view, decoded=None), Crop(), True)[0]


def test_a_damaged_or_missing_cine_ends_in_an_unusable_view(tmp_path):
    cut = View(Path("a.dcm"), content=plain(np.stack([scan()] * 3))[:-5000])
    assert [list(checked(view).problems) for view in distinct_frames(cut)] == [["unreadable"]]
    assert [list(checked(view).problems) for view in distinct_frames(View(tmp_path / "a.dcm"))] == [["missing_file"]]


def screen(tint):
    """A B-mode scan among coloured calipers, text, a logo and a colour bar."""
    image = Image.new("RGB", (640, 480))
    image.paste(ImageOps.colorize(Image.fromarray(scan()), "black", "white", tint), (50, 60))
    pen = ImageDraw.Draw(image)
    for x, colour in zip(range(210, 300, 22), (RED, BLUE, "yellow", "cyan", "lime"), strict=True):
        pen.line((x - 7, 190, x + 7, 190), colour, 2)
        pen.line((x, 183, x, 197), colour, 2)
    pen.text((205, 205), "Left lobe 1.2 cm", RED, font_size=16)
    pen.ellipse((10, 10, 45, 45), BLUE)
    pen.rectangle((530, 100, 542, 160), RED)
    pen.rectangle((530, 166, 542, 226), BLUE)
    return image


@pytest.mark.parametrize("tint", [None, (190, 115, 35), (50, 100, 210)])
@pytest.mark.parametrize("colour", [RED, BLUE])
def test_flow_is_doppler_and_other_colour_is_not(tint, colour):
    image = screen(tint)
    assert not as_jpeg(image).doppler
    assert not as_jpeg(image, BOX).doppler
    if tint and (tint[0] > tint[2]) == (colour == RED):
        colour = RED if colour == BLUE else BLUE
    ImageDraw.Draw(image).ellipse((240, 160, 254, 170), colour)
    assert as_jpeg(image).doppler
    assert as_jpeg(image, BOX).doppler
    assert not as_jpeg(image, Box(100, 300, 200, 400)).doppler


def test_tags_say_doppler_unless_they_only_say_that_the_file_is_in_colour():
    assert as_dicom(SequenceOfUltrasoundRegions=[region(), region(100, 100, 300, 300, kind=2)]).doppler
    assert as_dicom(Modality="US", ImageType=["ORIGINAL", "PRIMARY", "SMALL PARTS", "0011"]).doppler
    assert as_dicom(Modality="US", ImageType=["ORIGINAL", "PRIMARY", "", "0011"]).doppler
    assert as_dicom(UltrasoundColorDataPresent=1).doppler
    assert not as_dicom(Modality="US", ImageType=["ORIGINAL", "PRIMARY", "SMALL PARTS", "0001"]).doppler
    assert not as_dicom(np.dstack([scan()] * 3), UltrasoundColorDataPresent=1).doppler


def test_modality_and_body_part_are_read():
    check = as_dicom(Modality="CT", BodyPartExamined="KIDNEY")
    assert (check.modality, check.body_part) == ("CT", "KIDNEY")


@pytest.mark.parametrize(
    ("regions", "others", "size"),
    [
        ([region()], {}, 10),
        ([region(down=-0.02)], {}, 16),
        ([region()], {"spacing": (0.3, 0.2)}, 30),
        ([region()], {"PixelSpacing": [0.5, 0.5]}, 10),
        ([], {"PixelSpacing": [0.2, 0.1]}, 16),
        ([], {"PixelSpacing": [1, 1]}, None),
        ([], {}, None),
        ([region()], {"box": None}, None),
        ([region(right=189), region(left=190, across=0.02, down=0.02)], {}, 20),
        ([region(right=255), region(left=256, across=0.02, down=0.02)], {}, None),
        ([region(), region(across=0.02, down=0.02)], {}, None),
        ([region(right=150)], {}, None),
        ([region(right=700, bottom=500)], {"PixelSpacing": [0.1, 0.1]}, None),
        ([region(right=480, bottom=500)], {}, None),
        ([region(bottom=500)], {}, 10),
    ],
)
def test_size(regions, others, size):
    check = as_dicom(SequenceOfUltrasoundRegions=regions, **others)
    assert check.usable
    assert check.size_mm == (size and pytest.approx(size))


def test_a_split_screen_is_told_by_its_seam_or_its_regions():
    split = Image.fromarray(np.hstack([scan(1, (400, 256)), scan(2, (400, 256))]))
    left, right = as_jpeg(split).panes
    assert left.xmax == right.xmin == pytest.approx(256, abs=2)
    assert as_jpeg(split, BOX).panes == ()
    halves = [region(left=256), region(right=255)]
    assert as_dicom(box=None, SequenceOfUltrasoundRegions=halves).panes == ((0, 0, 256, 400), (256, 0, 512, 400))


def test_a_drawn_line_an_empty_half_and_stacked_regions_are_no_split_screen():
    lined, half = scan(), scan()
    lined[:, 255:257], half[:, 256:] = 255, 0
    assert as_jpeg(Image.fromarray(lined)).panes == as_jpeg(Image.fromarray(half)).panes == ()
    assert as_dicom(box=None, SequenceOfUltrasoundRegions=[region(bottom=199), region(top=200)]).panes == ()


@needs_data
@pytest.mark.parametrize(
    ("name", "size", "doppler"),
    [
        ("examples_palette.dcm", 26.229, False),
        ("JPGLosslessP14SV1_1s_1f_8b.dcm", 25.477, False),
        ("examples_ybr_color.dcm", None, False),
        ("US1_J2KR.dcm", None, True),
    ],
)
def test_real_dicom_files(name, size, doppler):
    view = View(DATA / "formats" / "dicom" / name)
    assert checked(replace(view, box=BOX)).size_mm == (size and pytest.approx(size, rel=1e-3))
    assert checked(view).doppler == doppler


@needs_data
def test_real_exams():
    no_flow, flow_only_outside_the_box = {"E3_018"}, {"E3_016", "E6_018"}
    for row in pd.read_csv(DATA / "breast" / "exams.csv").fillna("").itertuples():
        view = View(DATA / "breast" / row.image)
        name, check = view.path.stem, checked(view)
        assert check.doppler == (row.doppler == "yes" and name not in no_flow), name
        assert bool(check.panes) == (name in ("E6_015", "E6_017", "E6_021")), name
        if row.lesion_box:
            boxed = checked(replace(view, box=Box(*map(int, row.lesion_box.split()))))
            assert boxed.doppler == (check.doppler and name not in flow_only_outside_the_box), name
