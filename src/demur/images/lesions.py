"""From a finder's many proposals to the few lesions that it believes in."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.images.boxes import Box, Size

_SAME_LESION = 0.4
"""Proposals that overlap the best one by this IoU are of one lesion."""
_PART_OF = 0.5
"""A later lesion is only a part of an earlier one, or its surround, if they share this much of the smaller."""
_MOST_LESIONS = 3
_LEAST_SIDE = 4


class Lesion(NamedTuple):
    box: Box
    confidence: float


def _in_pixels(box: NDArray[np.floating], size: Size) -> Box:
    """Whole pixels, so that a box that is written down and given back cuts the same crop."""
    limits = np.array(size)
    low = np.clip(np.round(box[:2] * limits), 0, np.maximum(limits - _LEAST_SIDE, 0))
    high = np.minimum(np.maximum(np.round(box[2:] * limits), low + _LEAST_SIDE), limits)
    return Box(*low.tolist(), *high.tolist())


def lesions_from(belief: NDArray[np.floating], boxes: NDArray[np.floating], size: Size) -> list[Lesion]:
    """At least one, the most confident first. Each is the weighted mean of its proposals, with their summed belief.

    `boxes` are shares of the frame, whose `size` is in pixels.
    """
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
    shared = np.clip(
        np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2]), 0, None
    )
    area, common = sides.prod(axis=1), shared.prod(axis=2)
    alike = (common / (area[:, None] + area - common) >= _SAME_LESION) | np.eye(len(area), dtype=bool)
    left, found = belief + 1e-12, list[Lesion]()
    while len(found) < _MOST_LESIONS and left.any():
        best = int(np.argmax(left * (alike @ left)))
        weights = left * alike[best]
        found.append(Lesion(_in_pixels(weights @ boxes / weights.sum(), size), float(weights.sum())))
        left = np.where(alike[best] | (common[best] >= _PART_OF * np.minimum(area, area[best])), 0, left)
    return sorted(found, key=lambda lesion: -lesion.confidence)
