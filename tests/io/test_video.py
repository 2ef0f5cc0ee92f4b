import importlib
import io
import struct
import sys
from fractions import Fraction

import numpy as np
import pytest
from dicom_files import holed, packed
from helpers import texture
from pydicom import uid

from demur.errors import InputError
from demur.io.images.decoding import decode, decode_frames
from demur.io.images.isolation import frame_in_child
from demur.io.images.pixels import UnreadableError

av = pytest.importorskip("av")

FRAMES = np.stack([np.dstack([np.roll(texture(), 3 * step, axis=1)] * 3) for step in range(9)])
KINDS = [("mp4", "libx264"), ("mov", "mpeg4"), ("avi", "mjpeg"), ("avi", "mpeg4"), ("avi", "rawvideo")]


def video(container="mp4", codec="libx264", frames=FRAMES, options=None, **settings):
    out = io.BytesIO()
    with av.open(out, "w", format=container, options=options) as writer:
        quiet = {"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {}
        stream = writer.add_stream(codec, rate=25, options={"qmax": "4"} | quiet)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = {"mjpeg": "yuvj420p", "rawvideo": "bgr24"}.get(codec, "yuv420p")
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        writer.mux(stream.encode())
    return out.getvalue()


def decoded(content, frame=None):
    return decode(io.BytesIO(content), "cine", frame)


def distance(found, expected):
    return np.abs(np.asarray(found.image).astype(int) - expected).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_exact_and_counted_from_zero(kind):
    content = video(*kind)
    for frame, index in ((0, 0), (1, 1), (8, 8), (None, 4)):
        found = decoded(content, frame)
        assert found[1:4] == (index, 9, 1.0) and distance(found, FRAMES[index]) < 4
    with pytest.raises(InputError, match="frames are 0 to 8"):
        decoded(content, 9)
    frames = list(decode_frames(io.BytesIO(content), "cine"))
    assert [own.frame for own in frames] == list(range(9)) and frames[4] == decoded(content)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_video_is_refused_even_at_its_first_frame(kind):
    content = video(*kind)
    with av.open(io.BytesIO(content)) as container:
        last = max(packet.pos for packet in container.demux() if packet.size)
    for end in (last - 8, last + 4):
        with pytest.raises(InputError, match="cut short"):
            decoded(content[:end], 0)


def test_a_cut_mp4_with_its_index_first_is_refused(tmp_path):
    with (
        av.open(io.BytesIO(video())) as source,
        av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream, last = stream, packet.size
                out.mux(packet)
    content = (tmp_path / "a.mp4").read_bytes()
    assert decoded(content).frames == 9
    for lost in (1, last):
        with pytest.raises(InputError, match="cut short"):
            decoded(content[:-lost], 0)


@pytest.mark.parametrize("kind", [*KINDS[:4], ("mp4", "libx265")])
def test_a_video_with_a_hole_is_refused(kind):
    content = video(*kind)
    with av.open(io.BytesIO(content)) as container:
        first = next(container.demux())
    with pytest.raises(InputError, match="damaged"):
        decoded(damaged := holed(content, first.pos + first.size // 2))
    with pytest.raises(InputError, match="damaged"):
        list(decode_frames(io.BytesIO(damaged), "cine"))


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_the_display_matrix_and_the_shape_of_pixels(matrix, upright):
    content = bytearray(video(sample_aspect_ratio=Fraction(2)))
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    found = decoded(content)
    assert distance(found, upright(FRAMES[4])) < 4 and found.pixel_aspect == (0.5 if b else 2)


@pytest.mark.parametrize(
    ("full", "matrix", "expected"), [(0, 5, (208, 86, 24)), (1, 5, (196, 89, 35)), (0, 1, (219, 94, 20))]
)
def test_the_colour_range_and_matrix_are_the_streams_own(full, matrix, expected):
    out, planes = io.BytesIO(), np.repeat(np.uint8([115, 115, 115, 115, 83, 186]), 1024).reshape(96, 64)
    with av.open(out, "w", format="mp4") as writer:
        stream = writer.add_stream("libx264", rate=25, width=64, height=64, options={"qp": "0"})
        stream.codec_context.color_range, stream.codec_context.colorspace = 1 + full, matrix
        writer.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    assert distance(decoded(out.getvalue()), expected) < 1


@pytest.mark.parametrize(
    ("container", "codec", "syntax"),
    [
        ("mp4", "libx264", uid.MPEG4HP41),
        ("mpegts", "libx264", uid.MPEG4HP41),
        ("mpeg2video", "mpeg2video", uid.MPEG2MPML),
        ("mpeg", "mpeg2video", uid.MPEG2MPML),
        ("mp4", "libx265", uid.HEVCMP51),
    ],
)
def test_video_inside_dicom(container, codec, syntax):
    content = video(container, codec)

    def wrapped(frames):
        elements = {"NumberOfFrames": frames, "PhotometricInterpretation": "YBR_PARTIAL_420"}
        return packed([content[:1000], content[1000:]], syntax, FRAMES[0], "RGB", **elements)

    assert distance(decoded(wrapped(9), 7), FRAMES[7]) < 6
    assert list(decode_frames(io.BytesIO(wrapped(9)), "cine"))[7] == decoded(wrapped(9), 7)
    with pytest.raises(InputError, match="it says 10 frame"):
        decoded(wrapped(10), 0)


def test_a_list_of_other_files_is_not_followed(tmp_path):
    (tmp_path / "other.ts").write_bytes(video("mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/other.ts\n#EXT-X-ENDLIST\n"
    for text in (playlist, f"ffconcat version 1.0\nfile {tmp_path}/other.ts\n"):
        with pytest.raises(InputError, match="not a readable MP4"):
            frame_in_child("video", io.BytesIO(text.encode()), "cine", None)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "demur.io.images.video", raising=False)
    with pytest.raises(UnreadableError, match=r"\[video\]"):
        importlib.import_module("demur.io.images.video")


@pytest.mark.parametrize("codec", ["mjpeg", "rawvideo"])
@pytest.mark.parametrize("slots", [[0, 1, 4, 5, 7], [0, 2, 4, 6]])
def test_an_avis_held_frames_keep_their_slots(codec, slots):
    out = io.BytesIO()
    with av.open(out, "w", format="avi") as writer:
        stream = writer.add_stream(codec, rate=25, options={"qmax": "4"})
        stream.height, stream.width, stream.pix_fmt = *FRAMES.shape[1:3], "yuvj420p" if codec == "mjpeg" else "bgr24"
        for slot in slots:
            frame = av.VideoFrame.from_ndarray(FRAMES[slot], "rgb24")
            frame.pts = slot
            writer.mux(stream.encode(frame))
        writer.mux(stream.encode())
    for slot in range(slots[-1] + 1):
        found, shown = decoded(out.getvalue(), slot), max(own for own in slots if own <= slot)
        assert found.frames == slots[-1] + 1 and distance(found, FRAMES[shown]) < 4
