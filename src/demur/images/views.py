"""A view: where to find one look at a case."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from demur.images.boxes import Box, Size


class Tile(NamedTuple):
    """A square of a slide, in pixels of its finest level, and the size in pixels to read it at."""

    x: int
    y: int
    side: int
    pixels: int


@dataclass(frozen=True, slots=True)
class View:
    """One look at a case: a box, a whole image, a slide or one of its tiles."""

    path: Path
    frame: int | None = None
    box: Box | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    tile: Tile | None = None
    fault: str = ""
    content: bytes | None = None
    """The file's bytes, for an upload that is never written to disk."""
    picture: Image.Image | None = field(default=None, compare=False)
    """The pixels themselves, for an image that was never a file."""
    edit: Callable[[Image.Image], Image.Image] | None = field(default=None, compare=False)
    """A change to the pixels that keeps their size, for tests of robustness."""

    @property
    def on_disk(self) -> bool:
        return self.content is None and self.picture is None
