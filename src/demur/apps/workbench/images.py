"""A workspace's image files: those that it stores, and a cohort's, which stay where they are."""

import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from demur.apps.workbench.cases import Picture
from demur.apps.workbench.database import Database, storing
from demur.data.case import View
from demur.errors import InputError, StorageError
from demur.files import file_digest, write_atomic
from demur.io.formats import known_suffix


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


class Images:
    """Image files by content. Those that it stores go to `folder / own`, by relative paths, so `folder` can move."""

    def __init__(self, database: Database, folder: Path, own: str) -> None:
        self._database, self._folder, self._own = database, folder, own

    def put(self, content: bytes, name: str) -> str:
        """Gives the digest, once the file is on the disk. No part of `name` but a known suffix reaches a path."""
        digest = hashlib.sha256(content).hexdigest()
        if self.path(digest) is None:
            place = f"{self._own}/{digest}{known_suffix(PurePosixPath(name)).lower()}"
            with storing():
                write_atomic(self._folder / place, content)
                _flush_folder(self._folder / self._own)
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
        return self._folder / place if place else None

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

    def on_disk(self, picture: Picture) -> View:
        """A view that is read when it is needed. One whose image is gone is empty, and so unreadable."""
        path, where = self.path(picture.digest), (picture.frame, picture.box, picture.stated_size, picture.mpp)
        content = None if path else b""
        return View(path or Path(picture.file), *where, fault=picture.fault, content=content, spacing=picture.spacing)

    def view(self, picture: Picture) -> View:
        """A view that messages call by the user's name for it. Raises InputError if the image is not at hand."""
        view = self.on_disk(picture)
        if not view.on_disk:
            raise InputError(picture.why_absent)
        if view.path.parent != self._folder / self._own:
            return view
        return replace(view, path=Path(picture.file), content=view.path.read_bytes())

    def discard(self, digests: Iterable[str]) -> None:
        """Only what the workspace stored itself. A cohort's files are never touched."""
        for digest in digests:
            if place := self._database.value("SELECT place FROM images WHERE digest = ? AND modified IS NULL", digest):
                with storing():
                    (self._folder / place).unlink(missing_ok=True)
                self._database.write("DELETE FROM images WHERE digest = ?", digest)

    def discard_unused(self, digests: Iterable[str]) -> None:
        self.discard([own for own in digests if not self._database.value("SELECT 1 FROM views WHERE digest = ?", own)])
