"""YOLO text: a line per object, with a class number and then a centre and size, or a polygon, as fractions."""

from dataclasses import replace
from pathlib import Path

import yaml

from demur.cohorts.cells import read_text
from demur.cohorts.rows import ReadOptions, Row
from demur.cohorts.walking import is_image, split_in
from demur.errors import InputError
from demur.images.boxes import Box, checked_box
from demur.images.decoding import image_size

_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "data.yml", "dataset.yaml")
_SLACK = 0.01


def _label_file(root: Path, image: Path) -> Path:
    """In the `labels` twin of an `images` folder, or else beside the image."""
    parts = ("labels" if part == "images" else part for part in image.relative_to(root).parts)
    twin = root.joinpath(*parts).with_suffix(".txt")
    return twin if twin.exists() else image.with_suffix(".txt")


def is_yolo(root: Path, files: list[Path]) -> bool:
    marked = any(path.name in _NAME_FILES or "labels" in path.relative_to(root).parts for path in files)
    return marked and any(is_image(path) and _label_file(root, path).exists() for path in files)


def _names_in(path: Path, encoding: str) -> dict[int, str]:
    text = "".join(read_text(path, encoding))
    if path.suffix not in (".yaml", ".yml"):
        return dict(enumerate(line.strip() for line in text.rstrip().splitlines()))
    try:
        # BaseLoader keeps every value as text, so classes called no and yes stay so.
        names = yaml.load(text, yaml.BaseLoader)["names"]
        return {int(n): str(name) for n, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise InputError(f"{path.name} has no readable list of class names under 'names'.") from None


def _object(line: str, where: str, names: dict[int, str], whole: Row) -> Row:
    try:
        number, *values = (float(word.replace(",", ".")) for word in line.split())
    except ValueError:
        raise InputError(f"{where} is not numbers separated by spaces.") from None
    if number % 1 or (names and int(number) not in names):
        raise InputError(f"{where}: class {number:g} is not among the {len(names)} listed class names.")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise InputError(f"{where}: YOLO's coordinates are fractions from 0 to 1. Are these pixels?")
    if len(values) in (4, 5):
        x, y, width, height = values[:4]
        box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) > 5 and len(values) % 2 == 0:
        box = Box(min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise InputError(f"{where}: expected a class, then x, y, width and height, or a polygon.")
    edges = (round(edge, 2) for edge in box.scaled(*image_size(whole.path)))
    return replace(whole, label=names.get(int(number), f"{number:g}"), box=checked_box(where, *edges))


def read_yolo(root: Path, files: list[Path], options: ReadOptions) -> list[Row]:
    listings = {path: _names_in(path, options.encoding) for path in files if path.name in _NAME_FILES}
    names = next(iter(listings.values()), {})
    if any(other != names for other in listings.values()):
        raise InputError(f"The class names differ between {', '.join(map(str, listings))}. Keep one list.")
    rows = []
    for path in filter(is_image, files):
        relative, labels = path.relative_to(root), _label_file(root, path)
        whole, found = Row(relative.as_posix(), path, split=split_in(relative)), []
        for number, line in enumerate(read_text(labels, options.encoding) if labels.exists() else (), 1):
            if line.strip():
                try:
                    found.append(_object(line, f"{labels.name}, line {number}", names, whole))
                except InputError as error:
                    found.append(replace(whole, fault=str(error)))
        rows.extend(found or [whole])
    return rows
