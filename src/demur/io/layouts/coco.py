"""COCO JSON, as labelling tools export it. A `bbox` is x, y, width, height."""

from dataclasses import replace
from pathlib import Path

from demur.data.boxes import Box
from demur.errors import InputError
from demur.io.layouts.attributes import Annotated
from demur.io.layouts.documents import (
    Fields,
    as_fields,
    as_list,
    is_true,
    number,
    numbers,
    records,
    single_values,
    stated_size,
    text,
)
from demur.io.layouts.shapes import box_of_counts, box_round, coco_counts, pairs, turned_box
from demur.io.locating import find_images, split_named_by
from demur.io.rows import ReadOptions, Row

_IMAGE_KEYS = ("id", "file_name", "width", "height", "license", "flickr_url", "coco_url", "date_captured", "path")
_OBJECT_KEYS = ("id", "image_id", "category_id", "area", "iscrowd", "ignore", "num_keypoints", "segmentation", "bbox")
_SAME_BOX = 0.9
_SCORES = "Some annotations have a score, so their boxes and classes may be a detector's and not a person's."
_CVAT_MASKS = "CVAT marks every brush mask as iscrowd, so its masks were read as single lesions."


def is_coco(document: object) -> bool:
    images = as_list(as_fields(document).get("images"))
    return "file_name" in as_fields(images[0]) if images else {"images", "categories"} <= as_fields(document).keys()


def is_captions(document: object) -> bool:
    return any("caption" in as_fields(own) for own in as_list(as_fields(document).get("annotations"))[:1])


def _mask_box(mask: Fields, where: str) -> Box:
    size, packed = numbers(as_list(mask.get("size")), f"{where}: its mask's size"), mask.get("counts")
    if len(size) != 2:
        raise InputError(f"{where}: its mask has no size of two numbers.")
    counts = coco_counts(packed, where) if isinstance(packed, str) else numbers(as_list(packed), f"{where}: a count")
    # COCO counts down each column, so its mask is read on its side.
    top, left, bottom, right = box_of_counts(counts, (int(size[0]), int(size[1])), where)
    return Box(left, top, right, bottom)


def _refuse_corners(as_corners: Box, as_size: Box, outline: object, where: str) -> None:
    """An outline shows which way its bbox was meant."""
    polygons = [numbers(as_list(own), f"{where}: a point") for own in as_list(outline)]
    if (
        not polygons
        or any(len(own) < 6 or len(own) % 2 for own in polygons)
        or min(as_corners.width, as_corners.height) <= 0
    ):
        return
    drawn = box_round([point for own in polygons for point in pairs(own, where)], where)
    if as_corners.overlap(drawn) > _SAME_BOX > as_size.overlap(drawn):
        raise InputError(f"{where}: its polygon shows its bbox to be two corners. Export it as x, y, width and height.")


def _box(annotation: Fields, rotation: str, where: str) -> Box:
    outline = annotation.get("segmentation")
    edges = numbers(as_list(annotation.get("bbox")), f"{where}: an edge of its bbox")
    degrees = number(rotation or 0, f"{where}: its rotation")
    if any(edges) and len(edges) != 4:
        raise InputError(f"{where}: its bbox has {len(edges)} numbers. Export it as x, y, width and height.")
    # Tools differ on whether a turned shape's bbox is turned already. Its outline always is.
    if any(edges) and not (degrees and outline):
        x, y, width, height = edges
        _refuse_corners(Box(*edges), Box(x, y, x + width, y + height), outline, where)
        return turned_box(Box(x, y, x + width, y + height), degrees, where)
    if isinstance(outline, dict):
        return _mask_box(outline, where)
    polygons = [as_list(own) for own in as_list(outline)]
    if not any(polygons):
        raise InputError(f"{where} has neither a bbox of four numbers nor a polygon nor a mask.")
    return box_round([point for own in polygons for point in pairs(numbers(own, f"{where}: a point"), where)], where)


