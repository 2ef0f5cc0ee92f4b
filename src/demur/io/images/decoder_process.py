"""The child process of `isolation`: it decodes one frame after another until its parent goes."""

import os
import sys
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np

from demur.errors import InputError, LimitError
from demur.io import limits
from demur.io.images.damage import DecoderError, UnreadableError
from demur.io.images.isolation import Frame, Job, receive, send
from demur.io.images.streams import file_over


def _end_with_parent() -> None:
    """Every system ends this process at its next message. Linux ends it even inside a decoder that hangs.

    Only the parent holds the other end of standard error. When that closes, the kernel sends SIGIO.
    """
    if sys.platform == "linux":
        import fcntl
        import signal

        signal.signal(signal.SIGIO, signal.SIG_DFL)
        lifeline = os.dup(2)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _limit_resources() -> None:
    """A core dump would write a patient's picture to disk."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_DATA, (limits.DECODER_BYTES, limits.DECODER_BYTES))


def decode_here(job: Job, file: IO[bytes], name: str, frame: int | None) -> Frame:
    if job == "video":
        from demur.io.images.video_frames import read_video

        return read_video(file, name, frame)
    from demur.io.dicom.picture import read_picture, read_values

    return (read_picture if job == "dicom" else read_values)(file, name, frame)


def _answer(request: dict[str, Any], requests: IO[bytes], replies: IO[bytes]) -> None:
    def read_at(position: int, count: int) -> bytes:
        send(replies, {"read_at": position, "count": count})
        return bytes(receive(requests)[1])

    name = request["name"]
    try:
        found = decode_here(request["job"], file_over(read_at, request["size"]), name, request["frame"])
    except UnreadableError as error:
        send(replies, {"error": f"{name} {error}", "past_limit": False, "spoilt": isinstance(error, DecoderError)})
    except InputError as error:
        send(replies, {"error": str(error), "past_limit": isinstance(error, LimitError)})
    except MemoryError:
        message = f"{name} needs too much memory to decode; the limit is {limits.DECODER_BYTES:,} bytes."
        send(replies, {"error": message, "past_limit": True, "spoilt": True})
    else:
        values = np.ascontiguousarray(found.values)
        reply = {"frame": found.frame, "frames": found.frames, "pixel_aspect": found.pixel_aspect}
        send(replies, reply | {"dtype": values.dtype.str, "shape": values.shape}, values.ravel().view(np.uint8).data)


def main() -> None:
    _end_with_parent()
    _limit_resources()
    warnings.simplefilter("ignore")
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    replies.write(b"\nready\n")
    with suppress(EOFError, BrokenPipeError):
        while True:
            _answer(receive(requests)[0], requests, replies)


if __name__ == "__main__":
    main()
