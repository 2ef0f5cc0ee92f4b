"""The one way in for a cohort, whatever its layout. It says what it read, or stops with a question."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from demur.data.boxes import Box
from demur.data.cohort import Account, Cohort, SetAside
from demur.data.exams import Per, exam_rows
from demur.data.labels import amount, class_key, doubtful_labels, listed, unify
from demur.errors import ArgumentError, InputError, option
from demur.files import PathLike
from demur.io.exams import find_exams, name_exams
from demur.io.images.decoding import picture_of
from demur.io.layouts.choosing import is_single_image, list_images, list_path, list_table
from demur.io.layouts.folders import labels_from_folders
from demur.io.locating import is_file
from demur.io.masks.reading import boxes_from_masks
from demur.io.rows import Listing, ReadOptions, Row, assemble
from demur.io.sites import Naming, ids_restart_at_sites, in_a_row, sites_in_column, sites_in_words
from demur.io.slides import is_slide
from demur.progress import Notices

CohortSource: TypeAlias = PathLike | pd.DataFrame | Cohort


def shown(what: Path | str) -> str:
    return what.name if isinstance(what, Path) else what


def set_aside_in_words(set_aside: Sequence[SetAside]) -> list[str]:
    """A sentence for each reason why something was set aside."""
    by_reason = defaultdict(list)
    for what, reason in set_aside:
        by_reason[reason].append(shown(what))
    lines = []
    for reason, names in by_reason.items():
        which = min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1:,} more"
        lines.append(f"Set aside {len(names):,} ({which}): {reason.removesuffix('.')}.")
    return lines


Source: TypeAlias = CohortSource | NDArray[Any] | Image.Image


@dataclass(frozen=True)
class Purpose:
    """What the command that reads a cohort already knows, and what it needs."""

    positive: Sequence[str] = ()
    classes: Sequence[str] = ()
    """A model's classes."""
    mask_components: bool = False
    rests_on_labels: bool = True
    """Whether a doubt about labels or patients must stop it."""
    naming: Naming | None = None
    """Given by commands that tell sites apart, or that show a cohort's name."""
    per: Per = "image"
    """With "exam" or "patient" the cases are still images, but each knows which, for `data.exams.joined`."""


def as_sources(inputs: Sequence[object]) -> list[Source]:
    """A flat list of inputs, which may be given one by one, in lists, or as a stack of images with four axes."""
    sources: list[Source] = []
    for given in inputs:
        if isinstance(given, pd.Series) and "image" in given.index:
            given = given.to_frame().T
        is_stack = isinstance(given, np.ndarray) and (given.ndim == 4 or given.dtype.kind in "OU")
        if is_stack or isinstance(given, list | tuple | Iterator | pd.Series):
            sources += as_sources(list(cast(Iterable[object], given)))
        elif isinstance(given, str | os.PathLike | pd.DataFrame | Cohort | np.ndarray | Image.Image):
            sources.append(given)
        else:
            raise ArgumentError(
                "An input is a path, a DataFrame, a Cohort, a NumPy array or a PIL image, not of type "
                f"{type(given).__name__}."
            )
    return sources


def paths_among(sources: Sequence[object]) -> list[Path]:
    """The paths that were given, and those that a `Cohort` was read from."""
    given = (own for source in sources for own in (source.sources if isinstance(source, Cohort) else [source]))
    return [Path(own) for own in given if isinstance(own, str | os.PathLike)]


def _source_name(source: Source) -> str:
    """An input's name. A file's includes its folder, since so many manifests are called cohort.csv."""
    if isinstance(source, Cohort):
        return source.name
    if not isinstance(source, str | os.PathLike):
        return "a DataFrame" if isinstance(source, pd.DataFrame) else "an array"
    path = Path(source).resolve()
    return "/".join(path.parts[-2:]) if path.is_file() else path.name


@dataclass(frozen=True)
class _AsRead:
    """A cohort's rows with their masks already boxed, and what that reading depended on."""

    listing: Listing
    cases: pd.DataFrame
    extra: pd.DataFrame
    sources: Sequence[Source]
    options: ReadOptions
    purpose: Purpose
    working_folder: Path

    @property
    def start(self) -> Path:
        """Where its relative paths start."""
        return Path() if Path.cwd() == self.working_folder else self.working_folder


