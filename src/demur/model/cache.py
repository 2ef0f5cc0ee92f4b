"""The cache of features, pretrained trunks, exported graphs, trained members and their results.

Every entry is named by a hash of all that went into it, so a changed cohort or recipe can't be mixed
with old work. Every entry is checked when it is read, and one that fails is made again.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from demur import __version__
from demur.errors import InputError
from demur.files import PathLike, content_key, keep_to_owner, make_folder

LIMIT_VARIABLE = "DEMUR_CACHE_GB"
_DEFAULT_LIMIT_GB = 20
_SEAL_BYTES = 32
_GENERATION = 2
"""Raised when entries change their meaning within one version of demur."""
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}")
_PLACES = {"features": "features/*"} | {kind: kind for kind in ("members", "results", "trunks", "graphs")}
_DEAD = ("crops", "tokens")
"""Release 0.1 kept patients' pixels there. Nothing reads them."""


class Entry(NamedTuple):
    used: float
    size: int
    kind: str
    path: os.DirEntry[str]


def cache_key(*inputs: object) -> str:
    """The name of the entry that this demur makes from `inputs`."""
    return content_key(__version__, _GENERATION, *inputs)


def seal(path: Path, content: bytes | memoryview) -> bytes:
    """The checksum that ends a sealed file. It covers the name too, so that a file under another's name fails."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()


def write_sealed(path: Path, content: bytes) -> None:
    """It needs no flush and no rename: `read_sealed` notices a file that is half written, or that a crash has cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines([content, seal(path, content)])


def read_sealed(path: Path) -> memoryview | None:
    """What `write_sealed` wrote there, or None if it is missing or has changed."""
    try:
        stored = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    content = stored[:-_SEAL_BYTES]
    return content if stored[-_SEAL_BYTES:] == seal(path, content) else None


def claimed(entry: Path) -> FileLock:
    """Wait until no other process is filling `entry`. The lock dies with its process."""
    return FileLock(entry / "lock")


def _limit_in_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d+(\.\d+)?", text.strip()):
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}. It takes a number of gigabytes, such as 20 or 0.5.")
    return round(float(text) * 1e9)


def _entry_at(path: os.DirEntry[str], kind: str) -> Entry:
    size = sum(file.stat().st_size for file in os.scandir(path)) if path.is_dir() else path.stat().st_size
    return Entry(path.stat().st_mtime, size, kind, path)


def _remove(entry: PathLike) -> None:
    if (path := Path(entry)).is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Cache:
    """A cache folder. Only what is named as demur names its entries is ever counted or removed."""

    def __init__(self, root: PathLike | None = None) -> None:
        self.root = Path(root or os.environ.get("DEMUR_CACHE") or user_cache_path("demur")).resolve()
        self.limit = _limit_in_bytes()

    def entry(self, kind: str, *inputs: object) -> Path:
        """A folder for whatever is made from `inputs`."""
        folder = self.root / kind / cache_key(*inputs)
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        return folder

    def feature_file(self, key: str) -> Path:
        return self.root / "features" / key[:2] / key

    def _named_by_us(self, folders: str) -> list[os.DirEntry[str]]:
        """The entries in the folders that match. Every run lists all the features, for which `Path` is too slow."""
        listings = (os.scandir(folder) for folder in self.root.glob(folders) if folder.is_dir())
        return [own for listing in listings for own in listing if _ENTRY_NAME.fullmatch(own.name)]

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        found = []
        for kind, pattern in _PLACES.items():
            for path in self._named_by_us(pattern):
                with suppress(FileNotFoundError):  # Another run has just evicted it.
                    found.append(_entry_at(path, kind))
        return sorted(found, key=lambda entry: entry.used)

    def running_since(self) -> float | None:
        """When the oldest run that is using the cache began. Dead runs' scratch folders are removed."""
        starts = []
        for scratch in map(Path, self._named_by_us("runs")):
            try:
                with claimed(scratch).acquire(timeout=0):
                    _remove(scratch)
            except Timeout:
                with suppress(FileNotFoundError):
                    starts.append((scratch / "started").stat().st_mtime)
        return min(starts, default=None)

    def shrink_to(self, size: int) -> None:
        """Evict the least recently used entries, but none that a running command may need."""
        with FileLock(self.root / "lock"):
            for path in [own for pattern in _DEAD for own in self._named_by_us(pattern)]:
                _remove(path)
            in_use_since, entries = self.running_since(), self.entries()
            total = sum(entry.size for entry in entries)
            for entry in entries:
                in_use = in_use_since is not None and entry.used >= in_use_since
                if in_use or (size and total <= size):
                    break
                _remove(entry.path)
                total -= entry.size

    @contextmanager
    def in_use(self) -> Iterator[Path]:
        """A scratch folder for one run. While it exists, nothing that the run has used is evicted."""
        for folder in (self.root, *(self.root / kind for kind in (*_PLACES, "runs"))):
            make_folder(folder)
            if folder != self.root:
                keep_to_owner(folder)
        scratch = self.root / "runs" / uuid.uuid4().hex[:24]
        lock = claimed(scratch)
        with FileLock(self.root / "lock"):
            scratch.mkdir(mode=0o700, parents=True)
            lock.acquire()
            (scratch / "started").touch()
        try:
            self.shrink_to(self.limit)
            yield scratch
        finally:
            lock.release()
            _remove(scratch)
        self.shrink_to(self.limit)
