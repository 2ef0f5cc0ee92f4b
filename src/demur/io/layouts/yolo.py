"""YOLO: a text file for each image, beside it or in the `labels` twin of its `images` folder.

A line is a class number, then a centre and size, or a polygon, as fractions of the image. Class names, splits and
keypoints are described in other files.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from demur.data.boxes import Box, checked_box
from demur.data.cohort import SetAside
from demur.data.labels import listed
from demur.errors import InputError, option
from demur.io import limits
from demur.io.formats import IMAGE_SUFFIXES
from demur.io.images.decoding import image_size
from demur.io.layouts import sidecars
from demur.io.layouts.documents import YAML_BYTES, as_fields, as_list, head_of, load_text, load_yaml, numbers, text
from demur.io.locating import files_under, is_file, is_folder, is_image, is_split_name, locate, without_role
from demur.io.rows import Listing, ReadOptions, Row

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "_classes.txt", "labels.txt", "class_names.txt", "names.txt")
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml")
_SUBSET_FOLDER = re.compile(r"obj_(.+)_data")
_LEVELS_UP = 3
_SLACK = 0.01

_ANY_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4}")
_FRACTIONS_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+(-?0?[.,]\d+|[01]([.,]0*)?|\d[.,]\d+e-\d+)(?!\S)){4}")


@dataclass
class DataFile:
    """What one file, or several that agree, say of a data set."""

    files: list[Path] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    keypoint_values: int | None = None
    """How many numbers follow the box in a line, if that is stated."""
    splits: list[tuple[str, Path]] = field(default_factory=list)
    """Each split's folders and list files."""
    notes: list[str] = field(default_factory=list)


def _split_of_folder(name: str) -> str:
    """CVAT puts the subset `test` in `obj_test_data`."""
    if subset := _SUBSET_FOLDER.fullmatch(name):
        return subset[1]
    return name if is_split_name(name) else ""


def _whole_number(value: object, path: Path) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text(value)):
        raise InputError(f"{path.name} has {text(value)[:40]!r} where a whole number belongs. Correct it.")
    return int(text(value))


def _find(written: str, folders: Sequence[Path]) -> Path | None:
    """A path may start on another machine, or with Roboflow's stray `../`. It never loses its split's name."""
    parts = PurePosixPath(written.replace("\\", "/")).parts
    last = next((at for at, part in enumerate(parts) if _split_of_folder(part)), len(parts) - 1)
    starts = [1, 0, *range(2, last + 1)] if parts[:1] == ("..",) and last > 0 else range(max(last, 0) + 1)
    places = (folder.joinpath(*parts[start:]) for start in starts for folder in folders)
    return next((place for place in places if is_file(place) or is_folder(place)), None)


def _listed_names(path: Path, encoding: str) -> dict[int, str]:
    return dict(enumerate(line.strip() for line in load_text(path, encoding, YAML_BYTES).rstrip().splitlines()))


def _read_data_yaml(path: Path, encoding: str) -> DataFile:
    document, found = as_fields(load_yaml(path, encoding)), DataFile([path])
    names = document.get("names", [])
    numbered = names.items() if isinstance(names, dict) else enumerate(as_list(names))
    found.names = {_whole_number(at, path): text(name) for at, name in numbered}
    if isinstance(names, str) and (listed := _find(names, [path.parent])) and is_file(listed):
        found.names = _listed_names(listed, encoding)
    if "names" in document and not (found.names and all(found.names.values())):
        raise InputError(f"{path.name} has no readable list of class names under 'names'.")
    if "kpt_shape" in document:
        shape = [_whole_number(own, path) for own in as_list(document["kpt_shape"])]
        if len(shape) != 2:
            raise InputError(f"{path.name}: kpt_shape is not two numbers, such as [4, 3]. Correct it.")
        found.keypoint_values = shape[0] * shape[1]
    base = text(document.get("path")).replace("\\", "/")
    folders = [path.parent / base, path.parent]
    if base_name := PurePosixPath(base).name:
        folders += [path.parent / base_name, path.parent / ".." / base_name]
    for split in filter(is_split_name, document):
        for written in dict.fromkeys(filter(None, map(text, as_list(document[split]) or [document[split]]))):
            if place := _find(written, folders):
                found.splits.append((split, place))
            else:
                found.notes.append(f"{path.name} names a split {split!r} that was not found.")
    return found


def _description_in(path: Path, encoding: str) -> DataFile | None:
    if path.suffix.lower() in YAML_SUFFIXES:
        has_keys = re.search(r"""(?m)(^|[{,]\s*)["']?(names|nc|kpt_shape)\b""", head_of(path))
        return _read_data_yaml(path, encoding) if has_keys or path.name.casefold() in _USUAL_YAML else None
    names = _listed_names(path, encoding)
    lists_images = any(own in line.lower() for line in names.values() for own in IMAGE_SUFFIXES)
    return None if lists_images else DataFile([path], names)


