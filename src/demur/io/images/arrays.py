"""Pictures that a program holds in memory: NumPy arrays and PIL images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from demur.errors import InputError
from demur.io import limits
from demur.io.images.depth import channels_to_8_bits, to_8_bits, value_range
from demur.io.images.pictures import as_shown
from demur.io.images.pixels import Pixels

_SHAPES = "(height, width), or (height, width, channels) with 1, 3 or 4 channels"
_SMALLEST_SIDE = 5
"""Any shorter axis is likelier to be the channels, put first, than a side of the picture."""


def _to_bytes(values: NDArray[Any], name: str) -> Pixels:
    """Integers follow the rule for files. Floats are taken only where their scale is plain."""
    if values.dtype.kind in "ui":
        return channels_to_8_bits(values, *value_range(values if values.ndim == 2 else values[..., :3]))
    if values.dtype.kind != "f":
        raise InputError(f"{name} holds {values.dtype} values. Pixels are integers or floats.")
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1:
        return to_8_bits(values, 0, 1)
    if low >= 0 and high <= 255 and np.array_equal(values, values.round()):
        return values.astype(np.uint8)
    raise InputError(
        f"{name} holds floats from {low:g} to {high:g}, so its black and white are unknown. Give the pixels "
        "before any normalisation, as integers or as floats from 0 to 1."
    )


def picture_of(given: NDArray[Any] | Image.Image, name: str) -> Image.Image:
    """8-bit RGB, as the same picture in a file would be read. `given` is left as it is."""
    if isinstance(given, Image.Image):
        limits.check(given.width * given.height, limits.PIXELS, "pixels", name)
        try:
            return as_shown(ImageOps.exif_transpose(given.copy()), name)
        except (OSError, ValueError) as error:
            raise InputError(f"{name} could not be read: {error}.") from None
    values = given[..., 0] if given.ndim == 3 and given.shape[2] == 1 else given
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))
    if not is_picture or min(values.shape[:2]) < _SMALLEST_SIDE:
        raise InputError(f"{name} has the shape {given.shape}. An image is {_SHAPES}. Give several as a list.")
    limits.check(values.shape[0] * values.shape[1], limits.PIXELS, "pixels", name)
    return as_shown(Image.fromarray(np.ascontiguousarray(_to_bytes(values, name))), name)
