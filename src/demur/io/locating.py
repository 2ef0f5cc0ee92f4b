"""Walk a folder, and find the files that a table or an export names, perhaps without their folder or suffix."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from demur.errors import InputError, option
from demur.io.formats import IMAGE_SUFFIXES, is_bag, is_dicom, is_volume, stem_of
from demur.io.rows import ReadOptions

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "trainval"}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "dicom", "dicoms", "scans", "original", "originals"}
_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth", "truth"),
    *("label", "labels", "annotation", "annotations", "segmentationclass", "segmentationobject"),
}

_DEPTH = 3
_TABLE_FOLDERS = {"annotation", "annotations", "labels", "meta", "metadata", "tables", "csv", "splits"}
_Parts = tuple[str, ...]

_USUAL_FOLDERS = (".", "images", "data", "../images", "..")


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


@lru_cache(maxsize=4096)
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


@lru_cache(maxsize=4096)
def holds_masks(folders: tuple[str, ...]) -> bool:
    roles = [folder for folder in folders if names_masks(folder) or names_images(folder)]
    return bool(roles) and names_masks(roles[-1])


def without_role(folder: str) -> str:
    """A folder's name, less the words that say whether it holds images or masks."""
    return " ".join(word for word in words_of(folder) if word not in _IMAGE_WORDS | _MASK_WORDS | {"ground"})


def split_in(path: PurePath) -> str:
    """The folder of a relative path that is named like a split, if one is."""
    return next((part for part in path.parts[:-1] if is_split_name(part)), "")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class PathMatcher:
    """Finds files named on another system: with backslashes, other letter case or other accents' encoding."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def __call__(self, written: str) -> Path:
        path = self._root / written.replace("\\", "/")
        try:
            return self._nearest(path)
        except (OSError, ValueError):
            return path

    def _nearest(self, path: Path) -> Path:
        if path.exists() or path.parent == path:
            return path
        folder = self._nearest(path.parent)
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in folder.iterdir():
                self._listings[folder].setdefault(_folded(entry.name), []).append(entry)
        matches = self._listings[folder].get(_folded(path.name), [])
        return matches[0] if len(matches) == 1 else path


def name_image_dir() -> str:
    return f"Name its folder with {option('image_dir', 'DIR')}."


def _parts(name: str) -> _Parts:
    return tuple(_folded(part) for part in PurePosixPath(name.replace("\\", "/")).parts)


def _nearby_files(folder: Path) -> list[Path]:
    """Those under it, and beside it too if it is a folder of tables or annotations."""
    files, here = files_under(folder, _DEPTH), folder.resolve()
    if _TABLE_FOLDERS.isdisjoint(words_of(here.name)):
        return files
    beside = (path for path in files_under(folder / "..", _DEPTH) if folder / ".." / here.name not in path.parents)
    return [*files, *beside]


def _as_number(name: str) -> str:
    """What 0007, 7 and 7.0 have in common, as a spreadsheet writes one for another. Empty for any other name."""
    number = re.fullmatch(r"0*(\d+)([.,]0)?", name)
    return f"/{number[1]}" if number else ""


class _Index:
    """Files by the ends of their paths, with and without the suffix."""

    def __init__(self, files: Iterable[Path], accepts: Callable[[Path], bool]) -> None:
        self._accepts, self._by_name = accepts, defaultdict(list)
        for path in files:
            for name in {_folded(path.name), _folded(stem_of(path)), _as_number(stem_of(path))} - {""}:
                self._by_name[name].append(path)

    def matches(self, parts: _Parts) -> list[Path]:
        """Every folder in a name must match, so a missing file is never replaced by a namesake."""
        if not parts:
            return []
        named = self._by_name.get(parts[-1]) or self._by_name.get(_as_number(parts[-1]), [])
        inside = (path for path in named if tuple(map(_folded, path.parts[-len(parts) : -1])) == parts[:-1])
        accepted = [path for path in inside if self._accepts(path)]
        return [path for path in accepted if not is_bag(path)] or accepted


def _search(index: _Index, names: Sequence[str], foreign: bool) -> list[list[Path]]:
    """Names from another machine lose the folders that they all begin with, one by one, until some are found."""
    parts = [_parts(name) for name in names]
    levels = zip(*(own[:-1] for own in parts if own), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels))) if foreign else 0
    for dropped in range(shared + 1):
        if any(found := [index.matches(own[dropped:]) for own in parts]):
            break
    return found


def _of_the_wanted_kind(matches: list[Path], folder: Path, masks: bool) -> list[Path]:
    """`images/1.png` and `masks/1.png` are told apart by their folders' names."""
    fitting = [path for path in matches if holds_masks(path.relative_to(folder).parts[:-1]) == masks]
    return fitting or (matches if masks else [])


