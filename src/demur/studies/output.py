"""What a command returns, and how its report, metrics and tables are written.

`predict` needs this module and writes no report, so `demur.report`, which is slow to import, is imported on use.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd
from PIL import Image

from demur import __version__
from demur.data.boxes import Box
from demur.data.case import View
from demur.data.checked import CheckedCohort
from demur.data.crop import Crop
from demur.data.labels import listed
from demur.data.performance import Record
from demur.errors import InputError, option
from demur.files import PathLike
from demur.io.loading import crop_to_show
from demur.io.reading import paths_among
from demur.io.tables.cells import write_csv
from demur.io.tables.table import key
from demur.model.card import ModelCard
from demur.progress import Notices, working
from demur.studies.folders import METRICS, Output, output_folder

if TYPE_CHECKING:
    from demur.report.page import Report

METRICS_FORMAT = 1


@dataclass(frozen=True)
class Result:
    """What a command did. A notebook shows its summary.

    Args:
        out: The folder or file that was written.
        summary: The lines that the command prints.
        findings: The content of `metrics.json`, where the command writes one.
    """

    out: Path
    summary: list[str]
    findings: dict[str, Any] = field(default_factory=dict, repr=False)
    _predictions: pd.DataFrame | None = field(default=None, repr=False, compare=False)

    @property
    def alarm(self) -> bool:
        """Whether `monitor` raised an alarm."""
        return bool(self.findings.get("alarm"))

    @property
    def predictions(self) -> pd.DataFrame:
        """The rows of `predictions.csv`. They stay as they were computed, whatever becomes of the file."""
        if self._predictions is None:
            raise InputError(f"There are no predictions in {self.out}.")
        table = self._predictions.reset_index(drop=True).astype({"label": "Int64"})
        return table.assign(fold=pd.to_numeric(table.fold, errors="coerce")) if "fold" in table else table

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{escape(line)}</p>" for line in self.summary if line)
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.findings.get("notices", ()))
        details = f"<details open><summary>Notes</summary><ul>{notes}</ul></details>" if notes else ""
        return f'<div class="tex2jax_ignore">{lines}{details}</div>'


@dataclass(frozen=True)
class Run:
    """A command at work: where its results go, what the user has been told, and whether its report shows pixels."""

    command: str
    output: Output
    notices: Notices
    images: bool
    whole_images: bool

    def write(self, table: pd.DataFrame, name: str, for_excel: bool = False) -> None:
        write_csv(table, self.output.staging / name, for_excel=for_excel)

    def crop_to_show(self, view: View, crop: Crop) -> Image.Image | None:
        """Every picture of a patient in a report passes here. None if the report may not show it."""
        return crop_to_show(view, crop, self.whole_images) if self.images else None

    def publish(
        self, findings: Record, report: "Report", predictions: pd.DataFrame | None = None, card: ModelCard | None = None
    ) -> Result:
        """Write the results beside whatever the command has staged, and swap them all into place.

        They are of the first certificate of `card`, if a saved model was applied.
        """
        from demur.report.page import write_report
        from demur.report.units import UnitWords
        from demur.report.verdicts import scope_verdicts

        output, scope = self.output, card.certificate.scope if card else None
        if card:
            place = 1 if card.certificate.in_force else 0
            verdicts = [
                *report.verdicts[:place],
                *scope_verdicts(card, self.command == "adapt"),
                *report.verdicts[place:],
            ]
            report = replace(report, verdicts=verdicts)
        if model := card or (report.summary and report.summary.card):
            named = [model.about, *model.provenance.trained_on, *getattr(findings, "sources", ())]
            report = UnitWords(model.certificate.scope.unit, [own.name for own in named]).report(report)
        if predictions is not None:
            self.write(predictions, "predictions.csv")
        with working("Writing the report"):
            write_report(report, self.notices, output.staging)
        header: dict[str, Any] = {"format": METRICS_FORMAT, "demur": __version__, "command": self.command}
        header["scope"] = scope and scope.model_dump()
        header["boxes"] = scope.boxes if scope and scope.boxes != "none" else None
        ending = {
            "conclusions": [verdict._asdict() for verdict in report.verdicts],
            "notices": self.notices,
            "files": sorted(path.name for path in output.staging.iterdir()),
        }
        text = json.dumps(dict(**header, **findings.model_dump(by_alias=True), **ending), indent=1, allow_nan=False)
        (output.staging / METRICS).write_text(text, "utf-8")
        summary = [verdict.text for verdict in report.verdicts] + [f"Report: {output.folder / 'report.html'}"]
        if report.summary:
            summary.append(f"Summary: {output.folder / 'summary.html'}")
        if (output.staging / "model").exists():
            summary.append(f"Model: {output.folder / 'model'}")
        output.commit()
        return Result(output.folder, summary, json.loads(text), predictions)


class _Destination(Protocol):
    @property
    def out(self) -> PathLike: ...
    @property
    def force(self) -> bool: ...


@contextmanager
def started(command: str, options: _Destination, inputs: Sequence[object], *written: str) -> Iterator[Run]:
    """Hold the output folder, if no result would replace an input. `written` are the files of this command alone."""
    with (
        output_folder(options.out, paths_among(inputs), options.force, written) as output,
        working(f"Running {command}"),
    ):
        images, whole, cropped = (getattr(options, name, False) for name in ("images", "whole_images", "cropped"))
        yield Run(command, output, Notices(), images, whole or cropped)


def kept_columns(extra: pd.DataFrame, keep: Sequence[str]) -> list[str]:
    """The headers that `keep` names, or all of them for `all`."""
    if "all" in keep and "all" not in extra:
        return list(extra)
    if unknown := [name for name in keep if key(name) not in map(key, extra)]:
        others = listed(list(extra)) or "none"
        raise InputError(f"{option('keep', unknown[0])}: no such column. The cohort's other columns are: {others}.")
    return [header for header in extra if key(header) in map(key, keep)]


def with_columns(table: pd.DataFrame, extra: pd.DataFrame) -> pd.DataFrame:
    """The cohort's columns go last. One that has the name of one of ours gets `cohort_` in front."""
    taken = {*map(key, table), "fold"}
    named = extra.rename(
        columns=lambda name: (
            f"cohort_{name}" if key(name) in taken or key(name).startswith(("member", "probability")) else name
        )
    )
    return pd.concat([table, named.set_axis(table.index)], axis=1)


def with_cohort_columns(table: pd.DataFrame, checked: CheckedCohort, kept: Sequence[str]) -> pd.DataFrame:
    """`table` is in the order of the input. It gains the site, where there are sites."""
    cohort = checked.cohort.take(checked.input_order)
    if not cohort.sites:
        return with_columns(table, cohort.extra[list(kept)])
    other = [name for name in kept if not (key(name) == "site" and cohort.extra[name].equals(cohort.cases.site))]
    return with_columns(table.assign(site=cohort.cases.site.to_numpy()), cohort.extra[other])


def relative_path(folder: Path, path: Path) -> str:
    """`path` as a manifest in `folder` would name it."""
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def view_cells(view: View, folder: Path) -> dict[str, str]:
    """The cells that say what a row of a manifest in `folder` shows."""
    edges = zip(Box._fields, view.box or [None] * 4, strict=True)
    numbers = {"frame": view.frame, "mpp": view.mpp, **dict(edges)}
    cells = {name: "" if value is None else f"{value:.10g}" for name, value in numbers.items()}
    return {"image": relative_path(folder, view.path), **cells}
