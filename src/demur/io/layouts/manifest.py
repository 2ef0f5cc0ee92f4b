"""A manifest: a table with one row per image, box or mask, and perhaps the columns that the workbench adds."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.boxes import Box, checked_box
from demur.data.labels import amount, listed
from demur.errors import InputError
from demur.files import file_digest
from demur.io.locating import locate
from demur.io.rows import Listing, ReadOptions, Row
from demur.io.tables.cells import Upload
from demur.io.tables.patient_ids import Identifiers, read_identifiers
from demur.io.tables.table import OTHER_ROLES, TableSource, TextTable, column_option, key, other_column, read_table

CHECKSUM, READER, TIME, BLIND = "image_sha256", "labelled_by", "labelled_at", "labelled_blind"
SOURCE = "label_source"

_EDGES = Box._fields
_TEXT = ("id", "label", "patient", "lesion", "split")
ROLES = ("image", *_TEXT, "group", "frame", *_EDGES, "mask", "mpp")
_SPACINGS = ("spacing", "spacing_x", "spacing_y")
_LARGEST_PIXEL_MM = 10
_BOX_LIKE = re.compile(r"(b?box.*)|[xy][012]?|w|h|width|height|left|top|right|bottom")
_PATIENT_LIKE = re.compile(
    r"(mrn|pid|case|subject|participant|person|pat|pt|patient|hospital|nhs|record)(id|no|nr|number|code|name)?"
)
_SEVERAL_MASKS = re.compile(r"(?:(?<=\.png)|(?<=\.jpg)|(?<=\.tif)|(?<=\.bmp))\s*[&;|]\s*", re.IGNORECASE)


def check_images(rows: Sequence[Row]) -> None:
    """Scanners reuse names, so a label must not pass to another file that is called the same."""
    for row in rows:
        wanted = row.extra.pop(CHECKSUM, "").casefold()
        if wanted and not row.fault and row.path.is_file() and file_digest(row.path) != wanted:
            row.fault = (
                f"{row.image} is not the file that this row was labelled on: its SHA-256 differs from {CHECKSUM}. "
                "Give the row the right path, or empty that cell if the file was only converted."
            )


def _provenance_notes(rows: Sequence[Row]) -> Iterator[str]:
    if seen := sum(bool(row.label) and row.extra.get(BLIND) == "no" for row in rows):
        yield (
            f"{amount(seen, 'label')} came from a reader who could see the model's answer ({BLIND} is no). If it "
            "swayed them, the results are too good and no bound holds."
        )
    if found := sum(map(_was_found, rows)):
        yield (
            f"A model found the box in {found} of the rows, so it is not used. Empty box_source where a person "
            "checked it."
        )


def _was_found(row: Row) -> bool:
    """In a table that `predict` wrote. Such a box must not get the thresholds for one that a person gave."""
    return row.extra.get("box_source") == "found"


def _annotate(row: Row, table: TextTable, index: int, filled: set[str]) -> None:
    where = table.where(index)
    if not row.image:
        raise InputError(f"{where}: image is empty.")
    if filled.intersection(_EDGES) and not _was_found(row):
        row.box = checked_box(where, *(table.number(edge, index, may_be_thousands=True) for edge in _EDGES))
    if "frame" in filled:
        frame = table.number("frame", index, may_be_thousands=True)
        if frame < 0 or frame % 1:
            raise InputError(f"{where}: frame is {frame:g}, not a whole number from 0.")
        row.frame = int(frame)
    if "mpp" in filled:
        row.mpp = table.number("mpp", index)


def _spacing(table: TextTable, index: int, filled: Collection[str]) -> tuple[float, float]:
    """A pixel's width and height. Where a row has both kinds of column, spacing_x and spacing_y count."""
    roles = _SPACINGS[1:] if "spacing_x" in filled or "spacing_y" in filled else ("spacing", "spacing")
    if absent := [role for role in roles if role not in filled]:
        raise InputError(f"{table.where(index)}: {absent[0]} is empty. Give both spacing_x and spacing_y, or neither.")
    width, height = (table.number(role, index) for role in roles)
    for role, size in zip(roles, (width, height), strict=True):
        if not 0 < size <= _LARGEST_PIXEL_MM:
            raise InputError(
                f"{table.where(index)}: {role} is {size:g}, not millimetres per pixel, which are above 0 and at most "
                f"{_LARGEST_PIXEL_MM}."
            )
    return width, height


