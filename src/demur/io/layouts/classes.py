"""Which level of folders names the classes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

from demur.data.labels import class_key, listed
from demur.io.walking import is_split_name, without_role

_MOST_CLASSES = 30
_Folders = list[tuple[str, ...]]


class Labels(NamedTuple):
    """A label for each path, and the question to ask if they can't be told."""

    labels: list[str]
    question: str = ""


def _at(folders: _Folders, level: int) -> list[str]:
    return [own[level] if level < len(own) else "" for own in folders]


def _recurs_below(folders: _Folders, level: int) -> list[str]:
    """Names that several of this level's folders all have below them, as sites or patients have classes."""
    below = defaultdict(set)
    for own in folders:
        if len(own) > level + 1:
            below[own[level]].add(own[level + 1])
    in_all = set.intersection(*below.values()) if len(below) > 1 else set()
    return sorted(in_all) if len(in_all) > 1 else []


def _only_wraps(folders: _Folders, level: int) -> bool:
    """One folder that holds nothing but further folders. 0 or 1 is a class even so."""
    names = set(_at(folders, level))
    return len(names) == 1 and names.isdisjoint({"0", "1"}) and all(_at(folders, level + 1))


def _written_level(paths: Sequence[PurePath], name: str) -> int:
    return next(path.parts.index(name) + 1 for path in paths if name in path.parts[:-1])


def _unless_nested(paths: Sequence[PurePath], folders: _Folders, level: int) -> Labels:
    """The labels at this level, unless one class's folder lies in another's."""
    labels = _at(folders, level)
    classes = {class_key(name) for name in set(labels) if not name.isdigit()}
    for path, own in zip(paths, folders, strict=True):
        below = (name for name in own[level + 1 :] if not name.isdigit())
        if inner := next((name for name in below if class_key(name) in classes - {class_key(own[level])}), ""):
            option = f"--class-level {_written_level([path], own[level])}"
            return Labels(
                [""] * len(paths), f"Is {path.as_posix()} {own[level]} ({option}) or {inner} (move its folder)?"
            )
    return Labels(labels)


def labels_from_folders(paths: Sequence[PurePath], expected: Collection[str], level: int | None) -> Labels:
    """`level` counts folders from 1 as the user sees them. Without it, a class that is `expected` shows the level.

    Folders that name a split, or that only say `images`, are passed over, and so is one that wraps all the rest.
    """
    if level is not None:
        return Labels([path.parts[level - 1] if 0 < level < len(path.parts) else "" for path in paths])
    folders = [tuple(own for own in path.parts[:-1] if without_role(own) and not is_split_name(own)) for path in paths]
    known, depth = {class_key(name) for name in (*expected, "benign", "malignant")}, max(map(len, folders), default=0)
    for candidate in range(depth):
        if any(class_key(name) in known and not name.isdigit() for name in set(_at(folders, candidate))):
            return _unless_nested(paths, folders, candidate)
    top = 0
    while top < depth and _only_wraps(folders, top):
        top += 1
    names = sorted(set(_at(folders, top)) - {""})
    if not names:
        return Labels(_at(folders, top))
    option = f"--class-level {_written_level(paths, names[0])}"
    if below := _recurs_below(folders, top):
        question = (
            f"Are the classes {listed(names)} ({option}) or {listed(below)} (--class-level "
            f"{_written_level(paths, below[0])})?"
        )
    elif len(names) > _MOST_CLASSES:
        question = f"Are the {len(names)} folders {listed(names[:3])} and so on classes ({option}), or patients?"
    else:
        return Labels(_at(folders, top))
    return Labels(
        [""] * len(paths),
        f"{question} --class-level 0 says that no folder is a class; a manifest can name both labels and patients.",
    )
