"""Exports that list many images in one file, each with its size and shapes: COCO JSON, and CVAT for images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from demur.data.boxes import Box
from demur.data.cohort import SetAside
from demur.errors import InputError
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
    ticked,
)
from demur.io.layouts.shapes import (
    NO_AREA,
    box_of_counts,
    box_round,
    coco_counts,
    ellipse_box,
    join_groups,
    pairs,
    turned_box,
)
from demur.io.locating import find_images, split_named_by
from demur.io.rows import Listing, ReadOptions, Row

_IMAGE_KEYS = ("id", "file_name", "width", "height", "license", "flickr_url", "coco_url", "date_captured", "path")
_OBJECT_KEYS = ("id", "image_id", "category_id", "area", "iscrowd", "ignore", "num_keypoints", "segmentation", "bbox")
_SAME_BOX = 0.9
_CVAT_MASKS = "CVAT marks every brush mask as iscrowd, so its masks were read as single lesions."


def _image_rows(
    images: Sequence[Fields | Element], name_key: str, path: Path, subset: str, options: ReadOptions, listing: Listing
) -> Iterator[Row]:
    """A row for each image that an export lists, with its file and the size that is stated."""
    names = [text(image.get(name_key)).replace("\\", "/") for image in images]
    if not all(names):
        raise InputError(f"{path.name}: image {names.index('') + 1} has no {name_key}. Export it again.")
    for image, name, found in zip(images, names, find_images(names, path, subset, options, listing.notes), strict=True):
        yield Row(name, found, stated_size=stated_size(image.get("width"), image.get("height"), f"{path.name}, {name}"))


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
    if not (polygons and as_corners.area) or any(len(own) < 6 or len(own) % 2 for own in polygons):
        return
    drawn = box_round([point for own in polygons for point in pairs(own, where)], where)
    if as_corners.overlap(drawn) > _SAME_BOX > as_size.overlap(drawn):
        raise InputError(f"{where}: its polygon shows its bbox to be two corners. Export it as x, y, width and height.")


def _coco_box(annotation: Fields, rotation: str, where: str) -> Box:
    """A `bbox` is x, y, width, height."""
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


def _coco_classes(document: Fields, name: str) -> dict[str, str]:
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


def _coco_images(document: Fields, path: Path, options: ReadOptions, listing: Listing) -> dict[str, Row]:
    images = records(document["images"], f"{path.name}: 'images'")
    split = split_named_by(path)
    listed = _image_rows(images, "file_name", path, split or path.stem.partition("_")[2], options, listing)
    rows: dict[str, Row] = {}
    for image, row in zip(images, listed, strict=True):
        own = single_values(image, _IMAGE_KEYS) | single_values(as_fields(image.get("attributes")))
        listing.image_classes.update(own.keys() & {"label", "class", "diagnosis"})
        row.split, row.extra = split, own
        if video := own.get("video_id"):
            row.video = f"{path}, video {video}"
        if rows.setdefault(text(image.get("id")), row) is not row:
            raise InputError(f"{path.name}: two images have the id {text(image.get('id'))}. Give each its own.")
    return rows


def _coco_object(annotation: Fields, whole: Row, classes: dict[str, str], where: str, listing: Listing) -> Row:
    category, attributes = text(annotation.get("category_id")), as_fields(annotation.get("attributes"))
    own = single_values(annotation, _OBJECT_KEYS) | single_values(attributes)
    rotation = own.pop("rotation", "")
    row = replace(whole, label=classes.get(category, "") if category else "", extra=whole.extra | own)
    with row.keeping_fault():
        if category and category not in classes:
            raise InputError(f"{where}: category {category} is not listed in the file.")
        if is_true(annotation.get("iscrowd")):
            if not ("occluded" in attributes and isinstance(annotation.get("segmentation"), dict)):
                raise InputError(f"{where} is marked iscrowd: a region of many objects. If it is one lesion, set 0.")
            listing.notes.append(_CVAT_MASKS)
        row.box = _coco_box(annotation, rotation, where)
    return row


def read_coco(document: Fields, path: Path, options: ReadOptions) -> Listing:
    listing = Listing("COCO", [], annotations={path})
    classes, images = _coco_classes(document, path.name), _coco_images(document, path, options, listing)
    found: dict[str, list[Row]] = {image: [] for image in images}
    for count, annotation in enumerate(records(document.get("annotations"), f"{path.name}: 'annotations'"), 1):
        where = f"{path.name}, annotation {text(annotation.get('id')) or count}"
        if "segments_info" in annotation or "caption" in annotation:
            raise InputError(f"{path.name} holds COCO's panoptic masks or captions. Give its file of instances.")
        if (image := text(annotation.get("image_id"))) not in images:
            raise InputError(f"{where}: image {image!r} is not listed in the file. Export it again.")
        found[image].append(_coco_object(annotation, images[image], classes, where, listing))
    listing.rows = [row for image, rows in found.items() for row in rows or [images[image]]]
    return listing


def is_cvat(root: Element) -> bool:
    described = any(root.find(tag) is not None for tag in ("version", "meta", "image"))
    return root.tag == "annotations" and described and root.find("track") is None


def _attributes(shape: Element) -> dict[str, str]:
    return {text(own.get("name")): text(own.text) for own in shape.findall("attribute")}


def _cvat_box(shape: Element, where: str) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), f"{where}: {name}") for name in names]

    def series(name: str) -> list[float]:
        return numbers(shape.get(name, "").replace(";", " ").replace(",", " ").split(), f"{where}: one of its {name}")

    degrees = number(shape.get("rotation", 0), f"{where}: rotation")
    if shape.tag == "box":
        return turned_box(Box(*values("xtl", "ytl", "xbr", "ybr")), degrees, where)
    if shape.tag == "ellipse":
        x, y, across, down = values("cx", "cy", "rx", "ry")
        return ellipse_box((x, y), (across, down), degrees, where)
    if shape.tag == "polygon":
        return box_round(pairs(series("points"), where), where)
    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        box = box_of_counts(series("rle"), (int(width), int(height)), where)
        return Box(left + box.xmin, top + box.ymin, left + box.xmax, top + box.ymax)
    raise InputError(f"{where}: a <{shape.tag}> is not a shape that demur reads. Draw a box or a polygon.")


def _tags(image: Element) -> dict[str, str]:
    """The tags' names under `tag`, and their attributes."""
    values = defaultdict(list)
    for tag in image.findall("tag"):
        for name, value in [("tag", text(tag.get("label"))), *_attributes(tag).items()]:
            values[name].append(value)
    return {name: ticked(own) for name, own in values.items()}


