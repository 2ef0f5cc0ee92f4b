"""Annotation files that each describe one image, beside it or in a twin folder: Pascal VOC and LabelMe.

YOLO pairs its files with their images in the same way.
"""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from xml.etree.ElementTree import Element

from demur.data.boxes import Box, checked_box
from demur.data.cohort import SetAside
from demur.errors import InputError, option
from demur.io import limits
from demur.io.formats import stem_of
from demur.io.layouts.documents import (
    Fields,
    as_fields,
    as_list,
    is_true,
    load_json,
    load_text,
    load_xml,
    number,
    numbers,
    records,
    single_values,
    stated_size,
    text,
    ticked,
)
from demur.io.layouts.shapes import NO_AREA, box_round, ellipse_box, join_groups, pairs, turned_box
from demur.io.locating import (
    holds_masks,
    is_file,
    is_split_name,
    locate,
    name_image_dir,
    split_in,
    without_role,
    words_of,
)
from demur.io.rows import Listing, ReadOptions, Row

_FORMAT_WORDS = {"xml", "xmls", "json", "jsons", "txt", "ann", "anns", "yolo", "voc", "labelme"}
Key = tuple[tuple[str, ...], str]
_Read = dict[Path, list[Row]]
"""Each file's rows, one or more. Their `image` is the name that the file gives, and their `path` is the file's."""

_MARKS = ("difficult", "truncated", "occluded")
_STANDARD_TAGS = {"name", "pose", "type", "id", "date", "deleted", "verified", "bndbox", *_MARKS}
_CLASS_LIST_LINE = re.compile(r"\S\s+(-1|0|1)$")

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_OUTLINES = ("polygon", "rectangle", "rotation", "oriented_rectangle")
_NOT_OBJECTS = ("__ignore__", "_background_")
_STANDARD_KEYS = ("label", "group_id", "shape_type", "mask")
_IMAGE_FLAGS = "image_flags"


def _read_each(files: Sequence[Path], read_file: Callable[[Path], list[Row]]) -> _Read:
    """What each file says. One that can't be read gives a faulty row, so that its image is still reported."""
    read = {}
    for path in files:
        try:
            read[path] = read_file(path)
        except InputError as error:
            read[path] = [Row("", path, fault=str(error))]
    return read


@lru_cache(maxsize=4096)
def _without_roles(folders: tuple[str, ...]) -> tuple[str, ...]:
    kept = []
    for folder in folders:
        rest = [word for word in without_role(folder).split() if word not in _FORMAT_WORDS]
        kept.append(folder.casefold() if rest == words_of(folder) else " ".join(rest))
    return tuple(filter(None, kept))


def key_of(path: Path, stem: str) -> Key:
    """A key that `train/images/a.png` and `train/labels/a.txt` share."""
    return _without_roles(path.parts[:-1]), unicodedata.normalize("NFC", stem).casefold()


def relative_name(path: Path, root: Path) -> str:
    depth = len(root.parts)
    if path.parts[:depth] == root.parts and path.anchor == root.anchor:
        return "/".join(path.parts[depth:])
    return Path(os.path.relpath(path, root)).as_posix() if path.anchor == root.anchor else path.as_posix()


def image_row(path: Path, root: Path) -> Row:
    name = relative_name(path, root)
    return Row(name, path, split=split_in(PurePosixPath(name)))


def outside_mask_folders(images: Sequence[Path], root: Path, annotations: Sequence[Path]) -> list[Path]:
    """Pictures in `masks/` are no cases, unless annotation files lie beside them and no other pictures exist."""
    depth = len(root.parts)
    plain = [path for path in images if not holds_masks(path.parts[depth:-1])]
    if len(plain) == len(images):
        return plain
    beside, elsewhere = {path.with_suffix("") for path in annotations}, {key_of(path, stem_of(path)) for path in plain}
    own = (path for path in images if path.with_suffix("") in beside and key_of(path, stem_of(path)) not in elsewhere)
    folders = {path.parent for path in (*plain, *own)}
    return [path for path in images if path.parent in folders]


def _only(matches: list[Path], file: Path) -> Path:
    if len(matches) > 1:
        matches = [path for path in matches if path.parent == file.parent] or matches
        matches = [path for path in matches if stem_of(path) == file.stem] or matches
    if len(matches) > 1:
        raise InputError(
            f"{matches[0]} and {matches[1]} would share one annotation, {file.name}. "
            f"Keep one of them, or name the folder of the images with {option('image_dir', 'DIR')}."
        )
    return matches[0]


