"""Decide what an input is, and list it. Missing patients are taken from DICOM headers.

Tables and labelling tools have their own readers. Class folders, an archive's disc and TN3K are read here.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import pandas as pd

from demur.data.cohort import SetAside
from demur.data.labels import amount, class_key
from demur.errors import InputError, option
from demur.io.dicom.header import Header, files_on_disc, read_header
from demur.io.formats import DICOM_SUFFIXES, is_bag, is_dicom, is_volume, may_be_a_scan, why_unread
from demur.io.layouts import tools
from demur.io.layouts.folders import exam_folders, labels_above_exams, labels_from_folders, refuse_nested_patients
from demur.io.layouts.manifest import ROLES, read_manifest
from demur.io.locating import PathMatcher, files_under, is_file, is_image, split_in
from demur.io.masks.pairing import absolute, attach_masks, files_near
from demur.io.rows import Listing, ReadOptions, Row
from demur.io.tables import table as tables
from demur.io.tables.cells import read_text
from demur.io.tables.patient_ids import is_placeholder
from demur.io.tables.table import OTHER_ROLES, column_option

_WEB_FOLDER = "ihe_pdi"
"""Where IHE's Portable Data for Imaging profile puts a disc's web pages and previews."""

_TABLE = "List the files in a manifest with a patient column"

Headers = dict[Path, Header]


def _discs(files: Sequence[Path]) -> set[Path]:
    """The folders that are the top of a disc: they hold a DICOMDIR, or its web folder."""
    with_index = {path.parent for path in files if path.name.upper() == "DICOMDIR"}
    folders = {above for folder in {path.parent for path in files} for above in (folder, *folder.parents)}
    return with_index | {folder.parent for folder in folders if folder.name.casefold() == _WEB_FOLDER}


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


def _without_strays(listing: Listing) -> None:
    """Beside split folders of classes, the odd image at the top is a cover or a sample."""
    strays = [row for row in listing.rows if "/" not in row.image]
    sorted_out = [row for row in listing.rows if row.split and row.label]
    if len(strays) < len(sorted_out) == len(listing.rows) - len(strays):
        listing.rows = sorted_out
        listing.set_aside += [SetAside(row.path, "an image outside the split folders") for row in strays]


def _add_exam_folders(
    rows: Sequence[Row], paths: Sequence[PurePath], options: ReadOptions, expected: Collection[str]
) -> None:
    if options.per != "image":
        for row, folder in zip(rows, exam_folders(paths, [row.label for row in rows], expected), strict=True):
            row.folder = folder


def _read_folders(
    root: Path, files: Sequence[Path], headers: Mapping[Path, Header], options: ReadOptions, expected: Collection[str]
) -> Listing:
    """`expected` are class names that the command already knows of."""
    listing, discs, not_cases = Listing("a folder of images", []), _discs(files), []
    outside = []
    images = set(filter(is_image, files)) or set(filter(is_bag, files))
    if options.per != "image":  # An exam must not be decided without one of its scans, so that stays, as unreadable.
        with_images = {path.parent for path in images} - discs
        images |= {path for path in files if path.parent in with_images and may_be_a_scan(path)}
    for path in (path for path in files if path in images):
        on_disc = bool(discs) and not discs.isdisjoint(path.parents)
        if other_object := headers.get(absolute(path), Header()).other_object:
            not_cases.append(SetAside(path, other_object))
        elif on_disc and is_image(path) and not (path.suffix.lower() in DICOM_SUFFIXES or is_dicom(path)):
            not_cases.append(SetAside(path, "a preview or a picture of the disc's viewer"))
        elif options.image_dir and not absolute(path).is_relative_to(absolute(options.image_dir)):
            not_cases.append(SetAside(path, f"an image outside {option('image_dir')}"))
            outside.append(path)
        else:
            listing.rows.append(Row(path.relative_to(root).as_posix(), path))
    possible_masks = map(absolute, [*filter(is_volume, files), *outside])
    attach_masks(listing, possible_masks, headers, options.mask_dir, set(map(absolute, outside)))
    listing.set_aside += not_cases
    listing.rows += _lost_from_discs(root, files, listing)
    # A disc's own folders are studies and series. Those above it may be classes.
    paths = [
        next((folder / "disc" for folder in row.path.parents if folder in discs), row.path) if discs else row.path
        for row in listing.rows
    ]
    paths = [path.relative_to(root) if path.is_relative_to(root) else Path("disc") for path in paths]
    class_names = [*expected, *options.label_map]
    read_labels = labels_from_folders if options.per == "image" else labels_above_exams
    labels, question = read_labels(paths, class_names, options.class_level)
    if options.class_level is None:
        listing.class_folders.append((paths, class_names))
    for row, path, label in zip(listing.rows, paths, labels, strict=True):
        row.label, row.split = label, split_in(path)
    _add_exam_folders(listing.rows, [root.resolve().name / path for path in paths], options, class_names)
    _without_strays(listing)
    undecided = [
        row.folder for row in listing.rows if row.folder and absolute(row.path) not in headers and is_file(row.path)
    ]
    exams = set(undecided) if options.per == "exam" else set()
    if nested := [own for own in exams if not exams.isdisjoint(map(PurePath.as_posix, PurePath(own).parents))]:
        raise InputError(
            f"The folder {min(nested)} lies within another that holds images. Is it part of that exam, or one of its "
            "own? Move its images, or list them all in a manifest with an exam column."
        )
    if options.per == "patient":
        refuse_nested_patients(undecided, [*class_names, *(labels if options.class_level else ())])
    if question:
        listing.questions.append(question)
    if any(labels):
        listing.layout = "class folders"
    elif discs:
        listing.layout = "a DICOM disc"
    return listing


def _tn3k_splits(root: Path) -> list[str]:
    names = (folder.name.removesuffix("-image") for folder in sorted(root.glob("*-image")))
    return [name for name in names if (root / f"{name}-mask").is_dir()]


def _tn3k_labels(path: Path, encoding: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for number, line in enumerate(read_text(path, encoding).content.splitlines() if path.exists() else (), 1):
        cells = [cell for cell in (cell.strip().strip('"') for cell in re.split(r"[,;\t]", line)) if cell]
        if cells and (len(cells) != 2 or labels.setdefault(cells[0], cells[1]) != cells[1]):
            raise InputError(f"{path.name}, row {number}: each file name needs one label, as in 0000.jpg,1.")
    return labels


def _read_tn3k(root: Path, options: ReadOptions) -> Listing:
    listing = Listing("TN3K", [])
    for split in _tn3k_splits(root):
        table = root / f"label4{split}.csv"
        labels = _tn3k_labels(table, options.encoding)
        listing.annotations |= {table} if table.exists() else set()
        masks = {path.stem: path for path in files_under(root / f"{split}-mask")}
        names = {path.name for path in files_under(root / f"{split}-image") if is_image(path)}
        for name in sorted(names | labels.keys()):
            image, mask = f"{split}-image/{name}", masks.get(Path(name).stem, root / f"{split}-mask" / name)
            listing.rows.append(Row(image, root / image, label=labels.get(name, ""), split=split, mask=mask))
    return listing


def _shared_ids(headers: Sequence[Header]) -> set[str]:
    """Ids that stand for no one patient: a stock word, or one id for all, under several names."""
    ids, people = {header.patient for header in headers} - {""}, defaultdict(set)
    for header in headers:
        people[header.patient].add(header.person)
    one_for_all = ids if len(ids) == 1 and all(len(people[own] - {""}) > 1 for own in ids) else set()
    return one_for_all | set(filter(is_placeholder, ids))


def _join_named_patients(listing: Listing, known: Sequence[tuple[Row, Header]], may_ask: bool) -> None:
    """Give a row with no patient that of the rows whose header has the same id."""
    shared, named = _shared_ids([header for _, header in known]) | {""}, defaultdict(set)
    for row, header in known:
        if row.patient and header.patient not in shared:
            named[header.patient].add(row.patient.casefold())
    spelling = {row.patient.casefold(): row.patient for row in listing.rows}
    gaps = [(row, named[header.patient]) for row, header in known if not row.patient and header.patient in named]
    for row, patients in gaps:
        row.patient = spelling[min(patients)]
    if gaps:
        listing.notes.append(f"{len(gaps)} rows with no patient take that of a row with the same DICOM patient id.")
    if may_ask and (split := [patients for patients in named.values() if len(patients) > 1]):
        one, other, *_ = sorted(split[0])
        listing.questions.append(
            f"{len(split)} DICOM patient ids each belong to several of the table's patients, such as {spelling[one]} "
            f"and {spelling[other]}. To believe the table, name its column with {column_option('patient')}; "
            f"to believe DICOM, add {column_option('patient', 'none')}."
        )


def _group_by_header(known: Sequence[tuple[Row, Header]], listing: Listing, may_ask: bool) -> None:
    """Name each row's patient by a serial number, so that the real id goes no further."""
    shared, names, by_study = _shared_ids([header for _, header in known]), dict[str, str](), 0
    for row, header in known:
        own_id = "" if header.patient in shared else header.patient
        row.hidden_patient = own_id or header.study
        by_study += bool(header.study and not own_id)
        if row.hidden_patient:
            row.patient = names.setdefault(row.hidden_patient.casefold(), f"dicom-patient-{len(names) + 1}")
    if len(names) and by_study < sum(bool(row.patient) for row, _ in known):
        patients = amount(len(names), "patient")
        listing.notes.append(f"Cases with no patient are grouped by DICOM's patient id: {patients}, renamed here.")
    if by_study:
        listing.notes.append(
            f"{by_study} DICOM files have no patient id of their own, so each study counts as one patient. If a "
            f"patient has several studies, the results are too good. {_TABLE} to say so."
        )
    anonymous = sum(header.patient in shared for _, header in known)
    if may_ask and anonymous > 1:
        stock = next(filter(is_placeholder, sorted(shared)), "")
        found = f"the patient id {stock}" if stock else "one patient id, under several names"
        listing.questions.append(
            f"{anonymous} DICOM files have {found}, which tells no patient from another. {_TABLE}, or add "
            f"{column_option('patient', 'none')} if each study is another patient's."
        )


