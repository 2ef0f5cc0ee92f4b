"""COCO JSON, as labelling tools export it. A `bbox` is x, y, width, height."""

import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from demur.cohorts.cells import read_text
from demur.cohorts.locating import PathFinder
from demur.cohorts.rows import ReadOptions, Row
from demur.errors import InputError
from demur.images import limits
from demur.images.boxes import Box, checked_box


def _box(annotation: dict[str, Any], where: str) -> Box:
    try:
        if annotation.get("bbox"):
            x, y, width, height = map(float, annotation["bbox"])
            return checked_box(where, x, y, x + width, y + height)
        points = [float(value) for polygon in annotation["segmentation"] for value in polygon]
        return checked_box(where, min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2]))
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{where} has neither a bbox of four numbers nor a polygon.") from None


def _rows(document: dict[str, Any], path: Path) -> list[Row]:
    find, subset = PathFinder(path.parent), path.stem.partition("_")[2]
    folders = ("", "images/", "data/", "../images/", f"../images/{subset}/", f"../{subset}/", "../")
    classes = {str(category["id"]): str(category["name"]).strip() for category in document.get("categories", [])}
    images: dict[str, Row] = {}
    for image in document["images"]:
        name = image["file_name"].replace("\\", "/")
        places = (find(folder + tail) for tail in (name, PureWindowsPath(name).name) for folder in folders)
        size = (int(image["width"]), int(image["height"])) if image.get("width") else None
        row = Row(name, next((place for place in places if place.is_file()), find(name)), stated_size=size)
        if images.setdefault(str(image["id"]), row) is not row:
            raise InputError(f"{path.name}: two images have the id {image['id']}.")
    found: dict[str, list[Row]] = {image: [] for image in images}
    for number, annotation in enumerate(document.get("annotations", []), 1):
        where = f"{path.name}, annotation {annotation.get('id', number)}"
        image, category = str(annotation["image_id"]), str(annotation["category_id"])
        if image not in images or category not in classes:
            raise InputError(f"{where}: image {image} or category {category} is not listed in the file.")
        row = replace(images[image], label=classes[category])
        try:
            row.box = _box(annotation, where)
        except InputError as error:
            row.fault = str(error)
        found[image].append(row)
    return [row for image, rows in found.items() for row in rows or [images[image]]]


def read_coco(path: Path, options: ReadOptions) -> list[Row]:
    limits.check_file(path, limits.JSON_BYTES)
    try:
        return _rows(json.loads("".join(read_text(path, options.encoding))), path)
    except KeyError as error:
        raise InputError(f"{path.name} is not COCO JSON: the key {error} is missing.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path.name} is not COCO JSON: {error}.") from None
