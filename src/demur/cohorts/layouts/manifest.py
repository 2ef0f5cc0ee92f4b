"""A manifest: a table with one row per image, box or mask."""

from collections.abc import Callable
from pathlib import Path

from demur.cohorts.cells import Upload
from demur.cohorts.locating import PathFinder
from demur.cohorts.rows import ReadOptions, Row
from demur.cohorts.tables import Table, TableSource, read_table
from demur.errors import InputError
from demur.images.boxes import Box, checked_box
from demur.progress import Notices

_EDGES = Box._fields
_TEXT = ("id", "label", "patient", "lesion", "split")
ROLES = ("image", *_TEXT, "group", "frame", *_EDGES, "mask", "mpp")


def _annotate(row: Row, table: Table, index: int, filled: set[str]) -> None:
    where = table.where(index)
    if not row.image:
        raise InputError(f"{where}: image is empty.")
    if filled.intersection(_EDGES):
        row.box = checked_box(where, *(table.number(edge, index, may_be_thousands=True) for edge in _EDGES))
    if "frame" in filled:
        frame = table.number("frame", index, may_be_thousands=True)
        if frame < 0 or frame % 1:
            raise InputError(f"{where}: frame is {frame:g}, not a whole number from 0.")
        row.frame = int(frame)
    if "mpp" in filled:
        row.mpp = table.number("mpp", index)


def read_manifest(path: TableSource, options: ReadOptions, notices: Notices) -> list[Row]:
    """A DataFrame's paths start from the working folder. An upload's are not looked for on this machine."""
    table = read_table(path, ROLES, options.columns, options.encoding)
    if "image" not in table.roles:
        raise table.lacks("image")
    if len(absent := [edge for edge in _EDGES if edge not in table.roles]) not in (0, 4):
        raise table.lacks(absent[0])
    text = {role: table.text(role) for role in ROLES}
    others = dict(table.others)
    if not any(text["patient"]) or ("group" in options.columns and "patient" not in options.columns):
        text["patient"] = text["group"]
    elif "group" in table.roles:
        others["group"] = text["group"]
        notices.add(f"{table.name} has both a patient and a group column. Cases are grouped by patient.")
    find: Callable[[str], Path] = Path
    if not isinstance(path, Upload):
        find = PathFinder(path.parent if isinstance(path, Path) else Path())
    rows = []
    for index, written in enumerate(table.roles["image"]):
        row = Row(written.replace("\\", "/"), find(written))
        row.id, row.label, row.patient, row.lesion, row.split = (text[role][index] for role in _TEXT)
        row.extra = {name: cells[index] for name, cells in others.items()}
        row.mask = find(text["mask"][index]) if text["mask"][index] else None
        try:
            _annotate(row, table, index, {role for role in ROLES if text[role][index]})
        except InputError as error:
            row.fault = str(error)
        rows.append(row)
    return rows