def _read_again(before: _AsRead, purpose: Purpose) -> Listing:
    """The listing of a cohort's own inputs and options, read anew: for exams, folders mean other things."""
    sources = [before.start / own if isinstance(own, str | os.PathLike) else own for own in before.sources]
    image_dir, mask_dir = (own and before.start / own for own in (before.options.image_dir, before.options.mask_dir))
    options = replace(before.options, image_dir=image_dir, mask_dir=mask_dir)
    purpose = replace(purpose, naming=before.purpose.naming, rests_on_labels=False)
    listing = cast(_AsRead, read_cohort(sources, options, Notices(quiet=True), purpose).as_read).listing
    return replace(listing, rows=[replace(row, mask=None) for row in listing.rows])


def _read_before(cohort: Cohort, options: ReadOptions, purpose: Purpose) -> Listing:
    """A copy of the cohort's listing. It is refused if its path would have been read otherwise for this purpose."""
    before, default = cohort.as_read, ReadOptions()
    if given := [own.name for own in fields(options) if getattr(options, own.name) != getattr(default, own.name)]:
        raise ArgumentError(
            f"The Cohort {cohort.name} has already been read, so {in_a_row(given)} can't apply. Give reading options "
            "to read_cohort, or give the path instead of the Cohort."
        )
    if not (isinstance(before, _AsRead) and cohort.cases.equals(before.cases) and cohort.extra.equals(before.extra)):
        raise InputError(
            f"The Cohort {cohort.name} was changed after it was read. Edit its manifest, or a DataFrame of it, and "
            "give that instead."
        )
    if cohort.account.masks and before.purpose.mask_components != purpose.mask_components:
        read, needed = ("whole", "components") if purpose.mask_components else ("components", "whole")
        raise InputError(
            f"The Cohort {cohort.name} was read with mask_cases={read!r}, and this model or recipe needs {needed!r}. "
            "Read it again that way, or give its path instead."
        )
    if {before.purpose.per, purpose.per} != {"image"}:
        return _read_again(before, purpose)
    listing, needed_classes = before.listing, [*purpose.positive, *purpose.classes]
    for paths, expected in listing.class_folders:
        if labels_from_folders(paths, expected) != labels_from_folders(paths, [*expected, *needed_classes]):
            raise InputError(
                f"The classes {listed(list(dict.fromkeys(needed_classes)))} are at a level of folders that the Cohort "
                f"{cohort.name} did not take its labels from. Read it again with {option('class_level')}, or give "
                "its path instead."
            )
    start = before.start
    return replace(
        listing,
        rows=[replace(row, path=start / row.path, mask=None) for row in listing.rows],
        masks={start / path for path in listing.masks},
        annotations={start / path for path in listing.annotations},
        set_aside=[SetAside(start / what if isinstance(what, Path) else what, why) for what, why in listing.set_aside],
    )


def _listings(sources: Sequence[Source], options: ReadOptions, purpose: Purpose) -> Iterator[tuple[str, Listing]]:
    """Each input's name and listing. Image files that are named one after another make one listing."""

    def is_image_file(numbered: tuple[int, Source]) -> bool:
        return isinstance(numbered[1], str | os.PathLike) and is_single_image(Path(numbered[1]))

    def completed(listing: Listing) -> Listing:
        kept = (
            row for row in listing.rows if options.split is None or row.split.casefold() == options.split.casefold()
        )
        listing.questions += doubtful_labels((row.label for row in kept), [*options.label_map, *expected])
        if purpose.per != "image":
            find_exams(listing, options.columns, purpose.per)
        return listing

    own_options, expected = replace(options, per=purpose.per), [*purpose.positive, *purpose.classes]
    for are_images, run in groupby(enumerate(sources, 1), is_image_file):
        if are_images:
            paths = paths_among([source for _, source in run])
            yield _source_name(paths[0]), completed(list_images(paths, own_options, expected))
            continue
        for number, source in run:
            if isinstance(source, Cohort):
                yield source.name, _read_before(source, options, purpose)
                continue
            if isinstance(source, pd.DataFrame):
                listing = list_table(source, own_options)
            elif isinstance(source, np.ndarray | Image.Image):
                name = f"image-{number}"
                listing = Listing("an image", [Row(name, Path(name), picture=picture_of(source, f"Image {number}"))])
            else:
                listing = list_path(Path(source), own_options, expected)
            yield _source_name(source), completed(listing)


