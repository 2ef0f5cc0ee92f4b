"""The rows that every layout's reader produces, and how they are joined into cases."""

import codecs
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from demur.data.boxes import Box, Size
from demur.data.case import View
from demur.data.cohort import Account, Cohort, SetAside
from demur.data.exams import Per
from demur.data.patients import CaseKey, Marks
from demur.errors import InputError, option
from demur.files import PathLike
from demur.io.formats import known_suffix
from demur.options import Reading
from demur.progress import Notices

# Roboflow calls each augmented copy of 12.png 12_png.rf.HASH.jpg, and a frame of a.mp4 a_mp4-7_jpg.rf.HASH.jpg.
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+")
_ROBOFLOW_FRAME = re.compile(
    r"(.+_(?:mp4|m4v|mov|avi|mkv|webm|wmv)|(?:.*[_-])?frame(?=_\d{6}))[-_]t?-?\d", re.IGNORECASE
)
# CVAT numbers a video's frames so, whatever format it exports them in.
_CVAT_FRAME = re.compile(r"((?:.*[_-])?frame)_\d{6}(?:\.\w+)?")


@dataclass(slots=True)
class Row:
    """One box, mask or whole image. `image` is the path as the user wrote it or would."""

    image: str
    path: Path
    id: str = ""
    label: str = ""
    patient: str = ""
    lesion: str = ""
    split: str = ""
    frame: int | None = None
    box: Box | None = None
    mask: Path | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    extra: dict[str, str] = field(default_factory=dict)
    fault: str = ""
    """Why this row's annotation can't be used."""
    source: str = ""
    site: str = ""
    only_grouped: bool = False
    """`patient` is from a `group` column, so it may be less than a whole patient."""
    hidden_patient: str = ""
    """Who a DICOM header says this is. It groups cases, and is never shown."""
    picture: Image.Image | None = None
    in_another_split: bool = False
    video: str = ""
    """The video that an export says this is a frame of."""
    spacing: tuple[float, float] | None = None
    study: str = ""
    """DICOM's StudyInstanceUID, which is never shown."""
    side: str = ""
    folder: str = ""
    """The folder that is its exam or patient, unless something else tells."""
    exam: str = ""
    """Its exam among its patient's. Like `folder` and `exam_name`, it is empty where images are read one by one."""
    exam_name: str = ""
    """The name, unique in the cohort, of the exam, side of an exam or patient that it will be joined into."""

    @property
    def patient_key(self) -> str:
        return (self.hidden_patient or self.patient).casefold()

    @contextmanager
    def keeping_fault(self) -> Iterator[None]:
        """An `InputError` in the block becomes this row's fault, so that the other rows are still read."""
        try:
            yield
        except InputError as error:
            self.fault = str(error)


@dataclass(frozen=True)
class ReadOptions:
    """The options that every command that takes a cohort shares."""

    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    label_map: Mapping[str, str] = field(default_factory=dict)
    mpp: float | None = None
    image_dir: Path | None = None
    mask_dir: Path | None = None
    class_level: int | None = None
    mask_cases: str | None = None
    checked_boxes: bool = False
    per: Per = "image"
    """Set by `read_cohort`, from its purpose."""

    @classmethod
    def of(cls, reading: Reading) -> "ReadOptions":
        def as_text(pairs: Mapping[Any, Any] | None) -> dict[str, str]:
            return {str(name): str(value) for name, value in (pairs or {}).items()}

        def as_folder(given: PathLike | None, keyword: str) -> Path | None:
            if given is not None and not Path(given).is_dir():
                raise InputError(f"{option(keyword, str(given))}: there is no such folder.")
            return None if given is None else Path(given)

        try:
            codecs.lookup(reading.encoding)
        except LookupError:
            raise InputError(f"{option('encoding', reading.encoding)} is not a known text encoding.") from None
        return cls(
            split=reading.split,
            columns=as_text(reading.columns),
            encoding=reading.encoding,
            label_map=as_text(reading.label_map),
            mpp=reading.mpp,
            image_dir=as_folder(reading.image_dir, "image_dir"),
            mask_dir=as_folder(reading.mask_dir, "mask_dir"),
            class_level=reading.class_level,
            mask_cases=reading.mask_cases,
            checked_boxes=reading.checked_boxes,
        )


