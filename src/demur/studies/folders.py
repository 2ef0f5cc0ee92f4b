"""Output folders and files: locked while in use, replaced all at once, and never on top of an input.

Results are written to `FOLDER/.staging` and swapped into place through `FOLDER/.swap`. There the entries that arrive
wait in `new`, those that leave go to `old`, and a journal names both before anything moves. Until the last entry has
arrived, a failure or a kill is undone; after that there is only clearing up to do.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from demur.errors import InputError, option
from demur.files import PathLike, flush, keep_to_owner, make_folder, tree_digest, write_atomic
from demur.progress import say

METRICS = "metrics.json"
_ALWAYS = ("report.html", "figures", "tables", "predictions.csv")
_UNLISTED = {
    "train": ("model", "test_predictions.csv"),
    "adapt": ("model",),
    "screen": ("results.csv",),
    "benchmark": ("results.csv",),
    "audit": ("findings.csv", "manifest.csv"),
}
"""What each command of 0.1.0 wrote besides its report and predictions. Later results list their own files."""

_Identity = tuple[int, int] | str


def _refusal(why: str, or_else: str = "") -> InputError:
    return InputError(f"{why}. Choose another {option('out')}{f', or {or_else}' if or_else else ''}.")


def already_holds(folder: Path, names: Sequence[str]) -> InputError:
    return _refusal(f"{folder} already holds {', '.join(names)}", f"add {option('force', True)} to replace them")


def _is_model(folder: Path) -> bool:
    return os.path.lexists(folder / "model.json")


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def _identity(path: Path) -> _Identity | None:
    """A key that hard links share, as do spellings that the file system takes as one. None if nothing is there."""
    try:
        status = path.lstat()
    except (OSError, ValueError):
        return None
    if status.st_ino == 0:  # Some network drives number no files.
        return os.path.normcase(_real(path.parent) / path.name)
    return status.st_dev, status.st_ino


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
        if _is_model(source):
            parts += source.iterdir()
            holds_target = _identity(_real(source)) in written_into
        if holds_target or any(step in replaced for part in parts for step in _route(part.absolute(), seen)):
            raise _refusal(f"Writing there would change or destroy {source}, which is an input")


def _finished_run(folder: Path) -> tuple[str, list[str]]:
    """The command whose results are in `folder`, and those of them that are there. Both are empty if none is."""
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return "", []
    if not (isinstance(metrics, dict) and "demur" in metrics and "command" in metrics):
        return "", []
    command = str(metrics["command"])
    files = metrics.get("files") or ("report.html", "figures", "predictions.csv", *_UNLISTED.get(command, ()))
    return command, [name for name in (*files, METRICS) if (folder / name).exists()]


def new_file(out: PathLike, inputs: Iterable[PathLike], force: bool) -> Path:
    """`out`, if one file may be written there. Write it with `files.atomic`, which never follows a link."""
    path = Path(out)
    spare_inputs([path], inputs)
    if not os.path.lexists(path):
        return path
    if path.exists() and not path.is_file():
        kind = "folder" if path.is_dir() else "device or a pipe"
        raise InputError(f"{option('out')} names a file here, and {path} is a {kind}.")
    if _is_model(path.parent) and path.suffix.lower() in (".json", ".safetensors"):
        raise _refusal(f"{path} is part of a model")
    command, results = _finished_run(path.parent)
    if path.exists() and any(path.samefile(path.parent / name) for name in results):
        raise _refusal(f"{path} is part of the results of demur {command} in that folder")
    if not force:
        raise _refusal(f"{path} exists", f"add {option('force', True)} to replace it")
    return path


def as_folder(out: PathLike) -> Path:
    """`out`, if it is a folder or can become one."""
    if os.path.lexists(out) and not Path(out).is_dir():
        kind = "file" if Path(out).exists() else "broken link"
        raise InputError(f"{option('out')} names a folder here, and {out} is a {kind}.")
    return Path(out)


def _discard(folder: Path) -> None:
    """Delete a scratch folder as far as permissions allow. A link is never followed."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