def describes(path: Path) -> bool:
    """Whether a file may hold class names, by its name alone."""
    return path.name.casefold() in _NAME_LISTS or path.suffix.lower() in (*YAML_SUFFIXES, ".names", ".labels")


def _descriptions(files: Iterable[Path], encoding: str) -> list[DataFile]:
    return [found for path in files if describes(path) and (found := _description_in(path, encoding))]


def _above(root: Path, encoding: str) -> list[DataFile]:
    """Class names lie above a folder that is one split, or the images or labels, of a larger set."""
    folder = root.resolve()
    for _ in range(_LEVELS_UP):
        if without_role(folder.name) and not _split_of_folder(folder.name):
            break
        folder = folder.parent
        if found := _descriptions(files_under(folder, 0), encoding):
            return found
    return []


def describe(root: Path, files: Sequence[Path], encoding: str) -> DataFile:
    """All that the files in `root`, or else above it, say. Their class names must agree."""
    found, notes = _descriptions(files, encoding), []
    if not any(own.names for own in found) and (above := _above(root, encoding)):
        found += [DataFile(own.files, own.names, own.keypoint_values) for own in above]
        notes.append(f"The class names are from {above[0].files[0]}, above the folder that was given.")
    named = [own for own in found if own.names]
    if differing := [own for own in named if own.names != named[0].names]:
        raise InputError(
            f"The class names differ between {named[0].files[0]} and {differing[0].files[0]}. "
            "Keep one list, or give the YAML file that is right as the input."
        )
    with_splits = [own for own in found if own.splits]
    if any(own.splits != with_splits[0].splits for own in with_splits):
        notes.append(f"Several files define splits. To use those of {with_splits[0].files[0].name}, give that file.")
        with_splits = []
    return DataFile(
        [path for own in found for path in own.files],
        named[0].names if named else {},
        next((own.keypoint_values for own in found if own.keypoint_values is not None), None),
        with_splits[0].splits if with_splits else [],
        notes,
    )


def _listed_images(path: Path, root: Path, encoding: str) -> list[Path]:
    """The images of a list file. Darknet's lists start from a folder above, and others from another machine."""
    lines = [line.strip() for line in load_text(path, encoding).splitlines() if line.strip()]
    for folder in dict.fromkeys((path.parent, root)):
        if any(map(is_file, paths := locate(lines, None, folder, []))):
            return paths
    return []


def _split_lists(description: DataFile, texts: Sequence[Path]) -> dict[Path, list[str]]:
    """The list files, each with its splits: those that are named, or else those called like a split."""
    named = [(split, place) for split, place in description.splits if is_file(place)]
    if not description.splits:
        stems = ((path.stem.removeprefix("autosplit_"), path) for path in texts)
        named = [(stem, path) for stem, path in stems if stem.isalpha() and is_split_name(stem)]
    lists = defaultdict(list)
    for split, path in named:
        lists[path].append(split)
    return lists


@dataclass
class Line:
    """A line of a label file. One with a `fault` could not be read."""

    where: str
    class_number: int = 0
    values: list[float] = field(default_factory=list)
    fault: str = ""


def _parse_line(line: str, where: str) -> Line:
    try:
        first, *values = numbers(line.replace(",", ".").split(), where)
    except InputError:
        return Line(where, fault=f"{where} is not numbers separated by spaces.")
    if first % 1 or first < 0:
        return Line(where, fault=f"{where} starts with {first:g}, which is no class number.")
    return Line(where, int(first), values)


def _centred(values: Sequence[float]) -> Box:
    x, y, width, height = values[:4]
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _holds(box: Box, x: float, y: float) -> bool:
    return box.xmin - _SLACK <= x <= box.xmax + _SLACK and box.ymin - _SLACK <= y <= box.ymax + _SLACK


def _visible_keypoint_values(lines: Sequence[Line]) -> int:
    """How many numbers follow the box, if every line goes on with x, y and a visibility of 0, 1 or 2."""
    lengths = {len(line.values) - 4 for line in lines}
    if len(lengths) != 1 or (length := lengths.pop()) < 3 or length % 3:
        return 0
    flags = {flag for line in lines for flag in line.values[6::3]}
    return length if flags <= {0, 1, 2} and (2 in flags or length % 2) else 0


def _may_be_keypoints(lines: Sequence[Line]) -> bool:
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


def _outline_of(values: list[float], keypoint_values: int, where: str) -> tuple[Box, bool]:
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


def is_label_file(path: Path, expected: bool) -> bool:
    """Where labels are `expected`, any line of numbers will do, so that wrong ones are reported."""
    return (_ANY_LINE if expected else _FRACTIONS_LINE).match(head_of(path)) is not None


def _read_lines(path: Path, encoding: str) -> list[Line]:
    try:
        lines = load_text(path, encoding, limits.XML_BYTES).splitlines()
    except InputError as error:
        return [Line(path.name, fault=str(error))]
    return [_parse_line(line, f"{path.name}, line {count}") for count, line in enumerate(lines, 1) if line.strip()]


