"""A frame with boxes drawn on it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from demur.data.boxes import Box

_FOUND, _GIVEN = "#ff8c1a", "#56b4e9"
_DASHES = 9


def outlined(image: Image.Image, found: Sequence[Box], given: Box | None, side: int) -> Image.Image:
    """Scaled to fit a square of `side` pixels. The given box is dashed, so that colour need not tell them apart."""
    scale = side / max(image.size)
    shown = image.convert("RGB").resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    pen = ImageDraw.Draw(shown)
    for box in found:
        pen.rectangle(box.scaled(scale, scale), outline=_FOUND, width=2)
    if given:
        left, top, right, bottom = given.scaled(scale, scale)
        for start, end in pairwise([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]):
            for dash in np.linspace(start, end, _DASHES + 1).reshape(-1, 4).tolist():
                pen.line(dash, fill=_GIVEN, width=2)
    return shown
