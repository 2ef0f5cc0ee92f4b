"""Pascal VOC: an XML file for each image, in `Annotations/` or beside it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from demur.data.boxes import Box, checked_box
from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io import limits
from demur.io.formats import stem_of
from demur.io.layouts import sidecars
from demur.io.layouts.attributes import Annotated
from demur.io.layouts.documents import is_true, load_text, load_xml, number, numbers, stated_size, text
from demur.io.layouts.shapes import box_round, pairs, turned_box
from demur.io.layouts.sidecars import Key, Sidecar, key_of
from demur.io.locating import is_split_name
from demur.io.rows import Listing, ReadOptions, Row

_MARKS = ("difficult", "truncated", "occluded")
_STANDARD_TAGS = {"name", "pose", "type", "id", "date", "deleted", "verified", "bndbox", *_MARKS}
_CLASS_LIST_LINE = re.compile(r"\S\s+(-1|0|1)$")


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


def _box(item: Element, rotation: str, name: str) -> Box:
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


def _read_file(path: Path, listing: Listing) -> Sidecar:
    annotation, name = load_xml(path, limits.XML_BYTES), path.name
    if annotation.tag != "annotation":
        raise InputError(f"{name} is not a VOC annotation: its root is <{annotation.tag}>.")
    size = annotation.find("size")
    stated = None if size is None else stated_size(size.findtext("width"), size.findtext("height"), name)
    rows = []
    for item in annotation.findall("object"):
        if is_true(item.findtext("deleted")):
            listing.set_aside.append(SetAside(f"{name}, an object", "an object marked as deleted"))
            continue
        listing.set_aside += [SetAside(f"{name}, a part", "a part of another object") for _ in item.findall("part")]
        row = Row("", path, label=text(item.findtext("name")), stated_size=stated, extra=_attributes(item))
        try:
            row.box = _box(item, row.extra.pop("rotation", ""), name)
        except InputError as error:
            row.fault = str(error)
        rows.append(row)
    return Sidecar(text(annotation.findtext("filename")), rows or [Row("", path, stated_size=stated)])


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
    listing.rows += [replace(sidecars.image_row(absent[key], root), split=split_of[key]) for key in sorted(absent)]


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
) -> Annotated:
    """`texts` are the folder's text files, among which `ImageSets/Main/NAME.txt` lists the split NAME."""
    if standard := _standard_root(root, annotations, images):
        root, texts = standard, _under(texts, standard, "imagesets")
        annotations, images = _under(annotations, root, "annotations"), _under(images, root, "jpegimages")
    else:
        images = sidecars.outside_mask_folders(images, root, annotations)
    listing = Annotated("Pascal VOC", [])
    read = sidecars.read_each(annotations, lambda path: _read_file(path, listing))
    found = sidecars.pair({path: own.image_name for path, own in read.items()}, images, root, options, listing)
    sidecars.attach(read, found, [] if options.image_dir else images, root, listing)
    if lists := _split_lists(texts, options.encoding, listing):
        _apply_splits(lists, {image: path for path, image in found.items()}, root, options, listing)
    _note_marks(listing)
    return listing
