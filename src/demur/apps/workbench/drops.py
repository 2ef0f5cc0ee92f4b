"""Files dropped on the page, and the worklists that release 0.1.0 kept in the browser.

A name pairs a row with an image only within one drop, or once a person agrees.
"""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, Field

from demur.apps.workbench.cases import (
    Case,
    Cases,
    Details,
    FrozenRecord,
    Opinion,
    Picture,
    State,
    StoredResult,
    base_name,
    now,
    plain_path,
)
from demur.apps.workbench.merging import Tally, add_cases, dicom_patient, listed_cases, merge, swap_image
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.data.cohort import Account, SetAside
from demur.data.labels import amount
from demur.data.labels import listed as in_quotes
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import other_object, read_elements
from demur.io.formats import IMAGE_SUFFIXES, container_of, stem_of, why_unread
from demur.io.layouts.manifest import CHECKSUM, read_manifest
from demur.io.locating import is_clutter, names_masks, words_of
from demur.io.reading import set_aside_in_words
from demur.io.rows import ReadOptions, Row, assemble
from demur.io.tables.cells import Upload
from demur.io.tables.patient_ids import is_placeholder
from demur.progress import Notices

_TABLES = (".csv", ".tsv", ".txt", ".xlsx")
_OPTION = r" (?:--[a-z]|[a-z_]+=)"
_PAGE_ADVICE = (
    "The page takes a UTF-8 or Excel table, with columns called image, id, label, patient, lesion, frame, xmin, "
    "ymin, xmax and ymax."
)
_MASKS = "The page takes boxes, not masks. Draw the box, or ask for this cohort to be opened on the server."

_AUTHOR = "the browser's list"
_FNV_START, _FNV_PRIME = 0x811C9DC5, 0x01000193
_WITH_AN_OPTION = re.compile(rf"(?:^|(?<=[.?] ))(?:(?![.?] ).)*{_OPTION}.*?(?:[.?] |$)")


class DroppedImage(FrozenRecord):
    """An image that has been uploaded, and is no case yet. `path` is as the browser gave it."""

    path: str
    digest: str = Field("", pattern="^([0-9a-f]{64})?$")
    patient: str = ""
    set_aside: str = ""


class QuestionError(InputError):
    """Nothing was changed. The same drop, once the user has answered, goes through."""


def _for_the_page(text: str) -> str:
    """A message without its sentences about options, which a reader of the page does not have."""
    shortened = _WITH_AN_OPTION.sub("", text).strip()
    if shortened == text:
        return text
    return f"{shortened or re.split(_OPTION, text)[0].rpartition(',')[0] + '.'} {_PAGE_ADVICE}"


def _why_no_image(path: PurePosixPath, content: bytes) -> str:
    if any(map(is_clutter, path.parts)) or path.name.upper() == "DICOMDIR":
        return "a hidden or system file"
    if any(map(names_masks, path.parts[1:-1])) or not {"mask", "masks", "seg", "gt"}.isdisjoint(words_of(path.stem)):
        return "named like a mask"
    if container_of(io.BytesIO(content)) == "other" and path.suffix.lower() not in IMAGE_SUFFIXES:
        return why_unread(Path(path.name)) or "no image or table"
    return ""


def _print(content: bytes) -> str:
    value = _FNV_START
    for byte in content:
        value = (value ^ byte) * _FNV_PRIME & 0xFFFFFFFF
    return f"print:{len(content)}-{value}"


def restore_awaited(workspace: Workspace, content: bytes, digest: str) -> None:
    """If this is the file of a case that was brought over, give it to that case."""
    of_this_size = f"print:{len(content)}-", f"print:{len(content)}."
    if workspace.database.value("SELECT 1 FROM views WHERE digest BETWEEN ? AND ?", *of_this_size):
        awaited = _print(content)
        with workspace.database.transaction():
            for case in workspace.cases.showing(awaited):
                swap_image(workspace.cases, case, awaited, digest, _AUTHOR)


def upload_image(workspace: Workspace, path: str, content: bytes) -> DroppedImage:
    if reason := _why_no_image(PurePosixPath(path), content):
        return DroppedImage(path=path, set_aside=reason)
    patient = ""
    if container_of(io.BytesIO(content)) == "dicom":
        try:
            header = read_elements(io.BytesIO(content), path)
        except InputError:  # Triage says what is wrong with it.
            header = {}
        if reason := other_object(str(header.get("SOPClassUID", ""))):
            return DroppedImage(path=path, set_aside=reason)
        own = str(header.get("PatientID") or "").strip()
        identity = str(header.get("StudyInstanceUID") or "") if not own or is_placeholder(own) else own
        patient = identity and dicom_patient(identity)
    digest = workspace.images.put(content, path)
    restore_awaited(workspace, content, digest)
    return DroppedImage(path=path, digest=digest, patient=patient)


def _shared_ending(one: str, other: str) -> int:
    pairs = zip(reversed(plain_path(one).split("/")[:-1]), reversed(plain_path(other).split("/")[:-1]), strict=False)
    return next((count for count, (ours, theirs) in enumerate([*pairs, ("", "/")]) if ours != theirs))