def _twins(names: Mapping[Path, str], images: Sequence[Path]) -> dict[Path, Path]:
    """Each file's image: the one with its name, or else the one that it names, unless another file has that name."""
    by_key = defaultdict(list)
    for path in images:
        by_key[key_of(path, stem_of(path))].append(path)
    own_keys = {file: key_of(file, file.stem) for file in names}
    taken, found = set(own_keys.values()), {}
    for file, key in own_keys.items():
        if key not in by_key:
            key = key_of(file, PureWindowsPath(names[file]).stem)
            if key in taken:
                continue
        if key in by_key:
            found[file] = _only(by_key[key], file)
    return found


def _searched(names: Mapping[Path, str], root: Path, options: ReadOptions, listing: Listing) -> dict[Path, Path]:
    """Each file's image, searched for by the file's own path, or else by the name written in it."""
    shared = Path(os.path.commonpath([file.parent for file in names]))
    own = ["/".join([*_without_roles(file.relative_to(shared).parts[:-1]), file.stem]) for file in names]
    for wanted in (own, list(names.values())):
        paths = locate(wanted, root, options.image_dir, listing.notes, from_a_tool=True)
        if found := {file: path for file, path in zip(names, paths, strict=True) if is_file(path)}:
            return found
    return {}


def pair(
    names: Mapping[Path, str], images: Sequence[Path], root: Path, options: ReadOptions, listing: Listing
) -> dict[Path, Path]:
    """The image of each file that has one. `names` holds the image's name as each file gives it, if it does."""
    found = {} if options.image_dir else _twins(names, images)
    if names and not found:
        found = _searched(names, root, options, listing)
    _refuse_double_annotation(found)
    return found


def _refuse_double_annotation(found: Mapping[Path, Path]) -> None:
    """Files of one folder may each hold an object of an image. Files of two folders may not share one."""
    first: dict[Path, Path] = {}
    for file, image in found.items():
        if (other := first.setdefault(image, file)) is not file and other.parent != file.parent:
            raise InputError(f"{other} and {file} both annotate {image.name}. Give the folder of one of them.")


def _attach(read: _Read, found: Mapping[Path, Path], images: Sequence[Path], root: Path, listing: Listing) -> None:
    """Add each file's rows, on its image. An image with no file is an unlabelled row."""
    for file, rows in read.items():
        whole = image_row(found.get(file) or file.with_suffix(".jpg"), root)
        for row in rows:
            row.image, row.path, row.split = whole.image, whole.path, whole.split
        listing.rows += rows
    listing.annotations.update(read)
    claimed = set(found.values())
    listing.rows += [image_row(path, root) for path in images if path not in claimed]


def _child_numbers(parent: Element, tags: Sequence[str], name: str) -> list[float]:
    return [number(parent.findtext(tag), f"{name}: <{parent.tag}/{tag}>") for tag in tags]


def _attributes(item: Element) -> dict[str, str]:
    """Tags of the author's own, and CVAT's list of attributes."""
    found = {}
    for child in item:
        if child.tag in _MARKS and is_true(child.text):
            found[child.tag] = "1"
        elif child.tag == "attributes" and len(child):
            named = (own for own in child if own.tag == "attribute")
            found |= {text(own.findtext("name")): text(own.findtext("value")) for own in named}
            found |= {own.tag: text(own.text) for own in child if text(own.text)}
        elif child.tag not in _STANDARD_TAGS and text(child.text):
            found[child.tag] = text(child.text)
    return found


def _voc_box(item: Element, rotation: str, name: str) -> Box:
    if (turned := item.find("robndbox")) is not None:
        x, y, width, height, radians = _child_numbers(turned, ("cx", "cy", "w", "h", "angle"), name)
        upright = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return turned_box(upright, math.degrees(radians), name)
    if (edges := item.find("bndbox")) is not None:
        xmin, ymin, xmax, ymax = checked_box(name, *_child_numbers(edges, Box._fields, name))
        # VOC counts from 1 and includes both ends. Some tools write 0 for the first pixel all the same.
        box = Box(xmin - (xmin >= 1), ymin - (ymin >= 1), xmax, ymax)
        return turned_box(box, number(rotation, f"{name}: the rotation"), name) if rotation else box
    if (polygon := item.find("polygon")) is not None:
        values = (own.text for own in polygon.iter() if re.fullmatch(r"[xy]\d*", own.tag))
        return box_round(pairs(numbers(values, f"{name}: a point of <polygon>"), name), name)
    raise InputError(f"{name}: an object has no <bndbox>, <robndbox> or <polygon>.")


