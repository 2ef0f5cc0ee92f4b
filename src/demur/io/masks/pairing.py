"""Tell masks from images, and pair each mask with its image."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from demur.data.cohort import SetAside
from demur.errors import InputError, option
from demur.io.dicom.header import Header, dicom_header
from demur.io.formats import PICTURE_SUFFIXES, is_volume, stem_of
from demur.io.locating import files_under, is_image, is_split_name, names_masks, without_role, words_of
from demur.io.masks.reading import looks_like_mask, referenced_instances
from demur.io.rows import Listing

_MASK_AFFIX = re.compile(r"(?:^masks?[ _-]+)|(?:[ _.-]*(?:mask|segmentation)[ _-]*\d*$)")
_FIRST_WORD = re.compile(r"^[^\W\d_]+[ _-]*(?=\d)")
_CHANNEL = re.compile(r"_0000$")
"""What nnU-Net adds to an image's name, and not to its mask's."""
_SAMPLE = 5
_MOST_SERIES = 6
_NO_IMAGE = "a mask with no image of its name; a manifest's mask column can pair it"

_MASK_DEPTH = 2


@dataclass
class Pairing:
    masks_of: dict[Path, list[Path]] = field(default_factory=lambda: defaultdict(list))
    set_aside: list[SetAside] = field(default_factory=list)

    @property
    def masks(self) -> set[Path]:
        """Every file that was taken for a mask, paired or not."""
        unpaired = {what for what, _ in self.set_aside if isinstance(what, Path)}
        return {mask for masks in self.masks_of.values() for mask in masks} | unpaired

    def add(self, image: Path, mask: Path, ending: str) -> None:
        """`ending` is what the mask's name adds to its image's."""
        if "other" in words_of(ending):
            self.set_aside.append(SetAside(mask, "the mask of another lesion than the labelled one"))
        else:
            self.masks_of[image].append(mask)


def _stem(path: Path) -> str:
    """The name in lower case, less up to two suffixes, as `scan.dcm.nii.gz` has."""
    return stem_of(Path(stem_of(path) or path.name)).casefold()


def _beginnings(stem: str) -> Iterator[str]:
    """The names that a mask's could have been made from, the longest first."""
    yield stem
    yield _MASK_AFFIX.sub("", stem)
    for separator in reversed(list(re.finditer(r"[ _.-]+", stem))):
        yield stem[: separator.start()]


