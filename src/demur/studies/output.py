"""How a command's report, metrics and predictions are written."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from demur.data.performance import Record
from demur.errors import InputError
from demur.io.tables.cells import tidy, write_csv
from demur.model.card import BoxKind
from demur.report.blocks import Report
from demur.report.page import write_report
from demur.report.verdicts import certificate_verdict
from demur.studies.folders import METRICS, Output
from demur.version import __version__

METRICS_FORMAT = 1

_NUMBER_COLUMNS = re.compile(
    r"[xy]m(in|ax)|box_confidence|box_frame|iou|"
    r"label|mutual_information|variance|entropy|unfamiliarity|member_\d+|(frozen_|recalibrated_)?probability(_.*)?",
    re.S,
)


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

    @property
    def alarm(self) -> bool:
        """Whether `monitor` raised an alarm."""
        return bool(self.findings.get("alarm"))

    @property
    def predictions(self) -> pd.DataFrame:
        """The `predictions.csv` that was written."""
        path = self.out / "predictions.csv" if self.out.is_dir() else self.out
        if not path.is_file() or path.suffix == ".onnx":
            raise InputError(f"There are no predictions in {self.out}.")
        table = pd.read_csv(path, dtype=object, keep_default_na=False)
        for name in table:
            if name == "fold":
                table[name] = pd.to_numeric(table[name], errors="coerce")
            elif _NUMBER_COLUMNS.fullmatch(name):
                table[name] = [float(cell or "nan") for cell in table[name]]
            else:
                table[name] = table[name].map(tidy)
        return table.astype({"label": "Int64"})

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{escape(line)}</p>" for line in self.summary if line)
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.findings.get("notices", ()))
        details = f"<details open><summary>Notes</summary><ul>{notes}</ul></details>" if notes else ""
        return f'<div class="tex2jax_ignore">{lines}{details}</div>'


def publish(
    output: Output,
    command: str,
    findings: Record,
    report: Report,
    notices: Sequence[str],
    predictions: pd.DataFrame | None,
    images: bool,
    boxes: BoxKind | None = None,
) -> Result:
    """Write the results beside whatever the command has staged, and swap them all into place.

    `boxes` says which certificate they are of, where the model has two.
    """
    if boxes:
        # "Decides nothing" is true of one certificate only, so it must not stand first.
        place = 0 if report.verdicts[0].status == "closed" else 1
        verdicts = [*report.verdicts[:place], certificate_verdict(boxes, command), *report.verdicts[place:]]
        report = replace(report, verdicts=verdicts)
    if predictions is not None:
        write_csv(predictions, output.staging / "predictions.csv")
    write_report(report, notices, output.staging, images)
    header = {"format": METRICS_FORMAT, "demur": __version__, "command": command, "boxes": boxes}
    ending = {
        "conclusions": [verdict._asdict() for verdict in report.verdicts],
        "notices": notices,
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
    return Result(output.folder, summary, json.loads(text))
