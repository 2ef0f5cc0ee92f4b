"""Ten times the images: `audit`, `train` and `predict` on 4,000 and on 40,000, each with a cold cache.

    python benchmarks/scaling.py [audit] [train] [predict]

The images are synthetic: distinct, altered cuts of TN5000's, at half its resolution. It needs 12 GB of disk.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, demur, finish
from PIL import Image

from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices

SMALL, COPIES = 4000, 10


def write_cohorts(folder: Path) -> list[Path]:
    cohort, rng, rows = read_cohort([DATA / "tn5000"], ReadOptions(), Notices()), np.random.default_rng(0), []
    for case, (view,) in zip(cohort.cases.itertuples(), cohort.views, strict=True):
        with Image.open(view.path) as image:
            pixels = np.asarray(image.convert("L").reduce(2))
        for copy in range(COPIES):
            down, across, name = copy % 3 * 12, copy // 3 * 12, f"{case.id}-{copy}.jpg"
            Image.fromarray(np.pad(pixels, ((down, 0), (across, 0)), constant_values=rng.integers(40))).save(
                folder / name
            )
            box = np.array(view.box) / 2 + [across, down, across, down]
            rows.append((copy, name, case.label, *box.astype(int)))
    table = pd.DataFrame(rows, columns=["copy", "image", "label", "xmin", "ymin", "xmax", "ymax"])
    for name, part in (("small", table[table["copy"] == 0]), ("large", table)):
        part.drop(columns="copy").to_csv(folder / f"{name}.csv", index=False)
    return [folder / "small.csv", folder / "large.csv"]


def main(commands: list[str], folder: Path) -> None:
    cohorts = write_cohorts(folder)
    light = ["--recipe", "thyroid", "--set", "folds=2", "--set", "members=1"]
    options = {
        "audit": lambda cohort: [cohort, "--out", folder / f"audit-{cohort.stem}"],
        "train": lambda cohort: [
            cohort,
            *light,
            "--cache",
            folder / f"cache-{cohort.stem}",
            "--out",
            folder / cohort.stem,
        ],
        "predict": lambda cohort: [
            folder / "tiny" / "model",
            cohort,
            "--out",
            folder / f"{cohort.stem}-predictions.csv",
        ],
    }
    if "predict" in commands:  # Its memory is what matters here, so a tiny random network will do.
        tiny = ["--set", "backbone=resnet10t", "--set", "weights=random", "--set", "crop.size=32"]
        demur("train", cohorts[0], *light, *tiny, "--cache", folder / "cache-tiny", "--out", folder / "tiny")
    for command in (command for command in options if command in commands):
        small, large = (demur(command, *options[command](cohort)) for cohort in cohorts)
        check(f"{command}, {SMALL} images, s", small.seconds)
        check(f"  {SMALL * COPIES} images, s", large.seconds)
        check("  ratio", large.seconds / small.seconds, at_most=12)
        check("  private memory on the smaller, GiB", small.peak_gib)
        check("  on the larger, GiB", large.peak_gib, at_most=4)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:] or ["audit", "train", "predict"], Path(temporary))
