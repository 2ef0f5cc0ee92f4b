import io
import os
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gdcm
import numpy as np
import psutil
import pydicom
import pytest
from dicom_files import GREY, changed, deflated, holed, item, jpeg, packed, plain
from helpers import texture
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import convert_color_space, pack_bits

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.crop import Crop
from demur.errors import InputError, LimitError
from demur.io import limits
from demur.io.dicom.header import other_object
from demur.io.images.decoding import decode, decode_frames
from demur.io.images.isolation import frame_in_child
from demur.io.loading import load_view

DEEP = GREY.astype(np.uint16)
COLOUR = np.dstack([texture(seed) for seed in range(3)])
LOSSLESS = {"JPEG": uid.JPEGLosslessSV1, "JPEG-LS": uid.JPEGLSLossless, "JPEG 2000": uid.JPEG2000Lossless}
LOSSLESS["RLE"] = uid.RLELossless


def compressed(folder, content, syntax):
    (folder / "plain.dcm").write_bytes(content)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(folder / "plain.dcm"))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    frames = folder / "frames.dcm"
    writer.SetFileName(str(frames))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return frames.read_bytes()


def table(entries, bits, first=0, dtype="<u2"):
    own = Dataset()
    own.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    own.add_new("LUTData", "OW", np.asarray(entries).astype(dtype).tobytes())
    return [own]


def shown(content, frame=None):
    return np.asarray(decode(io.BytesIO(content), "scan.dcm", frame).image).astype(int)


def stored_values(content, frame=None):
    return frame_in_child("dicom_values", io.BytesIO(content), "scan.dcm", frame).values


def grey(content, frame=None):
    return shown(content, frame)[..., 0]


def refusal(content, frame=None):
    with pytest.raises(InputError, match=r"^scan\.dcm ") as caught:
        shown(content, frame)
    return str(caught.value)


def decoders(parent=None):
    alive = [child for child in psutil.Process(parent).children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "demur.io.images.isolation" in child.cmdline()]


class Interrupting(io.BytesIO):
    """Sends the decoders a signal just as the file is about to be sent to one."""

    def __init__(self, content, number, times):
        super().__init__(content)
        self.number, self.times = number, times

    def read(self, size):
        if self.times and size != 512:  # The parent reads the first 512 bytes to tell the format.
            self.times -= 1
            for child in decoders():
                child.send_signal(self.number)
        return super().read(size)


def test_a_crash_costs_one_file_and_only_if_it_happens_again():
    assert (grey(plain()) == GREY).all()
    once = decode(Interrupting(plain(), signal.SIGSEGV, 1), "scan.dcm", None)
    assert (np.asarray(once.image)[..., 0] == GREY).all()
    with pytest.raises(InputError, match="crashed its decoder"):
        decode(Interrupting(plain(), signal.SIGABRT, 9), "scan.dcm", None)
    assert (grey(plain()) == GREY).all()


def test_a_decoder_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "DECODE_SECONDS", 0.2)
    with pytest.raises(InputError, match="was not decoded in"):
        decode(Interrupting(plain(), signal.SIGSTOP, 1), "scan.dcm", None)
    for child in decoders():
        child.kill()


def test_threads_get_their_own_pictures_from_a_few_children():
    pictures = [texture(seed) for seed in range(24)]
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(grey, map(plain, pictures))), pictures)
    assert 1 <= len(decoders()) <= 3


