"""Read a mask in any format, and turn it into boxes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image

from demur.data.boxes import Box
from demur.data.labels import listed
from demur.errors import DemurError, InputError, option
from demur.io import slides
from demur.io.dicom.header import dicom_header
from demur.io.formats import Container, is_volume, opened_file, readable_container
from demur.io.images.decoding import Shape, image_shape
from demur.io.images.pictures import JPEG_FORMATS, deep_grey, flatten, frame_count, opened_picture, upright_frame
from demur.io.images.pixels import choose_frame
from demur.io.masks import dicom as mask_dicom
from demur.io.masks.values import Drawing, Labels, Layer, Plane, is_picture, lesion_labels, refuse_one_value
from demur.io.masks.volumes import read_volume, volume_drawing
from demur.io.rows import Row
from demur.progress import Notices, track

_SPECK_PIXELS = 16
_SHAPE_TOLERANCE = 0.02
_FRAMES_JUDGED = 16
_ONE_LESION_FILLS = 0.8


class EmptyMaskError(InputError):
    """A mask marks no lesion."""


class UnreadImageError(InputError):
    """The image that a mask is for can't be read. It is no fault of the mask."""


class MaskBox(NamedTuple):
    box: Box
    frame: int | None
    """The frame that was asked for, or else the one of several that the mask was drawn on."""
    several: bool = False
    """The box is round several labels, or parts that lie apart."""
    scaled: bool = False


def _container(path: Path, name: str) -> Container:
    with opened_file(path, name) as file:
        return readable_container(file, name)


def _shape_of_image(image: Path, frame: int | None) -> Shape:
    try:
        shape = Shape(slides.slide_size(image)) if slides.is_slide(image) else image_shape(image)
        choose_frame(frame, shape.frames, image.name)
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


def _read(mask: Path, name: str, image: Path, shape: Shape) -> Drawing:
    image_is_dicom = _container(image, image.name) == "dicom"
    if is_volume(mask):
        return volume_drawing(mask, name, shape, mask_dicom.image_geometry(image) if image_is_dicom else np.eye(4))
    container = _container(mask, name)
    if container == "video":
        raise InputError(f"{name} is a video. Save the mask of one frame as PNG, or of all as a TIFF stack.")
    if container == "dicom" and mask_dicom.is_segmentation(mask):
        header = dicom_header(image) if image_is_dicom else None
        return mask_dicom.segmentation_drawing(mask, name, image, header, shape)
    own = image_shape(mask)
    if own.frames not in (1, shape.frames):
        raise InputError(
            f"{name} has {own.frames} frames and its image {shape.frames}. Give it one for each of the image's, "
            "or one in all."
        )
    planes = mask_dicom.dicom_planes(mask, name) if container == "dicom" else _picture_planes(mask, name)
    return Drawing(own.size, _layers_of(planes, own.frames, name))


def _boxes_of(parts: Labels, least_pixels: int) -> list[Box]:
    sizes = np.bincount(parts.ravel())[1:]
    return [
        Box(columns.start, rows.start, columns.stop, rows.stop)
        for size, (rows, columns) in zip(sizes, scipy.ndimage.find_objects(parts), strict=True)
        if size >= least_pixels
    ]


def _lesion_boxes(labels: Labels) -> list[Box]:
    """A box for each connected part of each label, in reading order."""
    parts, count = np.zeros(labels.shape, np.int32), 0
    marked = labels != 0
    numbered = np.zeros(labels.shape, np.int32)
    numbered[marked] = np.unique(labels[marked], return_inverse=True)[1] + 1
    for number, around in enumerate(scipy.ndimage.find_objects(numbered), 1):
        own, found = scipy.ndimage.label(numbered[around] == number, structure=np.ones((3, 3)))
        parts[around] += np.where(own > 0, own + count, 0)
        count += found
    return sorted(_boxes_of(parts, _SPECK_PIXELS), key=lambda box: box.ymin)


def _holds_several(labels: Labels, box: Box) -> bool:
    inside = labels[int(box.ymin) : int(box.ymax), int(box.xmin) : int(box.xmax)]
    if len(np.unique(inside[inside != 0])) > 1:
        return True
    parts = _boxes_of(scipy.ndimage.label(inside != 0, structure=np.ones((3, 3)))[0], 1)
    return max(part.width * part.height for part in parts) < _ONE_LESION_FILLS * box.width * box.height


def _around_all(boxes: list[Box]) -> Box:
    xmins, ymins, xmaxes, ymaxes = zip(*boxes, strict=True)
    return Box(min(xmins), min(ymins), max(xmaxes), max(ymaxes))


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


