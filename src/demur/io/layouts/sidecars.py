"""Pair images with annotation files that each describe one image, beside it or in a twin folder."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from demur.errors import InputError, option
from demur.io.formats import stem_of
from demur.io.locating import is_file, is_split_name, locate, names_images, names_masks, without_role, words_of
from demur.io.rows import Listing, ReadOptions, Row

_FORMAT_WORDS = {"xml", "xmls", "json", "jsons", "txt", "ann", "anns", "yolo", "voc", "labelme"}
Key = tuple[tuple[str, ...], str]


class Sidecar(NamedTuple):
    """What one file says. Its rows have no image yet."""

    image_name: str
    rows: list[Row]


def read_each(files: Sequence[Path], read_file: Callable[[Path], Sidecar]) -> dict[Path, Sidecar]:
    """What each file says. One that can't be read gives a faulty row, so that its image is still reported."""
    read = {}
    for path in files:
        try:
            read[path] = read_file(path)
        except InputError as error:
            read[path] = Sidecar("", [Row("", path, fault=str(error))])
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


@lru_cache(maxsize=4096)
def _split_among(folders: str) -> str:
    return next(filter(is_split_name, folders.split("/")), "")


def image_row(path: Path, root: Path) -> Row:
    name = relative_name(path, root)
    return Row(name, path, split=_split_among(name.rpartition("/")[0]))


@lru_cache(maxsize=4096)
def _holds_masks(folders: tuple[str, ...]) -> bool:
    roles = [folder for folder in folders if names_masks(folder) or names_images(folder)]
    return bool(roles) and names_masks(roles[-1])


def outside_mask_folders(images: Sequence[Path], root: Path, annotations: Sequence[Path]) -> list[Path]:
    """Pictures in `masks/` are no cases, unless annotation files lie beside them and no other pictures exist."""
    depth = len(root.parts)
    plain = [path for path in images if not _holds_masks(path.parts[depth:-1])]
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


def twins(names: Mapping[Path, str], images: Sequence[Path]) -> dict[Path, Path]:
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
        located = locate(wanted, root, options.image_dir, from_a_tool=True)
        if found := {file: path for file, path in zip(names, located.paths, strict=True) if is_file(path)}:
            listing.notes += located.notes
            return found
    return {}


def pair(
    names: Mapping[Path, str], images: Sequence[Path], root: Path, options: ReadOptions, listing: Listing
) -> dict[Path, Path]:
    """The image of each file that has one. `names` holds the image's name as each file gives it, if it does."""
    found = {} if options.image_dir else twins(names, images)
    if names and not found:
        found = _searched(names, root, options, listing)
    refuse_double_annotation(found)
    return found


def refuse_double_annotation(found: Mapping[Path, Path]) -> None:
    """Files of one folder may each hold an object of an image. Files of two folders may not share one."""
    first: dict[Path, Path] = {}
    for file, image in found.items():
        if (other := first.setdefault(image, file)) is not file and other.parent != file.parent:
            raise InputError(f"{other} and {file} both annotate {image.name}. Give the folder of one of them.")


def attach(
    sidecars: Mapping[Path, Sidecar], found: Mapping[Path, Path], images: Sequence[Path], root: Path, listing: Listing
) -> None:
    """Add each file's rows, on its image. An image with no file is an unlabelled row."""
    for file, sidecar in sidecars.items():
        whole = image_row(found.get(file) or file.with_suffix(".jpg"), root)
        for row in sidecar.rows:
            row.image, row.path, row.split = whole.image, whole.path, whole.split
        listing.rows += sidecar.rows
    listing.annotations.update(sidecars)
    claimed = set(found.values())
    listing.rows += [image_row(path, root) for path in images if path not in claimed]
