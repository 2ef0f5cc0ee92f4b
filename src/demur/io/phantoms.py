"""Synthetic ultrasound-like phantoms for the demo and the tests. They show no real anatomy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from demur.data.boxes import Box
from demur.io.tables.cells import write_csv

_WIDTH, _HEIGHT = 224, 176
_SEPARATION = 3.0
"""How far apart the classes' hidden severities are, in SDs. They overlap, so some cases stay unclear."""
_EXAMS = (1, 1), (1, 1), (2, 0), (2, 1)
"""How many frames of an exam show its nodule, and how many do not."""


@dataclass(frozen=True)
class Scanner:
    name: str
    prevalence: float
    grain: float
    darkening: float
    """Makes every nodule look this much more severe than it is."""


FIRST_SCANNER = Scanner("first", prevalence=0.45, grain=1.0, darkening=0.0)
SECOND_SCANNER = Scanner("second", prevalence=0.35, grain=1.15, darkening=1.5)


def _severity(rng: np.random.Generator, malignant: bool, scanner: Scanner) -> float:
    return rng.normal((malignant - 0.5) * _SEPARATION + scanner.darkening)


def _tissue(rng: np.random.Generator) -> NDArray[np.float64]:
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    return np.asarray(1 + 0.15 * np.sin(y / rng.uniform(9, 20) + x / rng.uniform(40, 200) + rng.uniform(0, 7)))


def _scanned(rng: np.random.Generator, echo: NDArray[np.float64], scanner: Scanner) -> Image.Image:
    blur = scanner.grain * rng.uniform(0.9, 1.1) * np.array([0.7, 1.4])
    speckle = np.hypot(*(gaussian_filter(rng.normal(size=echo.shape), blur) for _ in range(2)))
    shown = 135 * (echo * speckle / speckle.mean()) ** 0.55 * np.exp(-np.arange(_HEIGHT)[:, None] / 900)
    return Image.fromarray(shown.clip(0, 255).astype(np.uint8))


def phantom(rng: np.random.Generator, malignant: bool, scanner: Scanner) -> tuple[Image.Image, Box]:
    """Speckle with one nodule."""
    return _nodule(rng, _severity(rng, malignant, scanner), scanner)


def _nodule(rng: np.random.Generator, severity: float, scanner: Scanner) -> tuple[Image.Image, Box]:
    """Severe ones are darker, taller and more ragged, with bright specks."""
    look = 1 / (1 + np.exp(-0.6 * severity))
    x0, y0, radius = rng.uniform(80, 144), rng.uniform(72, 104), rng.uniform(24, 38)
    stretch = np.exp(0.45 * (look - 0.65) + rng.normal(0, 0.06))
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    dx, dy = (x - x0) * stretch / radius, (y - y0) / stretch / radius
    angle = np.arctan2(dy, dx)
    ripple = sum(np.cos(lobes * angle + rng.uniform(0, 7)) for lobes in (3, 5, 8))
    inside = np.hypot(dx, dy) < 1 + 0.075 * look * ripple
    echo = gaussian_filter(np.where(inside, 0.85 - 0.75 * look, _tissue(rng)), 1.2)
    rows, columns = np.nonzero(inside)
    for speck in rng.integers(len(rows), size=rng.poisson(7 * look**2)):
        echo[rows[speck] - 1 : rows[speck] + 1, columns[speck] - 1 : columns[speck] + 2] = 2.5
    box = Box(int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)
    return _scanned(rng, echo, scanner), box


def write_phantoms(folder: Path, count: int, scanner: Scanner = FIRST_SCANNER, seed: int = 0) -> Path:
    """Write `count` phantoms and their manifest, and return the manifest's path."""
    rng, rows = np.random.default_rng(seed), []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        malignant = bool(rng.random() < scanner.prevalence)
        image, box = phantom(rng, malignant, scanner)
        name = f"synthetic-{scanner.name}-{number:04d}"
        image.save(folder / "images" / f"{name}.png", compress_level=1)
        label = "malignant" if malignant else "benign"
        rows.append({"image": f"images/{name}.png", "label": label, "patient": name, **box._asdict()})
    write_csv(pd.DataFrame(rows), folder / "cohort.csv")
    return folder / "cohort.csv"


def write_empty_frames(folder: Path, count: int, scanner: Scanner = FIRST_SCANNER, seed: int = 0) -> Path:
    """Write `count` frames of tissue with no nodule, and return their folder."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        _scanned(rng, _tissue(rng), scanner).save(folder / f"synthetic-empty-{number:04d}.png", compress_level=1)
    return folder


def write_exams(folder: Path, patients: int, scanner: Scanner = FIRST_SCANNER, seed: int = 0) -> Path:
    """Write an exam for each patient, and return the manifest's path.

    An exam has one or two boxed views of a nodule, and often a frame without it. Every row has the patient's label.
    """
    rng, rows = np.random.default_rng(seed), []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(patients):
        malignant, name = bool(rng.random() < scanner.prevalence), f"synthetic-{scanner.name}-{seed}-{number:04d}"
        severity = _severity(rng, malignant, scanner)
        views, empty = _EXAMS[rng.integers(len(_EXAMS))]
        frames: list[tuple[Image.Image, Box | None]] = [_nodule(rng, severity, scanner) for _ in range(views)]
        frames += [(_scanned(rng, _tissue(rng), scanner), None) for _ in range(empty)]
        for place, (image, box) in enumerate(frames, 1):
            file, label = f"images/{name}-{place}.png", "malignant" if malignant else "benign"
            image.save(folder / file, compress_level=1)
            rows.append({"image": file, "label": label, "patient": name, **(box._asdict() if box else {})})
    write_csv(pd.DataFrame(rows).astype(dict.fromkeys(Box._fields, "Int64")), folder / "cohort.csv")
    return folder / "cohort.csv"
