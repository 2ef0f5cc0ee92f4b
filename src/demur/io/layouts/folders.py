"""What the folders that images lie in say: their classes, and their exams or patients."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import PurePath

from demur.data.labels import class_key, listed
from demur.errors import InputError, option
from demur.io.locating import is_split_name, without_role

_MOST_CLASSES = 30
_Folders = list[tuple[str, ...]]
_Labels = tuple[list[str], str]
"""A label for each path, and the question to ask if they can't be told."""


def _class_keys(expected: Collection[str]) -> set[str]:
    return {class_key(name) for name in (*expected, "benign", "malignant")}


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


def _level_option(paths: Sequence[PurePath], name: str) -> str:
    """The option that makes the folder `name` a class."""
    return option("class_level", next(path.parts.index(name) + 1 for path in paths if name in path.parts[:-1]))


def _unless_nested(paths: Sequence[PurePath], folders: _Folders, level: int) -> _Labels:
    """The labels at this level, unless one class's folder lies in another's."""
    labels = _at(folders, level)
    classes = {class_key(name) for name in set(labels) if not name.isdigit()}
    for path, own in zip(paths, folders, strict=True):
        below = (name for name in own[level + 1 :] if not name.isdigit())
        if inner := next((name for name in below if class_key(name) in classes - {class_key(own[level])}), ""):
            outer = f"{own[level]} ({_level_option([path], own[level])})"
            return [""] * len(paths), f"Is {path.as_posix()} {outer} or {inner} (move its folder)?"
    return labels, ""


def labels_from_folders(paths: Sequence[PurePath], expected: Collection[str], level: int | None = None) -> _Labels:
    """`level` counts folders from 1 as the user sees them. Without it, a class that is `expected` shows the level.

    Folders that name a split, or that only say `images`, are passed over, and so is one that wraps all the rest.
    """
    if level is not None:
        return [path.parts[level - 1] if 0 < level < len(path.parts) else "" for path in paths], ""
    folders = [tuple(own for own in path.parts[:-1] if without_role(own) and not is_split_name(own)) for path in paths]
    known, depth = _class_keys(expected), max(map(len, folders), default=0)
    for candidate in range(depth):
        if any(class_key(name) in known and not name.isdigit() for name in set(_at(folders, candidate))):
            return _unless_nested(paths, folders, candidate)
    top = 0
    while top < depth and _only_wraps(folders, top):
        top += 1
    names = sorted(set(_at(folders, top)) - {""})
    if not names:
        return _at(folders, top), ""
    at_top = _level_option(paths, names[0])
    if below := _recurs_below(folders, top):
        question = f"Are the classes {listed(names)} ({at_top}) or {listed(below)} ({_level_option(paths, below[0])})?"
    elif len(names) > _MOST_CLASSES:
        question = f"Are the {len(names)} folders {listed(names[:3])} and so on classes ({at_top}), or patients?"
    else:
        return _at(folders, top), ""
    neither = (
        f"{option('class_level', 0)} says that no folder is a class; a manifest can name both labels and patients."
    )
    return [""] * len(paths), f"{question} {neither}"


def _holder(path: PurePath) -> PurePath:
    """The folder that holds an image, past any that only says `images`."""
    return next((folder for folder in path.parents if without_role(folder.name)), PurePath())


def _are_classes(labels: Collection[str], expected: Collection[str]) -> bool:
    """Whether some are a class that is known by name. Numbers must all be classes and include 0, or may be exams."""
    names, known = set(labels) - {""}, _class_keys(expected)
    is_named = any(class_key(name) in known and not name.isdigit() for name in names)
    return is_named or ("0" in names and names <= known)


def labels_above_exams(paths: Sequence[PurePath], expected: Collection[str], level: int | None = None) -> _Labels:
    """`labels_from_folders`, where the folder that holds an image is its exam unless it is plainly a class."""
    labels, question = labels_from_folders(paths, expected, level)
    if level is not None or _are_classes(labels, expected):
        return labels, question
    holders = list(map(_holder, paths))
    above = [path if _are_classes([own.name], expected) else own for path, own in zip(paths, holders, strict=True)]
    labels, question = labels_from_folders(above, expected)
    return labels if len(set(labels) - {""}) > 1 or _are_classes(labels, expected) else [""] * len(paths), question


def exam_folders(paths: Sequence[PurePath], labels: Sequence[str], expected: Collection[str]) -> list[str]:
    """The folder that holds each image, from where their paths part. It is empty if that is a class or a split."""

    def is_exam(folder: PurePath, label: str) -> bool:
        is_its_class = folder.name == label and label not in folder.parent.parts[1:]
        is_a_class = not folder.name.isdigit() and _are_classes([folder.name], expected)
        return bool(folder.name) and not (is_its_class or is_a_class or is_split_name(folder.name))

    holders = list(map(_holder, paths))
    exams = [own if is_exam(own, label) else None for own, label in zip(holders, labels, strict=True)]
    levels = zip(*(own.parent.parts for own in exams if own), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(own.parts[shared:]) if own else "" for own in exams]


def refuse_nested_patients(folders: Sequence[str], classes: Collection[str]) -> None:
    """Patients' folders may lie only in those of classes and splits. Under any other they may be a patient's visits."""
    known = _class_keys(classes)
    for folder in sorted(set(folders)):
        *above, name = folder.split("/")
        if others := [
            own for own in above if without_role(own) and not is_split_name(own) and class_key(own) not in known
        ]:
            raise InputError(
                f"In the folder {folder}, is the patient {others[0]} or {name}? List the images in a manifest with a "
                f"patient column. If {others[0]} is a class, say so with {option('class_level')}."
            )
