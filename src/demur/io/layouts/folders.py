"""Cohorts that their folders describe: plain folders, class folders, an archive's disc, and TN3K."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from demur.data.cohort import SetAside
from demur.data.labels import class_key, listed
from demur.errors import InputError, option
from demur.io.dicom.header import Header, files_on_disc
from demur.io.formats import DICOM_SUFFIXES, is_dicom, is_volume
from demur.io.locating import PathMatcher, files_under, is_image, is_split_name, split_in, without_role
from demur.io.masks.pairing import absolute, attach_masks
from demur.io.rows import Listing, ReadOptions, Row
from demur.io.tables.cells import read_text

_MOST_CLASSES = 30
_Folders = list[tuple[str, ...]]

_WEB_FOLDER = "ihe_pdi"
"""Where IHE's Portable Data for Imaging profile puts a disc's web pages and previews."""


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


def _level_option(paths: Sequence[PurePath], name: str) -> str:
    """The option that makes the folder `name` a class."""
    return option("class_level", next(path.parts.index(name) + 1 for path in paths if name in path.parts[:-1]))


def _unless_nested(paths: Sequence[PurePath], folders: _Folders, level: int) -> Labels:
    """The labels at this level, unless one class's folder lies in another's."""
    labels = _at(folders, level)
    classes = {class_key(name) for name in set(labels) if not name.isdigit()}
    for path, own in zip(paths, folders, strict=True):
        below = (name for name in own[level + 1 :] if not name.isdigit())
        if inner := next((name for name in below if class_key(name) in classes - {class_key(own[level])}), ""):
            outer = f"{own[level]} ({_level_option([path], own[level])})"
            return Labels([""] * len(paths), f"Is {path.as_posix()} {outer} or {inner} (move its folder)?")
    return Labels(labels)


def labels_from_folders(paths: Sequence[PurePath], expected: Collection[str], level: int | None = None) -> Labels:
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
    at_top = _level_option(paths, names[0])
    if below := _recurs_below(folders, top):
        question = f"Are the classes {listed(names)} ({at_top}) or {listed(below)} ({_level_option(paths, below[0])})?"
    elif len(names) > _MOST_CLASSES:
        question = f"Are the {len(names)} folders {listed(names[:3])} and so on classes ({at_top}), or patients?"
    else:
        return Labels(_at(folders, top))
    neither = (
        f"{option('class_level', 0)} says that no folder is a class; a manifest can name both labels and patients."
    )
    return Labels([""] * len(paths), f"{question} {neither}")


def _discs(files: Sequence[Path]) -> set[Path]:
    """The folders that are the top of a disc: they hold a DICOMDIR, or its web folder."""
    with_index = {path.parent for path in files if path.name.upper() == "DICOMDIR"}
    with_previews = {
        folder.parent
        for folder in {path.parent for path in files}
        for folder in (folder, *folder.parents)
        if folder.name.casefold() == _WEB_FOLDER
    }
    return with_index | with_previews


def _lost_from_discs(root: Path, files: Sequence[Path], listing: Listing) -> list[Row]:
    """Images that a DICOMDIR lists and the disc lacks. They stay cases, so that they are reported."""
    lost = []
    for index in (path for path in files if path.name.upper() == "DICOMDIR"):
        if (names := files_on_disc(index)) is None:
            listing.set_aside.append(SetAside(index, "a DICOMDIR that can't be read"))
            continue
        listing.annotations.add(index)
        missing = (path for path in map(PathMatcher(index.parent), names) if not path.exists())
        lost += [Row(path.relative_to(root).as_posix(), path) for path in missing if path.is_relative_to(root)]
    return lost


def _why_no_case(path: Path, discs: Collection[Path], header: Header, image_dir: Path | None) -> str:
    if header.other_object:
        return header.other_object
    on_disc = bool(discs) and any(folder in discs for folder in path.parents)
    if on_disc and not (path.suffix.lower() in DICOM_SUFFIXES or is_dicom(path)):
        return "a preview or a picture of the disc's viewer"
    if image_dir and not absolute(path).is_relative_to(absolute(image_dir)):
        return f"an image outside {option('image_dir')}"
    return ""


def _without_strays(listing: Listing) -> None:
    """Beside split folders of classes, the odd image at the top is a cover or a sample."""
    strays = [row for row in listing.rows if "/" not in row.image]
    sorted_out = [row for row in listing.rows if row.split and row.label]
    if len(strays) < len(sorted_out) == len(listing.rows) - len(strays):
        listing.rows = sorted_out
        listing.set_aside += [SetAside(row.path, "an image outside the split folders") for row in strays]


def read_folders(
    root: Path, files: Sequence[Path], headers: Mapping[Path, Header], options: ReadOptions, expected: Collection[str]
) -> Listing:
    """`expected` are class names that the command already knows of."""
    listing, discs, not_cases = Listing("a folder of images", []), _discs(files), []
    for path in filter(is_image, files):
        if reason := _why_no_case(path, discs, headers.get(absolute(path), Header()), options.image_dir):
            not_cases.append(SetAside(path, reason))
        else:
            listing.rows.append(Row(path.relative_to(root).as_posix(), path))
    outside = [what for what, reason in not_cases if isinstance(what, Path) and reason.endswith(option("image_dir"))]
    attach_masks(
        listing,
        map(absolute, [*filter(is_volume, files), *outside]),
        headers,
        options.mask_dir,
        set(map(absolute, outside)),
    )
    listing.set_aside += not_cases
    listing.rows += _lost_from_discs(root, files, listing)
    # A disc's own folders are studies and series. Those above it may be classes.
    paths = [
        next((folder / "disc" for folder in row.path.parents if folder in discs), row.path) if discs else row.path
        for row in listing.rows
    ]
    paths = [path.relative_to(root) if path.is_relative_to(root) else Path("disc") for path in paths]
    class_names = [*expected, *options.label_map]
    labels, question = labels_from_folders(paths, class_names, options.class_level)
    if options.class_level is None:
        listing.class_folders.append((paths, class_names))
    for row, path, label in zip(listing.rows, paths, labels, strict=True):
        row.label, row.split = label, split_in(path)
    _without_strays(listing)
    if question:
        listing.questions.append(question)
    if any(labels):
        listing.layout = "class folders"
    elif discs:
        listing.layout = "a DICOM disc"
    return listing


def tn3k_splits(root: Path) -> list[str]:
    names = (folder.name.removesuffix("-image") for folder in sorted(root.glob("*-image")))
    return [name for name in names if (root / f"{name}-mask").is_dir()]


def _tn3k_labels(path: Path, encoding: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for number, line in enumerate(read_text(path, encoding) if path.exists() else (), 1):
        cells = [cell for cell in (cell.strip().strip('"') for cell in re.split(r"[,;\t]", line)) if cell]
        if cells and (len(cells) != 2 or labels.setdefault(cells[0], cells[1]) != cells[1]):
            raise InputError(f"{path.name}, row {number}: each file name needs one label, as in 0000.jpg,1.")
    return labels


def read_tn3k(root: Path, options: ReadOptions) -> Listing:
    listing = Listing("TN3K", [])
    for split in tn3k_splits(root):
        table = root / f"label4{split}.csv"
        labels = _tn3k_labels(table, options.encoding)
        listing.annotations |= {table} if table.exists() else set()
        masks = {path.stem: path for path in files_under(root / f"{split}-mask")}
        names = {path.name for path in files_under(root / f"{split}-image") if is_image(path)}
        for name in sorted(names | labels.keys()):
            image, mask = f"{split}-image/{name}", masks.get(Path(name).stem, root / f"{split}-mask" / name)
            listing.rows.append(Row(image, root / image, label=labels.get(name, ""), split=split, mask=mask))
    return listing
