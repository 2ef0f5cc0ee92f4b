"""The ways in which another reader's box, or another scanner's picture, differs. For tests of robustness."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from PIL import Image, ImageDraw, ImageEnhance

from demur.data.boxes import Box, Size
from demur.data.case import View

_DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))
_CALIPER_SHARE = 0.012
"""Half a caliper's width, as a share of the picture's height."""

Disturbance = Callable[[View, Size], View]
"""From a view, with its given box if it has one, and the size of its picture."""


def _with_box(change: Callable[[Box], Box], view: View, size: Size) -> View:
    return replace(view, box=change(view.box).within(Box(0, 0, *size))) if view.box else view


def _grown(share: float, box: Box) -> Box:
    across, down = share * box.width, share * box.height
    return Box(box.xmin - across, box.ymin - down, box.xmax + across, box.ymax + down)


def _moved(box: Box, across: float, down: float) -> Box:
    return Box(box.xmin + across, box.ymin + down, box.xmax + across, box.ymax + down)


def _shifted(box: Box) -> Box:
    across, down = _DIRECTIONS[zlib.crc32(str(box).encode()) % len(_DIRECTIONS)]
    return _moved(box, across * box.width / 10, down * box.height / 10)


def _with_pixels(edit: Callable[[Image.Image], Image.Image], view: View, size: Size) -> View:
    return replace(view, edit=edit)


def _gain(factor: float, image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


def _halved(image: Image.Image) -> Image.Image:
    return image.reduce(2).resize(image.size, Image.Resampling.BILINEAR)


def paint_calipers(box: Box, image: Image.Image) -> Image.Image:
    """A white cross at the middle of each side of the box."""
    painted, reach = image.copy(), max(_CALIPER_SHARE * image.height, 2)
    pen, x, y = ImageDraw.Draw(painted), (box.xmin + box.xmax) / 2, (box.ymin + box.ymax) / 2
    for across, down in ((box.xmin, y), (box.xmax, y), (x, box.ymin), (x, box.ymax)):
        for line in ((across - reach, down, across + reach, down), (across, down - reach, across, down + reach)):
            pen.line(line, fill="white", width=max(round(reach / 4), 1))
    return painted


def elsewhere(box: Box, size: Size) -> Box:
    """A box like this one, beside it, on the side that has more room."""
    step = 1.2 * box.width * (1 if box.xmin + box.xmax < size[0] else -1)
    return _moved(box, min(max(step, -box.xmin), size[0] - box.xmax), 0)


def _calipers(on_lesion: bool, view: View, size: Size) -> View:
    if view.box is None:
        return view
    return replace(view, edit=partial(paint_calipers, view.box if on_lesion else elsewhere(view.box, size)))


LOOSER, CALIPERS, DECOY = "Boxes 15% wider on each side", "Calipers painted on the lesion", "Calipers painted beside it"
OF_BOXES: dict[str, Disturbance] = {
    LOOSER: partial(_with_box, partial(_grown, 0.15)),
    "Boxes moved by a tenth": partial(_with_box, _shifted),
}
OF_PIXELS: dict[str, Disturbance] = {
    "Gain up by 30%": partial(_with_pixels, partial(_gain, 1.3)),
    "Gain down by 30%": partial(_with_pixels, partial(_gain, 0.7)),
    "Half the resolution": partial(_with_pixels, _halved),
}
OF_CALIPERS: dict[str, Disturbance] = {CALIPERS: partial(_calipers, True), DECOY: partial(_calipers, False)}