def _classes(document: Fields, name: str) -> dict[str, str]:
    """Roboflow lists the project itself as category 0, above the real ones. It is no class."""
    categories = records(document.get("categories"), f"{name}: 'categories'")
    parents = {text(own.get("supercategory")) for own in categories}
    names = [text(own.get("name")) for own in categories]
    classes: dict[str, str] = {}
    for category, label in zip(categories, names, strict=True):
        identity = text(category.get("id"))
        is_project = identity == "0" and category.get("supercategory") == "none" and label in parents
        label = "" if is_project and names.count(label) == 1 else label
        if classes.setdefault(identity, label) != label:
            raise InputError(f"{name}: two categories have the id {identity}. Give each its own.")
    return classes


def _images(document: Fields, path: Path, options: ReadOptions, listing: Annotated) -> dict[str, Row]:
    images = records(document["images"], f"{path.name}: 'images'")
    names = [text(image.get("file_name")).replace("\\", "/") for image in images]
    if not all(names):
        raise InputError(f"{path.name}: image {names.index('') + 1} has no file_name. Export it again.")
    split = split_named_by(path)
    located = find_images(names, path, split or path.stem.partition("_")[2], options)
    listing.notes += located.notes
    rows: dict[str, Row] = {}
    for image, name, found in zip(images, names, located.paths, strict=True):
        size = stated_size(image.get("width"), image.get("height"), f"{path.name}, {name}")
        own = single_values(image, _IMAGE_KEYS) | single_values(as_fields(image.get("attributes")))
        listing.image_classes.update(own.keys() & {"label", "class", "diagnosis"})
        row = Row(name, found, split=split, stated_size=size, extra=own)
        if video := own.get("video_id"):
            row.video = f"{path}, video {video}"
        if rows.setdefault(text(image.get("id")), row) is not row:
            raise InputError(f"{path.name}: two images have the id {text(image.get('id'))}. Give each its own.")
    return rows


def _object(annotation: Fields, whole: Row, classes: dict[str, str], where: str, listing: Annotated) -> Row:
    category, attributes = text(annotation.get("category_id")), as_fields(annotation.get("attributes"))
    own = single_values(annotation, _OBJECT_KEYS) | single_values(attributes)
    rotation = own.pop("rotation", "")
    row = replace(whole, label=classes.get(category, "") if category else "", extra=whole.extra | own)
    try:
        if category and category not in classes:
            raise InputError(f"{where}: category {category} is not listed in the file.")
        if is_true(annotation.get("iscrowd")):
            if not ("occluded" in attributes and isinstance(annotation.get("segmentation"), dict)):
                raise InputError(f"{where} is marked iscrowd: a region of many objects. If it is one lesion, set 0.")
            listing.notes.append(_CVAT_MASKS)
        row.box = _box(annotation, rotation, where)
    except InputError as error:
        row.fault = str(error)
    return row


def read_coco(document: Fields, path: Path, options: ReadOptions) -> Annotated:
    listing = Annotated("COCO", [], annotations={path})
    classes, images = _classes(document, path.name), _images(document, path, options, listing)
    found: dict[str, list[Row]] = {image: [] for image in images}
    for count, annotation in enumerate(records(document.get("annotations"), f"{path.name}: 'annotations'"), 1):
        where = f"{path.name}, annotation {text(annotation.get('id')) or count}"
        if "segments_info" in annotation or "caption" in annotation:
            raise InputError(f"{path.name} holds COCO's panoptic masks or captions. Give its file of instances.")
        if (image := text(annotation.get("image_id"))) not in images:
            raise InputError(f"{where}: image {image!r} is not listed in the file. Export it again.")
        found[image].append(_object(annotation, images[image], classes, where, listing))
    if any(row.extra.get("score") for rows in found.values() for row in rows):
        listing.notes.append(_SCORES)
    listing.rows = [row for image, rows in found.items() for row in rows or [images[image]]]
    return listing
