"""The default TN5000 study against one plain ConvNeXt-Tiny epoch.

    python benchmarks/study.py OUT [--set KEY=VALUE ...]

It leaves the study in OUT/run, which other benchmarks take as their input.
"""

import json
import sys
from pathlib import Path

from harness import DATA, check, cold_and_cached, convnext_epoch_seconds, finish


def main(out: Path, options: list[str]) -> None:
    cold = cold_and_cached(out / "run", DATA / "tn5000", "--recipe", "thyroid", "--force", *options)
    found = json.loads((out / "run" / "metrics.json").read_text())
    epoch, rates = convnext_epoch_seconds(found["cases"]), found["triage"]["by_case"]
    check("ConvNeXt-Tiny epoch, s", epoch)
    check("Study / epoch", cold.seconds / epoch, at_most=0.15)
    check("AUROC", found["metrics"]["auroc"]["value"], at_least=0.945 - 0.003)
    check("ECE", found["metrics"]["ece"]["value"], at_most=0.02)
    check("Brier score", found["metrics"]["brier"]["value"], at_most=0.081)
    for name, least in (("decided", 0.68), ("sensitivity", 0.99), ("ppv", 0.95)):
        check(name, rates[name]["value"], at_least=least)
    finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
