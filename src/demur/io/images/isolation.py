"""Decode DICOM and video in a child process, so that a decoder's crash costs one file and not the run.

Children are started on demand and used again. A child is sent the path of a file on disk, and the content of any
other. Each message is a line of JSON, and then the raw bytes that it announces. This module holds both sides,
and is the child's main program, so it must import nothing heavy.
"""

import atexit
import io
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from demur.errors import DemurError, InputError, LimitError
from demur.io import limits
from demur.io.formats import opened_file, read_span
from demur.io.images.pixels import AGAIN, DecoderError, Frame, UnreadableError, Wanted

Job = Literal["dicom", "dicom_values", "video"]

_START_SECONDS = 120
_NO_START = "The process that decodes DICOM and video could not start."


def _send(pipe: IO[bytes], message: dict[str, Any], content: bytes | memoryview = b"") -> None:
    for part in (json.dumps(message | {"bytes": len(content)}).encode() + b"\n", content):
        unsent = memoryview(part)
        while unsent:
            unsent = unsent[pipe.write(unsent) :]


def _receive(pipe: IO[bytes]) -> tuple[dict[str, Any], bytearray]:
    """Raises EOFError if the other process has ended."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    content = bytearray(message.pop("bytes"))
    unfilled = memoryview(content)
    while unfilled:
        count = pipe.readinto(unfilled)  # type: ignore[attr-defined]
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    return message, content


def _child_environment() -> dict[str, str]:
    """The parent's packages, but nothing from the working folder, which may hold anything."""
    folders = [folder for folder in map(str, sys.path) if Path(folder).is_absolute()]
    folders.append(str(Path(__file__).parents[3]))
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Child:
    """Its pipes have no buffers, and so no locks or unsent bytes for a fork to inherit."""

    def __init__(self) -> None:
        self.timed_out = False
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_child_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise DemurError(f"{_NO_START} {error.strerror}.") from None
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.requests, self.replies, self.errors = self.process.stdin, self.process.stdout, self.process.stderr
        _pool.children.add(self)

    @contextmanager
    def _killed_after(self, seconds: float) -> Iterator[None]:
        def time_out() -> None:
            self.timed_out = True
            self.process.kill()

        timer = threading.Timer(seconds, time_out)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def wait_until_ready(self) -> None:
        """A child that fails here says nothing about the file, so this is no InputError."""
        with self._killed_after(_START_SECONDS):
            if b"ready\n" not in iter(self.replies.readline, b""):
                last_line = self.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise DemurError(f"{_NO_START} {last_line}".strip())

    def request(self, message: dict[str, Any], content: bytes) -> None:
        with self._killed_after(limits.DECODE_SECONDS):
            _send(self.requests, message, content)

    def next_reply(self) -> tuple[dict[str, Any], bytearray]:
        """A frame, or the end of the job."""
        with self._killed_after(limits.DECODE_SECONDS):
            return _receive(self.replies)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.requests, self.replies, self.errors):
            pipe.close()
        _pool.children.discard(self)


class _Children:
    def __init__(self) -> None:
        self.turns = threading.Semaphore(min(os.cpu_count() or 1, 8))
        self.children: set[_Child] = set()
        self.idle: list[_Child] = []


_pool = _Children()


def _leave_children_to_parent() -> None:
    """After a fork, close the inherited pipes. A process that has a return code is not sent a signal."""
    global _pool
    inherited, _pool = _pool.children, _Children()
    for child in inherited:
        child.process.returncode = 0
        child.stop()


@atexit.register
def _stop_children() -> None:
    for child in list(_pool.children):
        child.process.kill()
        child.process.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_children_to_parent)


