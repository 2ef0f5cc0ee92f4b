"""Heat maps of a slide's tiles."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from demur.images.views import Tile
from demur.report.style import panels
from demur.stats.arrays import Floats


def heat_maps(
    thumbnail: Image.Image,
    shape: tuple[int, int],
    tiles: Sequence[Tile],
    maps: Mapping[str, tuple[Floats, float | None]],
) -> Figure:
    """The slide, then each of `maps` over it. A map is a value for each tile, and the top of its scale."""
    rows, columns = shape
    figure, axes = panels(1 + len(maps), float(np.clip(3 * rows / columns, 1.5, 6)) + 1, width=3.1 * (1 + len(maps)))
    extent = (0, columns, rows, 0)
    for axis in axes:
        axis.imshow(thumbnail if axis is axes[0] else thumbnail.convert("L").convert("RGB"), extent=extent)
        axis.set(xlabel="Tile column", ylabel="Tile row" if axis is axes[0] else "")
    axes[0].set_title("Slide")
    for axis, (title, (values, top)) in zip(axes[1:], maps.items(), strict=True):
        grid = np.full(shape, np.nan)
        grid[[tile.y // tile.side for tile in tiles], [tile.x // tile.side for tile in tiles]] = values
        shown = axis.imshow(grid, extent=extent, cmap="viridis", vmin=0, vmax=top, alpha=0.75, interpolation="nearest")
        figure.colorbar(shown, ax=axis, location="bottom", shrink=0.85)
        axis.set_title(title)
    return figure