def _shown(paths: Iterable[Path], folder: Path) -> list[str]:
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, false for a name that is too long or may not be looked at."""
    return os.path.isfile(path)  # noqa: PTH113


def locate(
    names: Sequence[str],
    near: Path | None,
    given: Path | None,
    notes: list[str],
    *,
    masks: bool = False,
    from_a_tool: bool = False,
) -> list[Path]:
    """Find images, or masks, from the folder `given` by the user, or else `near` the file that names them.

    With neither, names start from the working folder. A name that is not found gives the path that it points to.
    Labelling tools write absolute paths of their own machine, so `from_a_tool` lets the front of those be dropped.
    """
    folder, find = given or near or Path(), PathMatcher(given or near or Path())
    as_written = [find(name) for name in names]
    there = [bool(name) and is_file(path) for name, path in zip(names, as_written, strict=True)]
    if 2 * sum(there) > sum(map(bool, names)) or not any(names) or not (given or near):
        return as_written
    files = files_under(folder, _DEPTH) if given else _nearby_files(folder)
    index = _Index(files, lambda path: is_image(path) or (is_volume(path) if masks else is_bag(path)))
    absolute = all(PureWindowsPath(name).anchor for name in names if name)
    found = _search(index, names, foreign=bool(given) or (from_a_tool and absolute))
    if not given:
        found = [_of_the_wanted_kind(matches, folder, masks) for matches in found]
    kind, flag = ("masks", option("mask_dir", "DIR")) if masks else ("images", option("image_dir", "DIR"))
    paths = []
    for name, written, is_there, matches in zip(names, as_written, there, found, strict=True):
        if len(matches) > 1 and not is_there:
            one, other, *_ = _shown(matches, folder)
            way_out = f"Name the folder of the {kind} with {flag}"
            if len({path.parent for path in matches}) == 1:
                way_out = "Give the names their suffix"
            raise InputError(f"{name} could be {one} or {other}. {way_out}, or give each its path.")
        paths.append(matches[0] if matches and not is_there else written)
    places = _shown((path.parent for path, written in zip(paths, as_written, strict=True) if path != written), folder)
    if not given and places not in ([], ["."]):
        shown = ", ".join(places if len(places) <= 4 else [*places[:3], f"and {len(places) - 3} more folders"])
        notes.append(f"The {kind} were found in {shown}. If they are elsewhere, give {flag}.")
    return paths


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
        find = PathMatcher(folder)
        if (count := sum(is_file(find(name)) for name in names)) > most:
            best, most = folder, count
        if most == len(names):
            break
    return best


def find_images(names: Sequence[str], export: Path, subset: str, options: ReadOptions, notes: list[str]) -> list[Path]:
    """Names restart in each subset, so a subset's own folder hides the one that it lies in."""
    near, given = export.parent, options.image_dir
    usual = [given] if given else [near / folder for folder in _USUAL_FOLDERS]
    of_subset = [[folder / subset, folder / subset / "images"] if subset else [] for folder in usual]
    places = [_fullest(inner, names) or folder for folder, inner in zip(usual, of_subset, strict=True)]
    if folder := _fullest(places, names):
        return list(map(PathMatcher(folder), names))
    own = [folder for inner in of_subset for folder in inner if is_folder(folder)]
    start = own[0] if own else given or near
    located = locate(names, start, start if given else None, notes, from_a_tool=True)
    # Images may have been copied out of their folders. They are found so if no two of them share a name.
    short = [PurePosixPath(name).name for name in names]
    if any(map(is_file, located)) or len(set(short)) < len(set(names)):
        return located
    if not (folder := _fullest([*own, *usual], short)):
        return located
    notes.append(
        f"The folders of names such as {names[0]} are not here, so the images were found by their file names "
        f"in {folder}. If they are elsewhere, give {option('image_dir', 'DIR')}."
    )
    return list(map(PathMatcher(folder), short))
