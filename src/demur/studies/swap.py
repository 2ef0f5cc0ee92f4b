"""Replace several entries of a folder so that a failure, or a kill, leaves the old ones or the new ones.

The work happens in `FOLDER/.swap`. The entries that arrive wait in `new`, those that leave go to
`old`, and a journal names both before anything in the folder moves. The last arrival is the point of
no return: until then `recover` undoes the swap, and after it `recover` only clears up.
"""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from demur.errors import InputError
from demur.files import flush, tree_digest, write_atomic


def discard(folder: Path) -> None:
    """Delete a scratch folder as far as permissions allow. A link is never followed."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


class Swap:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch = folder, folder / ".swap"
        self._new, self._old, self._journal = self.scratch / "new", self.scratch / "old", self.scratch / "journal.json"

    def replace(self, names: Sequence[str], source: Path) -> None:
        """Put `source`'s entries in the place of `names`. The last name is the first to go and the last to come."""
        staged = sorted(entry.name for entry in source.iterdir())
        if undeclared := [name for name in staged if name not in names]:
            raise ValueError(f"{', '.join(undeclared)} was written, but is not among the command's outputs.")
        arriving = {name: tree_digest(source / name) for name in names if name in staged}
        for path in source.rglob("*"):
            if path.is_file():
                flush(path)
        self._old.mkdir(parents=True)
        try:
            source.replace(self._new)
            write_atomic(self._journal, json.dumps({"names": list(names), "arriving": arriving}).encode())
            for name in reversed(names):
                if os.path.lexists(self.folder / name):
                    (self.folder / name).replace(self._old / name)
            for name in arriving:
                (self._new / name).replace(self.folder / name)
        finally:
            self.recover()

    def unsettled(self) -> list[Path]:
        """The entries that `recover` may move."""
        return [self.folder / name for name in self._read_journal()[0]]

    def recover(self) -> bool:
        """Leave one whole set of entries, and say whether that took undoing a swap. It can be interrupted too."""
        names, arriving = self._read_journal()
        unfinished = any((self._new / name).exists() for name in arriving)
        if unfinished:
            try:
                self._undo(names, arriving)
            except OSError as error:
                raise InputError(
                    f"The earlier results in {self.folder} could not be put back: {error}. Those that are missing are "
                    f"safe in {self._old}. Remove the cause, and the next run there restores them."
                ) from error
        if self._journal.is_file():
            self._journal.unlink()
        discard(self.scratch)
        return unfinished

    def _read_journal(self) -> tuple[list[str], dict[str, str]]:
        """All the names in order, and the digest of each entry that arrives."""
        if not self._journal.is_file():
            return [], {}
        try:
            journal = json.loads(self._journal.read_bytes())
            names, arriving = list(journal["names"]), dict(journal["arriving"])
            if any(Path(name).name != name or name in ("", "..") for name in (*names, *arriving)):
                raise ValueError("not a name in the folder")
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._journal} is damaged. Take any earlier results out of {self._old}, then delete {self.scratch}."
            ) from None
        return names, arriving

    def _undo(self, names: list[str], arriving: dict[str, str]) -> None:
        present = [name for name in names if os.path.lexists(self.folder / name)]
        arrived = [name for name in present if name in arriving and not (self._new / name).exists()]
        changed = [name for name in arrived if tree_digest(self.folder / name) != arriving[name]]
        in_the_way = [name for name in present if name not in arrived and os.path.lexists(self._old / name)]
        if changed or in_the_way:
            raise InputError(
                f"A run was stopped while it replaced the results in {self.folder}, and "
                f"{', '.join(changed + in_the_way)} there changed afterwards. Move that elsewhere and run the "
                f"command again. Earlier results that are missing are safe in {self._old}."
            )
        for name in reversed(arrived):
            (self.folder / name).replace(self._new / name)
        # Stand in for arrivals that were deleted, or a second try would take the old entry for the new one.
        for name in arriving:
            if not (self._new / name).exists():
                (self._new / name).touch()
        for name in names:
            if os.path.lexists(self._old / name):
                (self._old / name).replace(self.folder / name)