def _read_voc_file(path: Path, listing: Listing) -> list[Row]:
    annotation, name = load_xml(path, limits.XML_BYTES), path.name
    if annotation.tag != "annotation":
        raise InputError(f"{name} is not a VOC annotation: its root is <{annotation.tag}>.")
    size = annotation.find("size")
    stated = None if size is None else stated_size(size.findtext("width"), size.findtext("height"), name)
    whole, rows = Row(text(annotation.findtext("filename")), path, stated_size=stated), []
    for item in annotation.findall("object"):
        if is_true(item.findtext("deleted")):
            listing.set_aside.append(SetAside(f"{name}, an object", "an object marked as deleted"))
            continue
        listing.set_aside += [SetAside(f"{name}, a part", "a part of another object") for _ in item.findall("part")]
        row = replace(whole, label=text(item.findtext("name")), extra=_attributes(item))
        with row.keeping_fault():
            row.box = _voc_box(item, row.extra.pop("rotation", ""), name)
        rows.append(row)
    return rows or [whole]


def _is_split_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and [part.casefold() for part in path.parts[-3:-1]] == ["imagesets", "main"]


def _split_lists(files: Sequence[Path], encoding: str, listing: Listing) -> dict[Path, list[str]]:
    """`benign_train.txt` says which images show one class, as 1 or -1 after each name. It is no split."""
    classes = {row.label.casefold() for row in listing.rows} - {""}
    stems = {stem_of(row.path) for row in listing.rows}
    lists = {}
    for path in filter(_is_split_list, files):
        lines = [line.strip().replace("\\", "/") for line in load_text(path, encoding).splitlines() if line.strip()]
        marked = bool(lines) and all(_CLASS_LIST_LINE.search(line) and line not in stems for line in lines)
        if marked or not classes.isdisjoint((path.stem.casefold(), path.stem.casefold().rpartition("_")[0])):
            listing.set_aside.append(SetAside(path, "a list of one class's images"))
        else:
            lists[path] = lines
    return lists


def _apply_splits(
    lists: dict[Path, list[str]], file_of: dict[Path, Path], root: Path, options: ReadOptions, listing: Listing
) -> None:
    """Lists may overlap, as `train` and `trainval` do. The one asked for wins, else `test`, else the shortest."""
    asked = [path for path in lists if path.stem.casefold() == (options.split or "").casefold()]
    # A list may name an image or its annotation, and their names can differ.
    own_files = ((row.path, file_of.get(row.path, row.path)) for row in listing.rows)
    keys = [(key_of(image, image.stem), key_of(file, file.stem)) for image, file in own_files]
    known = {key for both in keys for key in both}
    split_of: dict[Key, str] = {}
    absent: dict[Key, Path] = {}
    for path in asked or sorted(lists, key=lambda path: (path.stem.casefold() == "test", -len(lists[path]))):
        folder, split = path.parents[2] / "JPEGImages", path.stem
        for line in lists[path]:
            entry = folder / line
            key = key_of(entry, entry.name)
            if key not in known:
                key = key_of(entry, stem_of(entry))
            if key not in known:
                absent[key] = entry.parent / f"{stem_of(entry)}.jpg"
            split_of[key] = split
    listing.annotations.update(lists)
    if len(absent) == len(split_of):
        listing.notes.append("The lists in ImageSets/Main name none of these images, so they give no splits.")
        return
    for row, (image_key, file_key) in zip(listing.rows, keys, strict=True):
        row.split = split_of.get(image_key) or split_of.get(file_key, "")
    listing.rows += [replace(image_row(absent[key], root), split=split_of[key]) for key in sorted(absent)]


def _note_marks(listing: Listing) -> None:
    for mark in _MARKS:
        if count := sum(row.extra.get(mark) == "1" for row in listing.rows):
            for row in listing.rows:
                row.extra.setdefault(mark, "0")
            if mark == "difficult":
                listing.notes.append(f"Objects marked difficult ({count}) are cases like the others.")


