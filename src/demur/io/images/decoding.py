"""The one entry point for decoding an image file.

Images, boxes and masks all share one orientation: upright, as a viewer shows the file once its
EXIF rotation is applied.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from demur.data.boxes import Size
from demur.errors import InputError
from demur.io import limits
from demur.io.dicom.header import read_elements, reading_elements
from demur.io.formats import SLIDE_SUFFIXES, Container, container_of, head_of, opened_file, readable_container
from demur.io.images import tiff
from demur.io.images.isolation import frame_in_child, frames_in_child
from demur.io.images.pictures import frame_count, opened_picture, orientation, picture_frames
from demur.io.images.pixels import Decoded

_WHOLE_SLIDE_CLASS = b"\x02\x00\x02\x00UI\x1e\x001.2.840.10008.5.1.4.1.1.77.1.6"
"""The element that names a DICOM file's class. Every file encodes it in the same way, near its start."""
_ANY_BIG_TIFF = (".btf", ".tf8")


class Shape(NamedTuple):
    """An image's upright size, its number of frames, and whether EXIF turns or mirrors it."""

    size: Size
    frames: int = 1
    turned: bool = False


def holds_slide(file: IO[bytes], name: str) -> bool:
    suffix = Path(name).suffix.lower()
    if suffix in SLIDE_SUFFIXES and suffix not in _ANY_BIG_TIFF:
        return True
    return _WHOLE_SLIDE_CLASS in head_of(file) if container_of(file) == "dicom" else tiff.is_slide(file)


def _container_to_decode(file: IO[bytes], name: str) -> Container:
    if holds_slide(file, name):
        raise InputError(
            f"{name} is a whole slide, which is read in tiles from a file on disk. Give the file to demur predict, "
            "or export a region of it as PNG."
        )
    return readable_container(file, name)


def decode(file: IO[bytes], name: str, frame: int | None = None) -> Decoded:
    """One frame, or else the middle one. The format is told by content, and `name` is for messages."""
    container = _container_to_decode(file, name)
    if container == "dicom" or container == "video":
        return frame_in_child(container, file, name, frame).as_decoded()
    (decoded,) = picture_frames(file, name, frame)
    return decoded


def decode_frames(file: IO[bytes], name: str) -> Iterator[Decoded]:
    """Every frame in order, each as `decode` gives it, in one pass and in the memory of one frame.

    Damage raises InputError when it is reached, which may be after the last frame. Earlier frames are then void.
    """
    container = _container_to_decode(file, name)
    if container == "dicom" or container == "video":
        return (frame.as_decoded() for frame in frames_in_child(container, file, name, "all"))
    return picture_frames(file, name, "all")


def read_image(path: Path, frame: int | None = None) -> Decoded:
    with opened_file(path, path.name) as file:
        return decode(file, path.name, frame)


def image_shape(path: Path) -> Shape:
    """The shape that the header states. A video has to be decoded for it."""
    with opened_file(path, path.name) as file:
        container = container_of(file)
        if container == "picture":
            with opened_picture(file, path.name) as image:
                turn = orientation(image, file)
                on_its_side = turn >= 5 and image.format != "TIFF"  # Pillow gives a TIFF's size upright.
                size = (image.height, image.width) if on_its_side else image.size
                return Shape(size, frame_count(image, file, path.name), turn != 1)
        if container == "dicom":
            header = read_elements(file, path.name)
            with reading_elements(path.name):
                width, height, frames = (int(header.get(own) or 0) for own in ("Columns", "Rows", "NumberOfFrames"))
            limits.check(width * height, limits.PIXELS, "pixels", path.name)
            limits.check(frames, limits.FRAMES, "frames", path.name)
            if width > 0 and height > 0:
                return Shape((width, height), max(frames, 1))
    decoded = read_image(path)
    return Shape(decoded.image.size, decoded.frames)


def image_size(path: Path) -> Size:
    """Upright width and height."""
    return image_shape(path).size


def pixel_digest(image: Image.Image) -> str:
    """A hash that is the same for identical pictures, whatever their file names and containers."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:20]