def test_a_bare_script_may_fork_and_its_decoder_dies_with_it(tmp_path):
    (tmp_path / "scan.dcm").write_bytes(plain())
    (tmp_path / "script.py").write_text(
        "import os, sys\n"
        "from demur.io.images.decoding import decode\n"
        "def size(): return decode(open('scan.dcm', 'rb'), 'scan', None).image.size\n"
        "size()\n"
        "if not os.fork(): sys.exit(size() != (128, 96))\n"
        "print(os.wait()[1], size(), flush=True)\n"
        "sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes) as script:
        assert script.stdout.readline() == b"0 (128, 96)\n"
        (child,) = decoders(script.pid)
        assert not any("torch" in own.path for own in child.memory_maps())
        # While this end is open the child sees no end to its requests, like one that is stuck in a decoder.
        requests = os.open(f"/proc/{script.pid}/fd/{_same_pipe(script.pid, child.pid)}", os.O_WRONLY)
        script.kill()
    deadline = time.monotonic() + 10
    while _is_alive(child):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    os.close(requests)


def _same_pipe(parent, child):
    read_by_child = {own.readlink() for own in Path(f"/proc/{child}/fd").iterdir() if not own.lstat().st_mode & 0o200}
    return next(own.name for own in Path(f"/proc/{parent}/fd").iterdir() if own.readlink() in read_by_child)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kind", LOSSLESS)
def test_lossless_codings(tmp_path, kind):
    deep = compressed(tmp_path, plain(DEEP * 16, bits=12), LOSSLESS[kind])
    assert np.array_equal(stored_values(deep), DEEP * 16)
    colour = compressed(tmp_path, plain(COLOUR, "RGB"), LOSSLESS[kind])
    for planar in (0, 1):
        assert (shown(changed(colour, PlanarConfiguration=planar)) == COLOUR).all()
    for lie in ({"Rows": 128, "Columns": 96}, {"NumberOfFrames": 2}, {"BitsStored": 8, "HighBit": 7}):
        assert "disagrees" in refusal(changed(deep, **lie))
    assert "cut short" in refusal(deep[:-40])


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_lossless_frame_that_lacks_a_part_is_refused(tmp_path, kind):
    dataset = pydicom.dcmread(io.BytesIO(compressed(tmp_path, plain(), LOSSLESS[kind])))
    (frame,) = generate_frames(dataset.PixelData, number_of_frames=1)
    assert "damaged" in refusal(packed([frame[:1000] + frame[-1000:]], LOSSLESS[kind]))
    assert "damaged" in refusal(packed([holed(frame, 1000)], LOSSLESS[kind]))


def test_zeros_that_an_encoder_wrote_are_no_hole():
    mostly_black = np.pad(GREY[:16, :16], ((400, 0), (400, 0)))
    frame = jpeg(mostly_black, optimize=True)
    assert bytes(256) in frame and np.abs(grey(packed([frame], like=mostly_black)) - mostly_black).max() < 8


def test_a_jpeg_with_a_hole_is_refused_and_one_with_quirks_is_not():
    frame = jpeg()
    assert "damaged" in refusal(packed([holed(frame, 2000)]))
    scan = frame.index(b"\xff\xda")
    for quirk in (frame[:-2] + bytes(32) + frame[-2:], holed(frame, scan + 7, 3), frame + bytes(6)):
        assert (grey(packed([quirk])) == grey(packed([frame]))).all()


@pytest.mark.parametrize("frame", [0, None])
def test_a_cut_or_miscounted_cine_is_refused_whichever_frame_is_asked_for(frame):
    cine = np.stack([GREY] * 5)
    for content in (plain(cine), packed([jpeg()] * 5), deflated(plain(cine))):
        assert np.abs(grey(content, frame) - GREY).max() < 8
        assert "cut short" in refusal(content[:-200], frame)
        for count in (4, 6):
            assert "disagrees" in refusal(changed(content, NumberOfFrames=count), frame)


@pytest.mark.parametrize("label", ["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_420"])
def test_a_jpeg_frames_own_colours_outrank_the_header(label):
    ycc, full = jpeg(COLOUR), jpeg(COLOUR, subsampling=0)
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01"
    for frame, variants in (
        (ycc, [ycc, ycc[:2] + ycc[20:], ycc[:2] + adobe + ycc[20:]]),
        (full, [full[:2] + full[20:]]),
        (jpeg(COLOUR, keep_rgb=True), [jpeg(COLOUR, keep_rgb=True)]),
    ):
        for variant in variants:
            content = packed([variant], like=COLOUR, photometric="RGB", PhotometricInterpretation=label)
            assert np.abs(shown(content) - np.asarray(Image.open(io.BytesIO(frame)))).mean() < 1


def test_headers_that_disagree_with_their_pixels():
    rgb = np.dstack([GREY // 2] * 3)
    for content in (
        plain(Rows=95),
        plain(Columns=127),
        plain(Rows=128, Columns=96),
        plain(DEEP, bits=16, BitsAllocated=8, BitsStored=8),
        plain(DEEP * 16, bits=12, BitsStored=10, HighBit=9),
        plain(COLOUR, "RGB", SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2"),
        plain(COLOUR, "RGB", PhotometricInterpretation="YBR_FULL_422"),
        plain(rgb, "YBR_FULL"),
        plain(convert_color_space(rgb, "RGB", "YBR_FULL"), "RGB"),
        packed([jpeg(COLOUR)]),
        packed([jpeg()], Rows=104),
    ):
        assert "disagrees" in refusal(content)


def window(centre, width, **elements):
    return {"WindowCenter": centre, "WindowWidth": width} | elements


RAMP = np.arange(256)
SAME_PICTURE = {
    "inverse": lambda: plain(255 - GREY, PresentationLUTShape="INVERSE"),
    "MONOCHROME1, inverse": lambda: plain(255 - GREY, "MONOCHROME1", PresentationLUTShape="INVERSE"),
    "long 8-bit table": lambda: plain(DEEP * 16, bits=12, VOILUTSequence=table(np.arange(4096) // 16, 8)),
    "packed 8-bit table": lambda: plain(DEEP * 16, bits=12, VOILUTSequence=table(np.arange(4096) // 16, 8, 0, "u1")),
    "12-bit table said to be 16": lambda: plain(VOILUTSequence=table(RAMP * 16, 16)),
    "table from below zero": lambda: plain(RescaleSlope=1, RescaleIntercept=-99, VOILUTSequence=table(RAMP, 8, 65437)),
    "modality table": lambda: plain(ModalityLUTSequence=table(RAMP * 16, 12), **window(2048, 4096)),
    "negative slope": lambda: plain(255 - GREY, RescaleSlope=-1, RescaleIntercept=255, **window(128, 256)),
    "exact": lambda: plain(
        RescaleSlope=0.002, RescaleIntercept=0, **window(0.255, 0.51, VOILUTFunction="LINEAR_EXACT")
    ),
    "empty rescale": lambda: plain(RescaleSlope=None, RescaleIntercept=None),
    "empty function": lambda: plain(**window(128, 256, VOILUTFunction="")),
    "empty window": lambda: plain(**window(None, None), NumberOfFrames=None, PixelSpacing=None),
    "empty table": lambda: plain(VOILUTSequence=[item(LUTDescriptor=None)]),
    "high bit": lambda: plain(DEEP * 256, bits=16, BitsStored=12, HighBit=15),
    "overlay in unused bits": lambda: plain(
        DEEP * 16 + (texture(1) > 150) * np.uint16(2**15), bits=16, BitsStored=12, HighBit=11
    ),
}


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_grey_follows_the_standard(name):
    assert np.abs(grey(SAME_PICTURE[name]()) - GREY).max() <= 1


def test_sigmoid():
    expected = 255 / (1 + np.exp(-4 * (GREY - 120.0) / 50))
    assert np.abs(grey(plain(**window(120, 50, VOILUTFunction="SIGMOID"))) - expected).max() <= 0.51


def with_stored_values(content, **elements):
    dataset, out = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
    for keyword, value in elements.items():
        dataset.add_new(keyword, "US", value % 2**16)
    dataset.save_as(out)
    return out.getvalue()


@pytest.mark.parametrize("rescale", [{}, {"RescaleSlope": 1, "RescaleIntercept": -1024}])
@pytest.mark.parametrize(("dtype", "padding"), [("int16", -2000), ("uint16", 65000)])
def test_padding_takes_no_part_in_the_stretch(rescale, dtype, padding):
    inner = DEEP.astype(dtype) * 8
    padded = np.pad(inner, 4, constant_values=padding)
    padded[0] += 5
    limit = {"PixelPaddingValue": padding + 9, "PixelPaddingRangeLimit": padding}
    found = grey(with_stored_values(plain(padded, bits=16, **rescale), **limit))
    assert (found == np.pad(grey(plain(inner, bits=16, **rescale)), 4)).all()


@pytest.mark.parametrize("keyword", ["LargestImagePixelValue", "LargestPixelValueInSeries"])
def test_a_stated_range_keeps_a_cohort_steady(keyword):
    for brightest in (250, 260, 1100):
        values = DEEP.copy()
        values[0, 0] = brightest
        found = grey(with_stored_values(plain(values, bits=16), **{keyword: 4095}))
        assert np.abs(found - values * (255 / 4095)).max() <= 0.51


def region(across, down, **elements):
    lengths = {"RegionSpatialFormat": 1, "PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    return item(**lengths | {"PhysicalDeltaX": across, "PhysicalDeltaY": down} | elements)


@pytest.mark.parametrize(
    "elements",
    [
        {"PixelAspectRatio": [1, 2]},
        {"PixelAspectRatio": [1, 2], "PixelSpacing": [1, 1]},
        {"PixelAspectRatio": [1, 1], "PixelSpacing": [0.1, 0.2]},
        {"ImagerPixelSpacing": [0.1, 0.2]},
        {"SequenceOfUltrasoundRegions": [region(9.0, 1.0, RegionSpatialFormat=3), region(0.02, 0.01)]},
        {"SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(PixelSpacing=[0.1, 0.2])])]},
    ],
)
def test_wide_pixels_give_the_crop_of_square_ones(elements):
    narrow, box = np.asarray(Image.fromarray(GREY).resize((64, 96))), Box(10, 20, 40, 60)
    crops = [Crop(), Crop(square=True), Crop(resize="letterbox")]
    check, found = load_view(View(Path("wide"), box=box, content=plain(narrow, **elements)), crops)
    control, expected = load_view(View(Path("square"), box=box.scaled(2, 1), content=plain()), crops)
    assert (check.box, check.size, check.aspect) == (box, (64, 96), control.aspect)
    assert all(np.abs(found[crop].astype(int) - expected[crop]).mean() < 1 for crop in crops)


def test_pixels_of_two_shapes_or_of_an_absurd_one_are_refused():
    assert "two shapes" in refusal(plain(SequenceOfUltrasoundRegions=[region(0.02, 0.01), region(0.01, 0.01)]))
    check, _ = load_view(View(Path("scan"), content=plain(PixelAspectRatio=[1, 5000])), [Crop()])
    assert "times as long" in check.problems["unreadable"]


def test_a_deflated_cine_costs_the_memory_of_a_frame():
    frames, frame = 300, bytes(2**20)
    small = deflated(plain(np.zeros((2, 2), np.uint8), Rows=1024, Columns=1024, NumberOfFrames=frames))
    start = 144 + int.from_bytes(small[140:144], "little")
    header = zlib.decompress(small[start:], -15)[:-8] + (frames * len(frame)).to_bytes(4, "little")
    packer = zlib.compressobj(1, wbits=-15)
    opening, block = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (header, frame))
    assert shown(small[:start] + opening + block * frames + packer.flush()).shape == (1024, 1024, 3)
    for child in decoders():
        peak = Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        assert int(peak) < 250_000


def test_a_deflated_header_has_a_limit():
    with pytest.raises(LimitError, match="too long a header"):
        shown(deflated(plain(ICCProfile=bytes(limits.DEFLATED_HEADER_BYTES))))


@pytest.mark.parametrize(
    ("sop_class", "name"),
    [
        (uid.SegmentationStorage, "segmentation"),
        (uid.ComprehensiveSRStorage, "structured report"),
        (uid.RTDoseStorage, "dose"),
        (uid.GrayscaleSoftcopyPresentationStateStorage, "presentation state"),
        (uid.EncapsulatedPDFStorage, "PDF"),
        (uid.VLWholeSlideMicroscopyImageStorage, "whole-slide"),
    ],
)
def test_other_objects_are_refused_by_name(sop_class, name):
    assert name in other_object(sop_class)
    with pytest.raises(InputError, match=other_object(sop_class)):
        frame_in_child("dicom", io.BytesIO(plain(SOPClassUID=sop_class)), "scan.dcm", None)


def test_no_class_of_image_is_taken_for_another_object():
    images = [own for name, own in vars(uid).items() if "ImageStorage" in name and "WholeSlide" not in name]
    assert len(images) > 40 and not any(map(other_object, images))


def test_stored_values_of_single_bits_that_start_inside_a_byte():
    masks = np.stack([texture(seed, (9, 11)) > 128 for seed in range(4)]).astype(np.uint8)
    bits = {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": pack_bits(masks.ravel())}
    content = plain(masks, SOPClassUID=uid.SegmentationStorage, **bits)
    assert np.array_equal([stored_values(content, frame) for frame in range(4)], masks)


CINE = np.stack([texture(seed, (192, 256)) for seed in range(12)])
CINES = {
    "native": lambda: plain(CINE),
    "deflated": lambda: deflated(plain(CINE)),
    "JPEG": lambda: packed([jpeg(frame) for frame in CINE], like=CINE[0]),
    "a window for the first frame only": lambda: plain(
        CINE, PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(**window(90, 40))]), *[item()] * 11]
    ),
}


class Counting(io.BytesIO):
    given = 0

    def read(self, size):
        self.given += len(found := super().read(size))
        return found


@pytest.mark.parametrize("kind", CINES)
def test_all_frames_come_in_one_pass_as_each_does_alone(kind):
    content = CINES[kind]()
    found = list(decode_frames(file := Counting(content), "scan.dcm"))
    assert found == [decode(io.BytesIO(content), "scan.dcm", frame) for frame in range(12)]
    assert np.abs(np.asarray(found[-1].image)[..., 0].astype(int) - CINE[-1]).mean() < 2
    assert file.given < 4 * len(content)


def test_a_damaged_frame_stops_the_pass_where_it_lies():
    frames = decode_frames(io.BytesIO(packed([jpeg(), holed(jpeg(), 2000), jpeg()])), "scan.dcm")
    assert next(frames).frame == 0
    with pytest.raises(InputError, match="damaged"):
        next(frames)


def test_passes_may_overlap_or_be_dropped():
    passes = [decode_frames(io.BytesIO(plain(CINE[start:])), "scan.dcm") for start in range(3)]
    assert np.array_equal([np.asarray(next(own).image)[..., 0] for own in passes], CINE[:3])
    assert (grey(plain()) == GREY).all()
    before = len(decoders())
    for own in passes:
        own.close()
    assert len(decoders()) == before - 3 and (grey(plain()) == GREY).all()
