"""The box round a run-length mask, found from its runs, so that no mask is ever unpacked."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from demur.data.boxes import Box, Size, checked_box
from demur.errors import InputError

_Run = tuple[int, int]
_LONGEST_COUNT_BITS = 40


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
