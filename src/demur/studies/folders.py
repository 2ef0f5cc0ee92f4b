"""Keep outputs off inputs, under whatever name either goes by."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from demur.errors import InputError
from demur.files import PathLike, flush, tree_digest, write_atomic
from demur.progress import say

_Identity = tuple[int, int] | str

__all__ = ["METRICS", "Output", "already_holds", "new_file", "output_folder", "spare_inputs"]

METRICS = "metrics.json"
_ALWAYS = ("report.html", "figures", "tables", "predictions.csv")
_ADDED_LATER = ("tables", "summary.html", "site_predictions.csv", "found_predictions.csv", "found_site_predictions.csv")
_DATA_OF = {
    "train": ("predictions.csv", "model", "test_predictions.csv"),
    "adapt": ("predictions.csv", "model"),
    "evaluate": ("predictions.csv",),
    "plan": ("plan.json", "to-label.csv"),
    "monitor": ("predictions.csv",),
    "assess": ("predictions.csv",),
    "screen": ("predictions.csv", "results.csv"),
    "benchmark": ("results.csv",),
    "audit": ("findings.csv", "manifest.csv", "files.csv"),
}
"""What each command leaves beside its report, so that it can be told from the user's own files.

Results that list their own `files` may have more.
"""


def is_model(folder: Path) -> bool:
    return os.path.lexists(folder / "model.json")


def _identity(path: Path) -> _Identity | None:
    """The same for hard links, and for spellings that the file system takes as one. A link is its own."""
    try:
        status = path.lstat()
    except (OSError, ValueError):
        return None  # What is not there can't be destroyed.
    if status.st_ino == 0:  # Some network drives number no files.
        return os.path.normcase(Path(os.path.realpath(path.parent), path.name))
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def _route(path: Path, seen: set[Path]) -> Iterator[_Identity]:
    """Every file, folder and link that opening `path` goes through, apart from those already `seen`."""
    while path not in seen:
        seen.add(path)
        if (identity := _identity(path)) is not None:
            yield identity
            if path.is_symlink():
                yield from _route(path.parent / path.readlink(), seen)
        path = path.parent


def spare_inputs(targets: Iterable[Path], inputs: Iterable[PathLike]) -> None:
    """Refuse to replace an input, a folder or link that leads to one, or anything in a model that is being read."""
    places = {place for target in targets for place in (target, _real(target))}
    replaced = {_identity(place) for place in places}
    written_into = {_identity(folder) for place in places for folder in (_real(place.parent) / place.name).parents}
    seen: set[Path] = set()
    for source in map(Path, inputs):
        parts, holds_target = [source], False
        if is_model(source):
            parts += source.iterdir()
            holds_target = _identity(_real(source)) in written_into
        if holds_target or any(step in replaced for part in parts for step in _route(part.absolute(), seen)):
            raise InputError(
                f"Writing there would change or destroy {source}, which is an input. Choose another --out."
            )


# MERGED: Replace several entries of a folder so that a failure, or a kill, leaves the old ones or the new ones.
# MERGED: The work happens in `FOLDER/.swap`. The entries that arrive wait in `new`, those that leave go to
# MERGED: `old`, and a journal names both before anything in the folder moves. The last arrival is the point of
# MERGED: no return: until then `recover` undoes the swap, and after it `recover` only clears up.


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


def already_holds(folder: Path, names: Sequence[str]) -> InputError:
    return InputError(
        f"{folder} already holds {', '.join(names)}. Choose another --out, or add --force to replace them."
    )


def _finished_run(folder: Path) -> tuple[str, list[str]]:
    """The command whose results are in `folder`, and those of them that are there. Both are empty if none is."""
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return "", []
    command = str(metrics.get("command")) if isinstance(metrics, dict) and "demur" in metrics else ""
    if command not in _DATA_OF:
        return "", []
    listed = [name for name in _ADDED_LATER if name in (metrics.get("files") or ())]
    results = ("report.html", "figures", *_DATA_OF[command], *listed, METRICS)
    return command, [name for name in results if (folder / name).exists()]


def new_file(out: PathLike, inputs: Iterable[PathLike], force: bool) -> Path:
    """Check that one file may be written at `out`. Write it with `files.atomic`, which never follows a link."""
    path = Path(out)
    spare_inputs([path], inputs)
    if path.is_dir():
        raise InputError(f"--out names a file here, and {path} is a folder.")
    if not os.path.lexists(path):
        return path
    if path.exists() and not path.is_file():
        raise InputError(f"--out names a file here, and {path} is a device or a pipe.")
    if is_model(path.parent) and path.suffix.lower() in (".json", ".safetensors"):
        raise InputError(f"{path} is part of a model. Choose another --out.")
    command, results = _finished_run(path.parent)
    if path.exists() and any(path.samefile(path.parent / name) for name in results):
        raise InputError(f"{path} is part of the results of demur {command} in that folder. Choose another --out.")
    if not force:
        raise InputError(f"{path} exists. Choose another --out, or add --force to replace it.")
    return path


class Output:
    """Results are written to `staging`, and only take their place in `folder` when all of them are ready."""

    def __init__(self, folder: Path, names: Sequence[str], force: bool) -> None:
        self.folder, self.staging = folder, folder / ".staging"
        self._names, self._force = list(dict.fromkeys([*_ALWAYS, *names, METRICS])), force
        self._marker, self._swap = folder / ".unfinished", Swap(folder)

    def spare(self, inputs: Iterable[PathLike]) -> None:
        """Refuse to go on if the results would take the place of any of these."""
        results = (self.folder / name for name in self._names)
        spare_inputs([*results, self.staging, self._marker, self._swap.scratch, *self._swap.unsettled()], inputs)

    def differs_from_unfinished_run(self, key: str) -> bool:
        """Record what this run is of, and say whether an interrupted one here was of something else."""
        before = self._marker.read_bytes() if self._marker.exists() else b""
        write_atomic(self._marker, key.encode())
        return before not in (b"", key.encode())

    def commit(self) -> None:
        """Swap `staging` into place. `metrics.json` goes first and comes last, so it is only beside whole results."""
        if not (self.staging / METRICS).is_file():
            raise ValueError(f"Results are not whole without {METRICS}.")
        self._refuse_to_overwrite()  # Again, as a long run gives people time to save files here.
        self._swap.replace(self._names, self.staging)
        self._marker.unlink(missing_ok=True)

    def _prepare(self) -> None:
        if self._swap.recover():
            say(f"A run was stopped while it wrote its results to {self.folder}. The folder is as it was before that.")
        self._refuse_to_drop_set_aside_results()
        self._refuse_to_mix()
        self._refuse_to_overwrite()
        discard(self.staging)
        for scratch in (self.staging, self._swap.scratch):
            if os.path.lexists(scratch):
                raise InputError(f"{scratch} is in the way and can't be deleted. Delete it, or choose another --out.")
        self.staging.mkdir()

    def _refuse_to_drop_set_aside_results(self) -> None:
        """Release 0.1.0 set the old results aside in `staging`, where a kill leaves the only copy."""
        aside = self.staging / "replaced"
        if aside.is_dir() and any(aside.iterdir()):
            raise InputError(
                f"A run was stopped while it replaced the results in {self.folder}, and the earlier ones are in "
                f"{aside}. Move them elsewhere or delete them, and run the command again."
            )

    def _refuse_to_mix(self) -> None:
        command, results = _finished_run(self.folder)
        if stale := [name for name in results if name not in self._names]:
            raise InputError(
                f"{self.folder} holds the results of demur {command}, and its {', '.join(stale)} would be left "
                "beside a report of something else, even with --force. Choose another --out, or move them away."
            )

    def _refuse_to_overwrite(self) -> None:
        """An unfinished run keeps everything in `staging`, so it gives no right to anything in the folder."""
        self._refuse_to_delete_other_folders()
        taken = [name for name in self._names if os.path.lexists(self.folder / name)]
        if taken and not self._force:
            raise already_holds(self.folder, taken)

    def _refuse_to_delete_other_folders(self) -> None:
        """A project may have a `figures` or a `model` of its own, and --force is no leave to delete that."""
        ours = _finished_run(self.folder)[1]
        for path in (self.folder / name for name in self._names if name not in ours):
            if path.is_dir() and not path.is_symlink() and not is_model(path) and any(path.iterdir()):
                raise InputError(
                    f"{path} is not part of demur's results, so not even --force replaces it. Choose another --out."
                )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def output_folder(
    out: PathLike, inputs: Iterable[PathLike], force: bool, names: Sequence[str] = ()
) -> Iterator[Output]:
    """`names` are what the command writes besides the report and its parts, the predictions and the metrics."""
    output = Output(Path(out), names, force)
    if os.path.lexists(out) and not output.folder.is_dir():
        raise InputError(
            f"--out names a folder here, and {out} is a {'file' if output.folder.exists() else 'broken link'}."
        )
    output.spare(inputs)
    output.folder.mkdir(parents=True, exist_ok=True)
    with _locked(output.folder):
        output._prepare()
        try:
            yield output
        finally:
            discard(output.staging)
