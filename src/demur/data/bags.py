"""A slide as a bag: one vector for each tile, where the tiles lie, and what made the vectors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.data.base import Strict

Corners = NDArray[np.float32]
"""`(tiles, 2)`: the x and y of each tile's top left corner."""

_SAME_SCALE = 0.1


class Encoder(Strict):
    """What turned tiles into vectors. A file may state neither its `name` nor a tile's side in microns."""

    width: int
    name: str = ""
    tile_microns: float | None = None

    def __str__(self) -> str:
        scale = f", for tiles of {self.tile_microns:.0f} microns" if self.tile_microns else ""
        return f"{self.width} numbers a tile{f' from {self.name}' if self.name else ''}{scale}"

    def takes(self, other: "Encoder") -> bool:
        """Whether the two agree in all that both state."""
        names = {own.name.casefold() for own in (self, other)} - {""}
        scale = self.tile_microns / other.tile_microns if self.tile_microns and other.tile_microns else 1
        return self.width == other.width and len(names) < 2 and abs(scale - 1) <= _SAME_SCALE


class Layout(NamedTuple):
    """Where a bag's tiles lie. If `in_pixels`, that is in pixels of the slide's finest level."""

    corners: Corners
    side: float
    in_pixels: bool
    set_aside: Mapping[str, Corners]
    """Tissue tiles that have no vector, by the reason."""


class Bag(NamedTuple):
    vectors: NDArray[np.float32]
    """`(tiles, width)`"""
    encoder: Encoder
    layout: Layout | None
