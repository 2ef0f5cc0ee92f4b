"""Size limits. Each is checked before the costly work that it guards."""

from pathlib import Path

from demur.errors import LimitError

PIXELS = 80_000_000
BAG_NUMBERS = 2**30
FRAMES = 10_000
ROWS = 5_000_000
XML_BYTES = 10 * 2**20
JSON_BYTES = 500 * 2**20
WORKBOOK_BYTES = 300 * 2**20
DEFLATED_HEADER_BYTES = 16 * 2**20
DECODER_BYTES = 4 * 2**30
DECODE_SECONDS = 120
PIXEL_ASPECT = 20


def check(found: int, limit: int, unit: str, name: object) -> None:
    if found > limit:
        raise LimitError(f"{name} has {found:,} {unit}; the limit is {limit:,}.")


def check_file(path: Path, limit: int) -> None:
    check(path.stat().st_size, limit, "bytes", path.name)
