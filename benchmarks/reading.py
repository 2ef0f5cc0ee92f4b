"""Damaged JPEGs are found, intact ones are not accused, and looking costs little.

python benchmarks/reading.py
"""

import io
from pathlib import Path

import numpy as np
from harness import DATA, check, finish, in_turns
from PIL import Image

from demur.data.crop import Crop
from demur.errors import InputError
from demur.io.formats import PICTURE_SUFFIXES
from demur.io.images.decoding import decode
from demur.io.loading import load_view
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices

BLOCK = 512
RELEASE_OVER_PILLOW = 2.0
"""The same ratio for the release, which did not look for damage."""


def decoded(data: bytes) -> Image.Image | None:
    try:
        return decode(io.BytesIO(data), "picture").image
    except InputError:
        return None


def with_a_block_zeroed(data: bytes, rng: np.random.Generator) -> bytes:
    scan = data.rindex(b"\xff\xda") + 2
    start = rng.integers(scan + int.from_bytes(data[scan : scan + 2]), len(data) - BLOCK - 2)
    return data[:start] + bytes(BLOCK) + data[start + BLOCK :]


def damage(thyroid: list[Path]) -> None:
    rng = np.random.default_rng(0)
    damaged = [with_a_block_zeroed(thyroid[own].read_bytes(), rng) for own in rng.choice(len(thyroid), 200, False)]
    check("Share of 200 damaged JPEGs found", np.mean([decoded(data) is None for data in damaged]), at_least=0.95)


def intact() -> None:
    paths = [path for path in DATA.rglob("*") if path.suffix in PICTURE_SUFFIXES and path.parent.name != "slides"]
    refused = changed = 0
    for path in paths:
        with Image.open(path) as plain:
            picture = decoded(path.read_bytes())
            refused += picture is None
            changed += picture is not None and picture.tobytes() != plain.convert("RGB").tobytes()
    check(f"Of {len(paths):,} intact images, called damaged", refused, at_most=0)
    check("  with other pixels than Pillow's", changed, at_most=0)


def speed(thyroid: list[Path]) -> None:
    def with_demur() -> None:
        for views in read_cohort([DATA / "tn5000"], ReadOptions(), Notices()).views:
            for view in views:
                load_view(view, [Crop()])

    def with_pillow() -> None:
        for path in thyroid:
            with Image.open(path) as image:
                image.convert("RGB")

    ours, plain = in_turns([with_demur, with_pillow], 2).min(axis=1)
    check("Reading TN5000, s", ours)
    check("  over decoding it with Pillow", ours / plain, at_most=1.15 * RELEASE_OVER_PILLOW)


if __name__ == "__main__":
    images = sorted((DATA / "tn5000").rglob("*.jpg"))
    damage(images)
    intact()
    speed(images)
    finish()