def _pictures_called(name: str, cases: Sequence[Case]) -> list[Picture]:
    return [own for case in cases for own in case.state.pictures if base_name(own.name) == base_name(name)]


def _as_written(picture: Picture) -> Picture:
    return picture.replace(name=picture.name.partition("/")[2])


@dataclass
class _Drop:
    """`agreed` is the user's answer to the drop's questions, or None while they have not been asked."""

    workspace: Workspace
    images: Sequence[DroppedImage]
    author: str
    agreed: bool | None
    tally: Tally = field(default_factory=Tally)
    notes: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    """Tables with rows whose images are still to come."""
    by_name_alone: list[str] = field(default_factory=list)
    replacing: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)

    def _in_this_drop(self, row: Row, by_name: Mapping[str, list[DroppedImage]]) -> DroppedImage | None:
        named = by_name.get(base_name(row.image), [])
        best = max((_shared_ending(row.image, own.path) for own in named), default=0)
        fitting = {own.digest: own for own in named if _shared_ending(row.image, own.path) == best}
        if len(fitting) > 1:
            raise InputError(
                f"{row.image} could be any of {in_quotes([own.path for own in fitting.values()])}. Nothing was added."
            )
        return next(iter(fitting.values()), None)

    def _dropped_earlier(self, row: Row) -> str:
        def may_be_theirs(case: Case) -> bool:
            patient = case.state.details.patient.casefold()
            return not (patient and row.patient) or patient.startswith("dicom-") or patient == row.patient.casefold()

        earlier = list(filter(may_be_theirs, self.workspace.cases.with_file_called(row.image)))
        sure = [
            case for case in earlier if row.patient and case.state.details.patient.casefold() == row.patient.casefold()
        ]
        pictures = _pictures_called(row.image, sure or earlier)
        best = max((_shared_ending(row.image, own.name) for own in pictures), default=0)
        pictures = [own for own in pictures if _shared_ending(row.image, own.name) == best]
        if len({own.digest for own in pictures}) != 1:
            return ""
        if not sure:
            self.by_name_alone.append(row.image)
        return pictures[0].digest if sure or self.agreed is not False else ""

    def _digest(self, row: Row, by_name: Mapping[str, list[DroppedImage]]) -> str:
        if stated := row.extra.pop(CHECKSUM, "").casefold():
            known = self.workspace.cases.showing(stated) or any(own.digest == stated for own in self.images)
            return stated if known else ""
        if image := self._in_this_drop(row, by_name):
            row.patient = row.patient or image.patient
            return image.digest
        return self._dropped_earlier(row)

    def _refuse_shared_images(self, rows: Sequence[tuple[Row, str]]) -> None:
        names = defaultdict(set)
        for row, digest in rows:
            names[digest, base_name(row.image)].add(plain_path(row.image))
        dropped = defaultdict(set)
        for image in self.images:
            dropped[image.digest].add(image.path)
        for (digest, _), own in names.items():
            if digest and len(own) > max(len(dropped[digest]), 1):
                raise InputError(
                    f"The table names {in_quotes(sorted(own))}, and only one such file is here. Drop their folder."
                )

    def add_table(self, table: Upload) -> None:
        listing, notices, by_name = read_manifest(table, ReadOptions()), Notices(quiet=True), defaultdict(list)
        if listing.questions:
            raise InputError(f"{table.name}: {' '.join(listing.questions)}")
        for image in self.images:
            for name in {base_name(image.path), stem_of(PurePosixPath(base_name(image.path)))}:
                by_name[name].append(image)
        found = [(row, self._digest(row, by_name)) for row in listing.rows]
        self._refuse_shared_images(found)
        rows = [
            replace(
                row,
                path=Path(digest, row.image.lstrip("/")) if digest else Path(),
                fault=_MASKS if row.mask and not row.box else row.fault,
            )
            for row, digest in found
        ]
        cohort = assemble(table.name, rows, notices, Account())
        whole = [all(view.path.parts for view in views) for views in cohort.views]
        incoming = listed_cases(
            cohort.take(whole), self.workspace.predictor.card.classes, lambda view: view.path.parts[0]
        )
        named = [new.replace(pictures=tuple(map(_as_written, new.pictures))) for new in incoming]
        merge(self.workspace.cases, named, table.name, self.author, self.tally)
        self.used |= {own.digest for new in named for own in new.pictures}
        self.notes += map(_for_the_page, [*listing.notes, *notices, *set_aside_in_words(listing.set_aside)])
        if absent := [row.image for row, digest in found if not digest]:
            self.waiting.append(table.name)
            self.notes.append(
                f"{table.name} names {amount(len(absent), 'image')} that did not come with it: {in_quotes(absent)}. "
                "Drop them next, or drop the table and its images together."
            )

    def replace_damaged(self, image: DroppedImage) -> None:
        cases = self.workspace.cases
        damaged = [case for case in cases.with_file_called(image.path) if self.workspace.triage.is_unreadable(case)]
        olds = {own.digest for own in _pictures_called(image.path, damaged)}
        if len(olds) == 1 and not cases.showing(image.digest):
            self.replacing.append(image.path)
            for case in damaged if self.agreed is not False else ():
                swap_image(cases, case, min(olds), image.digest, self.author)

    def add_unlisted(self) -> None:
        fresh: dict[str, State] = {}
        namesakes = Counter(base_name(own.path) for own in self.images)
        for image in (own for own in self.images if own.digest not in self.used):
            if image.digest in fresh or self.workspace.cases.showing(image.digest):
                self.tally.counts["known"] += 1
            else:
                path = PurePosixPath(image.path)
                folder = path.parent if namesakes[base_name(image.path)] > 1 else PurePosixPath()
                details = Details(id=str(folder / stem_of(path)), patient=image.patient)
                fresh[image.digest] = State(details=details, pictures=(Picture(digest=image.digest, name=image.path),))
        add_cases(self.workspace.cases, list(fresh.values()), self.author, self.tally)

    def ask_if_in_doubt(self) -> None:
        doubts = []
        if self.by_name_alone:
            doubts.append(
                f"The table names images from an earlier drop: {in_quotes(self.by_name_alone)}. Only the names match."
            )
        if self.replacing:
            doubts.append(f"The list has a damaged file with the name of {in_quotes(self.replacing)}.")
        if doubts and self.agreed is None:
            raise QuestionError(f"{' '.join(doubts)} Are these the same patients' images?")


