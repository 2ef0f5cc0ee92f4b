"""Skip the frames of a cine that show nothing new."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from demur.io.images.pixels import Decoded

_CELLS, _SMALLEST_CELL = 64, 5
_ROUNDING, _DARK = 1, 20
_TOLERANCES = 14, 30
"""The least and the most change in local brightness, out of 255, that is put down to speckle."""
_PARTS = 10
_SHORTEST_PART = 8


def _thumbnail(image: Image.Image) -> NDArray[np.int16]:
    """Local means, over squares about a twentieth of the picture across."""
    small = image.reduce(max(round(max(image.size) / _CELLS), _SMALLEST_CELL))
    means = np.asarray(small.filter(ImageFilter.BoxBlur(1)), np.int16)
    # The outer means are of fewer pixels, so they are noisier. The last row and column may be of very few.
    return means[1:-2, 1:-2] if min(small.size) > 3 else means


def _excess(one: NDArray[np.int16], other: NDArray[np.int16]) -> int:
    """The most by which a cell of `one` is brighter or darker than all cells of `other` at and beside its place."""
    near = sliding_window_view(np.pad(other, ((1, 1), (1, 1), (0, 0)), "edge"), other.shape)
    return int(np.maximum(one - near.max(axis=(0, 1, 2)), near.min(axis=(0, 1, 2)) - one).max())


def _tolerance(small: NDArray[np.int16], previous: NDArray[np.int16]) -> float:
    """How much speckle may change a cell, judged by how much the usual cell has changed in one frame."""
    changes = np.abs(small - previous)[small > _DARK]
    return float(np.clip(6 * np.median(changes) if changes.size else 0, *_TOLERANCES))


def without_repeats(frames: Iterable[Decoded]) -> Iterator[Decoded]:
    """The frames that differ anywhere from the last one kept, by more than speckle and a slight shift.

    A lesion may be fainter than that, so each tenth of a long cine gives a frame, unless the picture is frozen.
    """
    kept = previous = np.empty(0, np.int16)
    kept_at = 0
    for decoded in frames:
        small = _thumbnail(decoded.image)
        if small.shape != kept.shape:
            is_new = True
        elif decoded.frame - kept_at >= max(decoded.frames // _PARTS, _SHORTEST_PART):
            is_new = np.abs(small - kept).max() > _ROUNDING
        else:
            is_new = max(_excess(small, kept), _excess(kept, small)) > _tolerance(small, previous)
        previous = small
        if is_new:
            kept, kept_at = small, decoded.frame
            yield decoded
