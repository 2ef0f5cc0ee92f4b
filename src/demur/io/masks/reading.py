"""Read a mask, whether a picture, DICOM, a DICOM segmentation (SEG) or a volume, and turn it into boxes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

from demur.data.boxes import Box
from demur.errors import DemurError, InputError, option
from demur.io import slides
from demur.io.dicom.header import SEGMENTATIONS, dicom_header, is_lossy, reading_elements
from demur.io.formats import Container, is_volume, opened_file, readable_container
from demur.io.images.decoding import (
    JPEG_FORMATS,
    Shape,
    deep_grey,
    flatten,
    frame_count,
    image_shape,
    opened_picture,
    upright_frame,
)
from demur.io.images.isolation import frame_in_child
from demur.io.images.pixels import frame_numbers
from demur.io.masks.values import Drawing, Labels, Layer, Plane, is_picture, lesion_labels, refuse_one_value
from demur.io.masks.volumes import read_volume, volume_drawing
from demur.io.rows import Row
from demur.progress import Notices, track

_SPECK_PIXELS = 16
_SHAPE_TOLERANCE = 0.02
_FRAMES_JUDGED = 16
_ONE_LESION_FILLS, _SOLID = 0.8, 0.4

_EXPORT = "Export it on the image's own grid, or as PNG."


class EmptyMaskError(InputError):
    """A mask marks no lesion."""


class UnreadImageError(InputError):
    """The image that a mask is for can't be read. It is no fault of the mask."""


class MaskBox(NamedTuple):
    box: Box
    frame: int | None
    """The frame that was asked for, or else the one of several that the mask was drawn on."""
    scaled: bool = False


def _container(path: Path, name: str) -> Container:
    with opened_file(path, name) as file:
        return readable_container(file, name)


def _shape_of_image(image: Path, frame: int | None) -> Shape:
    try:
        shape = Shape(slides.slide_size(image)) if slides.is_slide(image) else image_shape(image)
        frame_numbers(frame, shape.frames, image.name)
    except InputError as error:
        raise UnreadImageError(str(error)) from None
    return shape


def _layers_of(planes: Iterator[Plane], frames: int, name: str) -> Iterator[Layer]:
    for index, plane in enumerate(planes):
        if frames == 1:
            refuse_one_value(plane, name)
        yield Layer(lesion_labels(plane, name), index if frames > 1 else None)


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


def _picture_planes(path: Path, name: str) -> Iterator[Plane]:
    """Each frame, upright."""
    with opened_file(path, name) as file:
        is_lossy_webp = file.read(16)[8:] == b"WEBPVP8 "
        with opened_picture(file, name) as image:
            lossy = image.format in JPEG_FORMATS or image.info.get("compression") == "jpeg" or is_lossy_webp
            for index in range(frame_count(image, file, name)):
                yield _plane(upright_frame(image, file, name, index), lossy)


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


def _frame_values(path: Path, name: str, index: int) -> NDArray[Any]:
    with opened_file(path, name) as file:
        return frame_in_child("dicom_values", file, name, index).values


def dicom_planes(path: Path, name: str) -> Iterator[Plane]:
    header = dicom_header(path)
    with reading_elements(name):
        lossy, frames = is_lossy(header), int(header.get("NumberOfFrames") or 1)
    for index in range(frames):
        yield Plane(_frame_values(path, name, index), lossy)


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


def segmentation_drawing(path: Path, name: str, image: Path, shape: Shape) -> Drawing:
    header = dicom_header(path)
    image_header = dicom_header(image) if _container(image, image.name) == "dicom" else None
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


def _read(mask: Path, name: str, image: Path, shape: Shape) -> Drawing:
    image_is_dicom = _container(image, image.name) == "dicom"
    if is_volume(mask):
        return volume_drawing(mask, name, shape, image_geometry(image) if image_is_dicom else np.eye(4))
    container = _container(mask, name)
    if container == "video":
        raise InputError(f"{name} is a video. Save the mask of one frame as PNG, or of all as a TIFF stack.")
    if container == "dicom" and is_segmentation(mask):
        return segmentation_drawing(mask, name, image, shape)
    own = image_shape(mask)
    if own.frames not in (1, shape.frames):
        raise InputError(
            f"{name} has {own.frames} frames and its image {shape.frames}. Give it one for each of the image's, "
            "or one in all."
        )
    planes = dicom_planes(mask, name) if container == "dicom" else _picture_planes(mask, name)
    return Drawing(own.size, _layers_of(planes, own.frames, name))


def _boxes_of(parts: Labels, least_pixels: int) -> list[Box]:
    sizes = np.bincount(parts.ravel())[1:]
    return [
        Box(columns.start, rows.start, columns.stop, rows.stop)
        for size, (rows, columns) in zip(sizes, scipy.ndimage.find_objects(parts), strict=True)
        if size >= least_pixels
    ]


def _lesion_boxes(labels: Labels, least_pixels: int) -> list[Box]:
    """A box for each connected part of each label, in reading order."""
    parts, count = np.zeros(labels.shape, np.int32), 0
    marked = labels != 0
    numbered = np.zeros(labels.shape, np.int32)
    numbered[marked] = np.unique(labels[marked], return_inverse=True)[1] + 1
    for number, around in enumerate(scipy.ndimage.find_objects(numbered), 1):
        own, found = scipy.ndimage.label(numbered[around] == number, structure=np.ones((3, 3)))
        parts[around] += np.where(own > 0, own + count, 0)
        count += found
    return sorted(_boxes_of(parts, least_pixels), key=lambda box: box.ymin)


