"""Plain folders of images, and folders of class folders."""

import os
from pathlib import Path

from demur.cohorts import tables
from demur.cohorts.rows import Row
from demur.errors import InputError
from demur.images import slides
from demur.images.decoding import DICOM_SUFFIXES, PICTURE_SUFFIXES, is_dicom
from demur.progress import Notices

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing", "trainval"}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir"}


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _CLUTTER


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} could not be read: {error.strerror}.")


def files_under(root: Path) -> list[Path]:
    """Every file, sorted, less hidden files, system clutter and demur's own result folders."""
    found: list[Path] = []
    for folder, subfolders, names in os.walk(root, onerror=_refuse, followlinks=True):
        here = Path(folder)
        looped = here.is_symlink() and here.parent.resolve().is_relative_to(here.resolve())
        if looped or (here != root and {"report.html", "metrics.json"} <= set(names)):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not is_clutter(name)]
        found.extend(here / name for name in names if not is_clutter(name))
    return sorted(found)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in (*PICTURE_SUFFIXES, *DICOM_SUFFIXES, *slides.SUFFIXES) or is_dicom(path)


def split_in(path: Path) -> str:
    """The folder of a relative path that is named like a split, if one is."""
    return next((part for part in path.parts[:-1] if part.casefold() in SPLIT_NAMES), "")


def read_folders(root: Path, files: list[Path], notices: Notices) -> list[Row]:
    """Each image's class is its top folder, or the next one where the top folders are splits."""
    images = [path for path in files if is_image(path)]
    if others := sorted(set(files) - set(images)):
        notices.add(f"{len(others)} files in {root.name} are not images and were not read, such as {others[0].name}.")
        listings = [path.name for path in others if path.suffix.lower() in (*tables.SUFFIXES, ".json")]
        if listings:
            notices.add(f"If {listings[0]} lists the labels, boxes or patients, give that file and not its folder.")
    relative = [path.relative_to(root) for path in images]
    by_split = all(path.parts[0].casefold() in SPLIT_NAMES for path in relative)
    rows = []
    for path in relative:
        folders = [*([] if by_split else [""]), *path.parts[:-1], ""]
        rows.append(Row(path.as_posix(), root / path, split=folders[0], label=folders[1]))
    return rows
