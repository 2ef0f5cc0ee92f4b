"""The files under a folder, and what the names of its folders say."""

import os
import re
from pathlib import Path, PurePath

from demur.errors import InputError
from demur.io.formats import IMAGE_SUFFIXES
from demur.io.images.decoding import is_dicom

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "trainval"}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "dicom", "dicoms", "scans", "original", "originals"}
_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth", "truth"),
    *("label", "labels", "annotation", "annotations", "segmentationclass", "segmentationobject"),
}


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _CLUTTER


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} could not be read: {error.strerror}.")


def files_under(root: Path, depth: int | None = None) -> list[Path]:
    """Every file, sorted, less hidden files, system clutter and demur's own result folders.

    A search that is limited to a `depth` of folders passes over those that it may not read.
    """
    found: list[Path] = []
    for folder, subfolders, names in os.walk(root, onerror=_refuse if depth is None else None, followlinks=True):
        here = Path(folder)
        looped = here.is_symlink() and here.parent.resolve().is_relative_to(here.resolve())
        if looped or (here != root and {"report.html", "metrics.json"} <= set(names)):
            subfolders.clear()
            continue
        deep_enough = len(here.parts) - len(root.parts) == depth
        subfolders[:] = [] if deep_enough else [name for name in subfolders if not is_clutter(name)]
        found.extend(here / name for name in names if not is_clutter(name))
    return sorted(found, key=lambda path: path.parts)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES or is_dicom(path)


def words_of(name: str) -> list[str]:
    """`Test_GroundTruth` as test and groundtruth, and `imagesTr` as images and tr."""
    return re.findall(r"[^\W_\d]+|\d+", re.sub(r"(?<=s)(?=T[rs]$)", " ", name).casefold())


def is_split_name(name: str) -> bool:
    """Such as `train`, `val2017`, `Test set` or nnU-Net's `imagesTr`."""
    words = [word for word in words_of(name) if not word.isdigit() and word not in ("set", "data", *_IMAGE_WORDS)]
    return (len(words) == 1 and words[0] in _SPLITS) or name in ("imagesTr", "imagesTs")


def names_images(folder: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(words_of(folder))


def names_masks(folder: str) -> bool:
    """A folder of `images_and_masks` is not one of masks."""
    words = words_of(folder)
    return not _MASK_WORDS.isdisjoint(words) and "and" not in words and "with" not in words


def without_role(folder: str) -> str:
    """A folder's name, less the words that say whether it holds images or masks."""
    return " ".join(word for word in words_of(folder) if word not in _IMAGE_WORDS | _MASK_WORDS | {"ground"})


def split_in(path: PurePath) -> str:
    """The folder of a relative path that is named like a split, if one is."""
    return next((part for part in path.parts[:-1] if is_split_name(part)), "")
