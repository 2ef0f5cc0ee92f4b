"""YOLO: a text file for each image, beside it or in the `labels` twin of its `images` folder.

A line is a class number, then a centre and size, or a polygon, as fractions of the image.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from demur.data.boxes import Box, checked_box
from demur.data.cohort import SetAside
from demur.data.labels import listed
from demur.errors import InputError, option
from demur.io import limits
from demur.io.images.decoding import image_size
from demur.io.layouts import sidecars, yolo_data
from demur.io.layouts.attributes import Annotated
from demur.io.layouts.documents import head_of, load_text, numbers
from demur.io.layouts.yolo_data import DataFile
from demur.io.locating import files_under, is_file, is_folder, is_image
from demur.io.rows import Listing, ReadOptions, Row

_SLACK = 0.01

_ANY_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4}")
_FRACTIONS_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+(-?0?[.,]\d+|[01]([.,]0*)?|\d[.,]\d+e-\d+)(?!\S)){4}")
_CONFIDENCE = "Some lines end with a confidence, so their boxes and classes may be a detector's and not a person's."


class Line(NamedTuple):
    class_number: int
    values: list[float]


def parse_line(line: str, where: str) -> Line:
    try:
        first, *values = numbers(line.replace(",", ".").split(), where)
    except InputError:
        raise InputError(f"{where} is not numbers separated by spaces.") from None
    if first % 1 or first < 0:
        raise InputError(f"{where} starts with {first:g}, which is no class number.")
    return Line(int(first), values)


def _centred(values: Sequence[float]) -> Box:
    x, y, width, height = values[:4]
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _holds(box: Box, x: float, y: float) -> bool:
    return box.xmin - _SLACK <= x <= box.xmax + _SLACK and box.ymin - _SLACK <= y <= box.ymax + _SLACK


def visible_keypoint_values(lines: Sequence[Line]) -> int:
    """How many numbers follow the box, if every line goes on with x, y and a visibility of 0, 1 or 2."""
    lengths = {len(line.values) - 4 for line in lines}
    if len(lengths) != 1 or (length := lengths.pop()) < 3 or length % 3:
        return 0
    flags = {flag for line in lines for flag in line.values[6::3]}
    return length if flags <= {0, 1, 2} and (2 in flags or length % 2) else 0


def may_be_keypoints(lines: Sequence[Line]) -> bool:
    """Whether lines of one length read better as a box that holds some points than as a polygon.

    Taken as a polygon's second point, a box's width and height mostly fall far from the others.
    """
    lengths = {len(line.values) for line in lines}
    if len(lengths) != 1 or lengths.pop() < 6:
        return False

    def holds_points(values: list[float], step: int) -> bool:
        points = zip(values[4::step], values[5::step], strict=False)
        fits = (len(values) - 4) % step < 2
        return fits and all(point == (0, 0) or _holds(_centred(values), *point) for point in points)

    strays = sum(not _holds(_centred(line.values), *line.values[2:4]) for line in lines)
    return 2 * strays >= len(lines) and any(all(holds_points(own.values, step) for own in lines) for step in (2, 3))


def outline_of(values: list[float], keypoint_values: int, where: str) -> tuple[Box, bool]:
    """A line's box, and whether a detector's confidence follows it. An oriented box is a polygon of four corners."""
    if keypoint_values and len(values) > 5:
        if len(values) - 4 - keypoint_values not in (0, 1):
            raise InputError(f"{where}: expected a class, a box and {keypoint_values} numbers for keypoints.")
        values = values[:4] + values[4 + keypoint_values :]
    if len(values) < 4:
        raise InputError(f"{where}: expected a class, then x, y, width and height, or a polygon.")
    has_confidence = len(values) % 2 == 1
    places = values[:-1] if has_confidence else values
    # The corners of an oriented box may stick out of the image.
    slack = 0.25 if len(places) == 8 else _SLACK
    if not all(-slack <= value <= 1 + slack for value in places):
        raise InputError(f"{where}: YOLO's coordinates are fractions from 0 to 1. Are these pixels?")
    if has_confidence and not 0 <= values[-1] <= 1:
        raise InputError(f"{where} ends with {values[-1]:g}, no confidence. Write a turned box as its four corners.")
    if len(places) == 4:
        return _centred(places), has_confidence
    return Box(min(places[::2]), min(places[1::2]), max(places[::2]), max(places[1::2])), has_confidence


@dataclass
class _Object:
    where: str
    line: Line | None = None
    fault: str = ""


def is_label_file(path: Path, expected: bool) -> bool:
    """Where labels are `expected`, any line of numbers will do, so that wrong ones are reported."""
    return (_ANY_LINE if expected else _FRACTIONS_LINE).match(head_of(path)) is not None


def _objects(path: Path, encoding: str) -> list[_Object]:
    try:
        lines = load_text(path, encoding, limits.XML_BYTES).splitlines()
    except InputError as error:
        return [_Object(path.name, fault=str(error))]
    found = []
    for count, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path.name}, line {count}"
            try:
                found.append(_Object(where, parse_line(line, where)))
            except InputError as error:
                found.append(_Object(where, fault=str(error)))
    return found


def _keypoint_values(objects: Sequence[_Object], description: DataFile, listing: Listing) -> int:
    lines = [own.line for own in objects if own.line]
    stated = description.keypoint_values
    count = visible_keypoint_values(lines) if stated is None else stated
    if count:
        listing.notes.append("Each line holds a box and then keypoints. The keypoints were not used.")
    elif stated is None and may_be_keypoints(lines):
        for own in objects:
            own.fault = own.fault or (
                f"{own.where} could be a polygon, or a box with keypoints. In data.yaml, write "
                "'kpt_shape: [POINTS, 2]' for keypoints, or 'kpt_shape: [0, 0]' for polygons."
            )
    return count


def _class_names(lines: Sequence[Line], options: ReadOptions, listing: Listing) -> dict[int, str]:
    """For classes with no names. A bare 0 or 1 would pass for benign or malignant, so it must be mapped."""
    mapped = {old.strip() for old in options.label_map}
    used = sorted({line.class_number for line in lines})
    names = {number: str(number) if str(number) in mapped else f"class {number}" for number in used}
    if unnamed := [name for name in names.values() if name not in mapped]:
        listing.notes.append(
            f"No list of class names was found, so the classes are called {listed(unnamed)}. "
            f"Add classes.txt or data.yaml, or name each, as in {option('label_map', {'0': 'benign'})}."
        )
    return names


def _rows(whole: Row, objects: Sequence[_Object], names: dict[int, str], keypoints: int, listing: Listing) -> list[Row]:
    rows, size = [], None
    for own in objects:
        row = replace(whole, fault=own.fault)
        rows.append(row)
        if own.fault or not own.line:
            continue
        try:
            if (number := own.line.class_number) not in names:
                raise InputError(f"{own.where}: class {number} is not among the {len(names)} listed class names.")
            box, has_confidence = outline_of(own.line.values, keypoints, own.where)
            size = size or image_size(whole.path)
            row.box = checked_box(own.where, *(round(edge, 2) for edge in box.scaled(*size)))
        except InputError as error:
            row.fault = str(error)
            continue
        row.label = names[number]
        if has_confidence:
            listing.notes.append(_CONFIDENCE)
    return rows or [whole]


def _apply_splits(
    root: Path, lists: dict[Path, list[str]], description: DataFile, options: ReadOptions, listing: Listing
) -> None:
    """A list outranks a folder's name, which outranks the data file's name for that folder."""
    in_lists: dict[Path, list[str]] = defaultdict(list)
    present = {row.path.resolve() for row in listing.rows}
    for path, splits in lists.items():
        images = yolo_data.listed_images(path, root, options.encoding)
        if not images:
            listing.set_aside.append(SetAside(path, "a list that names none of the images"))
            continue
        listing.annotations.add(path)
        for image in images:
            place = image.resolve() if is_file(image) else image
            if place not in present and place not in in_lists and not is_file(image):
                listing.rows.append(sidecars.image_row(image, root))
            in_lists[place] += splits
    folders = [(split, place.resolve()) for split, place in description.splits if is_folder(place)]
    for row in listing.rows:
        place = row.path.resolve() if is_file(row.path) else row.path
        by_name = [split for part in row.image.split("/")[:-1] if (split := yolo_data.split_of_folder(part))]
        by_file = [split for split, folder in folders if place.is_relative_to(folder)]
        splits = sorted(in_lists.get(place, []), key=lambda own: own.casefold() != "test") or [*by_name[:1], *by_file]
        asked = [split for split in splits if split.casefold() == (options.split or "").casefold()]
        row.split = next(iter(asked or splits), "")
    if repeated := sum(len(set(splits)) > 1 for splits in in_lists.values()):
        listing.notes.append(f"Some images ({repeated}) are in the lists of several splits.")


def _read(
    root: Path,
    texts: Sequence[Path],
    images: Sequence[Path],
    description: DataFile,
    options: ReadOptions,
    notes: list[str],
) -> Annotated:
    listing = Annotated("YOLO", [], annotations=set(description.files), notes=notes)
    lists = yolo_data.split_lists(description, texts)
    texts = [path for path in texts if path not in lists and path not in listing.annotations]
    images = sidecars.outside_mask_folders(images, root, texts)
    found = sidecars.pair(dict.fromkeys(texts, ""), images, root, options, listing)
    if orphans := [path for path in texts if path not in found and is_label_file(path, expected=True)]:
        listing.set_aside += [SetAside(path, "a label file with no image") for path in orphans]
        notes.append(f"Some label files ({len(orphans)}) have no image and give no case, such as {orphans[0].name}.")
    listing.annotations.update(found)
    objects = {image: _objects(path, options.encoding) for path, image in found.items()}
    every = [own for in_file in objects.values() for own in in_file]
    names = description.names or _class_names([own.line for own in every if own.line], options, listing)
    keypoints = _keypoint_values(every, description, listing)
    for image in dict.fromkeys([*([] if options.image_dir else images), *objects]):
        listing.rows += _rows(sidecars.image_row(image, root), objects.get(image, []), names, keypoints, listing)
    _apply_splits(root, lists, description, options, listing)
    return listing


def read_yolo(
    root: Path, texts: Sequence[Path], images: Sequence[Path], others: Sequence[Path], options: ReadOptions
) -> Annotated:
    """`others` are the folder's remaining files, among which the class names may be."""
    notes: list[str] = []
    description = yolo_data.describe(root, sorted([*texts, *others]), options.encoding, notes)
    return _read(root, texts, images, description, options, notes)


