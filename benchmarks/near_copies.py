"""`audit` on real data: LC25000's copies against its source tiles, and TN5000's known faults.

python benchmarks/near_copies.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, demur, finish


def lung_copies(out: Path) -> None:
    """Precision and recall over pairs of tiles. `audit` sees the class folders, and not the `group` column."""
    demur("audit", DATA / "lc25000", "--out", out)
    truth = pd.concat(map(pd.read_csv, (DATA / "lc25000").glob("*.csv")))
    truth = truth.set_index(truth.image.map(lambda image: Path(image).stem)).group
    found = pd.read_csv(out / "manifest.csv").set_index("id").group[truth.index]
    siblings, grouped = (np.triu(np.equal.outer(*[pd.factorize(groups)[0]] * 2), 1) for groups in (truth, found))
    check("Precision", np.sum(siblings & grouped) / grouped.sum(), at_least=0.95)
    check("Recall", np.sum(siblings & grouped) / siblings.sum(), at_least=0.6)


def thyroid_faults(out: Path) -> None:
    check("TN5000, s", demur("audit", DATA / "tn5000", "--out", out).seconds, at_most=180)
    found, listed = json.loads((out / "metrics.json").read_text()), pd.read_csv(out / "findings.csv", dtype=str)
    check("  identical groups", found["identical_groups"], at_least=71, at_most=71)
    check("  faulty annotations found", len({"002589", "003813"} & set(listed.id)), at_least=2)
    box = next(probe for probe in found["shortcuts"] if probe["probe"].startswith("box"))
    check("  AUROC of the box alone", box["auroc"]["value"], at_least=0.7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        lung_copies(Path(temporary) / "lung")
        thyroid_faults(Path(temporary) / "thyroid")
    finish()
