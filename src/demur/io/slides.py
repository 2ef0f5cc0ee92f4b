"""Whole slides, through OpenSlide: find the tissue, and read it a tile at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

from demur.data.boxes import Size
from demur.data.case import Tile, View
from demur.data.crop import Tiling
from demur.errors import DemurError, InputError, option
from demur.io.dicom.header import dicom_header, reading_elements
from demur.io.images import tiff
from demur.io.images.decoding import flatten, holds_slide

if TYPE_CHECKING:
    from openslide import OpenSlide

_PLAUSIBLE_MPP = (0.05, 20.0)
_CELL = 8
"""Tissue is judged on this many pixels along each side of a tile."""
_BLOCK_PIXELS = 2048
_MIN_CHROMA = 15
_LEAST_DETAIL = 2.5
"""The mean size of the Laplacian over a tile's tissue. Sharp H&E tiles have 5 or more."""
_MOST_INK = 0.2
TILE_FAULTS = ("blurred", "pen_marked")


class SlideSetupError(DemurError):
    """Something that the user must supply before any slide can be read. It is no fault of one case."""


def is_slide(path: Path) -> bool:
    """Whether a file is a slide, by its suffix or its content. False if it can't be opened: decoding reports that."""
    try:
        with path.open("rb") as file:
            return holds_slide(file, path.name)
    except OSError:
        return False


def _check_dicom_level(path: Path, slide: "OpenSlide") -> None:
    """OpenSlide opens the whole slide from any of its files, so all but the finest level would repeat it."""
    header = dicom_header(path)
    with reading_elements(path.name):
        width, kinds = header.get("TotalPixelMatrixColumns"), header.get("ImageType") or ()
    if width != slide.dimensions[0] or "VOLUME" not in kinds:
        raise InputError(
            f"{path.name} is a smaller level, the label or the overview of a DICOM whole slide. The slide is "
            "read from the file of its finest level, which is the largest in its folder."
        )


@lru_cache(maxsize=2)
def _handle(path: Path, modified: int) -> "OpenSlide":
    from openslide import OpenSlide

    with path.open("rb") as file:
        tiff.refuse_channels(file, path.name)
    slide = OpenSlide(path)
    if slide.properties.get("openslide.vendor") == "dicom":
        _check_dicom_level(path, slide)
    return slide


@contextmanager
def _opened(path: Path) -> Iterator["OpenSlide"]:
    try:
        from openslide import OpenSlideError
    except ImportError:
        raise SlideSetupError(f'{path.name} is a whole slide. Install the extra: pip install ".[slides]"') from None
    try:
        yield _handle(path, path.stat().st_mtime_ns)
    except OpenSlideError as error:
        raise InputError(
            f"{path.name} is a whole slide that OpenSlide can't read: {error}. If it is not damaged, convert it "
            "to a tiled pyramid: vips tiffsave FILE out.tif --tile --pyramid"
        ) from None


def slide_size(path: Path) -> Size:
    """Width and height at the finest level."""
    with _opened(path) as slide:
        return slide.dimensions


def _read(slide: "OpenSlide", x: int, y: int, span: tuple[int, int], size: tuple[int, int]) -> Image.Image:
    """An area of the finest level, at `size`, from the coarsest level that has enough detail."""
    level = slide.get_best_level_for_downsample(1.02 * span[0] / size[0])
    width, height = (max(1, round(side / slide.level_downsamples[level])) for side in span)
    area = flatten(slide.read_region((x, y), level, (width, height)), "white")
    return area.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def read_tile(path: Path, tile: Tile) -> Image.Image:
    with _opened(path) as slide:
        return _read(slide, tile.x, tile.y, (tile.side, tile.side), (tile.pixels, tile.pixels))


def tile_fault(tile: Image.Image) -> str:
    """One of `TILE_FAULTS`, or nothing. Ink is dark green, blue or black. H&E is none of those, and glass is pale."""
    pixels = np.asarray(tile.convert("RGB"), np.float32)
    red, green, blue = np.moveaxis(pixels, 2, 0)
    coloured = (green - red > 25) | ((blue - red > 80) & (green >= red))
    ink = (coloured & (red < 120)) | (pixels.max(axis=2) < 45)
    if ink.mean() > _MOST_INK:
        return "pen_marked"
    detail = np.abs(scipy.ndimage.laplace(pixels.mean(axis=2)))[np.ptp(pixels, axis=2) >= _MIN_CHROMA]
    return "blurred" if detail.sum() <= _LEAST_DETAIL * len(detail) else ""


