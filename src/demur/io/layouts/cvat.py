"""CVAT for images: one XML file, with an element for each image and its shapes and tags."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from demur.data.boxes import Box
from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io.layouts.attributes import Annotated, ticked
from demur.io.layouts.documents import number, numbers, stated_size, text
from demur.io.layouts.shapes import NO_AREA, box_of_counts, box_round, ellipse_box, join_groups, pairs, turned_box
from demur.io.locating import find_images, split_named_by
from demur.io.rows import ReadOptions, Row

_WITHOUT_AREA = ("points", "polyline", "skeleton")


def is_cvat(root: Element) -> bool:
    described = any(root.find(tag) is not None for tag in ("version", "meta", "image"))
    return root.tag == "annotations" and described and root.find("track") is None


def _attributes(shape: Element) -> dict[str, str]:
    return {text(own.get("name")): text(own.text) for own in shape.findall("attribute")}


def _box(shape: Element, where: str) -> Box:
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


def _rows(image: Element, whole: Row, file_name: str, listing: Annotated) -> list[Row]:
    shapes = []
    for count, shape in enumerate((own for own in image if own.tag != "tag"), 1):
        where = f"{file_name}, {whole.image}, shape {count}"
        if shape.tag in _WITHOUT_AREA:
            listing.set_aside.append(SetAside(where, NO_AREA))
            continue
        row = replace(whole, label=text(shape.get("label")), extra=whole.extra | _attributes(shape))
        try:
            row.box = _box(shape, where)
        except InputError as error:
            row.fault = str(error)
        group = text(shape.get("group_id"))
        shapes.append(("" if group == "0" else group, row))
    return join_groups(shapes, listing) or [whole]


def _video_tasks(root: Element) -> set[str]:
    """The ids of the tasks that are videos. Only in a project's export do the images name their task."""
    in_project = root.findall("meta/project/tasks/task")
    tasks = [*in_project, *root.findall("meta/task"), *root.findall("meta/job")]
    videos = {text(task.findtext("id")) for task in tasks if text(task.findtext("mode")) == "interpolation"}
    return videos | {""} if videos and len(in_project) <= 1 else videos


def read_cvat(root: Element, path: Path, options: ReadOptions) -> Annotated:
    listing = Annotated("CVAT for images", [], annotations={path})
    subsets, of_task = defaultdict(list), text(root.findtext("meta/task/subset") or root.findtext("meta/job/subset"))
    videos = _video_tasks(root)
    for image in root.findall("image"):
        subsets[text(image.get("subset")) or of_task].append(image)
    for subset, images in subsets.items():
        names = [text(image.get("name")).replace("\\", "/") for image in images]
        if not all(names):
            raise InputError(f"{path.name}: an <image> has no name. Export it again.")
        split = split_named_by(path) if subset in ("", "default") else subset
        located = find_images(names, path, subset or split, options)
        listing.notes += located.notes
        for image, name, found in zip(images, names, located.paths, strict=True):
            size = stated_size(image.get("width"), image.get("height"), f"{path.name}, {name}")
            shown = f"{subset}/{name}" if subset and len(subsets) > 1 else name
            whole = Row(shown, found, split=split, stated_size=size, extra=_tags(image))
            if (task := text(image.get("task_id"))) in videos:
                whole.video = f"{path}, task {task}"
            listing.image_classes.update(whole.extra)
            listing.rows += _rows(image, whole, path.name, listing)
    return listing
