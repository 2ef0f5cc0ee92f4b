"""Boxes from segmentation masks."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps
from scipy import ndimage

from demur.errors import InputError
from demur.images.boxes import Box, Size
from demur.images.decoding import flatten, opened_picture

_SPECK_PIXELS = 16
_SHAPE_TOLERANCE = 0.02


def _foreground(path: Path) -> NDArray[np.bool_]:
    """Masks of small labels (0/1, 0/1/2) count every non-zero pixel. Brighter ones leave room for noise."""
    with opened_picture(path, f"The mask {path.name}") as image:
        lossy = image.format == "JPEG"
        ImageOps.exif_transpose(image, in_place=True)
        values = np.asarray(image) if image.mode[0] in "IF" else np.asarray(flatten(image, "black")).max(axis=2)
    peak = float(values.max())
    floor = peak / 2 if lossy or values.dtype.kind == "f" else peak / 4 if peak >= 128 else 0
    return np.asarray(values > floor)


def mask_boxes(path: Path, image_size: Size, components: bool) -> list[Box]:
    """The box of the whole mask, or one for each connected part. A mask of another size is scaled."""
    mask = _foreground(path)
    across, down = image_size[0] / mask.shape[1], image_size[1] / mask.shape[0]
    if abs(across / down - 1) > _SHAPE_TOLERANCE:
        raise InputError(
            f"The mask {path.name} is {mask.shape[1]} x {mask.shape[0]} and its image {image_size[0]} x "
            f"{image_size[1]}: another shape. Was one of them rotated, cropped or stretched?"
        )
    parts = ndimage.label(mask, structure=np.ones((3, 3)))[0] if components else mask.astype(np.uint8)
    boxes = [
        Box(columns.start, rows.start, columns.stop, rows.stop).scaled(across, down)
        for number, (rows, columns) in enumerate(ndimage.find_objects(parts), 1)
        if not components or np.sum(parts[rows, columns] == number) >= _SPECK_PIXELS
    ]
    if not boxes:
        raise InputError(f"The mask {path.name} is empty.")
    return boxes
