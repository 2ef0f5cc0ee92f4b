"""Boxes on a picture: the square of pixels that a trunk sees, and outlines for a person to see."""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageOps, ImageStat

from demur.data.boxes import Box
from demur.data.crop import Crop, LooseCrop, VariedFrame
from demur.io.images.pixels import Pixels
from demur.io.images.varying import varied

_AUTOCONTRAST_PERCENT = 1
BLANK_SD = 2.5
_LOOSE_BOXES = (((1.15, 1.5), 0.05), ((0.75, 1.3), 0.2))
"""A range of scales, and the most jitter in shape and place. Draws take them in turn.

The first is a reader's box, which is too wide more often than too tight. The second errs as much as found boxes do.
"""

_FOUND, _GIVEN = "#ff8c1a", "#56b4e9"
_DASHES = 9


def region(box: Box, crop: Crop, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The box with its margin, clipped to the image and rounded to whole pixels."""
    width, height = (max(box.width, box.height),) * 2 if crop.square else (box.width, box.height)
    x, y, reach = (box.xmin + box.xmax) / 2, (box.ymin + box.ymax) / 2, 0.5 + crop.margin
    grown = Box(x - reach * width, y - reach * height, x + reach * width, y + reach * height)
    left, top, right, bottom = (math.floor(edge + 0.5) for edge in grown.within(Box(0, 0, *size)))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _jittered(box: Box, draw: int) -> Box:
    """The box as another reader might draw it. The same box and draw always give the same result."""
    rng = np.random.default_rng([zlib.crc32(np.array(box, dtype=float).tobytes()), draw])
    scales, jitter = _LOOSE_BOXES[draw % len(_LOOSE_BOXES)]
    scale = np.exp(rng.uniform(*np.log(scales)))
    sides, middle = np.array([box.width, box.height]), np.reshape(box, (2, 2)).mean(axis=0)
    shape, shift = rng.uniform(-jitter, jitter, (2, 2))
    middle, half = middle + shift * sides, scale * (1 + shape) * sides / 2
    return Box(*(middle - half).tolist(), *(middle + half).tolist())


def cut(image: Image.Image, box: Box, crop: Crop) -> Pixels:
    """`(size, size, channels)`, with one channel if the crop is grey and three otherwise."""
    if isinstance(crop, VariedFrame):
        return np.asarray(varied(image, box, crop)).reshape(crop.shape)
    part = image.crop(region(_jittered(box, crop.draw) if isinstance(crop, LooseCrop) else box, crop, image.size))
    if crop.grayscale:
        part = part.convert("L")
    if crop.autocontrast:
        part = ImageOps.autocontrast(part, _AUTOCONTRAST_PERCENT)
    if crop.resize == "stretch":
        return np.asarray(part.resize((crop.size, crop.size), Image.Resampling.LANCZOS)).reshape(crop.shape)
    width, height = (max(1, round(side * crop.size / max(part.size))) for side in part.size)
    canvas = Image.new(part.mode, (crop.size, crop.size))
    canvas.paste(
        part.resize((width, height), Image.Resampling.BILINEAR), ((crop.size - width) // 2, (crop.size - height) // 2)
    )
    return np.asarray(canvas).reshape(crop.shape)


def is_blank(image: Image.Image, box: Box, crop: Crop) -> bool:
    """Whether the crop is nearly one flat shade, judged before autocontrast can turn noise into a picture."""
    return ImageStat.Stat(image.crop(region(box, crop, image.size)).convert("L")).stddev[0] < BLANK_SD


def log_aspect(box: Box) -> float:
    """log(height / width): the taller-than-wide sign, which resizing erases."""
    return math.log(box.height / box.width)


def outlined(image: Image.Image, found: Sequence[Box], given: Box | None, side: int) -> Image.Image:
    """Scaled to fit a square of `side` pixels. The given box is dashed, so that colour need not tell them apart."""
    scale = side / max(image.size)
    shown = image.convert("RGB").resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    pen = ImageDraw.Draw(shown)
    for box in found:
        pen.rectangle(box.scaled(scale, scale), outline=_FOUND, width=2)
    if given:
        left, top, right, bottom = given.scaled(scale, scale)
        for start, end in pairwise([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]):
            for dash in np.linspace(start, end, _DASHES + 1).reshape(-1, 4).tolist():
                pen.line(dash, fill=_GIVEN, width=2)
    return shown
