"""Find the files that a table or an annotation names, though a name may lack its folder or its suffix."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from demur.errors import InputError
from demur.io.formats import is_volume, stem_of
from demur.io.walking import files_under, is_image, names_images, names_masks, words_of

_DEPTH = 3
_TABLE_FOLDERS = {"annotation", "annotations", "labels", "meta", "metadata", "tables", "csv", "splits"}
_Parts = tuple[str, ...]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class PathFinder:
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


class Located(NamedTuple):
    """A path for each name. One that was not found is where the name points, and does not exist."""

    paths: list[Path]
    notes: list[str]


def is_file(path: Path) -> bool:
    """A cell may hold text that is too long to be a path."""
    try:
        return path.is_file()
    except OSError:
        return False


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
        return [path for path in inside if self._accepts(path)]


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

    def in_masks(path: Path) -> bool:
        folders = path.relative_to(folder).parts[:-1]
        return any(map(names_masks, folders)) and not (
            folders and names_images(folders[-1]) and not names_masks(folders[-1])
        )

    fitting = [path for path in matches if in_masks(path) == masks]
    return fitting or (matches if masks else [])


def _shown(paths: Iterable[Path], folder: Path) -> list[str]:
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def locate(
    names: Sequence[str],
    near: Path | None,
    given: Path | None = None,
    *,
    masks: bool = False,
    from_a_tool: bool = False,
) -> Located:
    """Find images, or masks, from the folder `given` by the user, or else `near` the file that names them.

    With neither, names start from the working folder. Labelling tools write absolute paths of
    their own machine, so `from_a_tool` lets the front of those be dropped.
    """
    folder, find = given or near or Path(), PathFinder(given or near or Path())
    as_written = [find(name) for name in names]
    there = [bool(name) and is_file(path) for name, path in zip(names, as_written, strict=True)]
    if 2 * sum(there) > sum(map(bool, names)) or not any(names) or not (given or near):
        return Located(as_written, [])
    files = files_under(folder, _DEPTH) if given else _nearby_files(folder)
    index = _Index(files, lambda path: is_image(path) or (masks and is_volume(path)))
    absolute = all(PureWindowsPath(name).anchor for name in names if name)
    found = _search(index, names, foreign=bool(given) or (from_a_tool and absolute))
    if not given:
        found = [_of_the_wanted_kind(matches, folder, masks) for matches in found]
    kind, flag = ("masks", "--mask-dir") if masks else ("images", "--image-dir")
    paths = []
    for name, written, is_there, matches in zip(names, as_written, there, found, strict=True):
        if len(matches) > 1 and not is_there:
            one, other, *_ = _shown(matches, folder)
            way_out = f"Name the folder of the {kind} with {flag} DIR"
            if len({path.parent for path in matches}) == 1:
                way_out = "Give the names their suffix"
            raise InputError(f"{name} could be {one} or {other}. {way_out}, or give each its path.")
        paths.append(matches[0] if matches and not is_there else written)
    places = _shown((path.parent for path, written in zip(paths, as_written, strict=True) if path != written), folder)
    if given or places in ([], ["."]):
        return Located(paths, [])
    shown = ", ".join(places if len(places) <= 4 else [*places[:3], f"and {len(places) - 3} more folders"])
    return Located(paths, [f"The {kind} were found in {shown}. If they are elsewhere, give {flag} DIR."])
