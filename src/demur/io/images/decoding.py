"""The one entry point for decoding an image file or an array: refuse what is damaged, and show the rest in 8 bits.

Pillow reads PNG, JPEG, TIFF, BMP and WebP here. DICOM and video go to a child process. Images, boxes and masks all
share one orientation: upright, as a viewer shows the file once its EXIF rotation is applied.
"""

import hashlib
import os
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from demur.data.boxes import Size
from demur.errors import InputError, LimitError
from demur.io import limits
from demur.io.dicom.header import read_elements, reading_elements
from demur.io.formats import SLIDE_SUFFIXES, Container, container_of, head_of, opened_file, readable_container
from demur.io.images import jpeg, tiff
from demur.io.images.isolation import frame_in_child, frames_in_child
from demur.io.images.pixels import (
    Decoded,
    Pixels,
    Wanted,
    channels_to_8_bits,
    declared_range,
    frame_numbers,
    to_8_bits,
    value_range,
)

_WHOLE_SLIDE_CLASS = b"\x02\x00\x02\x00UI\x1e\x001.2.840.10008.5.1.4.1.1.77.1.6"
"""The element that names a DICOM file's class. Every file encodes it in the same way, near its start."""
_ANY_BIG_TIFF = (".btf", ".tf8")

JPEG_FORMATS = ("JPEG", "MPO")
_PICTURE_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_FAULTS = (OSError, ValueError, SyntaxError, EOFError, TypeError, KeyError, OverflowError, struct.error)
_WHITE_IS_ZERO = (262, 0)
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_FILLS_16_BITS = 64
"""A high byte of this or more is past what 14 bits can hold."""
_MAY_HOLD_ORIENTATION = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_SMALLEST_SIDE = 5
"""In an array, a shorter axis is likelier to be the channels, put first, than a side of the picture."""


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


def _damage(name: str) -> InputError:
    return InputError(f"{name} is damaged: part of its picture is corrupt or missing. Copy or export it again.")


@contextmanager
def opened_picture(file: IO[bytes], name: str) -> Iterator[ImageFile.ImageFile]:
    """Open with Pillow, and turn whatever a damaged file raises into a message.

    It takes no path: given one, Pillow maps a TIFF into memory and skips its rotation.
    """
    try:
        tiff.refuse_channels(file, name)
        with Image.open(file, formats=_PICTURE_FORMATS) as image:
            limits.check(image.width * image.height, limits.PIXELS, "pixels", name)
            yield image
    except Image.DecompressionBombError:
        raise LimitError(f"{name} has too many pixels; the limit is {limits.PIXELS:,}.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image, or is damaged.") from None
    except _FAULTS as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{name} could not be read: {cause}.") from None
        raise _damage(name) from None


def frame_count(image: Image.Image, file: IO[bytes], name: str) -> int:
    return tiff.frame_count(file, name) if isinstance(image, TiffImageFile) else 1


def _png_chunks(image: Image.Image, file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """The kind and length of each whole chunk of a PNG, with the file at its content. Other formats have none."""
    position, size = 8, file.seek(0, os.SEEK_END)
    while image.format == "PNG" and position + 12 <= size:
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8))
        position += length + 12
        if kind == b"IEND" or not kind.isalpha() or position > size:
            return
        yield kind, length


def upright_frame(image: Image.Image, file: IO[bytes], name: str, index: int) -> Image.Image:
    """One frame's stored values, decoded and turned upright."""
    image.seek(index)
    if image.format in JPEG_FORMATS:
        file.seek(0)
        damaged = jpeg.is_damaged(file.read())
    elif isinstance(image, TiffImageFile):
        limits.check(image.width * image.height, limits.PIXELS, "pixels", name)
        damaged = tiff.is_damaged(image.tag_v2, file)
    else:
        # Pillow does not check the checksums of a PNG's pixels.
        pixels = (kind + file.read(length) for kind, length in _png_chunks(image, file) if kind == b"IDAT")
        damaged = any(zlib.crc32(chunk) != int.from_bytes(file.read(4)) for chunk in pixels)
    if damaged:
        raise _damage(name)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def flatten(image: Image.Image, background: str) -> Image.Image:
    """RGB, with anything transparent laid over `background`."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def deep_grey(image: Image.Image) -> NDArray[Any] | None:
    """The values of a grey picture that is not plain bytes."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.SAMPLEFORMAT) == (2,) and tags.get(TiffImagePlugin.BITSPERSAMPLE) == (8,):
        return np.asarray(image).view(np.int8)
    return np.asarray(image) if image.mode[0] in "IF" else None


def as_shown(image: Image.Image, name: str, bits: int | None = None) -> Image.Image:
    """8-bit RGB. `bits` is how many its file says are in use."""
    if (values := deep_grey(image)) is None:
        return flatten(image, "white")
    if not np.isfinite(values).all():
        raise InputError(f"{name} could not be read: some pixel values are not finite. Save it with integer pixels.")
    grey = to_8_bits(values, *declared_range(values, bits, scaled_up=image.format == "PNG"))
    if _WHITE_IS_ZERO in getattr(image, "tag_v2", {}).items():
        grey = 255 - grey
    return Image.fromarray(grey).convert("RGB")