def _is_one_lesion(parts: list[Box], box: Box, pixels: int) -> bool:
    """A line round a lesion spans the box too, but leaves most of it empty."""
    is_solid = len(parts) == 1 or pixels >= _SOLID * box.area
    return is_solid and max(part.area for part in parts) >= _ONE_LESION_FILLS * box.area


def _frame_to_use(areas: Counter[int | None], frame: int | None, shape: Shape, name: str) -> int | None:
    """A key of `areas`, where None is a mask that names no frame."""
    if None in areas:
        if len(areas) > 1:
            raise InputError(f"{name} names the frame of some of its segments and not of others. Export it again.")
        if frame is None and shape.frames > 1:
            raise InputError(
                f"{name} is of one frame, and its image has {shape.frames}. Which was it drawn on? Give it, "
                "counted from 0, in a manifest column called frame."
            )
        return None
    largest = max(sorted(own for own in areas if own is not None), key=areas.__getitem__)
    if frame is not None and frame not in areas:
        raise InputError(
            f"{name} marks nothing on frame {frame}, and most on frame {largest}. Frames are counted from 0: "
            "correct the frame column, or leave it empty."
        )
    return largest if frame is None else frame


def mask_boxes(mask: Path, image: Path, frame: int | None, cases: str | None) -> list[MaskBox]:
    """The box of the `whole` mask, or those of the `components` of each label, in the image's upright pixels.

    With no `cases`, it must mark one thing. With no `frame`, a mask of several gives the one on which it marks most.
    A mask that is a picture of another size is scaled.
    """
    name, shape = f"The mask {mask.name}", _shape_of_image(image, frame)
    drawing = _read(mask, name, image, shape)
    across, down = shape.size[0] / drawing.size[0], shape.size[1] / drawing.size[1]
    areas: Counter[int | None] = Counter()
    boxes: defaultdict[int | None, list[Box]] = defaultdict(list)
    for labels, drawn_on in drawing.layers:
        if found := _lesion_boxes(labels, _SPECK_PIXELS if cases == "components" else 1):
            areas[drawn_on] += int(np.count_nonzero(labels))
            boxes[drawn_on] += found
    if not areas:
        raise EmptyMaskError(f"{name} is empty.")
    if abs(across / down - 1) > _SHAPE_TOLERANCE:
        raise InputError(
            f"{name} is {drawing.size[0]} x {drawing.size[1]} and its image {shape.size[0]} x {shape.size[1]}: "
            "another shape. Was one of them rotated, cropped or stretched?"
        )
    used = _frame_to_use(areas, frame, shape, name)
    chosen = boxes[used] if cases == "components" else [Box.round(boxes[used])]
    if cases is None and not _is_one_lesion(boxes[used], chosen[0], areas[used]):
        raise InputError(
            f"{name} marks several things. Keep only the lesion in it, or add {option('mask_cases', 'components')} if "
            f"each is a lesion, or {option('mask_cases', 'whole')} if they are parts of one."
        )
    on_frame = used if frame is None and shape.frames > 1 else frame
    return [MaskBox(box.scaled(across, down), on_frame, drawing.size != shape.size) for box in chosen]


def _planes_to_judge(path: Path, container: Container) -> Iterator[Plane]:
    if is_volume(path):
        voxels = read_volume(path, path.name).voxels[0]
        frames = np.moveaxis(voxels, voxels.shape.index(1) if 1 in voxels.shape else -1, 0)
        return (Plane(values) for values in frames if values.any())
    image_shape(path)  # Refuses what holds no picture.
    return (dicom_planes if container == "dicom" else _picture_planes)(path, path.name)


def looks_like_mask(path: Path) -> bool:
    """Whether a file holds a few flat values or a DICOM segmentation. False if it can't be read."""
    try:
        container = "other" if is_volume(path) else _container(path, path.name)
        if container == "video" or slides.is_slide(path):
            return False
        if container == "dicom" and is_segmentation(path):
            return True
        return not any(map(is_picture, islice(_planes_to_judge(path, container), _FRAMES_JUDGED)))
    except DemurError:
        return False


def boxes_from_masks(rows: list[Row], cases: str | None, empty_is_plain: bool, notices: Notices) -> list[Row]:
    """The rows, with a box for each mask. An empty mask means no lesion.

    Unless `empty_is_plain`, it is a fault in a class whose other masks mark one, or if no mask does.
    """
    if not any(row.mask for row in rows):
        return rows
    boxed, empty, scaled, chosen_frames = [], [], [], 0
    for row in track(rows, "Reading masks", len(rows)):
        if not row.mask or row.box or row.fault:
            boxed.append(row)
            continue
        try:
            found = mask_boxes(row.mask, row.path, row.frame, cases)
        except UnreadImageError:
            boxed.append(row)  # Decoding the image reports this.
        except InputError as error:
            boxed.append(replace(row, fault=str(error)))
            if isinstance(error, EmptyMaskError):
                empty.append(boxed[-1])
        else:
            boxed += [replace(row, box=own.box, frame=own.frame) for own in found]
            chosen_frames += found[0].frame != row.frame
            if found[0].scaled:
                scaled.append(row.mask.name)
    if scaled:
        notices.add(
            f"{len(scaled)} masks, such as {min(scaled)}, have another size than their images, and were scaled to "
            "them. That is wrong if they are of a crop."
        )
    with_lesions = {row.label for row in boxed if row.box}
    plain = [row for row in empty if empty_is_plain or (with_lesions and row.label not in with_lesions)]
    for row in plain:
        row.fault = ""
    if plain:
        notices.add(f"{len(plain)} masks are empty, so their images are cases with no box.")
    if chosen_frames:
        notices.add(
            f"{chosen_frames} cines are read at the frame where their mask is largest. A frame column picks another."
        )
    return boxed