@dataclass
class Listing:
    layout: str
    """What the input was taken for, such as "Pascal VOC"."""
    rows: list[Row]
    annotations: set[Path] = field(default_factory=set)
    """The files that gave labels, boxes, class names or splits."""
    set_aside: list[SetAside] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Conclusions that the user must hear, since they bear on a label, a patient or a box."""
    questions: list[str] = field(default_factory=list)
    """Doubts about labels or patients, each with the option that settles it.

    They stop a command that rests on those. `predict` goes on, so the rows must leave out what is in doubt.
    """
    masks: set[Path] = field(default_factory=set)
    """The masks that have been turned into boxes."""
    class_folders: list[tuple[list[Path], list[str]]] = field(default_factory=list)
    """Where folders gave the labels: the images' relative paths, and the class names that chose the level."""
    image_classes: set[str] = field(default_factory=set)
    """The attributes by which a tool classifies a whole image: its tags, flags or choices."""

    def doubt_detection(self, row: Row) -> None:
        """For a row whose annotation has a detector's score: its box and class must not pass for a person's."""
        row.box, row.label = None, ""
        question = (
            "Some annotations have a score, so their boxes and classes may be a detector's, and are not used. If a "
            f"person has checked them, add {option('checked_boxes', True)}."
        )
        self.questions += [question] * (question not in self.questions)

    def extend(self, other: "Listing") -> None:
        self.rows += other.rows
        self.annotations |= other.annotations
        self.set_aside += other.set_aside
        self.notes += other.notes
        self.questions += other.questions
        self.masks |= other.masks
        self.class_folders += other.class_folders
        self.image_classes |= other.image_classes


def _join_views(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share a lesion, within an exam and a patient of one source, are one case.

    Rows without a patient join only if no patient has a lesion of that name, which could be theirs.
    """
    owned = {(row.source, row.lesion) for row in rows if row.patient_key}
    cases: dict[object, list[Row]] = defaultdict(list)
    for number, row in enumerate(rows):
        joins = row.lesion and (row.patient_key or row.exam or (row.source, row.lesion) not in owned)
        cases[(row.source, row.patient_key, row.exam_name, row.lesion) if joins else number].append(row)
    return list(cases.values())


def origin_of(image: str, has_patient: bool, video: str = "") -> str:
    """The video or the original picture that an export made a file from, or empty text if its name tells none.

    One video may show several patients, so its frames are left to their patient where they name one.
    """
    folder, _, name = image.rpartition("/")
    if copy := _ROBOFLOW_COPY.match(name):
        frame = None if has_patient else _ROBOFLOW_FRAME.match(copy[1])
        return frame[1] if frame else copy[1]
    if has_patient:
        return ""
    return video or (f"{folder}/{frame[1]}" if (frame := _CVAT_FRAME.fullmatch(name)) else "")


def _keys(groups: Sequence[Sequence[Row]]) -> list[CaseKey]:
    """Each case's key. Cases that repeat an id, and name no patient, are taken for one patient's."""
    ids = [min((row.id for row in group if row.id), default="") for group in groups]
    uses = Counter((group[0].source, name) for group, name in zip(groups, ids, strict=True))
    keys = []
    for group, name in zip(groups, ids, strict=True):
        row, origins = group[0], {origin_of(own.image, bool(own.patient_key), own.video) for own in group} - {""}
        stand_in = f"id {name}" if name and uses[row.source, name] > 1 else ""
        patient = row.patient_key or (f"exam {row.exam.casefold()}" if row.exam else stand_in)
        keys.append(CaseKey(row.source, patient, row.lesion, tuple(sorted(origins)), row.exam_name))
    return keys


def _without_suffix(image: str) -> str:
    """The last part of a DICOM UID is no suffix."""
    suffix = PurePosixPath(image).suffix
    return image if suffix[1:].isdigit() else image.removesuffix(suffix)


def _unique_ids(firsts: Sequence[Row], notices: Notices) -> list[str]:
    """The id, else the lesion, else the image's stem. Shared names grow a patient or a path, then `#2`."""
    short = [row.id or row.lesion or PurePosixPath(_without_suffix(row.image)).name or "unnamed" for row in firsts]
    shared = {name for name, count in Counter(short).items() if count > 1}
    if repeated := sorted(shared & {row.id for row in firsts}):
        notices.add(f"Several cases share an id, such as {repeated[0]}; later ones get #2, #3 and so on.")
    pictures = defaultdict(set)
    for name, row in zip(short, firsts, strict=True):
        if name in shared:
            pictures[name].add(row.image)

    def longer(name: str, row: Row) -> str:
        if row.id or name not in shared:
            return name
        if row.lesion:
            return f"{row.patient}/{name}" if row.patient else name
        return _without_suffix(row.image) if len(pictures[name]) > 1 else name

    names = [longer(name, row) for name, row in zip(short, firsts, strict=True)]
    reserved, uses, ids = set(names), Counter[str](), []
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}#{uses[name]}" in reserved:
            uses[name] += 1
        ids.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return ids