def _mostly_masks(files: Sequence[Path]) -> bool:
    sample = files[:: max(len(files) // _SAMPLE, 1)][:_SAMPLE]
    return 2 * sum(is_volume(path) or looks_like_mask(path) for path in sample) > len(sample)


def _mask_folders(by_folder: Mapping[Path, list[Path]], root: Path) -> set[Path]:
    """The folders that show two of three signs: a mask folder's name, masks inside, another folder's file names."""
    if len(by_folder) < 2:
        return set()
    folders_with = Counter(stem for files in by_folder.values() for stem in set(map(_stem, files)))
    named, by_content, twinned = set(), set(), set()
    for folder, files in by_folder.items():
        is_named = any(map(names_masks, folder.relative_to(root).parts))
        is_twin = 2 * sum(folders_with[_stem(path)] > 1 for path in files) > len(files)
        cheap_to_read = is_volume(files[0]) or files[0].suffix.lower() in PICTURE_SUFFIXES
        if is_twin:
            twinned.add(folder)
        if is_named and ((is_twin and not without_role(folder.name)) or _mostly_masks(files)):
            named.add(folder)
        elif is_twin and cheap_to_read and _mostly_masks(files):
            by_content.add(folder)
    return named | (by_content if twinned - named - by_content else set())


def _namesakes(files: Sequence[Path]) -> dict[Path, tuple[list[Path], str]]:
    """For each file whose name extends that of others in its folder: those others, and the ending that it adds."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    found = {}
    for path in sorted(files, key=lambda path: (is_volume(path), len(_stem(path)))):
        stem = _stem(path)
        base = next((own for own in _beginnings(stem) if own in by_stem and (own != stem or is_volume(path))), None)
        if base:
            found[path] = by_stem[base], stem.replace(base, "", 1)
        if not is_volume(path) and not (base and names_masks(found[path][1])):
            by_stem[stem].append(path)
    return found


def _pair_by_ending(folders: Iterable[Sequence[Path]], pairing: Pairing) -> None:
    """An ending such as `_mask` is believed. Any other, such as `_tumor`, is looked into.

    A file that shares its ending with masks is one, so a damaged mask is still its image's.
    """
    extending = {path: own for files in folders for path, own in _namesakes(files).items()}
    by_ending = defaultdict(list)
    for path, (_, ending) in extending.items():
        by_ending[ending].append(path)
    of_masks = {ending for ending, files in by_ending.items() if names_masks(ending) or _mostly_masks(files)}
    owner: dict[Path, list[Path]] = {}
    for path, (named, ending) in extending.items():
        if ending in of_masks or is_volume(path) or looks_like_mask(path):
            owner[path] = images = [image for own in named for image in owner.get(own, [own])]
            if len(set(images)) > 1:
                raise InputError(
                    f"{path.name} could be the mask of {images[0].name} or {images[1].name}. Keep one of them."
                )
            pairing.add(images[0], path, ending)


def _first_number(path: Path) -> str:
    return next((word for word in words_of(_stem(path)) if word.isdigit()), "")


def _pair_by_number(files: Sequence[Path], pairing: Pairing) -> None:
    """In one folder, `label_1.png` with `img_1.png`, or `1.png` with `1.jpg`: a series of masks with one of images."""
    series, numbered = defaultdict(list), defaultdict(list)
    for path in files:
        series[re.sub(r"\d+", "0", path.name.casefold())].append(path)
        numbered[_first_number(path)].append(path)
    masks = set()
    for pattern, own in series.items():
        members = set(own)
        with_partner = sum(not members.issuperset(numbered[_first_number(path)]) for path in own)
        in_step = "0" in pattern and len(series) <= _MOST_SERIES and 2 * with_partner > len(own)
        if (in_step or _MASK_AFFIX.search(stem_of(Path(pattern)))) and _mostly_masks(own):
            masks |= members
    for mask in sorted(masks):
        images = [path for path in numbered[_first_number(mask)] if path not in masks and not is_volume(path)]
        if len(images) == 1:
            pairing.add(images[0], mask, _stem(mask))
        elif images or _MASK_AFFIX.search(_stem(mask)):
            pairing.set_aside.append(SetAside(mask, _NO_IMAGE))


def _folder_words(path: Path, root: Path) -> frozenset[str]:
    """The words in a file's folder names besides `images` and `masks`, such as its split or its class."""
    return frozenset(word for folder in path.relative_to(root).parts[:-1] for word in without_role(folder).split())


def _in_like_folders(mask: frozenset[str], images: Mapping[Path, frozenset[str]]) -> list[Path]:
    same = [image for image, own in images.items() if own == mask]
    return same or [image for image, own in images.items() if own < mask or own > mask]


def _pair_across(masks: Sequence[Path], mask_root: Path, images: Sequence[Path], root: Path, pairing: Pairing) -> None:
    """Pair masks with images in other folders, by name, and among images of one name by their folders' words.

    If those fit no mask, as with `raw` and `masks_reader1`, only the names of splits count.
    """
    by_name, by_number = defaultdict(list), defaultdict(list)
    for image in images:
        for name in {_stem(image), _CHANNEL.sub("", _stem(image))}:
            by_name[name].append(image)
        by_number[_FIRST_WORD.sub("", _stem(image))].append(image)
    bases = {mask: next((own for own in _beginnings(_stem(mask)) if own in by_name), "") for mask in masks}

    def images_of(mask: Path, counts: Callable[[str], bool]) -> list[Path]:
        # `mask_0001` belongs to `bus_0001`.
        named = by_name[bases[mask]] if bases[mask] else by_number.get(_MASK_AFFIX.sub("", _stem(mask)), [])
        words = {image: frozenset(filter(counts, _folder_words(image, root))) for image in named}
        return _in_like_folders(frozenset(filter(counts, _folder_words(mask, mask_root))), words)

    found = {mask: images_of(mask, bool) for mask in masks}
    if not any(found.values()):
        found = {mask: images_of(mask, is_split_name) for mask in masks}
    for mask, fitting in found.items():
        if len(fitting) > 1:
            one, other = (image.relative_to(root) for image in fitting[:2])
            raise InputError(
                f"{mask.name} could be the mask of {one} or {other}. Name the folder of the images with "
                f"{option('image_dir', 'DIR')}, or list each image with its mask in a manifest."
            )
        if fitting:
            pairing.add(fitting[0], mask, _stem(mask).replace(bases[mask], "", 1) if bases[mask] else "")
        else:
            pairing.set_aside.append(SetAside(mask, _NO_IMAGE))


def _refuse_rival_folders(pairing: Pairing) -> None:
    for image, masks in pairing.masks_of.items():
        if len(folders := sorted({mask.parent for mask in masks})) > 1:
            raise InputError(
                f"{image.name} has masks in both {folders[0]} and {folders[1]}. Name the ones to use with "
                f"{option('mask_dir', 'DIR')}."
            )


def _pair_masks(
    files: Sequence[Path], in_mask_dir: tuple[Path, Sequence[Path]] | None, never_images: Collection[Path]
) -> Pairing:
    """`files` are images, masks or volumes, by absolute paths. Masks in the user's own folder replace any others."""
    pairing, by_folder = Pairing(), defaultdict(list)
    given = set(in_mask_dir[1]) if in_mask_dir else set()
    holds_the_images = given.issuperset(files)
    for path in files:
        if path not in given or holds_the_images:
            by_folder[path.parent].append(path)
    if not by_folder:
        return pairing
    root = Path(os.path.commonpath(list(by_folder)))
    mask_folders = _mask_folders(by_folder, root)
    mixed = [by_folder[folder] for folder in sorted(by_folder.keys() - mask_folders)]
    _pair_by_ending(mixed, pairing)
    paired = pairing.masks
    for own in mixed:
        _pair_by_number([path for path in own if path not in paired], pairing)
    beside = pairing.masks
    rest = (path for folder, own in by_folder.items() if folder not in mask_folders for path in own)
    images = [path for path in rest if path not in beside and path not in never_images and not is_volume(path)]
    apart = [path for folder in sorted(mask_folders) for path in by_folder[folder]]
    if in_mask_dir and given.isdisjoint(images):
        reason = f"a mask outside {option('mask_dir')}"
        pairing = Pairing(set_aside=[SetAside(path, reason) for path in sorted({*beside, *apart})])
        _pair_across(in_mask_dir[1], in_mask_dir[0], images, root, pairing)
    else:
        _pair_across(apart, root, images, root, pairing)
    _refuse_rival_folders(pairing)
    return pairing


def _pair_segmentations(headers: Mapping[Path, Header], pairing: Pairing) -> None:
    """A DICOM segmentation names its own images."""
    images = {header.instance: path for path, header in headers.items() if not header.other_object}
    for path, header in headers.items():
        if header.is_segmentation:
            for instance in images.keys() & set(referenced_instances(dicom_header(path), path.name)):
                pairing.masks_of[images[instance]].append(path)


def absolute(path: Path) -> Path:
    """The absolute path, without following links: a link's own name and folder are what the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _could_be_masks(files: Iterable[Path]) -> list[Path]:
    return [absolute(path) for path in files if is_volume(path) or is_image(path)]


def _mask_folders_in(place: Path, folders: Iterable[Path], home: Path) -> list[Path]:
    """The mask folders in `place`. Outside the table's `home` lie other cohorts, so there names must fit the images."""
    if not (os.access(place, os.R_OK) and place.is_dir()):
        return []
    found = [Path(entry.path) for entry in os.scandir(place) if names_masks(entry.name) and entry.is_dir()]
    if place.is_relative_to(home):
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
    pairing = _pair_masks(pictures, given, never_images)
    _pair_segmentations(headers, pairing)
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