def is_single_image(path: Path) -> bool:
    """Any file that is no table, annotation or index. Whether it can be decoded is found out later."""
    return (
        path.is_file()
        and path.suffix.lower() not in (*tables.SUFFIXES, *tools.SUFFIXES)
        and path.name.upper() != "DICOMDIR"
    )


def _headers(paths: Iterable[Path]) -> Headers:
    read = ((path, read_header(path)) for path in dict.fromkeys(map(absolute, paths)) if is_file(path))
    return {path: header for path, header in read if header != Header()}


def _with_dicom_patients(listing: Listing, options: ReadOptions, headers: Headers | None = None) -> Listing:
    headers = _headers(row.path for row in listing.rows) if headers is None else headers
    if headers:
        known = [(row, headers[path]) for row in listing.rows if (path := absolute(row.path)) in headers]
        for row, header in known:
            row.study, row.side = header.study, "" if options.columns.get("side") == "none" else header.side
        _join_named_patients(listing, known, may_ask="patient" not in options.columns)
        unnamed = [(row, header) for row, header in known if not row.patient]
        _group_by_header(unnamed, listing, may_ask=options.columns.get("patient") != "none")
    return listing


def _names_columns(options: ReadOptions) -> bool:
    """Whether the options ask for a table. Doing without DICOM's patients or sides does not."""
    return bool(options.columns.items() - {("patient", "none"), ("side", "none")})


