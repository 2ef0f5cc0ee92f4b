"""Checksums, and writes that are whole or not there at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_digest(path: Path) -> str:
    """A digest of a file, or of the names and contents of the files under a folder."""
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return content_key({file.relative_to(path).as_posix(): file_digest(file) for file in files})


def content_key(*parts: object) -> str:
    """A short name that changes whenever any of the JSON-able `parts` does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def make_folder(folder: Path) -> None:
    """Make it for its owner alone, if it is not there. One that is there may be shared on purpose, and is left so."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


def keep_to_owner(path: Path) -> None:
    """Take every right to a file or folder from the group and from others. Some network drives have no such rights."""
    with suppress(PermissionError):
        path.chmod(path.stat().st_mode & 0o700)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a scratch file, for its owner alone, that takes the place of `path` only if the block succeeds."""
    make_folder(path.parent)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        scratch.touch(0o600)
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)