def _label_places(image: Path) -> list[Path]:
    last = max((at for at, part in enumerate(image.parts[:-1]) if part.casefold() == "images"), default=None)
    twin = [] if last is None else [Path(*image.parts[:last], "labels", *image.parts[last + 1 :])]
    return [path.with_suffix(".txt") for path in (*twin, image)]


def read_yolo_data(path: Path, options: ReadOptions) -> Annotated:
    """The images of a data file's splits, or else all of those in its folder."""
    description = yolo_data.read_data_yaml(path, options.encoding)
    if not (description.names or description.splits):
        raise InputError(f"{path.name} is not a YOLO data file: it has no 'names', and no split that is here.")
    notes = [f"{path.name} names a split {split!r} that was not found." for split in description.absent_splits]
    if not description.splits:
        files = files_under(path.parent)
        texts = [own for own in files if own.suffix.lower() == ".txt"]
        return _read(path.parent, texts, list(filter(is_image, files)), description, options, notes)
    files = []
    for _, place in description.splits:
        files += (
            files_under(place) if is_folder(place) else yolo_data.listed_images(place, path.parent, options.encoding)
        )
    images = sorted({Path(os.path.normpath(own.absolute())) for own in files if is_file(own) and is_image(own)})
    texts = [own for image in images for own in list(filter(is_file, _label_places(image)))[:1]]
    root = Path(os.path.commonpath([os.path.normpath(path.parent.absolute()), *images]))
    return _read(root, texts, images, description, options, notes)
