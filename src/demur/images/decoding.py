"""The one entry point for decoding an image file.

Images, boxes and masks all share one orientation: upright, as a viewer shows the file once its
EXIF rotation is applied.
"""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from demur.errors import InputError, LimitError
from demur.images import limits
from demur.images.formats import PICTURE_SUFFIXES
from demur.images.pixels import Decoded, choose_frame, to_8_bits, value_range

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_WHITE_IS_ZERO = (262, 0)


def _has_dicom_mark(file: IO[bytes]) -> bool:
    marked = file.read(132)[128:] == b"DICM"
    file.seek(0)
    return marked


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return _has_dicom_mark(file)


@contextmanager
def opened_picture(source: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    """Open with Pillow, and turn whatever a damaged file raises into a message."""
    try:
        # Given a path, Pillow maps a TIFF into memory and skips its rotation.
        file = source.open("rb") if isinstance(source, Path) else nullcontext(source)
        with file as stream, Image.open(stream, formats=_FORMATS) as image:
            limits.check(image.width * image.height, limits.PIXELS, "pixels", name)
            yield image
    except Image.DecompressionBombError:
        raise LimitError(f"{name} has too many pixels; the limit is {limits.PIXELS:,}.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image, or is damaged.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"{name} could not be read: {getattr(error, 'strerror', None) or error}.") from None


def flatten(image: Image.Image, background: str) -> Image.Image:
    """RGB, with anything transparent laid over `background`."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _tiff_frames(image: Image.Image, name: str) -> int:
    """Pages of one size are a stack of frames. A smaller second page is a thumbnail."""
    pages, size = getattr(image, "n_frames", 1), image.size
    limits.check(pages, limits.FRAMES, "frames", name)
    image.seek(pages - 1)
    return pages if image.size == size else 1


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB. It may change `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] not in "IF":
        return flatten(image, "white")
    values = np.asarray(image)
    grey = to_8_bits(values, *value_range(values))
    if _WHITE_IS_ZERO in getattr(image, "tag_v2", {}).items():
        grey = 255 - grey
    return Image.fromarray(grey).convert("RGB")


def decode(file: IO[bytes], name: str, frame: int | None = None) -> Decoded:
    """Decode by content, whatever the file is called. `name` is for messages."""
    if _has_dicom_mark(file):
        from demur.images.dicom import decode_dicom

        return decode_dicom(file, name, frame)
    with opened_picture(file, name) as image:
        frames = _tiff_frames(image, name) if image.format == "TIFF" else 1
        index = choose_frame(frame, frames, name)
        image.seek(index)
        return Decoded(as_shown(image), index, frames)


def read_image(path: Path, frame: int | None = None) -> Decoded:
    try:
        with path.open("rb") as file:
            return decode(file, path.name, frame)
    except OSError as error:
        raise InputError(f"{path.name} could not be read: {error.strerror}.") from None


def image_size(path: Path) -> tuple[int, int]:
    """Upright width and height, from the header alone where that is enough."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        with opened_picture(path, path.name) as image:
            turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            return (image.height, image.width) if turned else image.size
    return read_image(path).image.size


def pixel_digest(image: Image.Image) -> str:
    """The same for identical pictures, whatever their file names and containers."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:20]
