"""Find the images of an export: one file that describes many."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from demur.io.locating import Located, PathFinder, locate
from demur.io.rows import ReadOptions
from demur.io.walking import is_split_name

_USUAL_FOLDERS = (".", "images", "data", "../images", "..")


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, false for a name that is too long or may not be looked at."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def split_named_by(export: Path) -> str:
    """As in `instances_val2017.json`, or `valid/_annotations.coco.json`."""
    folders = export.absolute().parts[-3:-1]
    if folders and folders[-1].casefold() != "annotations":
        folders = folders[-1:]
    return next(filter(is_split_name, (*re.split(r"[_.\- ]", export.stem), *folders[::-1])), "")


def _fullest(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    """The first of the folders that hold the most of these names, if any holds one."""
    best, most = None, 0
    for folder in filter(is_folder, folders):
        find = PathFinder(folder)
        if (count := sum(is_file(find(name)) for name in names)) > most:
            best, most = folder, count
        if most == len(names):
            break
    return best


def _flattened(names: Sequence[str], folders: Sequence[Path]) -> Located | None:
    """Images that were copied out of their folders, as long as no two of them share a name."""
    short = [PurePosixPath(name).name for name in names]
    if len(set(short)) < len(set(names)) or not (folder := _fullest(folders, short)):
        return None
    note = (
        f"The folders of names such as {names[0]} are not here, so the images were found by their file names "
        f"in {folder}. If they are elsewhere, give --image-dir DIR."
    )
    return Located(list(map(PathFinder(folder), short)), [note])


def find_images(names: Sequence[str], export: Path, subset: str, options: ReadOptions) -> Located:
    """Names restart in each subset, so a subset's own folder hides the one that it lies in."""
    near, given = export.parent, options.image_dir
    usual = [given] if given else [near / folder for folder in _USUAL_FOLDERS]
    of_subset = [[folder / subset, folder / subset / "images"] if subset else [] for folder in usual]
    places = [_fullest(inner, names) or folder for folder, inner in zip(usual, of_subset, strict=True)]
    if folder := _fullest(places, names):
        return Located(list(map(PathFinder(folder), names)), [])
    own = [folder for inner in of_subset for folder in inner if is_folder(folder)]
    start = own[0] if own else given or near
    located = locate(names, start, start if given else None, from_a_tool=True)
    if any(map(is_file, located.paths)):
        return located
    return _flattened(names, [*own, *usual]) or located