def _spacings(table: TextTable, options: ReadOptions, notes: list[str]) -> list[tuple[float, float] | str | None]:
    """Each row's spacing, or the fault in it.

    A column of that name may be about something else. So unless the user named it or asks for exams, a bad value
    is no fault, and the whole column is left unread.
    """
    headers = {role: own for role in _SPACINGS if (own := other_column(list(table.others), role, options.columns))}
    table = replace(table, roles={role: table.others[header] for role, header in headers.items()})
    text = {role: table.text(role) for role in headers}
    found: list[tuple[float, float] | str | None] = []
    for index in range(len(table.rows)):
        filled = [role for role in headers if text[role][index]]
        try:
            found.append(_spacing(table, index, filled) if filled else None)
        except InputError as error:
            found.append(str(error))
    if not any(found) or options.columns.keys() & headers.keys():
        return found
    faults = [own for own in found if isinstance(own, str)]
    if faults and (options.per == "image" or len(faults) == sum(map(bool, found))):
        notes.append(f"{faults[0]} So no row's spacing is read.")
        return [None] * len(found)
    if "spacing" in headers:
        unread = column_option("spacing", "none")
        notes.append(f"{table.name}: spacing is read as millimetres per pixel. If it is something else, add {unread}.")
    return found


def _find(
    names: list[str], source: TableSource, given: Path | None, notes: list[str], masks: bool = False
) -> list[Path]:
    """A DataFrame's paths start from the working folder. An upload's are not looked for on this machine."""
    if isinstance(source, Upload):
        return list(map(Path, names))
    return locate(names, source.parent if isinstance(source, Path) else None, given, notes, masks=masks)


def _unused_column_notes(table: TextTable, patients: Sequence[str]) -> Iterator[str]:
    """Notes on columns that seem to hold a box or the patients, in a table that has none under our names."""
    edges = [header for header in table.others if _BOX_LIKE.fullmatch(key(header))]
    seem_a_box = len(edges) >= 4 or any("box" in key(header) for header in edges)
    if seem_a_box and not table.roles.keys() & {"xmin", "mask"}:
        yield (
            f"The columns {', '.join(edges)} are not read as a box. If they are its corners, name them with "
            f"{column_option('xmin')} and so on."
        )
    repeating = (header for header, cells in table.others.items() if len(cells) > len(set(cells)) > 1)
    found = [header for header in repeating if _PATIENT_LIKE.fullmatch(key(header))]
    if found and not any(patients):
        yield f"If the column {found[0]} names the patients, add {column_option('patient', found[0])}."


def _kinds_of_lesion(table: TextTable, named: Identifiers, columns: Mapping[str, str]) -> str:
    """A question, if words such as cyst and FA would join images that nothing else connects."""
    lesions, patients = list(filter(None, named.lesions)), named.patients
    if "lesion" in columns or any(patients) or len(set(lesions)) == len(lesions) or re.search(r"\d", "".join(lesions)):
        return ""
    if all(len(cell) == 1 for cell in lesions):
        return ""
    header = table.role_headers["lesion"]
    return (
        f"{table.name}: the column {header} holds {listed(sorted(set(lesions)))}, and rows that share one would be "
        f"views of one case. If they are, add {column_option('lesion', header)}; if these are kinds of lesion, "
        f"add {column_option('lesion', 'none')}."
    )


def read_manifest(source: TableSource, options: ReadOptions) -> Listing:
    table = read_table(source, ROLES, options.columns, options.encoding, other_roles=OTHER_ROLES)
    if "image" not in table.roles:
        raise table.lacks("image")
    if len(absent := [edge for edge in _EDGES if edge not in table.roles]) not in (0, 4):
        raise table.lacks(absent[0])
    named, others = read_identifiers(table, options.columns), dict(table.others)
    text = {role: table.text(role) for role in ROLES} | {"patient": named.patients}
    text["lesion"], text["id"] = named.lesions, named.ids
    if named.spare_group is not None:
        others["group"] = named.spare_group
    questions = list(named.questions)
    if kinds := _kinds_of_lesion(table, named, options.columns):
        questions.append(kinds)
        text["lesion"] = [""] * len(table.rows)
    mask_names = [_SEVERAL_MASKS.split(cell) if cell else [] for cell in text["mask"]]
    notes = [*table.notes, *named.notes]
    images = _find(table.roles["image"], source, options.image_dir, notes)
    masks = _find([name for own in mask_names for name in own], source, options.mask_dir, notes, masks=True)
    rows, mask_paths, spacings = [], iter(masks), _spacings(table, options, notes)
    for index, (written, path) in enumerate(zip(table.roles["image"], images, strict=True)):
        row = Row(written.replace("\\", "/"), path, only_grouped=named.are_groups)
        row.id, row.label, row.patient, row.lesion, row.split = (text[role][index] for role in _TEXT)
        row.extra = {name: cells[index] for name, cells in others.items()}
        spacing = spacings[index]
        row.spacing, row.fault = (None, spacing) if isinstance(spacing, str) else (spacing, "")
        with row.keeping_fault():
            _annotate(row, table, index, {role for role in ROLES if text[role][index]})
        rows += [replace(row, mask=next(mask_paths)) for _ in mask_names[index]] or [row]
    if not isinstance(source, Upload):
        check_images(rows)
    notes = [*_provenance_notes(rows), *notes, *_unused_column_notes(table, named.patients)]
    annotations = {source} if isinstance(source, Path) else set()
    return Listing("a manifest", rows, annotations, list(table.set_aside), notes, questions)