def _joined(named: Sequence[tuple[str, Listing]], purpose: Purpose) -> Listing:
    """The listings as one. Rows name their source only if there are several, so renaming one file changes nothing."""
    whole = Listing(" and ".join(dict.fromkeys(listing.layout for _, listing in named)), [])
    uses = Counter(name for name, _ in named)
    for number, (name, listing) in enumerate(named):
        if not listing.rows:
            raise InputError(" ".join([f"{name} holds no images.", *set_aside_in_words(listing.set_aside)]))
        if listing.questions and purpose.rests_on_labels:
            raise InputError(f"{name}: {' '.join(listing.questions)}")
        source = name if uses[name] == 1 else f"{name} {number}"
        for row in listing.rows if len(named) > 1 else ():
            row.source = f"{source}/{row.source}" if row.source else source
        whole.extend(listing)
        whole.notes += listing.questions
    return whole


def _name_sites(listings: Sequence[Listing], sources: Sequence[Source], naming: Naming) -> dict[str, str]:
    """Make each of several inputs a site. Gives each input's name and description."""
    if len(listings) < len(sources):
        raise InputError("Several inputs are a site each, so each must be a cohort. Give single images' folder.")
    named = naming.of_inputs(sources)
    for name, listing in zip(named, listings, strict=True):
        for row in listing.rows if len(named) > 1 else ():
            row.site = row.site or name
    return named


def _sites_from_column(rows: Sequence[Row], column: str, notices: Notices) -> None:
    sites = sites_in_column(column, [row.extra for row in rows], [row.image for row in rows])
    ids = [row.patient_key or row.exam or row.id or row.lesion for row in rows]
    restarts = ids_restart_at_sites(
        sites, [own and f"{row.source}/{own}" for row, own in zip(rows, ids, strict=True)], notices
    )
    for row, site in zip(rows, sites, strict=True):
        row.site = site
        if restarts:
            row.source = f"{row.source}/{site}"


def _keep_split(listing: Listing, split: str) -> None:
    kept = [row for row in listing.rows if row.split.casefold() == split.casefold()]
    others = [row for row in listing.rows if row.split.casefold() != split.casefold()]
    if not kept:
        names = sorted({row.split for row in others} - {""})
        raise InputError(f"There is no split {split!r}. " + (f"Found: {listed(names)}." if names else "None is named."))
    elsewhere = {(row.source, row.patient_key) for row in others if row.patient_key}
    listing.rows = [replace(row, in_another_split=(row.source, row.patient_key) in elsewhere) for row in kept]
    listing.set_aside += [SetAside(row.path, f"not in the split {split}") for row in others]
    listing.set_aside += [SetAside(row.mask, f"a mask that is not in the split {split}") for row in others if row.mask]


def _place_rows(listing: Listing, options: ReadOptions, purpose: Purpose, notices: Notices) -> None:
    """Give rows their sites and exams, and keep one split. Exams come before the split, so that it cuts none."""
    if options.split is not None and purpose.per == "image":
        _keep_split(listing, options.split)
    if purpose.naming and purpose.naming.column:
        _sites_from_column(listing.rows, purpose.naming.column, notices)
    if purpose.per != "image":
        name_exams(listing.rows, purpose.per, notices)
        if options.split is not None:
            _keep_split(listing, options.split)


def _spell_labels(rows: Sequence[Row], options: ReadOptions, notices: Notices) -> None:
    written = [row.label for row in rows]
    if unused := [old for old in options.label_map if class_key(old) not in map(class_key, set(written))]:
        notices.add(f"{option('label_map')} names {listed(unused)}, which no case has.")
    for row, label in zip(rows, unify(written, options.label_map), strict=True):
        row.label = label