def _is_manifest(table: Upload) -> bool:
    """A README is no reason to refuse a folder. A table that is meant as a manifest is."""
    header = table.content.partition(b"\n")[0].lower()
    return not table.name.casefold().endswith(".txt") or b"image" in header.replace(b"images", b"")


def take_drop(
    workspace: Workspace, images: Sequence[DroppedImage], tables: Sequence[Upload], author: str, agreed: bool | None
) -> dict[str, list[str]]:
    """All of it or none: without their manifest, images would lose their boxes and patients."""
    aside = [SetAside(own.path, own.set_aside) for own in images if own.set_aside]
    aside += [SetAside(table.name, "a text that is no manifest") for table in tables if not _is_manifest(table)]
    drop = _Drop(workspace, [own for own in images if not own.set_aside], author, agreed)
    try:
        with workspace.database.transaction():
            for image in drop.images:
                drop.replace_damaged(image)
            for table in filter(_is_manifest, tables):
                drop.add_table(table)
            drop.add_unlisted()
            drop.ask_if_in_doubt()
    except QuestionError:
        raise
    except InputError as error:
        workspace.images.discard_unused(own.digest for own in drop.images)
        raise InputError(_for_the_page(str(error))) from None
    workspace.triage.images_arrived()
    if not tables and any(len(PurePosixPath(own.path).parts) > 2 for own in drop.images):
        drop.notes.append("Folder names are not taken for labels or patients. A manifest can give them.")
    return {"notes": [*drop.tally.in_words(), *drop.notes, *set_aside_in_words(aside)], "waiting": drop.waiting}


class OldView(BaseModel):
    """A browser's list has no pixels. `print` is the file's size and FNV-1a hash."""

    image: str
    box: Box | None = None
    frame: int | None = None
    print: str = ""


class OldCase(BaseModel):
    id: str
    label: str = ""
    patient: str = ""
    error: str = ""
    result: dict[str, Any] | None = None
    views: list[OldView]


def _state(old: OldCase) -> State:
    pictures = tuple(
        Picture(
            digest=f"print:{own.print}" if own.print else f"missing:{content_key(old.patient, own.image)}",
            name=own.image,
            frame=own.frame,
            box=own.box,
        )
        for own in old.views
    )
    # That page showed the answer beside every label.
    opinions = (Opinion(label=old.label, author=_AUTHOR, at=now(), blind=False),) if old.label else ()
    return State(details=Details(id=old.id, patient=old.patient), pictures=pictures, opinions=opinions)


def _brought_before(cases: Cases, state: State) -> Case | None:
    for case in cases.where("id = ?", state.details.id):
        first = cases.history(case.number)[0].state
        if (first.details, first.pictures) == (state.details, state.pictures):
            return case
    return None


def bring_over(workspace: Workspace, model: str, old_cases: Sequence[OldCase]) -> str:
    """Every case, label and result. Bringing a list over again adds only what is new."""
    cases, added = workspace.cases, 0
    with workspace.database.transaction():
        for old in old_cases:
            state = _state(old)
            known = _brought_before(cases, state)
            case = known or cases.add(state, _AUTHOR)
            added += not known
            held = {own.label for change in cases.history(case.number) for own in change.state.opinions}
            if old.label and old.label not in held:
                labelled = case.state.replace(opinions=case.state.opinions + state.opinions)
                cases.change(case.number, "file", labelled, _AUTHOR)
            if old.result and not known:
                workspace.triage.store(model, case.number, state, StoredResult(answer=old.result | {"model": model}))
    workspace.triage.images_arrived()
    return f"{amount(added, 'case')} brought over from this browser's list. Drop their images again to see them."
