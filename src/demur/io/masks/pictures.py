"""Masks that are saved as pictures."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from demur.io.images.decoding import opened_file
from demur.io.images.pictures import JPEG_FORMATS, deep_grey, flatten, frame_count, opened_picture, upright_frame
from demur.io.masks.values import Plane


def _plane(image: Image.Image, lossy: bool) -> Plane:
    if (grey := deep_grey(image)) is not None:
        return Plane(grey, lossy)
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return Plane(np.asarray(image.convert("L")), lossy)
    colours = np.asarray(flatten(image, "black"))
    if image.mode == "P":
        indices = np.asarray(image)
        is_plain_grey = np.array_equal(colours, np.dstack([indices] * 3))
        return Plane(indices) if is_plain_grey else Plane(colours, indices=indices)
    if image.has_transparency_data and not colours.any():
        opacity = np.asarray(image.convert("RGBA").getchannel("A"))
        if opacity.min() < opacity.max():
            return Plane(opacity, lossy)
    return Plane(colours, lossy)


def picture_planes(path: Path, name: str) -> Iterator[Plane]:
    """Each frame, upright."""
    with opened_file(path, name) as file:
        is_lossy_webp = file.read(16)[8:] == b"WEBPVP8 "
        with opened_picture(file, name) as image:
            lossy = image.format in JPEG_FORMATS or image.info.get("compression") == "jpeg" or is_lossy_webp
            for index in range(frame_count(image, file, name)):
                yield _plane(upright_frame(image, file, name, index), lossy)