def _give_scales(rows: Sequence[Row], mpp: float | None) -> None:
    """A scale says that a file is to be tiled, and a flat TIFF can't be."""
    for row in rows:
        row.mpp = row.mpp or mpp
        if row.mpp and row.path.suffix.lower() in (".tif", ".tiff") and is_file(row.path) and not is_slide(row.path):
            row.fault = row.fault or (
                f"{row.image} has microns per pixel, but is a flat TIFF and no slide. Give no mpp to score it as one "
                "picture, or make it a slide: vips tiffsave FILE out.tif --tile --pyramid"
            )


def _mask_cases(listing: Listing, options: ReadOptions, purpose: Purpose) -> str | None:
    """None asks about a mask of several things. TN3K labels each mask as a whole, and is tested so."""
    if options.mask_cases or purpose.mask_components:
        return options.mask_cases or "components"
    return "whole" if listing.layout == "TN3K" and purpose.rests_on_labels else None


def read_cohort(
    sources: Sequence[Source],
    options: ReadOptions,
    notices: Notices,
    purpose: Purpose = Purpose(),
    box: Box | None = None,
) -> Cohort:
    """Read manifests, folders, single images or cohorts already read as one cohort. `box` is for a single image."""
    notes = Notices(quiet=True)
    listings, naming = list(_listings(sources, options, purpose)), purpose.naming
    named = _name_sites([listing for _, listing in listings], sources, naming) if naming else {}
    listing = _joined(listings, purpose)
    notes.add(*listing.notes)
    if box:
        if len(listing.rows) > 1 or listing.rows[0].box or listing.rows[0].mask or listing.masks:
            raise InputError(f"{option('box')} is for one image file. For several, list their boxes in a manifest.")
        listing.rows[0].box = box
    _place_rows(listing, options, purpose, notes)
    _spell_labels(listing.rows, options, notes)
    _give_scales(listing.rows, options.mpp)
    empty_is_plain = purpose.per != "image" or not purpose.rests_on_labels
    listing.rows = boxes_from_masks(listing.rows, _mask_cases(listing, options, purpose), empty_is_plain, notes)
    listing.masks |= {row.mask for row in listing.rows if row.mask}
    listing.notes = list(notes)
    account = Account(listing.layout, frozenset(listing.masks), frozenset(listing.annotations), listing.set_aside)
    name = ", ".join([*map(_source_name, sources[:3]), *(["..."] if len(sources) > 3 else [])])
    cohort = assemble(name, listing.rows, notes, account, paths_among(sources))
    if (rows := len(listing.rows)) > len(cohort):
        notes.add(f"Rows that share a lesion are views of one case, so {rows:,} rows make {len(cohort):,} cases.")
    known = () if purpose.rests_on_labels else purpose.classes
    notices.tell(f"Read {name} as {account.layout}: {cohort.describe(purpose.positive, known)}.")
    if purpose.per != "image":
        images, exams = (
            len({(row.exam_name, row.path, row.frame) for row in listing.rows}),
            len(exam_rows(cohort, purpose.per)),
        )
        notices.tell(f"{amount(images, 'image')} make{'s' * (images == 1)} {amount(exams, purpose.per)}.")
    if cohort.sites:
        notices.tell(sites_in_words(cohort.cases.site.tolist()))
    notices.add(*notes, *set_aside_in_words(account.set_aside))
    if naming and (naming.names or len(sources) > 1):
        name, descriptions = in_a_row(list(named)), named
    elif isinstance(sources[0], Cohort) and not any(named.values()):
        descriptions = dict(sources[0].descriptions)
    else:
        descriptions = {name: "".join(named.values())}
    is_named = len(sources) == 1 and bool((naming and naming.names) or getattr(sources[0], "is_named", False))
    cohort = replace(cohort, name=name, is_named=is_named, descriptions=descriptions, questions=listing.questions)
    given = [source.copy() if isinstance(source, pd.DataFrame) else source for source in sources]
    as_read = _AsRead(listing, cohort.cases.copy(), cohort.extra.copy(), given, options, purpose, Path.cwd())
    return replace(cohort, as_read=as_read)
