"""Plain folders of images, folders of class folders, and an archive's disc."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from demur.io.dicom.header import Header, files_on_disc
from demur.io.formats import DICOM_SUFFIXES, is_volume
from demur.io.images.decoding import is_dicom
from demur.io.layouts.classes import labels_from_folders
from demur.io.listing import Listing, SetAside
from demur.io.locating import PathFinder
from demur.io.masks.masking import absolute, attach_masks
from demur.io.rows import ReadOptions, Row
from demur.io.walking import is_image, split_in

_WEB_FOLDER = "ihe_pdi"
"""Where IHE's Portable Data for Imaging profile puts a disc's web pages and previews."""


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
        missing = (path for path in map(PathFinder(index.parent), names) if not path.exists())
        lost += [Row(path.relative_to(root).as_posix(), path) for path in missing if path.is_relative_to(root)]
    return lost


def _why_no_case(path: Path, discs: Collection[Path], header: Header, image_dir: Path | None) -> str:
    if header.other_object:
        return header.other_object
    on_disc = bool(discs) and any(folder in discs for folder in path.parents)
    if on_disc and not (path.suffix.lower() in DICOM_SUFFIXES or is_dicom(path)):
        return "a preview or a picture of the disc's viewer"
    if image_dir and not absolute(path).is_relative_to(absolute(image_dir)):
        return "an image outside --image-dir"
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
    outside = [what for what, reason in not_cases if isinstance(what, Path) and "--image-dir" in reason]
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
    labels, question = labels_from_folders(paths, [*expected, *options.label_map], options.class_level)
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
