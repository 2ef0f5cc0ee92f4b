"""DICOM masks: segmentation objects (SEG), and masks that are saved as ordinary images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import InputError
from demur.io.dicom.header import SEGMENTATIONS, dicom_header, reading_elements
from demur.io.formats import opened_file
from demur.io.images.decoding import Shape
from demur.io.images.isolation import frame_in_child
from demur.io.masks.values import Drawing, Labels, Layer, Plane

_LOSSY_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (50, 51, 81, 91, 203))
_EXPORT = "Export it on the image's own grid, or as PNG."


def is_segmentation(path: Path) -> bool:
    header = dicom_header(path)
    with reading_elements(path.name):
        return header.get("SOPClassUID") in SEGMENTATIONS or "SegmentSequence" in header


def _group_items(header: Any, frame: int, sequence: str) -> list[Any]:
    """A frame's own items of a functional group, or else those that all frames share."""
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((list(group.get(sequence)) for group in groups if group.get(sequence)), [])


def _vector(header: Any, frame: int, sequence: str, element: str) -> NDArray[np.float64] | None:
    holders = [*_group_items(header, frame, sequence), header]
    return next((np.array(holder.get(element), float) for holder in holders if holder.get(element)), None)


def _directions(header: Any, frame: int = 0) -> NDArray[np.float64] | None:
    return _vector(header, frame, "PlaneOrientationSequence", "ImageOrientationPatient")


def _position(header: Any, frame: int = 0) -> NDArray[np.float64] | None:
    return _vector(header, frame, "PlanePositionSequence", "ImagePositionPatient")


def image_geometry(image: Path) -> NDArray[np.float64]:
    """4 x 4: the unit directions of columns, rows and frames, and the place of the first pixel."""
    header, geometry = dicom_header(image), np.eye(4)
    with reading_elements(image.name):
        if (directions := _directions(header)) is not None and directions.any():
            across, down = directions.reshape(2, 3)
            geometry[:3, :3] = np.column_stack([across, down, np.cross(across, down)])
        first, second = _position(header), _position(header, 1)
        if first is not None:
            geometry[:3, 3] = first
            if second is not None and geometry[:3, 2] @ (second - first) < 0:
                geometry[:3, 2] *= -1
    return geometry


def dicom_planes(path: Path, name: str) -> Iterator[Plane]:
    header = dicom_header(path)
    with reading_elements(name):
        syntax = getattr(header, "file_meta", {}).get("TransferSyntaxUID")
        lossy = header.get("LossyImageCompression") == "01" or syntax in _LOSSY_SYNTAXES
        frames = int(header.get("NumberOfFrames") or 1)
    for index in range(frames):
        yield Plane(_frame_values(path, name, index), lossy)


def _frame_values(path: Path, name: str, index: int) -> NDArray[Any]:
    with opened_file(path, name) as file:
        return frame_in_child("dicom_values", file, name, index).values


def _frame_sources(header: Any, frame: int) -> list[Any]:
    derivations = _group_items(header, frame, "DerivationImageSequence")
    return [source for derivation in derivations for source in derivation.get("SourceImageSequence") or []]


def referenced_instances(header: Any, name: str) -> tuple[str, ...]:
    """The SOP instance UIDs that a segmentation refers to, those that its frames were drawn on first."""
    with reading_elements(name):
        frames = max(1, len(header.get("PerFrameFunctionalGroupsSequence") or []))
        items = [source for frame in range(frames) for source in _frame_sources(header, frame)]
        items += header.get("SourceImageSequence") or []
        for series in header.get("ReferencedSeriesSequence") or []:
            items += series.get("ReferencedInstanceSequence") or []
        uids = [item.get("ReferencedSOPInstanceUID") for item in items]
        return tuple(dict.fromkeys(str(uid) for uid in uids if uid))


def _check_same_grid(header: Any, frame: int, image: Any, name: str) -> None:
    own, wanted = _directions(header, frame), _directions(image)
    moved = own is not None and wanted is not None and not np.allclose(own, wanted, atol=0.01)
    preserved = {source.get("SpatialLocationsPreserved") for source in _frame_sources(header, frame)}
    if moved or preserved & {"NO", "REORIENTED_ONLY"}:
        raise InputError(f"{name} is turned, moved or resampled against its image. {_EXPORT}")


def _frames_drawn_on(header: Any, frame: int, image: Any, frames: int, name: str) -> list[int | None]:
    """The image's frames, from 0, that one frame of a SEG lies on. None stands for one that it does not name."""
    sources = _frame_sources(header, frame)
    own = [source for source in sources if source.get("ReferencedSOPInstanceUID") == image.SOPInstanceUID]
    if sources and not own:
        return []
    if not sources and len(referenced_instances(header, name)) > 1:
        raise InputError(f"{name} is for several images, and does not say which each of its frames is on. {_EXPORT}")
    _check_same_grid(header, frame, image, name)
    numbers = [int(number) for source in own for number in np.ravel(source.get("ReferencedFrameNumber") or [])]
    if any(not 1 <= number <= frames for number in numbers):
        raise InputError(f"{name} refers to a frame that its image, with {frames}, does not have.")
    return [number - 1 for number in numbers] or [None]


def _segment_labels(values: NDArray[Any], header: Any) -> Labels:
    if header.SegmentationType == "LABELMAP":
        return np.where(values == header.get("PixelPaddingValue", 0), 0, values.astype(np.int32) + 1)
    if header.SegmentationType == "FRACTIONAL":
        return np.asarray(values >= header.MaximumFractionalValue / 2).view(np.uint8)
    return np.asarray(values > 0).view(np.uint8)


def _segment_layers(path: Path, name: str, header: Any, image: Any, frames: int) -> Iterator[Layer]:
    placed = set()
    with reading_elements(name):
        for index in range(int(header.get("NumberOfFrames") or 1)):
            identities = _group_items(header, index, "SegmentIdentificationSequence")
            segment = identities[0].ReferencedSegmentNumber if identities else None
            for frame in _frames_drawn_on(header, index, image, frames, name):
                if (segment, frame) in placed:
                    raise InputError(f"{name} does not say which frame of its image each of its own is on. {_EXPORT}")
                placed.add((segment, frame))
                yield Layer(_segment_labels(_frame_values(path, name, index), header), frame)


def segmentation_drawing(path: Path, name: str, image: Path, image_header: Any, shape: Shape) -> Drawing:
    """`image_header` is None for an image that is not DICOM."""
    header = dicom_header(path)
    with reading_elements(name):
        size = header.Columns, header.Rows
        instance = image_header.get("SOPInstanceUID") if image_header else None
    if instance not in referenced_instances(header, name):
        raise InputError(
            f"{name} is a DICOM segmentation of another image than {image.name}. Pair it with the DICOM file "
            "that it was drawn on."
        )
    if size != shape.size:
        raise InputError(f"{name} is {size[0]} x {size[1]} and its image {shape.size[0]} x {shape.size[1]}. {_EXPORT}")
    return Drawing(shape.size, _segment_layers(path, name, header, image_header, shape.frames))
