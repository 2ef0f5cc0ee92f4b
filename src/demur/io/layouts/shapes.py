"""The upright box round each shape or run-length mask that labelling tools draw.

Angles are in degrees, clockwise on the screen. A mask is boxed from its runs, and is never unpacked.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from demur.data.boxes import Box, Size, checked_box
from demur.errors import InputError
from demur.io.rows import Listing, Row

Point = tuple[float, float]

NO_AREA = "a point or a line, which outlines nothing"
_GROUPS_JOINED = "Shapes of one class that share a group id were taken for parts of one lesion, and boxed together."

_Run = tuple[int, int]
_LONGEST_COUNT_BITS = 40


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
        listing.notes.append(_GROUPS_JOINED)
    return rows


def annotations_agree(rows: Sequence[Row], others: Sequence[Row], overlap: float) -> bool:
    """Whether two annotations of one image have the same labels on boxes that `overlap` at least so much."""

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


def _damaged(where: str) -> InputError:
    return InputError(f"{where}: its mask's run lengths are damaged, or don't fit its size. Export it again.")


def _box_of_runs(runs: Iterable[_Run], width: int, where: str) -> Box:
    """Runs are half-open, in order, and count pixels row by row."""
    filled = [(divmod(start, width), divmod(end - 1, width)) for start, end in runs if end > start]
    if not filled:
        raise InputError(f"{where}: its mask is empty.")
    wraps = any(first[0] != last[0] for first, last in filled)
    left = 0 if wraps else min(first[1] for first, _ in filled)
    right = width if wraps else max(last[1] for _, last in filled) + 1
    return checked_box(where, left, filled[0][0][0], right, filled[-1][1][0] + 1)


def box_of_counts(counts: Sequence[float], size: Size, where: str) -> Box:
    """`counts` are of background and lesion in turn, row by row."""
    width, height = size
    if min(size) < 1 or any(count < 0 or count % 1 for count in counts) or sum(counts) > width * height:
        raise _damaged(where)
    runs = list(pairwise(accumulate(map(int, counts))))[::2]
    return _box_of_runs(runs, width, where)


def coco_counts(packed: str, where: str) -> list[float]:
    """Five bits to a character, and a sixth that says more follow. From the fourth on, counts are differences."""
    counts: list[float] = []
    value = bits = 0
    for character in packed:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bits > _LONGEST_COUNT_BITS:
            raise _damaged(where)
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            signed = value - (1 << bits) if code & 16 else value
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            value = bits = 0
    if bits:
        raise _damaged(where)
    return counts


def _painted_runs(packed: bytes, pixels: int, where: str) -> Iterator[_Run]:
    bits, place = "".join(f"{byte:08b}" for byte in packed), 0

    def take(count: int) -> int:
        nonlocal place
        place += count
        if place > len(bits):
            raise _damaged(where)
        return int(bits[place - count : place], 2)

    values, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if values != 4 * pixels:
        raise _damaged(where)
    start = 0
    while start < values:
        repeats = take(1)
        length = take(length_bits[take(2)]) + 1
        for step in [length] if repeats else [1] * length:
            if take(value_bits):
                # Every fourth value is a pixel's opacity.
                yield start // 4, min(start + step, values) // 4
            start += step


def box_of_brush(packed: Sequence[object], size: Size, where: str) -> Box:
    """Label Studio's brush: a stream of bits that packs RGBA values."""
    octets = [byte for byte in packed if isinstance(byte, int) and 0 <= byte < 256]
    if len(octets) < len(packed) or min(size) < 1:
        raise _damaged(where)
    return _box_of_runs(_painted_runs(bytes(octets), size[0] * size[1], where), size[0], where)