def tile_side(view: View, tiling: Tiling) -> int:
    """A tile's side in pixels of the finest level."""
    with _opened(view.path) as slide:
        in_ome = tiff.ome_microns_per_pixel(slide.properties.get("openslide.comment", ""))
        stated = view.mpp or in_ome or float(slide.properties.get("openslide.mpp-x") or 0)
    if not _PLAUSIBLE_MPP[0] <= stated <= _PLAUSIBLE_MPP[1]:
        found = f"{stated:.4g} microns per pixel, which is not plausible" if stated else "no resolution"
        raise SlideSetupError(
            f"The slide {view.path.name} has {found}. Give its microns per pixel with {option('mpp')} (about "
            "0.5 at 20x and 0.25 at 40x), or in a manifest column called mpp."
        )
    return max(1, round(tiling.tile * tiling.mpp / stated))


def _blocks(path: Path, side: int, cell: int) -> Iterator[tuple[int, int, Image.Image]]:
    """The slide at `cell` pixels a tile, in bounded blocks, each with its first column and row of tiles."""
    with _opened(path) as slide:
        rows, columns = grid_shape(path, side)
        downsample = slide.level_downsamples[slide.get_best_level_for_downsample(1.02 * side / cell)]
        step = max(1, int(_BLOCK_PIXELS * downsample / side))
        for row in range(0, rows, step):
            for column in range(0, columns, step):
                across, down = min(step, columns - column), min(step, rows - row)
                span, size = (across * side, down * side), (across * cell, down * cell)
                yield column, row, _read(slide, column * side, row * side, span, size)


def grid_shape(path: Path, side: int) -> tuple[int, int]:
    """Rows and columns of tiles."""
    with _opened(path) as slide:
        return math.ceil(slide.dimensions[1] / side), math.ceil(slide.dimensions[0] / side)


def _tissue_share(path: Path, side: int) -> NDArray[np.float32]:
    """Stained tissue has colour; glass, shadows and empty regions are grey."""
    share = np.zeros(grid_shape(path, side), dtype=np.float32)
    for column, row, block in _blocks(path, side, _CELL):
        stained = np.ptp(np.asarray(block), axis=2) >= _MIN_CHROMA
        down, across = block.height // _CELL, block.width // _CELL
        cells = stained.reshape(down, _CELL, across, _CELL)
        share[row : row + down, column : column + across] = cells.mean(axis=(1, 3))
    return share


def tile_views(view: View, tiling: Tiling) -> Iterator[View]:
    """The tissue tiles of a slide, or of its box. Past `max_tiles`, an evenly spread sample."""
    side = tile_side(view, tiling)
    corners = np.argwhere(_tissue_share(view.path, side) >= tiling.min_tissue)[:, ::-1] * side
    if view.box:
        centres = corners + side / 2
        corners = corners[((centres >= view.box[:2]) & (centres < view.box[2:])).all(axis=1)]
    if 0 < tiling.max_tiles < len(corners):
        corners = corners[np.linspace(0, len(corners) - 1, tiling.max_tiles).round().astype(int)]
    for x, y in corners:
        yield replace(view, box=None, tile=Tile(int(x), int(y), side, tiling.tile))


def thumbnail(path: Path, longest: int) -> Image.Image:
    """The whole slide, at about `longest` pixels along its longer side."""
    size = slide_size(path)
    side = math.ceil(max(size) * _CELL / longest)
    width, height = (math.ceil(own * _CELL / side) for own in size)
    canvas = Image.new("RGB", (width, height), "white")
    for column, row, block in _blocks(path, side, _CELL):
        canvas.paste(block, (column * _CELL, row * _CELL))
    return canvas


def expand(view: View, tiling: Tiling) -> Sequence[View | tuple[str, str]]:
    """A view itself, or a slide's tiles. A slide that gives none has its problem and detail instead."""
    if view.fault or not view.on_disk or not is_slide(view.path):
        return [view]
    try:
        return list(tile_views(view, tiling)) or [("blank", f"The slide {view.path.name} has no tissue.")]
    except InputError as error:
        return [("unreadable", str(error))]