def _standard_root(root: Path, annotations: Sequence[Path], images: Sequence[Path]) -> Path | None:
    """The folder that holds `Annotations` and `JPEGImages`, however deep a download nests it."""

    def holders(files: Sequence[Path], name: str) -> set[Path]:
        folders = {path.parts[len(root.parts) : -1] for path in files}
        return {root.joinpath(*own[:at]) for own in folders for at, part in enumerate(own) if part.casefold() == name}

    found = holders(annotations, "annotations") & holders(images, "jpegimages")
    nearest = sorted(path for path in found if found.isdisjoint(path.parents))
    if len(nearest) > 1 and not all(is_split_name(path.name) for path in nearest):
        raise InputError(f"{root} holds several VOC folders, such as {nearest[0]} and {nearest[1]}. Give one.")
    return nearest[0] if len(nearest) == 1 else None


def _under(files: Sequence[Path], root: Path, folder: str) -> list[Path]:
    depth = len(root.parts)
    return [path for path in files if path.parts[:depth] == root.parts and path.parts[depth].casefold() == folder]


def read_voc(
    root: Path, annotations: Sequence[Path], images: Sequence[Path], texts: Sequence[Path], options: ReadOptions
) -> Listing:
    """`texts` are the folder's text files, among which `ImageSets/Main/NAME.txt` lists the split NAME."""
    if standard := _standard_root(root, annotations, images):
        root, texts = standard, _under(texts, standard, "imagesets")
        annotations, images = _under(annotations, root, "annotations"), _under(images, root, "jpegimages")
    else:
        images = outside_mask_folders(images, root, annotations)
    listing = Listing("Pascal VOC", [])
    read = _read_each(annotations, lambda path: _read_voc_file(path, listing))
    found = pair({path: rows[0].image for path, rows in read.items()}, images, root, options, listing)
    _attach(read, found, [] if options.image_dir else images, root, listing)
    if lists := _split_lists(texts, options.encoding, listing):
        _apply_splits(lists, {image: path for path, image in found.items()}, root, options, listing)
    _note_marks(listing)
    return listing


def is_labelme(document: object) -> bool:
    return isinstance(document, dict) and "shapes" in document and "imagePath" in document


def _flags(value: object, name: str) -> dict[str, str]:
    """Each flag as true or false, and under `name` those that are ticked."""
    flags = single_values(as_fields(value))
    on = ticked(flag for flag, state in flags.items() if is_true(state))
    return flags | {name: on} if on else flags


def _labelme_box(shape: Fields, kind: str, where: str) -> Box:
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


def _read_labelme_file(path: Path, encoding: str, listing: Listing) -> list[Row]:
    document = load_json(path, encoding)
    if not is_labelme(document):
        raise InputError(f"{path.name} is not a LabelMe file: it lacks 'shapes' or 'imagePath'.")
    size = stated_size(document.get("imageWidth"), document.get("imageHeight"), path.name)
    image = text(document["imagePath"]).replace("\\", "/")
    whole = Row(image, path, stated_size=size, extra=_flags(document.get("flags"), _IMAGE_FLAGS))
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
        with row.keeping_fault():
            row.box = _labelme_box(shape, kind, where)
        shapes.append((text(shape.get("group_id")), row))
    return join_groups(shapes, listing) or [whole]


def _follow_image_paths(read: _Read, found: dict[Path, Path], images: Sequence[Path]) -> dict[Path, Path]:
    """LabelMe opens the image at `imagePath`. A file that is named after another image is in doubt."""
    listed = {path.resolve(): path for path in images}
    for file, rows in read.items():
        if not is_file(written := file.parent / rows[0].image):
            continue
        named = listed.get(written.resolve(), written)
        if found.setdefault(file, named).resolve() != named.resolve():
            for row in rows:
                row.fault = f"{file.name} belongs to {found[file].name} by its name, but its imagePath is {named}."
    return found


def read_labelme(root: Path, annotations: Sequence[Path], images: Sequence[Path], options: ReadOptions) -> Listing:
    listing = Listing("LabelMe", [], image_classes={_IMAGE_FLAGS})
    read = _read_each(annotations, lambda path: _read_labelme_file(path, options.encoding, listing))
    images = [] if options.image_dir else outside_mask_folders(images, root, annotations)
    names = {path: rows[0].image for path, rows in read.items()}
    found = {} if options.image_dir else _follow_image_paths(read, _twins(names, images), images)
    found = found or pair(names, [], root, options, listing)
    _refuse_double_annotation(found)
    for path in read.keys() - found.keys():
        for row in read[path]:
            row.fault = row.fault or (
                f"The image of {path.name}, {row.image}, was not found. {name_image_dir()} "
                "If it is only inside the JSON file, labelme_export_json writes it out."
            )
    _attach(read, found, images, root, listing)
    return listing
