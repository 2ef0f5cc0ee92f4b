"""The rule that brings deep pixel values down to 8 bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import InputError

Pixels = NDArray[np.uint8]


class Decoded(NamedTuple):
    """An 8-bit RGB picture as it is meant to be shown, and which of its file's frames it is."""

    image: Image.Image
    frame: int = 0
    frames: int = 1
    pixel_aspect: float = 1.0
    """A pixel's width over its height. `image` is in stored pixels, as boxes and masks are."""


def choose_frame(frame: int | None, frames: int, name: str) -> int:
    """The frame asked for, counted from 0, or else the middle one."""
    if frame is None:
        return frames // 2
    if not 0 <= frame < frames:
        raise InputError(f"{name} has no frame {frame}: its frames are 0 to {frames - 1}.")
    return frame


def value_range(values: NDArray[Any]) -> tuple[float, float]:
    """The values that become black and white when a file does not say.

    Non-negative integers take the smallest of 8, 10, 12, 14 and 16 bits that holds them, so 12-bit
    data in a 16-bit file keeps its brightness. Floats within 0 to 1 keep that range. Anything else
    is stretched from its minimum to its maximum.
    """
    if not np.isfinite(values).all():
        raise ValueError("some pixel values are not finite")
    low, high = float(values.min()), float(values.max())
    whole = values.dtype.kind in "ui"
    tops = [2**bits - 1 for bits in (8, 10, 12, 14, 16)] if whole else [1]
    return next(((0.0, float(top)) for top in tops if low >= 0 and high <= top), (low, high))


def to_8_bits(values: NDArray[Any], black: float, white: float) -> Pixels:
    scaled = (values.astype(np.float32) - black) * (255 / max(white - black, 1e-12))
    return np.asarray(scaled.round().clip(0, 255), dtype=np.uint8)
