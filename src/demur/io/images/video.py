"""MP4, MOV and AVI cines, decoded in a child process. `video_frames` is what runs there."""

from typing import IO

from demur.io.images.isolation import decode_apart
from demur.io.images.pixels import Decoded


def decode_video(file: IO[bytes], name: str, frame: int | None) -> Decoded:
    """One frame, upright. Frames are counted from 0 in the order that they are shown."""
    return decode_apart("video", file, name, frame).as_decoded()