def _raw_modes(image: ImageFile.ImageFile) -> list[str]:
    """Pillow's names for how the bytes of each piece of a PNG or TIFF are laid out."""
    return [str(tile.args[0] if isinstance(tile.args, tuple) else tile.args) for tile in image.tile]


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.format == "PNG" and any(mode.endswith(";16B") for mode in _raw_modes(image))


def _unpacked_as(modes: list[str], file: IO[bytes], name: str, index: int) -> NDArray[np.uint16]:
    with opened_picture(file, name) as image:
        image.seek(index)
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
            for tile, mode in zip(image.tile, modes, strict=True)
        ]
        return np.asarray(upright_frame(image, file, name, index)).astype(np.uint16)


def _deep_colour(image: ImageFile.ImageFile, file: IO[bytes], name: str, index: int, bits: int | None) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it gives the low one."""
    modes = _raw_modes(image)
    in_planes = isinstance(image, TiffImageFile) and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    in_raw_planes = in_planes and image.info["compression"] == "raw"
    if isinstance(image, TiffImageFile) and in_raw_planes:
        modes = [f"{mode};16{'L' if image.tag_v2.prefix == b'II' else 'B'}" for mode in modes]
    high = _unpacked_as(modes, file, name, index)
    if high[..., :3].max() >= _FILLS_16_BITS:
        return Image.fromarray(high.astype(np.uint8))
    if in_planes and not in_raw_planes:
        raise InputError(
            f"{name} holds dark 16-bit colour in compressed planes, which demur does not read. Save it without "
            "compression, or as PNG."
        )
    if modes == ["LA;16B"]:
        low = _unpacked_as(["RGBA"], file, name, index)[..., [1, 1, 1, 3]]
    else:
        low = _unpacked_as([mode[:-1] + _OTHER_ORDER[mode[-1]] for mode in modes], file, name, index)
    values = high << 8 | low
    black, white = declared_range(values[..., :3], bits, scaled_up=image.format == "PNG")
    return Image.fromarray(high.astype(np.uint8) if white == 2**16 - 1 else channels_to_8_bits(values, black, white))


def _declared_bits(image: Image.Image, file: IO[bytes]) -> int | None:
    if isinstance(image, TiffImageFile):
        return tiff.declared_bits(image.tag_v2)
    return next((file.read(1)[0] for kind, length in _png_chunks(image, file) if kind == b"sBIT" and length), None)


def picture_frames(file: IO[bytes], name: str, wanted: Wanted) -> Iterator[Decoded]:
    with opened_picture(file, name) as image:
        frames, bits = frame_count(image, file, name), _declared_bits(image, file)
        for index in frame_numbers(wanted, frames, name):
            image.seek(index)
            if _has_deep_colour(image):
                shown = flatten(_deep_colour(image, file, name, index, bits), "white")
            else:
                shown = as_shown(upright_frame(image, file, name, index), name, bits)
            # Pillow reads every page of a stack into the same image.
            yield Decoded(shown.copy() if frames > 1 else shown, index, frames)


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


def orientation(image: Image.Image, file: IO[bytes]) -> int:
    """EXIF's number for the turn that makes the picture upright. 1 is none.

    Pillow's PNG reader decodes all the pixels in case metadata follows them, so it is asked only if some does.
    """
    kinds = [kind for kind, _ in _png_chunks(image, file)]
    late = kinds[kinds.index(b"IDAT") :] if b"IDAT" in kinds else []
    in_header = image.format == "PNG" and not any(kind in _MAY_HOLD_ORIENTATION for kind in late)
    exif = Image.Image.getexif(image) if in_header else image.getexif()
    turn = exif.get(ExifTags.Base.Orientation, 1)
    return int(turn) if turn in range(2, 9) else 1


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


def _to_bytes(values: NDArray[Any], name: str) -> Pixels:
    """Integers follow the rule for files. Floats are taken only where their scale is plain."""
    if values.dtype.kind in "ui":
        return channels_to_8_bits(values, *value_range(values if values.ndim == 2 else values[..., :3]))
    if values.dtype.kind != "f":
        raise InputError(f"{name} holds {values.dtype} values. Pixels are integers or floats.")
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1:
        return to_8_bits(values, 0, 1)
    if low >= 0 and high <= 255 and np.array_equal(values, values.round()):
        return values.astype(np.uint8)
    raise InputError(
        f"{name} holds floats from {low:g} to {high:g}, so its black and white are unknown. Give the pixels "
        "before any normalisation, as integers or as floats from 0 to 1."
    )


def picture_of(given: NDArray[Any] | Image.Image, name: str) -> Image.Image:
    """8-bit RGB, as the same picture in a file would be read. `given` is left as it is."""
    if isinstance(given, Image.Image):
        limits.check(given.width * given.height, limits.PIXELS, "pixels", name)
        try:
            return as_shown(ImageOps.exif_transpose(given.copy()), name)
        except (OSError, ValueError) as error:
            raise InputError(f"{name} could not be read: {error}.") from None
    values = given[..., 0] if given.ndim == 3 and given.shape[2] == 1 else given
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))
    if not is_picture or min(values.shape[:2]) < _SMALLEST_SIDE:
        raise InputError(
            f"{name} has the shape {given.shape}. An image is (height, width), or (height, width, channels) "
            "with 1, 3 or 4 channels. Give several as a list."
        )
    limits.check(values.shape[0] * values.shape[1], limits.PIXELS, "pixels", name)
    return as_shown(Image.fromarray(np.ascontiguousarray(_to_bytes(values, name))), name)
