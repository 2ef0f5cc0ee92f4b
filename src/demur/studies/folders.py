"""Output folders and files: locked while in use, filled all at once, and never on top of an input."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from demur.errors import InputError
from demur.files import PathLike, write_atomic
from demur.progress import say
from demur.studies.sparing import is_model, spare_inputs
from demur.studies.swap import Swap, discard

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
