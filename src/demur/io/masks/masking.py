"""Give rows their masks, and turn masks into boxes."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from demur.data.labels import listed
from demur.errors import InputError
from demur.io.dicom.header import Header
from demur.io.formats import is_volume
from demur.io.locating import files_under, is_image, names_masks, without_role, words_of
from demur.io.masks.pairing import pair_masks, pair_segmentations
from demur.io.masks.reading import EmptyMaskError, UnreadImageError, mask_boxes
from demur.io.rows import Listing, Row
from demur.progress import Notices, track

_MASK_DEPTH = 2
_SEVERAL = (
    "mark several things, and each is boxed as a whole. Keep only the lesion in them, or make each part a case with "
    "--set mask_cases=components"
)
_SCALED = "have another size than their images, and were scaled to them. That is wrong if they are of a crop"


def absolute(path: Path) -> Path:
    """Without following links, as a linked file's own name and folder are what the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _could_be_masks(files: Iterable[Path]) -> list[Path]:
    return [absolute(path) for path in files if is_volume(path) or is_image(path)]


def _mask_folders_in(place: Path, folders: Iterable[Path], home: Path) -> list[Path]:
    """Other cohorts may lie above the table's `home`. There, a name must say nothing that the images' path does not."""
    if not (os.access(place, os.R_OK) and place.is_dir()):
        return []
    found = [Path(entry.path) for entry in os.scandir(place) if names_masks(entry.name) and entry.is_dir()]
    if place not in home.parents:
        return found
    below = (folder.relative_to(place) for folder in folders if place in folder.parents)
    known = {word for path in below for name in path.parts for word in words_of(name)}
    return [folder for folder in found if known.issuperset(without_role(folder.name).split())]


def files_near(images: Iterable[Path], home: Path) -> list[Path]:
    """Where the images of a table in `home` may have their masks: in their own folders, or in a mask folder beside."""
    folders = {absolute(image).parent for image in images}
    places = {place for folder in folders for place in (folder, folder.parent, folder.parent.parent)}
    beside = {found for place in places for found in _mask_folders_in(place, folders, absolute(home))}
    own = (path for folder in sorted(folders) for path in files_under(folder, 0))
    return _could_be_masks(
        [*own, *(path for folder in sorted(beside - folders) for path in files_under(folder, _MASK_DEPTH))]
    )


def attach_masks(
    listing: Listing,
    others: Iterable[Path],
    headers: Mapping[Path, Header],
    mask_dir: Path | None,
    never_images: Collection[Path] = (),
) -> None:
    """Take the masks out of the listing's rows, and give each image a row for each of its own.

    `others` are files that may be masks but are no rows. No mask is paired with those in `never_images`.
    """
    paths = [absolute(row.path) for row in listing.rows]
    pictures = [path for path in dict.fromkeys([*paths, *others]) if not headers.get(path, Header()).other_object]
    given = (absolute(mask_dir), _could_be_masks(files_under(mask_dir))) if mask_dir else None
    pairing = pair_masks(pictures, given, never_images)
    pair_segmentations(headers, pairing)
    masks, uses, rows, several = pairing.masks, Counter(paths), [], 0
    for row, path in zip(listing.rows, paths, strict=True):
        own = [] if row.box or row.mask else sorted(pairing.masks_of.get(path, []))
        if len(own) > 1 and uses[path] > 1:
            row.fault = f"{row.image} has several rows and several masks. Say which is whose in a mask column."
        elif len(own) > 1:
            several += 1
        if path not in masks:
            rows += [replace(row, mask=mask) for mask in own if not row.fault] or [row]
    listing.rows = rows
    listing.set_aside += pairing.set_aside
    if several:
        listing.notes.append(
            f"{several} images have several masks. Each mask is a case, with its image's label; for other labels, "
            "list each mask in a manifest."
        )


def _rows_of_mask(row: Row, mask: Path, components: bool, doubts: dict[str, list[str]]) -> list[Row]:
    """`doubts` gathers the masks' names under what must be said of them."""
    try:
        found = mask_boxes(mask, row.path, row.frame, components)
    except UnreadImageError:
        return [row]  # Decoding the image reports this.
    for doubt, applies in ((_SEVERAL, found[0].several), (_SCALED, found[0].scaled)):
        if applies:
            doubts[doubt].append(mask.name)
    return [replace(row, box=own.box, frame=own.frame) for own in found]


def boxes_from_masks(rows: list[Row], components: bool, notices: Notices) -> list[Row]:
    """An empty mask is a fault, unless a whole class has no others: those are frames with no lesion."""
    if not any(row.mask for row in rows):
        return rows
    boxed, empty, chosen_frames = [], [], 0
    doubts: dict[str, list[str]] = defaultdict(list)
    for row in track(rows, "Reading masks", len(rows)):
        try:
            found = (
                _rows_of_mask(row, row.mask, components, doubts) if row.mask and not (row.box or row.fault) else [row]
            )
        except InputError as error:
            found = [replace(row, fault=str(error))]
            if isinstance(error, EmptyMaskError):
                empty += found
        chosen_frames += found[0].frame != row.frame
        boxed += found
    notices.add(*(f"{len(names)} masks, such as {min(names)}, {doubt}." for doubt, names in doubts.items()))
    with_lesions = {row.label for row in boxed if row.box}
    if with_lesions and (without := sorted({row.label for row in empty} - with_lesions - {""})):
        notices.add(f"Every mask of the class {listed(without)} is empty, so its images are cases with no box.")
        for row in (row for row in empty if row.label in without):
            row.fault = ""
    if chosen_frames:
        notices.add(
            f"{chosen_frames} cines are read at the frame where their mask is largest. A frame column picks another."
        )
    return boxed