def _cvat_rows(image: Element, whole: Row, file_name: str, listing: Listing) -> list[Row]:
    shapes = []
    for count, shape in enumerate((own for own in image if own.tag != "tag"), 1):
        where = f"{file_name}, {whole.image}, shape {count}"
        if shape.tag in ("points", "polyline", "skeleton"):
            listing.set_aside.append(SetAside(where, NO_AREA))
            continue
        row = replace(whole, label=text(shape.get("label")), extra=whole.extra | _attributes(shape))
        with row.keeping_fault():
            row.box = _cvat_box(shape, where)
        group = text(shape.get("group_id"))
        shapes.append(("" if group == "0" else group, row))
    return join_groups(shapes, listing) or [whole]


def _video_tasks(root: Element) -> set[str]:
    """The ids of the tasks that are videos. Only in a project's export do the images name their task."""
    in_project = root.findall("meta/project/tasks/task")
    tasks = [*in_project, *root.findall("meta/task"), *root.findall("meta/job")]
    videos = {text(task.findtext("id")) for task in tasks if text(task.findtext("mode")) == "interpolation"}
    return videos | {""} if videos and len(in_project) <= 1 else videos


def read_cvat(root: Element, path: Path, options: ReadOptions) -> Listing:
    listing = Listing("CVAT for images", [], annotations={path})
    subsets, of_task = defaultdict(list), text(root.findtext("meta/task/subset") or root.findtext("meta/job/subset"))
    videos = _video_tasks(root)
    for image in root.findall("image"):
        subsets[text(image.get("subset")) or of_task].append(image)
    for subset, images in subsets.items():
        split = split_named_by(path) if subset in ("", "default") else subset
        listed = _image_rows(images, "name", path, subset or split, options, listing)
        for image, whole in zip(images, listed, strict=True):
            whole.split, whole.extra = split, _tags(image)
            if subset and len(subsets) > 1:
                whole.image = f"{subset}/{whole.image}"
            if (task := text(image.get("task_id"))) in videos:
                whole.video = f"{path}, task {task}"
            listing.image_classes.update(whole.extra)
            listing.rows += _cvat_rows(image, whole, path.name, listing)
    return listing