def mask_boxes(mask: Path, image: Path, frame: int | None, components: bool) -> list[MaskBox]:
    """The box of the whole mask, or one for each connected part of each label, in the image's upright pixels.

    With no `frame` asked for, a mask of several gives the one on which it marks most. A mask that is a
    picture of another size is scaled.
    """
    name, shape = f"The mask {mask.name}", _shape_of_image(image, frame)
    drawing = _read(mask, name, image, shape)
    across, down = shape.size[0] / drawing.size[0], shape.size[1] / drawing.size[1]
    areas: Counter[int | None] = Counter()
    boxes: defaultdict[int | None, list[Box]] = defaultdict(list)
    mixed = set()
    for labels, drawn_on in drawing.layers:
        marked = labels != 0
        if found := _lesion_boxes(labels) if components else _boxes_of(marked.view(np.uint8), 1):
            areas[drawn_on] += int(marked.sum())
            boxes[drawn_on] += found
            if not components and (len(boxes[drawn_on]) > 1 or _holds_several(labels, found[0])):
                mixed.add(drawn_on)
    if not areas:
        raise EmptyMaskError(f"{name} is empty.")
    if abs(across / down - 1) > _SHAPE_TOLERANCE:
        raise InputError(
            f"{name} is {drawing.size[0]} x {drawing.size[1]} and its image {shape.size[0]} x {shape.size[1]}: "
            "another shape. Was one of them rotated, cropped or stretched?"
        )
    used = _frame_to_use(areas, frame, shape, name)
    chosen = boxes[used] if components else [_around_all(boxes[used])]
    on_frame = used if frame is None and shape.frames > 1 else frame
    return [MaskBox(box.scaled(across, down), on_frame, used in mixed, drawing.size != shape.size) for box in chosen]


def _planes_to_judge(path: Path, container: Container) -> Iterator[Plane]:
    if is_volume(path):
        frames = np.moveaxis(read_volume(path, path.name).voxels[0], -1, 0)
        return (Plane(values) for values in frames if values.any())
    image_shape(path)  # Refuses what holds no picture.
    return (mask_dicom.dicom_planes if container == "dicom" else _picture_planes)(path, path.name)


def looks_like_mask(path: Path) -> bool:
    """Whether a file holds a few flat values or a DICOM segmentation. False if it can't be read."""
    try:
        container = "other" if is_volume(path) else _container(path, path.name)
        if container == "video" or slides.is_slide(path):
            return False
        if container == "dicom" and mask_dicom.is_segmentation(path):
            return True
        return not any(map(is_picture, islice(_planes_to_judge(path, container), _FRAMES_JUDGED)))
    except DemurError:
        return False


def segmented_instances(path: Path) -> tuple[str, ...]:
    """The SOP instance UIDs that a DICOM segmentation refers to. Any other file that can be read has none."""
    if _container(path, path.name) == "dicom" and mask_dicom.is_segmentation(path):
        return mask_dicom.referenced_instances(dicom_header(path), path.name)
    return ()


def boxes_from_masks(rows: list[Row], components: bool, notices: Notices) -> list[Row]:
    """The rows, with a box for each mask. An empty mask is a fault, unless all those of its class are empty."""
    if not any(row.mask for row in rows):
        return rows
    boxed, empty, several, scaled, chosen_frames = [], [], [], [], 0
    for row in track(rows, "Reading masks", len(rows)):
        if not row.mask or row.box or row.fault:
            boxed.append(row)
            continue
        try:
            found = mask_boxes(row.mask, row.path, row.frame, components)
        except UnreadImageError:
            boxed.append(row)  # Decoding the image reports this.
        except InputError as error:
            boxed.append(replace(row, fault=str(error)))
            if isinstance(error, EmptyMaskError):
                empty.append(boxed[-1])
        else:
            boxed += [replace(row, box=own.box, frame=own.frame) for own in found]
            chosen_frames += found[0].frame != row.frame
            if found[0].several:
                several.append(row.mask.name)
            if found[0].scaled:
                scaled.append(row.mask.name)
    if several:
        notices.add(
            f"{len(several)} masks, such as {min(several)}, mark several things, and each is boxed as a whole. Keep "
            "only the lesion in them, or make each part a case with "
            f"{option('overrides', {'mask_cases': 'components'})}."
        )
    if scaled:
        notices.add(
            f"{len(scaled)} masks, such as {min(scaled)}, have another size than their images, and were scaled to "
            "them. That is wrong if they are of a crop."
        )
    with_lesions = {row.label for row in boxed if row.box}
    if with_lesions and (without := sorted({row.label for row in empty} - with_lesions - {""})):
        notices.add(f"Every mask of the class {listed(without)} is empty, so its images are cases with no box.")
        for row in (row for row in empty if row.label in without):
            row.fault = ""
    if chosen_frames:
        notices.add(
            f"{chosen_frames} cines are read at the frame where their mask is largest. A frame column picks another."
        )
    return boxed