def frames_in_child(job: Job, file: IO[bytes], name: str, wanted: Wanted, fresh: bool = False) -> Iterator[Frame]:
    """The frames as a child decodes them. A child is used again only if it finished, and its decoder met no damage."""
    used = None
    if not fresh:
        with suppress(IndexError):
            used = _pool.idle.pop()
    child, last, has_answered = used or _Child(), None, False
    try:
        if not used:
            child.wait_until_ready()
        path = os.path.realpath(file.name) if isinstance(file, io.BufferedReader) else ""
        child.request(
            {"job": job, "name": name, "wanted": wanted, "path": path}, b"" if path else read_span(file, 0, -1)
        )
        reply, content = child.next_reply()
        while "frame" in reply:
            has_answered = True
            yield Frame(np.frombuffer(content, reply["dtype"]).reshape(reply["shape"]), *reply["frame"])
            reply, content = child.next_reply()
        last = reply
    except (EOFError, BrokenPipeError):
        if child.timed_out:
            raise InputError(
                f"{name} was not decoded in {limits.DECODE_SECONDS} seconds. It is damaged or too long: "
                "export it again, or only the frames that you need."
            ) from None
        if has_answered or not used:
            raise InputError(f"{name} is damaged: it crashed its decoder. {AGAIN}") from None
    finally:
        if last is None or last.get("restart") or child.timed_out:
            child.stop()
        else:
            _pool.idle.append(child)
    if last is None:  # A used child may have died of an earlier file, or while idle.
        yield from frames_in_child(job, file, name, wanted, fresh=True)
    elif "error" in last:
        raise (LimitError if last.get("past_limit") else InputError)(last["error"])


def frame_in_child(job: Job, file: IO[bytes], name: str, frame: int | None) -> Frame:
    """One frame. Any number of threads may call this: they take turns at a few children."""
    with _pool.turns:
        (found,) = frames_in_child(job, file, name, None if frame is None else int(frame))
    return found


# The rest runs in the child.


def _end_with_parent() -> None:
    """Every system ends this process at its next message. Linux ends it even inside a decoder that hangs.

    Only the parent holds the other end of standard error. When that closes, the kernel sends SIGIO.
    """
    if sys.platform == "linux":
        import fcntl
        import signal

        signal.signal(signal.SIGIO, signal.SIG_DFL)
        errors = os.dup(2)
        fcntl.fcntl(errors, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(errors, fcntl.F_SETFL, os.O_ASYNC)


def _limit_resources() -> None:
    """A core dump would write a patient's picture to disk."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_DATA, (limits.DECODER_BYTES, limits.DECODER_BYTES))


def _decode_here(content: bytearray, job: Job, name: str, wanted: Wanted, path: str) -> Iterator[Frame]:
    with opened_file(Path(path), name) if path else io.BytesIO(content) as file:
        if job == "video":
            from demur.io.images.video import video_frames

            yield from video_frames(file, name, wanted)
        else:
            from demur.io.dicom.picture import dicom_frames

            yield from dicom_frames(file, name, wanted, as_stored=job == "dicom_values")


def _answer(request: dict[str, Any], content: bytearray, replies: IO[bytes]) -> dict[str, Any]:
    """Send the frames that are asked for, and return the message that ends the job."""
    name, frames = request["name"], _decode_here(content, **request)
    try:
        # A single frame is sent only once the whole file has passed its checks.
        for frame in frames if request["wanted"] == "all" else list(frames):
            values = np.ascontiguousarray(frame.values)
            reply = {"frame": frame[1:], "dtype": values.dtype.str, "shape": values.shape}
            _send(replies, reply, values.ravel().view(np.uint8).data)
    except UnreadableError as error:
        return {"error": f"{name} {error}", "restart": isinstance(error, DecoderError)}
    except InputError as error:
        return {"error": str(error), "past_limit": isinstance(error, LimitError)}
    except MemoryError:
        message = f"{name} needs too much memory to decode; the limit is {limits.DECODER_BYTES:,} bytes."
        return {"error": message, "past_limit": True, "restart": True}
    return {}


def _serve() -> None:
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
            _send(replies, _answer(*_receive(requests), replies))


if __name__ == "__main__":
    _serve()
