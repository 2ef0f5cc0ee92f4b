"""Decode in a child process, so that a decoder's crash costs one file and not the run.

Children are started on demand and used again. A child opens no image file: it asks its parent for
the ranges of bytes that it needs. Each message is a line of JSON, and then the raw bytes that it
announces.
"""

import atexit
import io
import json
import os
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from demur.errors import DemurError, InputError, LimitError
from demur.io import limits
from demur.io.images.pixels import DecoderError, Frame, UnreadableError
from demur.io.images.streams import file_over

Job = Literal["dicom", "dicom_values", "video"]

_MOST_CHILDREN = min(os.cpu_count() or 1, 8)
_START_SECONDS = 120


def send(pipe: IO[bytes], message: dict[str, Any], content: bytes | memoryview = b"") -> None:
    for part in (json.dumps(message | {"bytes": len(content)}).encode() + b"\n", content):
        unsent = memoryview(part)
        while unsent:
            unsent = unsent[pipe.write(unsent) :]


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], bytearray]:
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
        self.is_new, self.timed_out = True, False
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "demur.io.images.isolation"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_child_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise DemurError(f"The process that decodes DICOM and video could not start: {error.strerror}.") from None
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.requests, self.replies, self.lifeline = self.process.stdin, self.process.stdout, self.process.stderr

    def _time_out(self) -> None:
        self.timed_out = True
        self.process.kill()

    def _kill_after(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, self._time_out)
        timer.daemon = True
        timer.start()
        return timer

    def wait_until_ready(self) -> None:
        """A child that fails here says nothing about the file, so this is no InputError."""
        timer = self._kill_after(_START_SECONDS)
        try:
            for line in iter(self.replies.readline, b""):
                if line == b"ready\n":
                    return
            said = self.lifeline.read().decode(errors="replace").strip().rpartition("\n")[2]
        finally:
            timer.cancel()
        raise DemurError(f"The process that decodes DICOM and video could not start. {said}".strip())

    def ask(self, request: dict[str, Any], file: IO[bytes]) -> tuple[dict[str, Any], bytearray]:
        timer = self._kill_after(limits.DECODE_SECONDS)
        try:
            send(self.requests, request)
            while True:
                reply, content = receive(self.replies)
                if "read_at" not in reply:
                    return reply, content
                file.seek(reply["read_at"])
                send(self.requests, {}, file.read(reply["count"]))
        finally:
            timer.cancel()

    def close_pipes(self) -> None:
        for pipe in (self.requests, self.replies, self.lifeline):
            pipe.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.close_pipes()


class _Pool:
    def __init__(self) -> None:
        self.turns = threading.Semaphore(_MOST_CHILDREN)
        self.children: list[_Child] = []
        self.idle: list[_Child] = []

    def ask(self, request: dict[str, Any], file: IO[bytes], fresh: bool = False) -> tuple[dict[str, Any], bytearray]:
        """A child whose decoder met damage is not used again: its memory may be corrupt."""
        child, name, is_sound = None, request["name"], False
        if not fresh:
            with suppress(IndexError):
                child = self.idle.pop()
        try:
            if child is None:
                child = _Child()
                self.children.append(child)
                child.wait_until_ready()
            reply, content = child.ask(request, file)
            is_sound = not reply.get("spoilt") and not child.timed_out
            return reply, content
        except (EOFError, BrokenPipeError):
            assert child
            if child.timed_out:
                raise InputError(
                    f"{name} was not decoded in {limits.DECODE_SECONDS} seconds. It is damaged or too long: "
                    "export it again, or only the frames that you need."
                ) from None
            if child.is_new:
                raise InputError(f"{name} is damaged: it crashed its decoder. Export or copy it again.") from None
        finally:
            if child:
                self._take_back(child, is_sound)
        # A used child may have died of an earlier file, or while idle. Only a new one's death counts.
        return self.ask(request, file, fresh=True)

    def _take_back(self, child: _Child, is_sound: bool) -> None:
        if is_sound:
            child.is_new = False
            self.idle.append(child)
        else:
            child.stop()
            self.children.remove(child)


_pool = _Pool()


def _leave_children_to_parent() -> None:
    global _pool
    for child in _pool.children:
        child.close_pipes()
        child.process.returncode = 0
    _pool = _Pool()


@atexit.register
def _stop_children() -> None:
    for child in list(_pool.children):
        child.process.kill()
        child.process.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_children_to_parent)


def decode_apart(job: Job, file: IO[bytes], name: str, frame: int | None) -> Frame:
    """Safe to call from any thread, for a file on disk or in memory."""
    size = file.seek(0, io.SEEK_END)
    request = {"job": job, "name": name, "frame": None if frame is None else int(frame), "size": size}
    with _pool.turns:
        reply, content = _pool.ask(request, file)
    if "error" in reply:
        raise (LimitError if reply["past_limit"] else InputError)(reply["error"])
    values = np.frombuffer(content, reply["dtype"]).reshape(reply["shape"])
    return Frame(values, reply["frame"], reply["frames"], reply["pixel_aspect"])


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
        from demur.io.images.video import read_video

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