def _keypoint_values(lines: Sequence[Line], description: DataFile, listing: Listing) -> int:
    stated = description.keypoint_values
    count = _visible_keypoint_values(lines) if stated is None else stated
    if count:
        listing.notes.append("Each line holds a box and then keypoints. The keypoints were not used.")
    elif stated is None and _may_be_keypoints(lines):
        for own in lines:
            own.fault = (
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


def _rows(
    whole: Row, objects: Sequence[Line], names: dict[int, str], keypoints: int, checked: bool, listing: Listing
) -> list[Row]:
    rows, size = [], None
    for own in objects:
        row = replace(whole, fault=own.fault)
        rows.append(row)
        if own.fault:
            continue
        with row.keeping_fault():
            if (number := own.class_number) not in names:
                raise InputError(f"{own.where}: class {number} is not among the {len(names)} listed class names.")
            box, has_confidence = _outline_of(own.values, keypoints, own.where)
            size = size or image_size(whole.path)
            row.box = checked_box(own.where, *(round(edge, 2) for edge in box.scaled(*size)))
            row.label = names[number]
            if has_confidence and not checked:
                listing.doubt_detection(row)
    return rows or [whole]


def _apply_splits(
    root: Path, lists: dict[Path, list[str]], description: DataFile, options: ReadOptions, listing: Listing
) -> None:
    """A list outranks a folder's name, which outranks the data file's name for that folder."""
    in_lists: dict[Path, list[str]] = defaultdict(list)
    present = {row.path.resolve() for row in listing.rows}
    for path, splits in lists.items():
        images = _listed_images(path, root, options.encoding)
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
        by_name = [split for part in row.image.split("/")[:-1] if (split := _split_of_folder(part))]
        by_file = [split for split, folder in folders if place.is_relative_to(folder)]
        splits = sorted(in_lists.get(place, []), key=lambda own: own.casefold() != "test") or [*by_name[:1], *by_file]
        asked = [split for split in splits if split.casefold() == (options.split or "").casefold()]
        row.split = next(iter(asked or splits), "")
    if repeated := sum(len(set(splits)) > 1 for splits in in_lists.values()):
        listing.notes.append(f"Some images ({repeated}) are in the lists of several splits.")


def read_yolo(
    root: Path, texts: Sequence[Path], images: Sequence[Path], description: DataFile, options: ReadOptions
) -> Listing:
    notes = description.notes
    listing = Listing("YOLO", [], annotations=set(description.files), notes=notes)
    lists = _split_lists(description, texts)
    texts = [path for path in texts if path not in lists and path not in listing.annotations]
    images = sidecars.outside_mask_folders(images, root, texts)
    found = sidecars.pair(dict.fromkeys(texts, ""), images, root, options, listing)
    if orphans := [path for path in texts if path not in found and is_label_file(path, expected=True)]:
        listing.set_aside += [SetAside(path, "a label file with no image") for path in orphans]
        notes.append(f"Some label files ({len(orphans)}) have no image and give no case, such as {orphans[0].name}.")
    listing.annotations.update(found)
    objects = {image: _read_lines(path, options.encoding) for path, image in found.items()}
    every = [own for in_file in objects.values() for own in in_file if not own.fault]
    names = description.names or _class_names(every, options, listing)
    keypoints = _keypoint_values(every, description, listing)
    for image in dict.fromkeys([*([] if options.image_dir else images), *objects]):
        listing.rows += _rows(
            sidecars.image_row(image, root), objects.get(image, []), names, keypoints, options.checked_boxes, listing
        )
    _apply_splits(root, lists, description, options, listing)
    return listing


def _label_places(image: Path) -> list[Path]:
    last = max((at for at, part in enumerate(image.parts[:-1]) if part.casefold() == "images"), default=None)
    twin = [] if last is None else [Path(*image.parts[:last], "labels", *image.parts[last + 1 :])]
    return [path.with_suffix(".txt") for path in (*twin, image)]


def read_yolo_data(path: Path, options: ReadOptions) -> Listing:
    """The images of a data file's splits, or else all of those in its folder."""
    description = _read_data_yaml(path, options.encoding)
    if not (description.names or description.splits):
        raise InputError(f"{path.name} is not a YOLO data file: it has no 'names', and no split that is here.")
    if not description.splits:
        files = files_under(path.parent)
        texts = [own for own in files if own.suffix.lower() == ".txt"]
        return read_yolo(path.parent, texts, list(filter(is_image, files)), description, options)
    files = []
    for _, place in description.splits:
        files += files_under(place) if is_folder(place) else _listed_images(place, path.parent, options.encoding)
    images = sorted({Path(os.path.normpath(own.absolute())) for own in files if is_file(own) and is_image(own)})
    texts = [own for image in images for own in list(filter(is_file, _label_places(image)))[:1]]
    root = Path(os.path.commonpath([os.path.normpath(path.parent.absolute()), *images]))
    return read_yolo(root, texts, images, description, options)
