"""Decoding and crops."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from helpers import DATA, needs_data, save, save_dicom, texture
from PIL import Image
from pydicom.pixels import convert_color_space
from pydicom.uid import RLELossless

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.crop import Crop
from demur.errors import InputError, LimitError
from demur.io import limits
from demur.io.images.crops import cut, region
from demur.io.images.decoding import decode, decode_frames, image_size, picture_of, read_image
from demur.io.loading import load_view
from demur.io.masks.reading import mask_boxes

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
    assert [own[:2] for own in mask_boxes(path, path, None, "whole")] == [((64, 16, 120, 40), None)]
    assert (
        "EXIF"
        in load_view(View(path, box=Box(1, 1, 9, 9), stated_size=(96, 128)), [Crop()])[0].problems["bad_annotation"]
    )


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


def encoded(values=COLOUR, kind="JPEG", mode=None, **options):
    file = io.BytesIO()
    Image.fromarray(values).convert(mode).save(file, kind, **options)
    return file.getvalue()


def decoded(data, name="upload"):
    return np.asarray(decode(io.BytesIO(data), name).image).astype(int)


def before(data, marker, added):
    return data.replace(marker, added + marker, 1)


def with_odd_scan_parameters(data):
    start = data.index(b"\xff\xda")
    return data[: start + 12] + b"\0" + data[start + 13 :]


INTACT = {
    "JPEG": encoded,
    "grey JPEG": lambda: encoded(GREY, quality=95),
    "progressive": lambda: encoded(progressive=True),
    "CMYK": lambda: encoded(mode="CMYK"),
    "4:2:2 with restarts": lambda: encoded(subsampling=1, restart_marker_rows=1),
    "MPO": lambda: encoded(kind="MPO", save_all=True, append_images=[Image.fromarray(GREY)]),
    "trailing bytes": lambda: encoded() + b"made by a scanner" * 9,
    "padding": lambda: encoded()[:-2] + bytes(40) + b"\xff\xd9",
    "stray bytes in the header": lambda: before(encoded(), b"\xff\xdb", b"\0\1\2"),
    "an unknown JFIF version": lambda: encoded().replace(b"JFIF\0\1", b"JFIF\0\2"),
    "odd scan parameters": lambda: with_odd_scan_parameters(encoded()),
    "PNG": lambda: encoded(kind="PNG"),
    "PNG with no last chunk": lambda: encoded(kind="PNG")[:-12],
    "JPEG in TIFF": lambda: encoded(kind="TIFF", compression="jpeg"),
    "deflate in TIFF": lambda: encoded(kind="TIFF", compression="tiff_adobe_deflate"),
}


@pytest.mark.parametrize("kind", INTACT)
def test_a_lost_block_is_damage_and_a_harmless_oddity_is_not(kind):
    data = INTACT[kind]()
    assert np.array_equal(decoded(data), Image.open(io.BytesIO(data)).convert("RGB"))
    start = len(data) // 3
    with pytest.raises(InputError, match="upload is damaged"):
        decoded(data[:start] + bytes(512) + data[start + 512 :])


def test_a_png_that_still_decodes_is_held_to_its_checksum():
    data = bytearray(encoded(kind="PNG"))
    data[-13] ^= 1
    with pytest.raises(InputError, match="damaged"):
        decoded(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.97])
def test_a_cut_file_is_damaged(kind, kept):
    data = encoded(kind=kind)
    with pytest.raises(InputError, match="damaged"):
        decoded(data[: int(len(data) * kept)])


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"axes": "TYX"}}, {"compression": "zlib"}])
def test_a_stack_is_frames_unless_it_is_cut(tmp_path, options):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, np.stack([GREY * 0] * 2 + [GREY] + [GREY // 2] * 2), **options)
    assert (pixels(path)[..., 0] == GREY).all()
    with pytest.raises(InputError, match="damaged"):
        decoded(path.read_bytes()[:-1500])


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
        {"photometric": "minisblack", "planarconfig": "separate"},
    ],
)
def test_channels_are_not_frames(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(COLOUR, -1, 0), **options)
    with pytest.raises(InputError, match=r"3 separate channels.*RGB"):
        read_image(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "rgb.tif", COLOUR, ome=True)
    assert (pixels(tmp_path / "rgb.tif") == COLOUR).all()


@pytest.mark.parametrize("turn", [1, 6])
def test_all_pages_of_a_stack_are_pictures_of_their_own(turn):
    stack = np.stack([COLOUR, COLOUR // 2, 255 - COLOUR])
    data = deep_tiff(stack, photometric="rgb", extratags=[(274, "H", 1, turn)])
    found = list(decode_frames(io.BytesIO(data), "stack"))
    assert np.array_equal([own.image for own in found], stack if turn == 1 else np.rot90(stack, -1, axes=(1, 2)))


def test_signed_bytes_do_not_wrap(tmp_path):
    signed = (GREY.astype(int) - 128).astype(np.int8)
    tifffile.imwrite(tmp_path / "a.tif", signed)
    assert (pixels(tmp_path / "a.tif")[..., 0] == GREY).all()
    assert (np.asarray(picture_of(signed, "array"))[..., 0] == GREY).all()


def deep_png(values, bits=None):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    declared = chunk(b"sBIT", bytes([bits] * channels)) if bits else b""
    chunks = chunk(b"IHDR", header), declared, chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def deep_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def filling(values, bits):
    """With the low bits in use, as a detector's are."""
    noise = np.random.default_rng(0).uniform(-0.4, 0.4, values.shape)
    return ((values + noise).clip(0, 255) * (2**bits - 1) / 255).round().astype(np.uint16)