def _refuse_columns(name: str, options: ReadOptions) -> None:
    if _names_columns(options):
        raise InputError(f"{option('columns')} is for manifests and tools' exports, and {name} is or holds none.")


def _against_their_folders(rows: Sequence[Row]) -> str:
    """Says so if rows lie in a folder that is named after another of their classes. Numbers may be patients."""
    classes = {class_key(row.label) for row in rows} - {""}
    folders = {name: class_key(name) for name in {row.path.parent.name for row in rows} if not name.isdigit()}
    named = [row for row in rows if row.label and folders.get(row.path.parent.name) in classes]
    if others := [row for row in named if folders[row.path.parent.name] != class_key(row.label)]:
        first = others[0]
        return (
            f"{len(others)} rows lie in the folder of another class, such as {first.image}, which is listed as "
            f"{first.label}."
        )
    return ""


def list_table(source: Path | pd.DataFrame, options: ReadOptions) -> Listing:
    """A table with no box and no mask of its own gets the masks that lie with its images."""
    listing = read_manifest(source, options)
    if conflict := _against_their_folders(listing.rows):
        listing.notes.append(conflict)
    unboxed = [row for row in listing.rows if not (row.box or row.mask or row.fault) and is_file(row.path)]
    has_own = any(row.box or row.mask for row in listing.rows)
    if unboxed and (options.mask_dir or not has_own) and options.columns.get("mask") != "none":
        home = source.parent if isinstance(source, Path) else Path.cwd()
        near, listed = files_near((row.path for row in unboxed), home), {absolute(row.path) for row in listing.rows}
        before = {absolute(row.path): row for row in listing.rows}
        attach_masks(listing, near, _headers(near), options.mask_dir)
        kept = {absolute(row.path) for row in listing.rows}
        listing.set_aside += [
            SetAside(f"The row of {before[path].image}", "a row that names a mask as its image")
            for path in sorted(listed - kept)
        ]
    return _with_dicom_patients(listing, options)


def list_images(paths: Sequence[Path], options: ReadOptions, expected: Collection[str] = ()) -> Listing:
    """Files named one by one. A shell's wildcard names the masks too."""
    _refuse_columns(paths[0].name, options)
    if len(paths) == 1 and not is_image(paths[0]) and (reason := why_unread(paths[0])):
        raise InputError(f"{paths[0].name} is {reason}")
    listing = Listing("an image" if len(paths) == 1 else "images", [Row(str(path), path) for path in paths])
    headers = _headers(paths)
    if len(paths) > 1 or options.mask_dir:
        attach_masks(listing, [], headers, options.mask_dir)
    _add_exam_folders(listing.rows, [absolute(row.path) for row in listing.rows], options, expected)
    return _with_dicom_patients(listing, options, headers)


