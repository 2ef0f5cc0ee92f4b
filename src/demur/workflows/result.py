"""What a command returns."""

import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from demur.cohorts.cells import tidy
from demur.errors import InputError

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
