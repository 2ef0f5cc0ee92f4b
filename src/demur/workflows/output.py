"""Output folders and files: locked while in use, filled all at once, and never on top of an input."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from demur.cohorts.cells import tidy, write_csv
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Finding, plain
from demur.report.blocks import Report
from demur.report.page import write_report
from demur.version import __version__

METRICS_FORMAT = 1
_METRICS = "metrics.json"
_ALWAYS = ("report.html", "figures", "predictions.csv")
_TEXT_COLUMNS = ("id", "image", "patient", "predicted_class", "class", "tier", "reason", "frozen_tier")


@dataclass(frozen=True)
class Result:
    """What a command did. `findings` is the content of `metrics.json`, where the command writes one."""

    out: Path
    summary: list[str]
    findings: Finding = field(default_factory=dict, repr=False)

    @property
    def alarm(self) -> bool:
        """Whether `monitor` raised an alarm."""
        return bool(self.findings.get("alarm"))

    @property
    def predictions(self) -> pd.DataFrame:
        """The `predictions.csv` that was written."""
        path = self.out / "predictions.csv" if self.out.is_dir() else self.out
        table = pd.read_csv(path, dtype=object, keep_default_na=False)
        for name in table:
            if name in _TEXT_COLUMNS:
                table[name] = table[name].map(tidy)
            elif name == "fold":
                table[name] = pd.to_numeric(table[name], errors="coerce")
            else:
                table[name] = [float(cell or "nan") for cell in table[name]]
        return table.astype({"label": "Int64"})


def spare_inputs(targets: Iterable[Path], inputs: Iterable[PathLike]) -> None:
    """Refuse to replace an input, a folder that holds one, or anything in a model that is being read."""
    targets = [target.resolve() for target in targets]
    existing = {target for target in targets if target.exists()}
    for source in map(Path, inputs):
        try:
            real = source.resolve(strict=True)
        except (OSError, ValueError):
            continue  # What is not there can't be destroyed.
        in_model = (real / "model.json").is_file() and any(target.is_relative_to(real) for target in targets)
        if in_model or (existing and existing & {real, *real.parents}):
            raise InputError(
                f"Writing there would change or destroy {source}, which is an input. Choose another --out."
            )


def new_file(out: PathLike, inputs: Iterable[PathLike], force: bool) -> Path:
    path = Path(out)
    spare_inputs([path], inputs)
    if path.is_dir():
        raise InputError(f"--out names a file here, and {path} is a folder.")
    if path.exists() and not force:
        raise InputError(f"{path} exists. Choose another --out, or add --force to replace it.")
    return path


class Output:
    """Results are written to `staging`, and only take their place when all of them are ready."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder, self.staging = folder, folder / ".staging"
        self._names = [*_ALWAYS, *names, _METRICS]
        self._marker = folder / ".unfinished"

    def spare(self, inputs: Iterable[PathLike]) -> None:
        spare_inputs([self.staging, *(self.folder / name for name in self._names)], inputs)

    def refuse_to_overwrite(self) -> None:
        ours = self._marker.exists() and not (self.folder / _METRICS).exists()
        if not ours and (taken := [name for name in self._names if (self.folder / name).exists()]):
            raise InputError(
                f"{self.folder} already holds {', '.join(taken)}. Choose another --out, or add --force to replace them."
            )

    def differs_from_unfinished_run(self, key: str) -> bool:
        """Record what this run is of, and say whether an interrupted one here was of something else."""
        before = self._marker.read_text() if self._marker.exists() else ""
        self._marker.write_text(key)
        return before not in ("", key)

    def publish(
        self, findings: Finding, report: Report, predictions: pd.DataFrame | None, images: bool = True
    ) -> Result:
        """`metrics.json` goes first and comes back last, so it is only ever there beside whole results."""
        if predictions is not None:
            write_csv(predictions, self.staging / "predictions.csv")
        write_report(report, self.staging, images)
        (self.staging / _METRICS).write_text(json.dumps(findings, indent=1, allow_nan=False), "utf-8")
        self._marker.touch()
        (self.staging / "replaced").mkdir()
        for name in reversed(self._names):
            if (self.folder / name).exists():
                (self.folder / name).replace(self.staging / "replaced" / name)
        for name in self._names:
            if (self.staging / name).exists():
                (self.staging / name).replace(self.folder / name)
        self._marker.unlink()
        summary = [verdict.text for verdict in report.verdicts] + [f"Report: {self.folder / 'report.html'}"]
        return Result(self.folder, summary + [f"Model: {self.folder / 'model'}"] * ("model" in self._names), findings)


def document(command: str, findings: Finding, notices: Sequence[str]) -> Finding:
    """Findings as `metrics.json` holds them."""
    whole: Finding = plain(
        {"format": METRICS_FORMAT, "demur": __version__, "command": command} | findings | {"notices": notices}
    )
    return whole


@contextmanager
def output_folder(
    out: PathLike, inputs: Iterable[PathLike], force: bool, names: Sequence[str] = ()
) -> Iterator[Output]:
    """`names` are what the command writes besides the report, the figures, the predictions and the metrics."""
    output = Output(Path(out), names)
    if output.folder.is_file():
        raise InputError(f"--out names a folder here, and {out} is a file.")
    output.spare(inputs)
    output.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output.folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from None
    try:
        if not force:
            output.refuse_to_overwrite()
        shutil.rmtree(output.staging, ignore_errors=True)
        output.staging.mkdir()
        yield output
    finally:
        shutil.rmtree(output.staging, ignore_errors=True)
        lock.release()
