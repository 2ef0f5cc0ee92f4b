"""`predict` on a generated slide of 40,000 x 40,000 pixels.

python benchmarks/large_slide.py MODEL
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from harness import DATA, check, demur, finish
from PIL import Image

SIDE, TILE, MPP = 40_000, 256, 0.25


def write_slide(path: Path) -> None:
    """A synthetic disc of one repeated tile on glass, at 40x, with a pyramid."""
    with Image.open(next((DATA / "lc25000" / "lung_aca").iterdir())) as image:
        pictures = [Image.new("RGB", (TILE, TILE), "white"), image.resize((TILE, TILE))]
    encoded = [io.BytesIO(), io.BytesIO()]
    for picture, buffer in zip(pictures, encoded, strict=True):
        picture.save(buffer, "JPEG")
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level, side in enumerate(SIDE // 4**step for step in range(4)):
            centres = (np.arange(0, side, TILE) + TILE / 2) / side - 0.5
            tiles = (encoded[int(np.hypot(x, y) < 0.45)].getvalue() for y in centres for x in centres)
            tiff.write(
                tiles,
                shape=(side, side, 3),
                dtype="uint8",
                tile=(TILE, TILE),
                compression="jpeg",
                photometric="ycbcr",
                subfiletype=int(level > 0),
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_slide(folder / "slide.tiff")
        run = demur("predict", sys.argv[1], folder / "slide.tiff", "--mpp", MPP, "--out", folder / "slide.csv")
        check("Heat maps written", len(list(folder.glob("slide_heatmaps/*.png"))), at_least=1)
    check("Time, s", run.seconds)
    check("Private memory, GiB", run.peak_gib, at_most=2)
    finish()
