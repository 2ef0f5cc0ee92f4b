"""LabelMe: a JSON file for each image, which holds its shapes and flags."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.boxes import Box
from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io.layouts import sidecars
from demur.io.layouts.attributes import Annotated, ticked
from demur.io.layouts.documents import (
    Fields,
    as_fields,
    as_list,
    is_true,
    load_json,
    numbers,
    records,
    single_values,
    stated_size,
    text,
)
from demur.io.layouts.shapes import NO_AREA, box_round, ellipse_box, join_groups, pairs
from demur.io.layouts.sidecars import Sidecar
from demur.io.locating import is_file, name_image_dir
from demur.io.rows import Listing, ReadOptions, Row

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_OUTLINES = ("polygon", "rectangle", "rotation", "oriented_rectangle")
_NOT_OBJECTS = ("__ignore__", "_background_")
_STANDARD_KEYS = ("label", "group_id", "shape_type", "mask")
_IMAGE_FLAGS = "image_flags"


def is_labelme(document: object) -> bool:
    return isinstance(document, dict) and "shapes" in document and "imagePath" in document


def _flags(value: object, name: str) -> dict[str, str]:
    """Each flag as true or false, and under `name` those that are ticked."""
    flags = single_values(as_fields(value))
    on = ticked(flag for flag, state in flags.items() if is_true(state))
    return flags | {name: on} if on else flags


def _box(shape: Fields, kind: str, where: str) -> Box:
    written = as_list(shape.get("points"))
    if any(len(as_list(point)) != 2 for point in written):
        raise InputError(f"{where}: its points are not pairs of x and y.")
    points = pairs(numbers((value for point in written for value in point), f"{where}: a point"), where)
    if kind in _OUTLINES:
        return box_round(points, where)
    if kind == "circle" and len(points) == 2:
        radius = math.dist(*points)
        return ellipse_box(points[0], (radius, radius), 0, where)
    if kind == "mask" and len(points) == 2:
        # The points are the first and last pixels of a patch that is cut to the mask.
        xmin, ymin, xmax, ymax = map(int, box_round(points, where))
        return Box(xmin, ymin, xmax + 1, ymax + 1)
    raise InputError(f"{where}: a {kind!r} of {len(points)} points is not a shape that demur reads. Draw a polygon.")


def _read_file(path: Path, encoding: str, listing: Listing) -> Sidecar:
    document = load_json(path, encoding)
    if not is_labelme(document):
        raise InputError(f"{path.name} is not a LabelMe file: it lacks 'shapes' or 'imagePath'.")
    size = stated_size(document.get("imageWidth"), document.get("imageHeight"), path.name)
    whole = Row("", path, stated_size=size, extra=_flags(document.get("flags"), _IMAGE_FLAGS))
    shapes = []
    for count, shape in enumerate(records(document["shapes"], f"{path.name}: 'shapes'"), 1):
        where, kind = f"{path.name}, shape {count}", text(shape.get("shape_type")) or "polygon"
        label = text(shape.get("label"))
        if kind in _WITHOUT_AREA or label in _NOT_OBJECTS:
            reason = NO_AREA if kind in _WITHOUT_AREA else "a shape marked as background, or to be ignored"
            listing.set_aside.append(SetAside(where, reason))
            continue
        own = single_values(shape, _STANDARD_KEYS) | single_values(as_fields(shape.get("attributes")))
        row = replace(whole, label=label, extra=whole.extra | own | _flags(shape.get("flags"), "flags"))
        try:
            row.box = _box(shape, kind, where)
        except InputError as error:
            row.fault = str(error)
        shapes.append((text(shape.get("group_id")), row))
    return Sidecar(text(document["imagePath"]).replace("\\", "/"), join_groups(shapes, listing) or [whole])


def _follow_image_paths(read: dict[Path, Sidecar], twins: dict[Path, Path], images: Sequence[Path]) -> dict[Path, Path]:
    """LabelMe opens the image at `imagePath`. A file that is named after another image is in doubt."""
    found, listed = dict(twins), {path.resolve(): path for path in images}
    for file, sidecar in read.items():
        if not is_file(written := file.parent / sidecar.image_name):
            continue
        named = listed.get(written.resolve(), written)
        if found.setdefault(file, named).resolve() != named.resolve():
            for row in sidecar.rows:
                row.fault = f"{file.name} belongs to {found[file].name} by its name, but its imagePath is {named}."
    return found


def read_labelme(root: Path, annotations: Sequence[Path], images: Sequence[Path], options: ReadOptions) -> Annotated:
    listing = Annotated("LabelMe", [], image_classes={_IMAGE_FLAGS})
    read = sidecars.read_each(annotations, lambda path: _read_file(path, options.encoding, listing))
    images = [] if options.image_dir else sidecars.outside_mask_folders(images, root, annotations)
    names = {path: own.image_name for path, own in read.items()}
    found = {} if options.image_dir else _follow_image_paths(read, sidecars.twins(names, images), images)
    found = found or sidecars.pair(names, [], root, options, listing)
    sidecars.refuse_double_annotation(found)
    for path in read.keys() - found.keys():
        for row in read[path].rows:
            row.fault = row.fault or (
                f"The image of {path.name}, {read[path].image_name}, was not found. {name_image_dir()} "
                "If it is only inside the JSON file, labelme_export_json writes it out."
            )
    sidecars.attach(read, found, images, root, listing)
    return listing
