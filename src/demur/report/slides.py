"""Show what a model made of a slide's tiles: heat maps, the top tiles, and GeoJSON for QuPath."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.special import expit

from demur.data.bags import Corners, Layout
from demur.data.case import Tile, View
from demur.io import slides
from demur.model.scoring import TileMap
from demur.stats.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOP_SHOWN = 6
_LONGEST = 900
_TILE_PIXELS = 224
_TISSUE, _SET_ASIDE = (214, 180, 205), (213, 94, 0)
_COLOURS = "viridis"

Scales = Mapping[str, tuple[Floats, float]]
"""By title: a value for each tile, and the top of its scale."""


class Background(NamedTuple):
    """A small picture of a slide. `span` is the width and height that it covers, in the units of the tiles' corners."""

    image: Image.Image
    span: tuple[float, float]

    def paint(self, canvas: Image.Image, corners: Corners, side: float, colours: Floats) -> None:
        """Fill those tiles on a picture of the same size. `colours` has one for each, or one for all."""
        draw, scale = ImageDraw.Draw(canvas), canvas.width / self.span[0]
        edges = np.hstack([corners, corners + side]) * scale
        fills = np.broadcast_to(colours, (len(corners), 3)).astype(int).tolist()
        for box, fill in zip(edges.tolist(), fills, strict=True):
            draw.rectangle(box, tuple(fill))


def is_at_hand(view: View) -> bool:
    return view.on_disk and slides.is_slide(view.path)


def background(view: View, layout: Layout) -> Background:
    """The slide's thumbnail. Features come without their slide, so for them it is the shape of the tissue."""
    if is_at_hand(view):
        return Background(slides.thumbnail(view.path, _LONGEST), slides.slide_size(view.path))
    width, height = (layout.corners.max(axis=0).clip(0) + layout.side).tolist()
    size = [max(1, round(_LONGEST * own / max(width, height))) for own in (width, height)]
    shape = Background(Image.new("RGB", (size[0], size[1]), "white"), (width, height))
    shape.paint(shape.image, layout.corners, layout.side, np.array(_TISSUE))
    return shape


def _colours(values: Floats) -> Floats:
    from matplotlib import colormaps

    return np.asarray(colormaps[_COLOURS](values, bytes=True)[:, :3])


def heat(under: Background, layout: Layout, values: Floats) -> Image.Image:
    """The slide in grey, with each tile in the colour of its value from 0 to 1. Those set aside are orange."""
    canvas = under.image.convert("L").convert("RGB")
    under.paint(canvas, layout.corners, layout.side, _colours(values))
    for corners in layout.set_aside.values():
        under.paint(canvas, corners, layout.side, np.array(_SET_ASIDE))
    return canvas


def tile_scores(tiles: TileMap) -> Scales:
    return {"Tile score": (expit(tiles.log_odds), 1.0)}


def heat_maps(view: View, layout: Layout, scales: Scales) -> "Figure":
    """The slide, then each of `scales` over it."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    from demur.report.figures import panels

    under, count = background(view, layout), 1 + len(scales)
    (width, height), unit = under.span, "pixels" if layout.in_pixels else "the file's units"
    figure, axes = panels(count, float(np.clip(3 * height / width, 1.5, 5)) + 0.8, width=3.6 * count)
    grey = under.image.convert("L").convert("RGB")
    maps = [Image.blend(grey, heat(under, layout, values / top), 0.65) for values, top in scales.values()]
    titles = ["Slide" if is_at_hand(view) else "Tissue", *scales]
    for axis, title, shown in zip(axes, titles, [under.image, *maps], strict=True):
        axis.imshow(shown, extent=(0, width, height, 0))
        axis.locator_params(nbins=4)
        axis.set(title=title, xlabel=f"x, in {unit}", ylabel="y" if axis is axes[0] else "")
    for axis, (_, top) in zip(axes[1:], scales.values(), strict=True):
        figure.colorbar(ScalarMappable(Normalize(0, top), _COLOURS), ax=axis, shrink=0.7)
    return figure


def top_tiles(tiles: TileMap) -> list[tuple[Image.Image, str]]:
    """The highest first, each with its place. There are none without the slide."""
    if not is_at_hand(tiles.view):
        return []
    corners = tiles.layout.corners[np.argsort(-tiles.log_odds)[:TOP_SHOWN]].astype(int).tolist()
    places = [Tile(x, y, int(tiles.layout.side), _TILE_PIXELS) for x, y in corners]
    return [(slides.read_tile(tiles.view.path, own), f"x {own.x}, y {own.y}") for own in places]


def geojson(layout: Layout, scales: Scales) -> str:
    """A QuPath tile for each, in pixels of the slide's finest level, coloured by the first of `scales`."""

    def tile(corner: list[float], properties: Mapping[str, object]) -> object:
        (left, top), (right, bottom) = corner, (own + layout.side for own in corner)
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        shape = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "geometry": shape, "properties": {"objectType": "tile", **properties}}

    first, top = next(iter(scales.values()))
    colours, features = _colours(first / top).tolist(), []
    for place, corner in enumerate(layout.corners.tolist()):
        measured = {title: round(float(values[place]), 4) for title, (values, _) in scales.items()}
        features.append(tile(corner, {"color": colours[place], "measurements": measured}))
    for fault, corners in layout.set_aside.items():
        features += [tile(own, {"classification": {"name": fault, "color": _SET_ASIDE}}) for own in corners.tolist()]
    return json.dumps({"type": "FeatureCollection", "features": features})
