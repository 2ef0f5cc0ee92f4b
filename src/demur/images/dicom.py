"""DICOM pixels as a viewer would show them."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import pixels
from pydicom.errors import BytesLengthException, InvalidDicomError

from demur.errors import InputError
from demur.images import limits
from demur.images.pixels import Decoded, Pixels, choose_frame, to_8_bits, value_range

_FAULTS = (
    *(InvalidDicomError, BytesLengthException, struct.error, zlib.error, AttributeError, EOFError, LookupError),
    *(OSError, RuntimeError, StopIteration, TypeError, ValueError),
)


@contextmanager
def _faults_named(name: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise InputError(f"{name} is not a readable DICOM image: {' '.join(str(error).split())}") from None


def patient_of(path: Path) -> str:
    """The header's patient id, else its study's, else an empty string. It only groups cases, and is never shown."""
    with _faults_named(path.name), warnings.catch_warnings(action="ignore"):
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["PatientID", "StudyInstanceUID"])
        return str(header.get("PatientID") or "").strip() or str(header.get("StudyInstanceUID") or "").strip()


def _lift_frame_settings(dataset: pydicom.Dataset, frame: int) -> None:
    """Enhanced multi-frame files keep the rescale and the window in functional groups."""
    for groups, index in (("SharedFunctionalGroupsSequence", 0), ("PerFrameFunctionalGroupsSequence", frame)):
        for group in list(dataset.get(groups) or [])[index : index + 1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in list(group.get(macro) or [])[:1]:
                    dataset.update(item)


def _grey(stored: NDArray[Any], dataset: pydicom.Dataset) -> Pixels:
    """The modality transform, then the first VOI table or window, then MONOCHROME1's inversion."""
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("VOILUTSequence"):
        values = pixels.apply_voi(values.round().astype(np.int64), dataset)
        black, white = 0.0, 2.0 ** dataset.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif dataset.get("WindowCenter") is not None and dataset.get("WindowWidth"):
        with np.errstate(over="ignore"):
            black, white = pixels.apply_windowing(np.array([-1e12, 1e12]), dataset)
            values = pixels.apply_windowing(values, dataset)
    elif not np.array_equal(values, stored):
        black, white = float(values.min()), float(values.max())
    elif stored.dtype.kind == "u" and dataset.BitsStored < 16:
        black, white = 0.0, 2.0**dataset.BitsStored - 1
    else:
        black, white = value_range(stored)
    shown = to_8_bits(values, black, white)
    return 255 - shown if dataset.PhotometricInterpretation == "MONOCHROME1" else shown


def _colour(stored: NDArray[Any], dataset: pydicom.Dataset) -> Pixels:
    """Apply a palette. pydicom has already turned YBR into RGB."""
    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return to_8_bits(stored, 0, 2**dataset.BitsStored - 1)
    coloured = pixels.apply_color_lut(stored, dataset)[..., :3]
    return to_8_bits(coloured, 0, 255 if coloured.max() < 256 else 65535)


def decode_dicom(file: IO[bytes], name: str, frame: int | None) -> Decoded:
    with _faults_named(name):
        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        if "Rows" not in dataset:
            raise ValueError("it holds no picture")
        frames = int(dataset.get("NumberOfFrames") or 1)
        limits.check(dataset.Rows * dataset.Columns, limits.PIXELS, "pixels", name)
        limits.check(frames, limits.FRAMES, "frames", name)
        index = choose_frame(frame, frames, name)
        file.seek(0)
        deflated = dataset.file_meta.TransferSyntaxUID.is_deflated
        source: Any = pydicom.dcmread(file) if deflated else file
        stored = pixels.pixel_array(source, index=index)
        _lift_frame_settings(dataset, index)
        convert = _grey if dataset.PhotometricInterpretation.startswith("MONOCHROME") else _colour
        return Decoded(Image.fromarray(convert(stored, dataset)).convert("RGB"), index, frames)
