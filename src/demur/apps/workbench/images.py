"""Image files, known by their content: a cohort's where they lie, and the rest in the workspace or in memory."""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from demur.apps.workbench.cases import Picture
from demur.apps.workbench.database import Database, storing
from demur.data.case import View
from demur.errors import InputError, LimitError, StorageError
from demur.files import file_digest, write_atomic
from demur.io.formats import known_suffix

MEMORY_BYTES = 2**30
_OWN = "images"


class AbsentError(InputError):
    """The case is known, and its image is not at hand."""


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


class Images:
    """With no `folder`, no pixel is written anywhere. A stored file's place is relative, so a workspace can move."""

    def __init__(self, database: Database, folder: Path | None) -> None:
        self._database, self._folder = database, folder
        self._held: dict[str, bytes] = {}
        self._holding = threading.Lock()

    def _hold(self, digest: str, content: bytes) -> None:
        with self._holding:
            if digest not in self._held and sum(map(len, self._held.values())) + len(content) > MEMORY_BYTES:
                raise LimitError(
                    "This server has no workspace, so it holds images in memory, and 1 GiB is full. Export and "
                    "clear the list, or ask for it to be started with a workspace."
                )
            self._held[digest] = content

    def put(self, content: bytes, name: str) -> str:
        """Gives the digest, once the file is on the disk. No part of `name` but a known suffix reaches a path."""
        digest = hashlib.sha256(content).hexdigest()
        if self._folder is None:
            self._hold(digest, content)
        elif self.path(digest) is None:
            place = f"{_OWN}/{digest}{known_suffix(PurePosixPath(name)).lower()}"
            with storing():
                (self._folder / _OWN).mkdir(0o700, exist_ok=True)
                write_atomic(self._folder / place, content)
                (self._folder / place).chmod(0o600)
                _flush_folder(self._folder / _OWN)
            try:
                self._record(digest, place, len(content), None)
            except StorageError:
                (self._folder / place).unlink(missing_ok=True)
                raise
        return digest

    def _record(self, digest: str, place: str, size: int, modified: int | None) -> None:
        self._database.write("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", digest, place, size, modified, time.time())

    def link(self, path: Path) -> str | None:
        """For a file that stays where it is. None if it can't be read."""
        try:
            status, place = path.stat(), str(path.absolute())
            query = "SELECT digest FROM images WHERE place = ? AND size = ? AND modified = ?"
            if known := self._database.value(query, place, status.st_size, status.st_mtime_ns):
                return str(known)
            digest = file_digest(path)
        except OSError:
            return None
        if self.path(digest) is None:
            self._record(digest, place, status.st_size, status.st_mtime_ns)
        return digest

    def last_place(self, digest: str) -> Path | None:
        place = self._database.value("SELECT place FROM images WHERE digest = ?", digest)
        return self._folder / place if place and self._folder else None

    def path(self, digest: str) -> Path | None:
        """None if the file is gone, or no longer has this content."""
        if (path := self.last_place(digest)) is None:
            return None
        size, modified = self._database.rows("SELECT size, modified FROM images WHERE digest = ?", digest)[0]
        try:
            status = path.stat()
            untouched = modified in (None, status.st_mtime_ns)
            return path if status.st_size == size and (untouched or file_digest(path) == digest) else None
        except OSError:
            return None

    def content(self, digest: str) -> bytes | None:
        return path.read_bytes() if (path := self.path(digest)) else self._held.get(digest)

    def view(self, picture: Picture) -> View:
        name, content = Path(PurePosixPath(picture.name).name or "image"), self._held.get(picture.digest)
        path = self.path(picture.digest)
        if content is None and path is None:
            raise AbsentError(f"The image {name} is not here: it has moved, changed or not been kept. Drop it again.")
        if path and self._folder and path.parent == self._folder / _OWN:  # So that messages have its own name.
            content = path.read_bytes()
            path = None
        return View(
            path or name, picture.frame, picture.box, picture.stated_size, picture.mpp, None, picture.fault, content
        )

    def stored_before(self, moment: float) -> list[str]:
        return self._database.column("SELECT digest FROM images WHERE modified IS NULL AND added < ?", moment)

    def discard(self, digests: Iterable[str]) -> None:
        """Only what the workspace stored itself. A cohort's files are never touched."""
        for digest in digests:
            with self._holding:
                self._held.pop(digest, None)
            place = self._database.value("SELECT place FROM images WHERE digest = ? AND modified IS NULL", digest)
            if place and self._folder:
                with storing():
                    (self._folder / place).unlink(missing_ok=True)
                self._database.write("DELETE FROM images WHERE digest = ?", digest)

    def discard_unused(self, digests: Iterable[str]) -> None:
        self.discard([own for own in digests if not self._database.value("SELECT 1 FROM views WHERE digest = ?", own)])
