"""What YOLO's label files leave unsaid: the class names, the splits and the keypoints, wherever a tool puts them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from demur.errors import InputError
from demur.io.formats import IMAGE_SUFFIXES
from demur.io.layouts.documents import YAML_BYTES, as_fields, as_list, head_of, load_json, load_text, load_yaml, text
from demur.io.locating import files_under, is_file, is_folder, is_split_name, locate, without_role

YAML_SUFFIXES = (".yaml", ".yml")
DESCRIBING_SUFFIXES = (*YAML_SUFFIXES, ".names", ".labels", ".data")
_NAME_LISTS = ("classes.txt", "_classes.txt", "labels.txt", "class_names.txt", "names.txt")
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml")
_SUBSET_FOLDER = re.compile(r"obj_(.+)_data")
_LEVELS_UP = 3


@dataclass
class DataFile:
    """What one file, or several that agree, say of a data set."""

    files: list[Path] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    keypoint_values: int | None = None
    """How many numbers follow the box in a line, if that is stated."""
    splits: list[tuple[str, Path]] = field(default_factory=list)
    """Each split's folders and list files."""
    absent_splits: list[str] = field(default_factory=list)


def split_of_folder(name: str) -> str:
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
    last = next((at for at, part in enumerate(parts) if split_of_folder(part)), len(parts) - 1)
    starts = [1, 0, *range(2, last + 1)] if parts[:1] == ("..",) and last > 0 else range(max(last, 0) + 1)
    places = (folder.joinpath(*parts[start:]) for start in starts for folder in folders)
    return next((place for place in places if is_file(place) or is_folder(place)), None)


def _add_splits(found: DataFile, entries: Iterable[tuple[str, object]], folders: Sequence[Path]) -> None:
    for split, value in entries:
        for written in dict.fromkeys(filter(None, map(text, as_list(value) or [value]))):
            if place := _find(written, folders):
                found.splits.append((split, place))
            else:
                found.absent_splits.append(split)


def _listed_names(path: Path, encoding: str) -> dict[int, str]:
    return dict(enumerate(line.strip() for line in load_text(path, encoding, YAML_BYTES).rstrip().splitlines()))


def read_data_yaml(path: Path, encoding: str) -> DataFile:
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
    entries = ((key, value) for key, value in document.items() if is_split_name(key))
    folders = [path.parent / base, path.parent]
    if base_name := PurePosixPath(base).name:
        folders += [path.parent / base_name, path.parent / ".." / base_name]
    _add_splits(found, entries, folders)
    return found


def _read_darknet_data(path: Path, encoding: str) -> DataFile:
    lines = (line.partition("=") for line in load_text(path, encoding, YAML_BYTES).splitlines())
    settings, found = {key.strip(): value.strip() for key, _, value in lines}, DataFile([path])
    if (names := _find(settings.get("names", ""), [path.parent])) and is_file(names):
        found.names = _listed_names(names, encoding)
        found.files.append(names)
    _add_splits(found, ((key, value) for key, value in settings.items() if is_split_name(key)), [path.parent])
    return found


def _description_in(path: Path, encoding: str) -> DataFile | None:
    name, suffix = path.name.casefold(), path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        is_data = name in _USUAL_YAML or re.search(r"""(?m)(^|[{,]\s*)["']?(names|nc|kpt_shape)\b""", head_of(path))
        return read_data_yaml(path, encoding) if is_data else None
    if suffix == ".data":
        return _read_darknet_data(path, encoding) if re.search(r"(?m)^names *=", head_of(path)) else None
    if name == "notes.json":
        categories = map(as_fields, as_list(as_fields(load_json(path, encoding)).get("categories")))
        names = {_whole_number(own.get("id"), path): text(own.get("name")) for own in categories}
        return DataFile([path], names) if names else None
    if name in _NAME_LISTS or suffix in (".names", ".labels"):
        names = _listed_names(path, encoding)
        lists_images = any(own in line.lower() for line in names.values() for own in IMAGE_SUFFIXES)
        return None if lists_images else DataFile([path], names)
    return None


def describes(path: Path) -> bool:
    """Whether a file may hold class names, by its name alone."""
    return path.name.casefold() in (*_NAME_LISTS, "notes.json") or path.suffix.lower() in DESCRIBING_SUFFIXES


def _descriptions(files: Iterable[Path], encoding: str) -> list[DataFile]:
    return [found for path in files if describes(path) and (found := _description_in(path, encoding))]


def _above(root: Path, encoding: str) -> list[DataFile]:
    """Class names lie above a folder that is one split, or the images or labels, of a larger set."""
    folder = root.resolve()
    for _ in range(_LEVELS_UP):
        if without_role(folder.name) and not split_of_folder(folder.name):
            break
        folder = folder.parent
        if found := _descriptions(files_under(folder, 0), encoding):
            return found
    return []


def describe(root: Path, files: Sequence[Path], encoding: str, notes: list[str]) -> DataFile:
    """All that the files in `root`, or else above it, say. Their class names must agree."""
    found = _descriptions(files, encoding)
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
    )


def listed_images(path: Path, root: Path, encoding: str) -> list[Path]:
    """The images of a list file. Darknet's lists start from a folder above, and others from another machine."""
    lines = [line.strip() for line in load_text(path, encoding).splitlines() if line.strip()]
    for folder in dict.fromkeys((path.parent, root)):
        if any(map(is_file, paths := locate(lines, None, folder).paths)):
            return paths
    return []


def split_lists(description: DataFile, texts: Sequence[Path]) -> dict[Path, list[str]]:
    """The list files, each with its splits: those that are named, or else those called like a split."""
    named = [(split, place) for split, place in description.splits if is_file(place)]
    if not description.splits:
        stems = ((path.stem.removeprefix("autosplit_"), path) for path in texts)
        named = [(stem, path) for stem, path in stems if stem.isalpha() and is_split_name(stem)]
    lists = defaultdict(list)
    for split, path in named:
        lists[path].append(split)
    return lists
