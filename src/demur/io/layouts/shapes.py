"""The upright box round each shape that labelling tools draw. Angles are in degrees, clockwise on the screen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from demur.data.boxes import Box, checked_box
from demur.errors import InputError
from demur.io.listing import Listing
from demur.io.rows import Row

Point = tuple[float, float]

NO_AREA = "a point or a line, which outlines nothing"
_GROUPS_JOINED = "Shapes of one class that share a group id were taken for parts of one lesion, and boxed together."


def pairs(values: Sequence[float], where: str) -> list[Point]:
    if len(values) % 2:
        raise InputError(f"{where}: its points are not pairs of x and y.")
    return list(zip(values[::2], values[1::2], strict=True))


def box_round(points: Sequence[Point], where: str) -> Box:
    if not points:
        raise InputError(f"{where} has no points.")
    across, down = zip(*points, strict=True)
    return checked_box(where, min(across), min(down), max(across), max(down))


def turned_box(box: Box, degrees: float, where: str, pivot: Point | None = None) -> Box:
    """The box round a rectangle that is turned about `pivot`, or else about its centre."""
    checked_box(where, *box)
    if degrees % 360 == 0:
        return box
    x, y = pivot or ((box.xmin + box.xmax) / 2, (box.ymin + box.ymax) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(across - x, down - y) for across in (box.xmin, box.xmax) for down in (box.ymin, box.ymax)]
    corners = [(round(x + dx * cos - dy * sin, 6), round(y + dx * sin + dy * cos, 6)) for dx, dy in offsets]
    return box_round([(across or 0.0, down or 0.0) for across, down in corners], where)  # No edge at "-0".


def ellipse_box(centre: Point, radii: Point, degrees: float, where: str) -> Box:
    (x, y), (first, second) = centre, radii
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = round(math.hypot(first * cos, second * sin), 6), round(math.hypot(first * sin, second * cos), 6)
    return checked_box(where, x - across, y - down, x + across, y + down)


def join_groups(shapes: Iterable[tuple[str, Row]], listing: Listing) -> list[Row]:
    """One image's shapes, each with its group id. Parts that say different things stay apart."""
    rows: list[Row] = []
    places: dict[tuple[str, str], int] = {}
    for group, row in shapes:
        place = places.setdefault((group, row.label), len(rows)) if group else len(rows)
        if place == len(rows) or any(rows[place].extra.get(name, own) != own for name, own in row.extra.items()):
            rows.append(row)
            continue
        first, box = rows[place], None
        if first.box and row.box:
            box = Box(*map(min, first.box[:2], row.box[:2]), *map(max, first.box[2:], row.box[2:]))
        rows[place] = replace(first, box=box, fault=first.fault or row.fault, extra=first.extra | row.extra)
        if _GROUPS_JOINED not in listing.notes:
            listing.notes.append(_GROUPS_JOINED)
    return rows


def say_the_same(rows: Sequence[Row], others: Sequence[Row], overlap: float) -> bool:
    """Whether two accounts of one image have the same labels on boxes that `overlap` at least so much."""

    def alike(row: Row, other: Row) -> bool:
        placed_alike = row.box.overlap(other.box) >= overlap if row.box and other.box else row.box == other.box
        agreed = all(other.extra.get(name, own) == own for name, own in row.extra.items())
        return placed_alike and agreed and row.label == other.label and not (row.fault or other.fault)

    unmatched = list(others)
    for row in rows:
        match = next((other for other in unmatched if alike(row, other)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not unmatched
