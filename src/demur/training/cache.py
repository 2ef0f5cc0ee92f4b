"""The cache of crops, features and trained members.

Every entry is named by a hash of all that went into it. So a changed cohort or recipe can't be
mixed with old work, and a repeated or interrupted run finds whatever is already done.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from demur.files import PathLike, content_key
from demur.version import __version__


class Cache:
    def __init__(self, root: PathLike | None = None) -> None:
        self.root = Path(root or os.environ.get("DEMUR_CACHE") or user_cache_path("demur")).resolve()
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def entry(self, kind: str, *inputs: object) -> Path:
        folder = self.root / kind / content_key(__version__, *inputs)
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def claimed(entry: Path) -> FileLock:
    """Wait until no other process is filling `entry`. The lock dies with its process."""
    return FileLock(entry / "lock")


@dataclass(frozen=True)
class Records:
    """A file of `count` fixed-size records, read through a memory map so that it costs no private memory."""

    path: Path
    dtype: np.dtype[Any]
    count: int

    @property
    def done(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0

    def fill(self, produce: Callable[[int], Iterable[NDArray[Any]]]) -> None:
        """Append what `produce(first_missing_row)` yields. Plain writes make a full disk an error, not a crash."""
        with claimed(self.path.parent), self.path.open("ab") as file:
            if (done := self.done) < self.count:
                file.truncate(done * self.dtype.itemsize)
                for records in produce(done):
                    file.write(records.tobytes())
                file.flush()
                os.fsync(file.fileno())

    def read(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=(self.count,)))