DEEP_COLOUR = {
    "PNG": deep_png,
    "opaque PNG": lambda values: deep_png(np.dstack([values, DEEP * 0 + 65535])),
    "TIFF": deep_tiff,
    "big-endian tiles": lambda values: deep_tiff(values, byteorder=">", tile=(32, 48)),
    "deflate": lambda values: deep_tiff(values, compression="zlib", predictor=True),
    "planes": lambda values: deep_tiff(np.moveaxis(values, -1, 0), photometric="rgb", planarconfig="separate"),
}


@pytest.mark.parametrize("kind", DEEP_COLOUR)
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_deep_colour_keeps_its_brightness(kind, bits):
    assert np.abs(decoded(DEEP_COLOUR[kind](filling(COLOUR, bits))) - COLOUR).max() <= 1


def test_deep_grey_with_opacity():
    values = np.dstack([filling(GREY, 12), DEEP * 0 + 65535])
    assert np.abs(decoded(deep_png(values)) - GREY[..., None]).max() <= 1


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("exposure", [1, 0.5, 0.2])
def test_a_dark_frame_stays_dark(bits, exposure):
    assert np.abs(decoded(deep_png(filling(GREY * exposure, bits)))[..., 0] - GREY * exposure).max() <= 1


@pytest.mark.parametrize("factor", [1, 4, 16, 64, 257])
def test_a_widened_picture_keeps_its_depth(factor):
    assert np.abs(decoded(deep_png(DEEP // 2 * factor))[..., 0] - GREY // 2).max() <= 1


def test_like_pictures_come_out_alike():
    ramp = np.linspace(0, 1, 4096).reshape(64, 64) ** 1.1
    peaks = 200 * 1.02 ** np.arange(292)
    shown = np.array([np.mean(picture_of((ramp * peak).astype(np.uint16), "ramp")) for peak in peaks])
    assert np.abs(np.diff(np.log(shown))).max() < 0.08


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("exposure", [1, 0.08])
def test_declared_bits_are_followed(bits, exposure):
    wanted = GREY * exposure
    values = filling(wanted, bits)
    files = (
        deep_png(values, bits),
        deep_png(values << 16 - bits, bits),
        deep_tiff(values, extratags=[(281, "H", 1, 2**bits - 1)]),
        deep_tiff(values, ome=True, metadata={"SignificantBits": bits}),
    )
    assert [np.abs(decoded(data)[..., 0] - wanted).max() <= 1 for data in files] == [True] * 4


def test_a_declaration_that_says_nothing_is_passed_over():
    values = filling(GREY, 12)
    for stated in (65535, int(values.max())):
        assert np.abs(decoded(deep_tiff(values, extratags=[(281, "H", 1, stated)]))[..., 0] - GREY).max() <= 1


def test_other_formats_are_refused_by_name():
    with pytest.raises(InputError, match=r"another format \(.gif\).*PNG"):
        decoded(encoded(kind="GIF"), "a.gif")
    with pytest.raises(InputError, match=r"photo.jpg is a picture in another format \(.heic\)"):
        decoded(b"\0\0\0\x18ftypheic" + bytes(200), "photo.jpg")
    assert (decoded(encoded(kind="PNG"), "misnamed.gif") == COLOUR).all()