def _unnamed(groups: Sequence[Sequence[Row]]) -> Marks:
    """Which cases have a gap, as merged cells leave, in the patient column, or in the id column if there is none."""
    rows = [row for group in groups for row in group]
    with_patients = {(row.source, row.site) for row in rows if row.patient and not row.hidden_patient}
    with_ids = {(row.source, row.site) for row in rows if row.id}

    def is_gap(group: Sequence[Row]) -> bool:
        source, has_id = (group[0].source, group[0].site), any(row.id for row in group)
        is_placed = group[0].patient_key or group[0].exam
        return not is_placed and (source in with_patients or (source in with_ids and not has_id))

    return np.array(list(map(is_gap, groups)), dtype=bool)


def _view(row: Row) -> View:
    where = row.path, row.frame, row.box, row.stated_size, row.mpp
    return View(*where, fault=row.fault, picture=row.picture, spacing=row.spacing)


def _other_columns(group: Sequence[Row]) -> dict[str, str]:
    """Where views differ, the first filled cell in the order of their images, not of their rows."""
    cells: dict[str, str] = {}
    for row in sorted(group, key=lambda row: (row.image, str(row.frame), str(row.box))):
        cells |= {name: cell for name, cell in row.extra.items() if not cells.get(name)}
    return cells


def assemble(
    name: str, rows: Sequence[Row], notices: Notices, account: Account, sources: Sequence[Path] = ()
) -> Cohort:
    """Join rows into cases. A case's image is that of its first row."""
    groups = _join_views(rows)
    firsts = [group[0] for group in groups]
    records, all_views = [], []
    for case, group in zip(_unique_ids(firsts, notices), groups, strict=True):
        views, agreed = [_view(row) for row in group], []
        for column in ("label", "split", "site"):
            values = sorted({getattr(row, column) for row in group} - {""})
            if len(values) > 1:
                fault = f"The views of lesion {case} disagree on the {column}: {' and '.join(values)}."
                views[0] = replace(views[0], fault=fault)
            agreed.append(values[0] if len(values) == 1 else "")
        records.append((case, group[0].image, group[0].patient, *agreed))
        all_views.append(tuple(views))
    cases = pd.DataFrame(records, columns=["id", "image", "patient", "label", "split", "site"], dtype=object)
    extra = pd.DataFrame(list(map(_other_columns, groups)), index=cases.index, dtype=object).fillna("")
    unnamed, elsewhere = _unnamed(groups), np.array([row.in_another_split for row in firsts], dtype=bool)
    identified = np.array([bool(row.hidden_patient or (row.patient and not row.only_grouped)) for row in firsts], bool)
    unused_images = (what for what, _ in account.set_aside if isinstance(what, Path) and known_suffix(what))
    files = {row.path for row in rows} | account.masks | account.annotations | {*unused_images, *sources}
    keys, given = _keys(groups), [path.absolute() for path in sources]
    return Cohort(
        name, cases, extra, all_views, keys, unnamed, identified, elsewhere, frozenset(files), account, sources=given
    )
