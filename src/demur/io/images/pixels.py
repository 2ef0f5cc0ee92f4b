"""What every decoder gives."""

from typing import NamedTuple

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