def _is_manifest(path: Path, options: ReadOptions) -> bool:
    """Whether a table names images, and is not a file of demur's own answers."""
    try:
        table = tables.read_table(path, ROLES, options.columns, options.encoding, ["tier"], OTHER_ROLES)
    except InputError:
        return False
    return "image" in table.roles and not table.others


def _table_within(root: Path, files: Sequence[Path], options: ReadOptions) -> Path | None:
    """The manifest at the top of a folder, or of the one folder that wraps it, if there is exactly one."""
    top = min((len(path.parts) for path in files), default=0)
    candidates = [path for path in files if len(path.parts) == top and path.suffix.lower() in tables.SUFFIXES]
    found = [path for path in candidates if _is_manifest(path, options)]
    if _names_columns(options):
        found = found or [path for path in candidates if path.suffix.lower() != ".txt"]
        if len(found) > 1:
            raise InputError(
                f"{root} holds several tables: {', '.join(path.name for path in found)}. Give one of them."
            )
    return found[0] if len(found) == 1 else None


def _list_plain_folder(root: Path, files: list[Path], options: ReadOptions, expected: Collection[str]) -> Listing:
    table, headers = _table_within(root, files, options), _headers(files)
    if table is None:
        _refuse_columns(root.name, options)
    elif _names_columns(options):
        return replace(list_table(table, options), layout=f"the manifest {table.name}")
    folders = _read_folders(root, files, headers, options, expected)
    if table:
        by_table = replace(list_table(table, options), layout=f"the manifest {table.name}")
        used = {absolute(path) for row in by_table.rows for path in (row.path, row.mask) if path}
        has_labels = any(row.label for row in by_table.rows) or len({row.label for row in folders.rows} - {""}) < 2
        if has_labels and all(absolute(row.path) in used for row in folders.rows):
            if conflict := _against_their_folders(by_table.rows):
                by_table.questions.append(f"{conflict} Give {table.name} itself to use its labels, or move it away.")
            return by_table
    lists = (path for path in files if path.suffix.lower() in (".csv", ".tsv", ".xlsx"))
    if unread := table or next(lists, None):
        folders.notes.append(
            f"If {unread.name} lists the labels, boxes or patients, give that file and not its folder."
        )
    return _with_dicom_patients(folders, options, headers)


def _account_for_the_rest(listing: Listing, files: Iterable[Path]) -> None:
    """Each of a folder's files ends in exactly one place: used, or set aside once."""
    used = {absolute(path) for row in listing.rows for path in (row.path, row.mask) if path}
    used |= set(map(absolute, listing.annotations))
    reasons = {
        absolute(what) if isinstance(what, Path) else what: reason for what, reason in reversed(listing.set_aside)
    }
    for path in map(absolute, files):
        if path not in used and path not in reasons:
            reasons[path] = "an image that nothing lists" if is_image(path) else why_unread(path) or "not an image"
    listing.set_aside = [SetAside(what, reason) for what, reason in reasons.items() if what not in used]


def _list_tool_folder(root: Path, files: list[Path], options: ReadOptions) -> Listing | None:
    """Masks that a tool wrote as well as its annotations are no cases."""
    listing = tools.read_tool_folder(root, files, options)
    if listing and (options.mask_dir or not all(row.box or row.label or row.fault for row in listing.rows)):
        attach_masks(listing, [], {}, options.mask_dir)
    return listing


def _list_folder(root: Path, options: ReadOptions, expected: Collection[str]) -> Listing:
    files = files_under(root)
    listing = _read_tn3k(root, options) if _tn3k_splits(root) else _list_tool_folder(root, files, options)
    if listing and not any(row.patient for row in listing.rows):
        _add_exam_folders(listing.rows, [PurePath(row.image) for row in listing.rows], options, expected)
    listing = _with_dicom_patients(listing, options) if listing else _list_plain_folder(root, files, options, expected)
    _account_for_the_rest(listing, files)
    return listing


def list_path(source: Path, options: ReadOptions, expected: Collection[str]) -> Listing:
    """Anything but a single image."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_dir() or source.name.upper() == "DICOMDIR":
        return _list_folder(source if source.is_dir() else source.parent, options, expected)
    if source.suffix.lower() in tools.SUFFIXES:
        return _with_dicom_patients(tools.read_tool_file(source, options), options)
    if source.suffix.lower() in tables.SUFFIXES:
        return list_table(source, options)
    raise InputError(f"{source} is neither a file nor a folder.")
