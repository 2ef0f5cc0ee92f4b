"""A frame as another scanner or sonographer might give it: other zoom, borders, gain, resolution and calipers."""

import zlib

import numpy as np
from PIL import Image, ImageDraw

from demur.data.boxes import Box, Size
from demur.data.crop import VariedFrame

_CALIPER_SHARE = 0.012
"""Half a caliper's width, as a share of the picture's height."""
_LOG_ZOOM = (-0.55, 0.25)
_LOG_GAIN, _LOG_GAMMA = 0.3, 0.35
_ON_THE_LESION, _ELSEWHERE, _COARSER = 0.1, 0.4, 0.3
"""Chances. A scanner's own calipers all lie on lesions, so most painted ones must not."""


def paint_calipers(box: Box, image: Image.Image) -> Image.Image:
    """A white cross at the middle of each side of the box."""
    painted, reach = image.copy(), max(_CALIPER_SHARE * image.height, 2)
    pen, x, y = ImageDraw.Draw(painted), (box.xmin + box.xmax) / 2, (box.ymin + box.ymax) / 2
    for across, down in ((box.xmin, y), (box.xmax, y), (x, box.ymin), (x, box.ymax)):
        for line in ((across - reach, down, across + reach, down), (across, down - reach, across, down + reach)):
            pen.line(line, fill="white", width=max(round(reach / 4), 1))
    return painted


def _random(box: Box, size: Size, draw: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(np.array([*box, *size], dtype=float).tobytes()), draw, purpose])


def window_of(box: Box, size: Size, draw: int) -> Box:
    """The part of the frame that a draw shows. It holds the box, and may reach past the frame's edges."""
    rng, frame, low, high = _random(box, size, draw, 0), np.array(size), np.array(box[:2]), np.array(box[2:])
    sides = np.maximum(frame * np.exp(rng.uniform(*_LOG_ZOOM, 2)), high - low)
    first = np.maximum(high - sides, np.minimum(frame - sides, 0))
    start = first + rng.random(2) * (np.minimum(low, np.maximum(frame - sides, 0)) - first)
    return Box(*np.floor(start).tolist(), *np.ceil(start + sides).tolist())


def varied(image: Image.Image, box: Box, crop: VariedFrame) -> Image.Image:
    """Grey, at the crop's size. A frame with no lesion has itself as its box."""
    rng, image, size = _random(box, image.size, crop.draw, 1), image.convert("L"), np.array(image.size)
    if rng.random() < _ON_THE_LESION:
        image = paint_calipers(box, image)
    for _ in range(rng.binomial(2, _ELSEWHERE)):
        sides = np.minimum([box.width, box.height], size / 3)
        corner = rng.random(2) * (size * [1, 0.7] - sides)
        image = paint_calipers(Box(*corner.tolist(), *(corner + sides).tolist()), image)
    image = image.crop(window_of(box, image.size, crop.draw))
    if rng.random() < _COARSER:
        image = image.resize([round(crop.size * rng.uniform(0.6, 1))] * 2, Image.Resampling.BILINEAR)
    gain, gamma = np.exp(rng.uniform(-1, 1, 2) * [_LOG_GAIN, _LOG_GAMMA])
    levels = np.clip(255 * gain * np.linspace(0, 1, 256) ** gamma, 0, 255).round()
    return image.resize((crop.size, crop.size), Image.Resampling.LANCZOS, reducing_gap=2).point(levels.tolist())
