"""DICOM pixels, decoded in a child process. `dicom_picture` is what runs there."""

from typing import IO, Any

from numpy.typing import NDArray

from demur.io.images.isolation import decode_apart
from demur.io.images.pixels import Decoded


def decode_dicom(file: IO[bytes], name: str, frame: int | None) -> Decoded:
    """One frame as a viewer would show it."""
    return decode_apart("dicom", file, name, frame).as_decoded()


def stored_values(file: IO[bytes], name: str, frame: int | None) -> NDArray[Any]:
    """One frame of any object that has pixels, with no rescale, window, palette or inversion.

    `(rows, columns)`, or `(rows, columns, 3)` in RGB. Single bits come as 0 and 1.
    """
    return decode_apart("dicom_values", file, name, frame).values
