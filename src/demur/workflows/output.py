"""How a command's report, metrics and predictions are written."""

import json
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from demur.cohorts.cells import write_csv
from demur.findings.found import certificate_verdict
from demur.report.blocks import Report
from demur.report.page import write_report
from demur.schema.findings import Record
from demur.schema.model import BoxKind
from demur.version import __version__
from demur.workflows.folders import METRICS, Output
from demur.workflows.result import Result

METRICS_FORMAT = 1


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
