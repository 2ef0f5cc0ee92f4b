"""MP4, MOV, AVI and DICOM's video, through PyAV. This runs in the decoding process: elsewhere, call `decoding`."""

import re
import struct
from collections.abc import Iterator
from itertools import chain, repeat
from typing import IO, NoReturn

import numpy as np

from demur.io import limits
from demur.io.images.jpeg import intact_jpeg
from demur.io.images.pixels import (
    AGAIN,
    DecoderError,
    Frame,
    Pixels,
    UnreadableError,
    Wanted,
    cut_short,
    disagreement,
    frame_numbers,
    reported_damage,
)

try:
    import av
    from av.container import InputContainer
    from av.video.reformatter import Interpolation
except ImportError:
    raise UnreadableError('is a video. Install the extra: pip install ".[video]"') from None

_CONTAINER_OPTIONS = {
    # Those of files and of DICOM's video syntaxes. Playlists and lists of files are not among them.
    "format_whitelist": "mov,avi,mpegts,mpeg,mpegvideo,h264,hevc",
    "protocol_whitelist": "none",
    "enable_drefs": "0",
}
_DECODER_OPTIONS = {"err_detect": "crccheck+bitstream+buffer+explode", "max_pixels": str(limits.PIXELS)}
_ZEROS = bytes(128)
_HOLE = re.compile(rb"(?<!\0)\0{128,}+[^\x01]")
"""H.264 and HEVC escape their zeros, except those before a start code. Their decoders read on through a hole."""
_FASTEST_RATE = 250
"""Frames a second. Past it, an AVI's ticks are a clock and not its frames."""
_CONVERT = "Convert it: ffmpeg -i FILE out.mp4"


def _refuse_to_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise UnreadableError("refers to other files for its frames. Export it as one self-contained MP4.")


def _open(file: IO[bytes]) -> InputContainer:
    file.seek(0)
    return av.open(file, "r", container_options=_CONTAINER_OPTIONS, io_open=_refuse_to_open, metadata_errors="ignore")


def _video_stream(container: InputContainer, name: str) -> av.VideoStream:
    streams = [own for own in container.streams.video if not own.disposition & av.stream.Disposition.attached_pic]
    if not streams:
        raise UnreadableError(f"holds no video: it is sound alone, or damaged. {AGAIN}")
    if len(streams) > 1:
        raise UnreadableError(f"holds {len(streams)} videos. Keep one: ffmpeg -i FILE -map 0:v:0 -c copy out.mp4")
    (stream,) = streams
    if stream.codec_context is None:
        raise UnreadableError(f"has a video codec that demur does not read. {_CONVERT}")
    limits.check(stream.codec_context.width * stream.codec_context.height, limits.PIXELS, "pixels", name)
    return stream


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise cut_short()
        if packet.size:
            yield packet


def _holds(times: list[int], stream: av.VideoStream) -> list[int]:
    """For how many frames an AVI shows each picture. It stores a repeat as an empty slot, which players count."""
    if (stream.time_base or 0) < 1 / _FASTEST_RATE:
        return [1] * len(times)
    return [max(int(gap), 1) for gap in np.diff([*times, times[0] + stream.frames])]


def _count_frames(container: InputContainer, name: str) -> list[int]:
    """How many frames each picture stands for, without decoding. A trimmed MP4 keeps packets that it does not show."""
    stream = _video_stream(container, name)
    times, shown = [], 0
    for packet in _packets(container, stream):
        times.append(packet.dts or 0)
        shown += not packet.is_discard
        if shown > limits.FRAMES:
            limits.check(max(shown, stream.frames), limits.FRAMES, "frames", name)
    if not shown:
        raise cut_short()
    if container.format.name == "avi":
        # Its header counts ticks, and a frame may be held for several.
        is_whole = times[-1] - times[0] + np.diff(times).max(initial=1) >= stream.frames
    else:
        is_whole = len(times) >= len(stream.index_entries) if "mov" in container.format.name else True
    if not is_whole:
        raise cut_short()
    holds = _holds(times, stream) if container.format.name == "avi" else [1] * shown
    limits.check(sum(holds), limits.FRAMES, "frames", name)
    return holds


def _frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    decoder.options, decoder.thread_count = dict(_DECODER_OPTIONS), 1
    for packet in _packets(container, stream):
        content = bytes(packet)
        if decoder.name == "mjpeg":
            intact_jpeg(content)
        if decoder.name in ("h264", "hevc") and _ZEROS in content and _HOLE.search(content):
            raise reported_damage()
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _upright(frame: av.VideoFrame, pixel_aspect: float) -> tuple[Pixels, float]:
    """RGB, turned and mirrored as the display matrix says: it takes (x, y) to (ax + cy, bx + dy)."""
    # The quick conversions round differently on each kind of processor, and models hold hashes of pixels.
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
    values = np.asarray(frame.reformat(format="rgb24", interpolation=exact).to_ndarray(), np.uint8)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return values, pixel_aspect
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    if b and c and not a and not d:
        values, pixel_aspect, a, d = values.swapaxes(0, 1), 1 / pixel_aspect, c, b
    elif b or c:
        raise UnreadableError(f"is to be shown at a slant. {_CONVERT}")
    return values[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], pixel_aspect


def video_frames(file: IO[bytes], name: str, wanted: Wanted, stated_frames: int | None = None) -> Iterator[Frame]:
    """The wanted frames, upright. All are decoded: seeking is not exact, and a lost frame shifts all that follow."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with _open(file) as container:
            holds = _count_frames(container, name)
        frames = sum(holds)
        if stated_frames not in (None, frames):
            raise disagreement(f"it says {stated_frames:,} frame(s), and there are {frames:,}")
        numbers, count = frame_numbers(wanted, frames, name), 0
        with _open(file) as container, av.logging.Capture() as errors:
            stream = _video_stream(container, name)
            pictures = zip(_frames(container, stream), chain(holds, repeat(1)), strict=False)
            for frame in (picture for picture, held in pictures for _ in range(held)):
                if frame.is_corrupt or errors:
                    raise reported_damage()
                if count in numbers:
                    values, pixel_aspect = _upright(frame, float(stream.sample_aspect_ratio or 1))
                    yield Frame(values, count, frames, pixel_aspect)
                count += 1
    except av.FFmpegError:
        raise DecoderError(f"is not a readable MP4, MOV or AVI video: it is damaged or cut short. {AGAIN}") from None
    if errors:
        raise reported_damage()
    if count != frames:
        raise UnreadableError(f"is damaged or oddly packed: {frames:,} frames decode as {count:,}. {_CONVERT}")
