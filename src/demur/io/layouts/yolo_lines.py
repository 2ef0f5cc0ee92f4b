"""A line of YOLO text: a class number, then a centre and size, or a polygon, as fractions of the image."""

from collections.abc import Sequence
from typing import NamedTuple

from demur.data.boxes import Box
from demur.errors import InputError
from demur.io.layouts.documents import numbers

_SLACK = 0.01


class Line(NamedTuple):
    class_number: int
    values: list[float]


class Outline(NamedTuple):
    box: Box
    has_confidence: bool


def parse_line(line: str, where: str) -> Line:
    try:
        first, *values = numbers(line.replace(",", ".").split(), where)
    except InputError:
        raise InputError(f"{where} is not numbers separated by spaces.") from None
    if first % 1 or first < 0:
        raise InputError(f"{where} starts with {first:g}, which is no class number.")
    return Line(int(first), values)


def _centred(values: Sequence[float]) -> Box:
    x, y, width, height = values[:4]
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _holds(box: Box, x: float, y: float) -> bool:
    return box.xmin - _SLACK <= x <= box.xmax + _SLACK and box.ymin - _SLACK <= y <= box.ymax + _SLACK


def visible_keypoint_values(lines: Sequence[Line]) -> int:
    """How many numbers follow the box, if every line goes on with x, y and a visibility of 0, 1 or 2."""
    lengths = {len(line.values) - 4 for line in lines}
    if len(lengths) != 1 or (length := lengths.pop()) < 3 or length % 3:
        return 0
    flags = {flag for line in lines for flag in line.values[6::3]}
    return length if flags <= {0, 1, 2} and (2 in flags or length % 2) else 0


def may_be_keypoints(lines: Sequence[Line]) -> bool:
    """Whether lines of one length read better as a box that holds some points than as a polygon.

    Taken as a polygon's second point, a box's width and height mostly fall far from the others.
    """
    lengths = {len(line.values) for line in lines}
    if len(lengths) != 1 or lengths.pop() < 6:
        return False

    def holds_points(values: list[float], step: int) -> bool:
        points = zip(values[4::step], values[5::step], strict=False)
        fits = (len(values) - 4) % step < 2
        return fits and all(point == (0, 0) or _holds(_centred(values), *point) for point in points)

    strays = sum(not _holds(_centred(line.values), *line.values[2:4]) for line in lines)
    return 2 * strays >= len(lines) and any(all(holds_points(own.values, step) for own in lines) for step in (2, 3))


def outline_of(values: list[float], keypoint_values: int, where: str) -> Outline:
    """An oriented box is a polygon of four corners. A detector adds its confidence to the end of any line."""
    if keypoint_values and len(values) > 5:
        if len(values) - 4 - keypoint_values not in (0, 1):
            raise InputError(f"{where}: expected a class, a box and {keypoint_values} numbers for keypoints.")
        values = values[:4] + values[4 + keypoint_values :]
    if len(values) < 4:
        raise InputError(f"{where}: expected a class, then x, y, width and height, or a polygon.")
    has_confidence = len(values) % 2 == 1
    places = values[:-1] if has_confidence else values
    # The corners of an oriented box may stick out of the image.
    slack = 0.25 if len(places) == 8 else _SLACK
    if not all(-slack <= value <= 1 + slack for value in places):
        raise InputError(f"{where}: YOLO's coordinates are fractions from 0 to 1. Are these pixels?")
    if has_confidence and not 0 <= values[-1] <= 1:
        raise InputError(f"{where} ends with {values[-1]:g}, no confidence. Write a turned box as its four corners.")
    if len(places) == 4:
        return Outline(_centred(places), has_confidence)
    return Outline(Box(min(places[::2]), min(places[1::2]), max(places[::2]), max(places[1::2])), has_confidence)
