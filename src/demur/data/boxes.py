"""Boxes: pixels, 0-based and half-open, on the upright image."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from demur.errors import InputError

Size = tuple[int, int]

_MIN_SHARE_INSIDE = 0.8

GOOD_OVERLAP, WRONG_PLACE = 0.5, 0.1


class Box(NamedTuple):
    xmin: float
    ymin: float
    xmax: float
    ymax: float

    @property
    def width(self) -> float:
        return self.xmax - self.xmin

    @property
    def height(self) -> float:
        return self.ymax - self.ymin

    @property
    def area(self) -> float:
        return max(self.width, 0) * max(self.height, 0)

    def within(self, other: "Box") -> "Box":
        """The part of this box inside `other`. Its area is 0 if there is none."""
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def overlap(self, other: "Box") -> float:
        """Intersection over union."""
        shared = self.within(other).area
        return shared / (self.area + other.area - shared)

    @classmethod
    def round(cls, boxes: Iterable["Box"]) -> "Box":
        """The smallest box that holds them all."""
        xmins, ymins, xmaxes, ymaxes = zip(*boxes, strict=True)
        return cls(min(xmins), min(ymins), max(xmaxes), max(ymaxes))

    def as_seen_in(self, part: "Box", size: Size) -> "Box":
        """In a picture of `size` that shows only `part`."""
        moved = Box(self.xmin - part.xmin, self.ymin - part.ymin, self.xmax - part.xmin, self.ymax - part.ymin)
        return moved.scaled(size[0] / part.width, size[1] / part.height)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.xmin * across, self.ymin * down, self.xmax * across, self.ymax * down)

    def __str__(self) -> str:
        return ", ".join(f"{edge:g}" for edge in self)


def checked_box(where: str, xmin: float, ymin: float, xmax: float, ymax: float) -> Box:
    """A box from a user's four numbers."""
    box = Box(xmin, ymin, xmax, ymax)
    hint = "Are these x, y, width, height? They must be xmin, ymin, xmax, ymax."
    if not all(math.isfinite(edge) for edge in box):
        raise InputError(f"{where}: the box {box} is not four finite numbers.")
    if xmax < xmin:
        raise InputError(f"{where}: xmax {xmax:g} is left of xmin {xmin:g}. {hint}")
    if ymax < ymin:
        raise InputError(f"{where}: ymax {ymax:g} is above ymin {ymin:g}. {hint}")
    if box.width <= 1 or box.height <= 1:
        raise InputError(f"{where}: the box {box} is one pixel across or less. Boxes are in pixels, not fractions.")
    return box


def fit_to_image(box: Box | None, size: Size) -> Box:
    """Clip a box that overhangs a little; refuse one that belongs to another picture. None is all of it."""
    whole = Box(0, 0, *size)
    if box is None:
        return whole
    clipped = box.within(whole)
    if clipped.area < _MIN_SHARE_INSIDE * box.area:
        outside = 1 - clipped.area / box.area
        raise InputError(f"{outside:.0%} of the box {box} lies outside the {size[0]} x {size[1]} image.")
    return clipped
