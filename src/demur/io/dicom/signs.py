"""Signs in the pixels that their header is wrong, where the data hold no second account of themselves.

Each rests on neighbouring pixels being alike or on grey being common, and is used only to refuse a file.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 2**19


def _middle(values: NDArray[Any]) -> NDArray[np.float64]:
    """The middle rows of the first sample, end to end."""
    plane = values if values.ndim == 2 else values[..., 0]
    count = max(_SAMPLE // plane.shape[1], 8)
    start = max(len(plane) - count, 0) // 2
    return plane[start : start + count].astype(np.float64).ravel()


def _roughness(line: NDArray[np.float64], step: int) -> float:
    return float(np.abs(line[step:] - line[:-step]).mean()) if 0 < step < len(line) else np.inf


def fits_another_width(values: NDArray[Any], width: int) -> bool:
    """Pixels are far more like those `width` further on than those below them, and about as like as those beside."""
    line = _middle(values)
    beside, below, otherwise = (_roughness(line, step) for step in (1, values.shape[1], width))
    return min(values.shape[0], width) >= 16 and otherwise < 4 * beside and otherwise < below / 1.5


def high_bits_are_picture(values: NDArray[Any], kept: NDArray[Any], bits: int) -> bool:
    """Dropping an overlay or stray bits leaves a smoother picture. Dropping its top bits leaves jumps, or noise."""
    whole, rest = _roughness(_middle(values), 1), _roughness(_middle(kept), 1)
    return rest > whole or rest > 2**bits / 6


def looks_like_ybr(values: NDArray[np.uint8]) -> bool:
    """Most pixels are grey if they are YBR, and so teal or red as RGB."""
    luma, blue, red = np.moveaxis(values[::4, ::4].astype(np.int16) - 128, 2, 0)
    neutral = (abs(blue) <= 3) & (abs(red) <= 3)
    return bool(neutral.mean() > 0.5 and (neutral & (abs(luma) > 16)).mean() > 0.25)


def looks_like_rgb(values: NDArray[np.uint8]) -> bool:
    """Most pixels are grey if they are RGB, and so green or pink as YBR."""
    red, green, blue = np.moveaxis(values[::4, ::4].astype(np.int16) - 128, 2, 0)
    neutral = (abs(red - green) <= 3) & (abs(red - blue) <= 3)
    return bool(neutral.mean() > 0.5 and (neutral & (abs(red) > 16)).mean() > 0.25)