class Output:
    """Results are written to `staging`, and only take their place in `folder` when all of them are ready."""

    def __init__(self, folder: Path, names: Sequence[str], force: bool) -> None:
        self.folder, self.staging = folder, folder / ".staging"
        self._names, self._force = list(dict.fromkeys([*_ALWAYS, *names, METRICS])), force
        self._marker, self._swap = folder / ".unfinished", folder / ".swap"
        self._new, self._old, self._journal = self._swap / "new", self._swap / "old", self._swap / "journal.json"

    def spare(self, inputs: Iterable[PathLike]) -> None:
        """Refuse to go on if the results, or the undoing of a killed swap, would replace any of these."""
        results = (self.folder / name for name in (*self._names, *self._read_journal()[0]))
        spare_inputs([*results, self.staging, self._marker, self._swap], inputs)

    def differs_from_unfinished_run(self, key: str) -> bool:
        """Record what this run is of, and say whether an interrupted one here was of something else."""
        before = self._marker.read_bytes() if self._marker.exists() else b""
        write_atomic(self._marker, key.encode())
        return before not in (b"", key.encode())

    def commit(self) -> None:
        """Swap `staging` into place. `metrics.json` goes first and comes last, so it is only beside whole results."""
        staged = {entry.name for entry in self.staging.iterdir()}
        if wrong := (staged - set(self._names)) | ({METRICS} - staged):
            raise ValueError(f"What was written and the command's declared outputs differ in {sorted(wrong)}.")
        self._refuse_to_overwrite()  # Again, as a long run gives people time to save files here.
        arriving = {name: tree_digest(self.staging / name) for name in self._names if name in staged}
        for path in self.staging.rglob("*"):
            keep_to_owner(path)
            if path.is_file():
                flush(path)
        make_folder(self._swap)
        self._old.mkdir(parents=True)
        try:
            self.staging.replace(self._new)
            write_atomic(self._journal, json.dumps({"names": self._names, "arriving": arriving}).encode())
            _move(reversed(self._names), self.folder, self._old)
            _move(arriving, self._new, self.folder)
        finally:
            self._recover()
        self._marker.unlink(missing_ok=True)

    def _prepare(self) -> None:
        if self._recover():
            say(f"A run was stopped while it wrote its results to {self.folder}. The folder is as it was before that.")
        command, results = _finished_run(self.folder)
        if stale := [name for name in results if name not in self._names]:
            raise _refusal(
                f"{self.folder} holds the results of demur {command}, and its {', '.join(stale)} would be left "
                f"beside a report of something else, even with {option('force', True)}",
                "move them away",
            )
        self._refuse_to_overwrite()
        _discard(self.staging)
        for scratch in (self.staging, self._swap):
            if os.path.lexists(scratch):
                raise _refusal(f"{scratch} is in the way and can't be deleted", "delete it")
        make_folder(self.staging)

    def _refuse_to_overwrite(self) -> None:
        """Files are replaced only by force, and a folder of the user's own, such as `figures`, not even then."""
        taken, ours = _present(self._names, self.folder), _finished_run(self.folder)[1]
        for path in (self.folder / name for name in taken if name not in ours):
            if path.is_dir() and not path.is_symlink() and not _is_model(path) and any(path.iterdir()):
                raise _refusal(f"{path} is not part of demur's results, so not even {option('force')} replaces it")
        if taken and not self._force:
            raise already_holds(self.folder, taken)

    def _recover(self) -> bool:
        """Leave one whole set of results, and say whether that took undoing a swap. It can be interrupted too."""
        names, arriving = self._read_journal()
        if unfinished := bool(_present(arriving, self._new)):
            try:
                self._undo(names, arriving)
            except OSError as error:
                raise InputError(
                    f"The earlier results in {self.folder} could not be put back: {error}. Those that are missing are "
                    f"safe in {self._old}. Remove the cause, and the next run there restores them."
                ) from error
        if self._journal.is_file():
            self._journal.unlink()
        _discard(self._swap)
        return unfinished

    def _read_journal(self) -> tuple[list[str], dict[str, str]]:
        """All the names of an unfinished swap in order, and the digest of each entry that arrives."""
        if not self._journal.is_file():
            return [], {}
        try:
            journal = json.loads(self._journal.read_bytes())
            names, arriving = list(journal["names"]), dict(journal["arriving"])
            if any(Path(name).name != name or name in ("", "..") for name in (*names, *arriving)):
                raise ValueError("not a name in the folder")
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._journal} is damaged. Take any earlier results out of {self._old}, then delete {self._swap}."
            ) from None
        return names, arriving

    def _undo(self, names: list[str], arriving: dict[str, str]) -> None:
        present = _present(names, self.folder)
        arrived = [name for name in present if name in arriving and not (self._new / name).exists()]
        changed = [name for name in arrived if tree_digest(self.folder / name) != arriving[name]]
        changed += [name for name in _present(present, self._old) if name not in arrived]
        if changed:
            raise InputError(
                f"A run was stopped while it replaced the results in {self.folder}, and {', '.join(changed)} there "
                "changed afterwards. Move that elsewhere and run the command again. Earlier results that are missing "
                f"are safe in {self._old}."
            )
        _move(reversed(arrived), self.folder, self._new)
        # Stand in for arrivals that were deleted, or a second try would take the old entry for the new one.
        for name in arriving:
            if not (self._new / name).exists():
                (self._new / name).touch()
        _move(names, self._old, self.folder)


def _present(names: Iterable[str], folder: Path) -> list[str]:
    return [name for name in names if os.path.lexists(folder / name)]


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    """Move those of `names` that `source` holds, in their order."""
    for name in _present(names, source):
        (source / name).replace(target / name)


@contextmanager
def output_folder(
    out: PathLike, inputs: Iterable[PathLike], force: bool, names: Sequence[str] = ()
) -> Iterator[Output]:
    """`names` are what the command writes besides the report and its parts, the predictions and the metrics."""
    output = Output(as_folder(out), names, force)
    output.spare(inputs)
    make_folder(output.folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(output.folder / ".lock", timeout=0))
        except Timeout:
            raise _refusal(f"Another run is writing to {output.folder}", "wait for it") from None
        output._prepare()
        stack.callback(_discard, output.staging)
        yield output
