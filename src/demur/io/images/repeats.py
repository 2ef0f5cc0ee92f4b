"""Skip the frames of a cine that show nothing new."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from demur.io.images.pixels import Decoded

_CELLS = 64
_NEW_LEVELS, _ANY_LEVELS = 14, 1
"""Differences in brightness, out of 255: more than speckle makes in a thumbnail, and more than rounding does."""
_PARTS = 10
_SHORTEST_PART = 8


def _thumbnail(image: Image.Image) -> NDArray[np.int16]:
    """Local means, over squares about a twentieth of the picture across."""
    small = image.reduce(max(round(max(image.size) / _CELLS), 2))
    return np.asarray(small.filter(ImageFilter.BoxBlur(1)), np.int16)


def _excess(one: NDArray[np.int16], other: NDArray[np.int16]) -> int:
    """The most by which a cell of `one` is brighter or darker than all cells of `other` at and beside its place."""
    near = sliding_window_view(np.pad(other, ((1, 1), (1, 1), (0, 0)), "edge"), other.shape)
    return int(np.maximum(one - near.max(axis=(0, 1, 2)), near.min(axis=(0, 1, 2)) - one).max())


def _differ(one: NDArray[np.int16], other: NDArray[np.int16], overdue: bool) -> bool:
    if one.shape != other.shape:
        return True
    if overdue:
        return bool(np.abs(one - other).max() > _ANY_LEVELS)
    return max(_excess(one, other), _excess(other, one)) > _NEW_LEVELS


def without_repeats(frames: Iterable[Decoded]) -> Iterator[Decoded]:
    """The frames that differ anywhere from the last one kept, by more than speckle and a slight shift.

    A lesion may be fainter than that, so each tenth of a long cine gives a frame, unless the picture is frozen.
    """
    kept, kept_at = None, 0
    for decoded in frames:
        small = _thumbnail(decoded.image)
        overdue = decoded.frame - kept_at >= max(decoded.frames // _PARTS, _SHORTEST_PART)
        if kept is None or _differ(small, kept, overdue):
            kept, kept_at = small, decoded.frame
            yield decoded
