"""The one entry point for decoding an image file.

Images, boxes and masks all share one orientation: upright, as a viewer shows the file once its
EXIF rotation is applied.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from PIL import Image

from demur.data.boxes import Size
from demur.errors import InputError
from demur.io.formats import PICTURE_SUFFIXES, SLIDE_SUFFIXES, why_unread
from demur.io.images import tiff
from demur.io.images.pictures import decode_picture, frame_count, opened_picture, orientation
from demur.io.images.pixels import Decoded

Container = Literal["picture", "dicom", "video", "other"]

_HEAD_BYTES = 512
_PICTURE_MARKS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"BM")
_MOVIE_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_STILL_BRANDS = {
    **dict.fromkeys((b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"), ".heic"),
    **dict.fromkeys((b"avif", b"avis"), ".avif"),
}
_WHOLE_SLIDE_CLASS = b"\x02\x00\x02\x00UI\x1e\x001.2.840.10008.5.1.4.1.1.77.1.6"
"""The element that names a DICOM file's class. Every file encodes it in the same way, near its start."""
_ANY_BIG_TIFF = (".btf", ".tf8")


class Shape(NamedTuple):
    """An image's upright size, its number of frames, and whether EXIF turns or mirrors it."""

    size: Size
    frames: int = 1
    turned: bool = False


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def container_of(file: IO[bytes]) -> Container:
    head = _head(file)
    if head[128:132] == b"DICM":
        return "dicom"
    if head.startswith(_PICTURE_MARKS) or head[8:12] == b"WEBP":
        return "picture"
    is_movie = head[4:8] in _MOVIE_BOXES and head[8:12] not in _STILL_BRANDS
    return "video" if is_movie or head[8:12] == b"AVI " else "other"


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return container_of(file) == "dicom"


def holds_slide(file: IO[bytes], name: str) -> bool:
    suffix = Path(name).suffix.lower()
    if suffix in SLIDE_SUFFIXES and suffix not in _ANY_BIG_TIFF:
        return True
    return _WHOLE_SLIDE_CLASS in _head(file) if container_of(file) == "dicom" else tiff.is_slide(file)


def refuse_unread_format(file: IO[bytes], name: str) -> None:
    """By its name, or as a phone's HEIC or AVIF picture that was given another."""
    if reason := why_unread(Path(name + _STILL_BRANDS.get(_head(file)[8:12], ""))):
        raise InputError(f"{name} is {reason}")


@contextmanager
def opened_file(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{name} could not be read: {error.strerror}.") from None


def decode(file: IO[bytes], name: str, frame: int | None = None) -> Decoded:
    """Decode by content, whatever the file is called. `name` is for messages."""
    if holds_slide(file, name):
        raise InputError(
            f"{name} is a whole slide, which is read in tiles from a file on disk. Give the file to demur predict, "
            "or export a region of it as PNG."
        )
    container = container_of(file)
    if container == "dicom":
        from demur.io.dicom.decoding import decode_dicom

        return decode_dicom(file, name, frame)
    if container == "video":
        from demur.io.images.video import decode_video

        return decode_video(file, name, frame)
    if container == "other":
        refuse_unread_format(file, name)
    return decode_picture(file, name, frame)


def read_image(path: Path, frame: int | None = None) -> Decoded:
    with opened_file(path, path.name) as file:
        return decode(file, path.name, frame)


def dicom_header(path: Path) -> Any:
    from demur.io.dicom.elements import read_header

    with opened_file(path, path.name) as file:
        return read_header(file, path.name)


def image_shape(path: Path) -> Shape:
    """From the header alone, but for a video."""
    with opened_file(path, path.name) as file:
        container = container_of(file)
        if container == "picture":
            with opened_picture(file, path.name) as image:
                turn = orientation(image, file)
                on_its_side = turn >= 5 and image.format != "TIFF"  # Pillow gives a TIFF's size upright.
                size = (image.height, image.width) if on_its_side else image.size
                return Shape(size, frame_count(image, file, path.name), turn != 1)
        if container == "dicom":
            from demur.io.dicom.elements import stated_shape

            if stated := stated_shape(file, path.name):
                return Shape(*stated)
    decoded = read_image(path)
    return Shape(decoded.image.size, decoded.frames)


def image_size(path: Path) -> Size:
    """Upright width and height."""
    return image_shape(path).size


def pixel_digest(image: Image.Image) -> str:
    """The same for identical pictures, whatever their file names and containers."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:20]
