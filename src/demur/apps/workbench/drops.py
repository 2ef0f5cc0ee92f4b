"""Files dropped on the page.

A row joins a file by its checksum, by its path within one drop, or by a person's answer. A row whose image did not
come is kept as a case that awaits it.
"""

import hashlib
import io
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from pydantic import Field

from demur.apps.workbench.browser_lists import restore_awaited
from demur.apps.workbench.cases import Case, Details, FrozenRecord, Listed, Picture, State, base_name
from demur.apps.workbench.desk import QuestionError
from demur.apps.workbench.exams import Study, exam_details, gather, gather_study, header_texts, same_patient
from demur.apps.workbench.merging import Tally, are_exams, listed_cases, merge, merge_exams, shuffled
from demur.apps.workbench.pairing import beside, exact_matches, likely_matches
from demur.apps.workbench.workspace import Workspace
from demur.data.cohort import Account, Cohort, SetAside
from demur.data.labels import amount
from demur.data.labels import listed as in_quotes
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import other_object
from demur.io.exams import find_exams, name_exams
from demur.io.formats import IMAGE_SUFFIXES, container_of, stem_of, why_unread
from demur.io.layouts.manifest import CHECKSUM, read_manifest
from demur.io.locating import is_clutter, names_masks, words_of
from demur.io.reading import set_aside_in_words
from demur.io.rows import Listing, ReadOptions, Row, assemble
from demur.io.tables.cells import Upload
from demur.io.tables.table import has_column
from demur.progress import Notices

_OPTION = r" (?:--[a-z]|[a-z_]+=)"
_WITH_AN_OPTION = re.compile(rf"(?:^|(?<=[.?] ))(?:(?![.?] ).)*{_OPTION}.*?(?:[.?] |$)")
_PAGE_ADVICE = (
    "A manifest has columns called image, id, label, patient, exam, lesion, frame, xmin, ymin, xmax and ymax. For a "
    "table of results by accession number or patient, use “Join labels”."
)
_MASKS = "The page takes boxes, not masks. Draw the box, or ask for this cohort to be opened on the server."
_SAME, _OTHERS = "Yes, the same", "No, they are others"


class DroppedImage(FrozenRecord):
    """An image that has been uploaded, and is no case yet. `path` is as the browser gave it."""

    path: str
    digest: str = Field("", pattern="^([0-9a-f]{64})?$")
    study: Study = Study()
    set_aside: str = ""


def without_options(text: str) -> str:
    """A message without its sentences about options, which a reader of the page does not have."""
    return _WITH_AN_OPTION.sub("", text).strip() or f"{re.split(_OPTION, text)[0].rpartition(',')[0]}."


def _why_no_image(path: PurePosixPath, content: bytes) -> str:
    if any(map(is_clutter, path.parts)) or path.name.upper() == "DICOMDIR":
        return "a hidden or system file"
    if any(map(names_masks, path.parts[1:-1])) or not {"mask", "masks", "seg", "gt"}.isdisjoint(words_of(path.stem)):
        return "named like a mask"
    if container_of(io.BytesIO(content)) == "other" and path.suffix.lower() not in IMAGE_SUFFIXES:
        return why_unread(Path(path.name)) or "no image or table"
    return ""


def upload_image(workspace: Workspace, path: str, content: bytes) -> DroppedImage:
    reason, study = _why_no_image(PurePosixPath(path), content), Study()
    if not reason and container_of(io.BytesIO(content)) == "dicom":
        header = header_texts(content)
        reason, study = other_object(header["SOPClassUID"]), Study.of(header)
    if reason:
        return DroppedImage(path=path, set_aside=reason)
    digest = workspace.images.put(content, path)
    restore_awaited(workspace, content, digest)
    return DroppedImage(path=path, digest=digest, study=study)


@dataclass
class _Table:
    """`digests` has the file of each image that the rows name, as far as that is settled."""

    upload: Upload
    listing: Listing
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.upload.name

    @property
    def unpaired(self) -> list[Row]:
        """A row with a checksum is paired by nothing else."""
        return [row for row in self.listing.rows if row.image not in self.digests and not row.extra.get(CHECKSUM)]

    @cached_property
    def _checksum(self) -> str:
        return hashlib.sha256(self.upload.content).hexdigest()

    def stand_in(self, image: str) -> str:
        """The same only for the same row of the same table, at the same place in a drop."""
        return f"missing:{content_key(self.name, self._checksum, image)}"


@dataclass
class _Drop:
    workspace: Workspace
    images: Sequence[DroppedImage]
    author: str
    answers: Mapping[str, bool]
    tally: Tally = field(default_factory=Tally)
    notes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """The files that a table has taken."""
    filled: set[str] = field(default_factory=set)
    """The files that went to cases that lacked them."""

    def __post_init__(self) -> None:
        self.cases, self.by_digest = self.workspace.cases, {own.digest: own for own in self.images}
        self.new = {digest for digest in self.by_digest if not self.cases.showing(digest)}

    def ask(self, key: str, question: str, yes: str = _SAME, no: str = _OTHERS) -> bool:
        if key not in self.answers:
            raise QuestionError(key, question, yes, no)
        return self.answers[key]

    def pair_surely(self, table: _Table) -> None:
        rows, by_path = table.listing.rows, {own.path: own.digest for own in self.images}
        for row in rows:
            if (stated := row.extra.get(CHECKSUM, "").casefold()) in self.by_digest or self.cases.showing(stated):
                table.digests[row.image] = stated
        wanted = {row.image: beside(table.name, row.image) for row in table.unpaired}
        found = exact_matches(wanted.values(), by_path)
        table.digests |= {image: by_path[found[path]] for image, path in wanted.items() if path in found}
        self.used.update(table.digests.values())
        for image, digest in table.digests.items():
            if digest in self.new:
                for case in self.cases.showing(table.stand_in(image)):
                    self.cases.swap_image(case, table.stand_in(image), digest, self.author)

    def pair_within_the_drop(self, table: _Table) -> None:
        """For a table that found none of its images where it says. One that found some has shown where they lie."""
        files = {(own.path, ""): own.digest for own in self.images if own.digest not in self.used}
        if table.digests or not (found := likely_matches((row.image for row in table.unpaired), files)):
            return
        first = min(found)
        question = (
            f"{table.name} names {amount(len(found), 'image')} by another path than these files have, such as {first} "
            f"for {self.by_digest[found[first]].path}. Are they the same images?"
        )
        if self.ask(f"paths of {table.name}", question):
            table.digests |= found
            self.used.update(found.values())

    def _earlier_files(self, row: Row) -> dict[tuple[str, str], str]:
        def may_be_theirs(case: Case) -> bool:
            patient = case.state.details.patient
            return not (patient and row.patient and not case.state.details.study) or same_patient(patient, row.patient)

        cases = filter(may_be_theirs, self.cases.with_file_called(row.image))
        return {(own.name, own.digest): own.digest for case in cases for own in case.state.pictures if not own.awaited}

    def pair_with_earlier_drops(self, table: _Table) -> None:
        """Not if one of the table's own images has a namesake there, which shows that those are another folder's."""
        for row in (own for own in table.listing.rows if table.digests.get(own.image) in self.new):
            namesakes = (own for case in self.cases.with_file_called(row.image) for own in case.state.pictures)
            if any(own.digest not in self.new and not own.awaited for own in namesakes):
                return
        rows = [row for row in table.unpaired if not self.cases.showing(table.stand_in(row.image))]
        wanted = {row.image: beside(table.name, row.image) if table.digests else row.image for row in rows}
        earlier = {row.image: self._earlier_files(row) for row in rows}
        likely = likely_matches(
            wanted.values(), {file: own for files in earlier.values() for file, own in files.items()}
        )
        found = {image: likely[path] for image, path in wanted.items() if likely.get(path) in earlier[image].values()}
        question = (
            f"{table.name} names {amount(len(found), 'image')} that did not come with it: {in_quotes(sorted(found))}. "
            "An earlier drop has files of those names. Are they the same patients' images?"
        )
        if found and self.ask(f"earlier than {table.name}", question):
            table.digests |= found

    def fill_gaps(self) -> None:
        """Offers the new files to the cases that await an image of that path, or that have a damaged one."""
        fresh = {(own.path, ""): own.digest for own in self.images if not self.cases.showing(own.digest)}
        gaps = defaultdict(set)
        for name in {own for path, _ in fresh for own in (path, stem_of(PurePosixPath(path)))}:
            for case in self.cases.with_file_called(name):
                for picture in case.state.pictures:
                    if picture.awaited or self.workspace.triage.is_unreadable(case):
                        gaps[picture.name].add(picture.digest)
        found = {name: new for name, new in likely_matches(gaps, fresh).items() if len(gaps[name]) == 1}
        if not found:
            return
        first = min(found)
        question = (
            f"The list lacks {amount(len(found), 'image')} with these files' names, as missing or damaged. Is "
            f"{self.by_digest[found[first]].path} the image that was listed as {first}"
            f"{', and so on' * (len(found) > 1)}? The cases would keep their labels and boxes."
        )
        if self.ask("gaps", question):
            for name, new in found.items():
                (old,) = gaps[name]
                for case in self.cases.showing(old):
                    self.cases.swap_image(case, old, new, self.author)
            self.filled.update(found.values())
            self.notes.append(f"The list got {amount(len(found), 'image')} that it lacked.")

    def _listed(self, table: _Table, rows: Sequence[Row], notices: Notices) -> tuple[Cohort, list[Listed]]:
        """A row's path is its digest, then its path in the drop."""
        cohort, classes = assemble(table.name, rows, notices, Account()), self.workspace.predictor.card.classes
        found = listed_cases(cohort, classes, lambda view: view.path.parts[0], lambda view: self._study(view.path))
        return cohort, [
            own.replace(pictures=tuple(view.replace(name=view.name.partition("/")[2]) for view in own.pictures))
            for own in found
        ]

    def _study(self, path: Path) -> Study:
        return image.study if (image := self.by_digest.get(path.parts[0])) else Study()

    def _placed(self, table: _Table, row: Row) -> Row:
        digest = table.digests.get(row.image) or table.stand_in(row.image)
        path = Path(digest, beside(table.name, row.image).lstrip("/"))
        study, extra = self._study(path), {name: cell for name, cell in row.extra.items() if name != CHECKSUM}
        fault = _MASKS if row.mask and not row.box else row.fault
        patient = row.patient or study.patient
        return replace(row, path=path, fault=fault, extra=extra, patient=patient, study=study.key, side=study.side)

    def add_table(self, table: _Table) -> None:
        listing = replace(table.listing, rows=[self._placed(table, row) for row in table.listing.rows])
        cohort, incoming = self._listed(table, listing.rows, notices := Notices(quiet=True))
        if (as_exams := are_exams(self.cases, cohort, incoming, table.name)) is None:
            question = (
                f"In {table.name}, some patients have several images. Do they make exams? Then each exam gets one "
                "answer, and a label that its rows agree on is the exam's."
            )
            as_exams = self.ask(f"exams in {table.name}", question, "Yes, exams", "No, each image is a case")
        if as_exams:
            find_exams(listing, {}, "exam")
            name_exams(listing.rows, "exam", notices := Notices(quiet=True))
            merge_exams(self.cases, *self._listed(table, listing.rows, notices), table.name, self.author, self.tally)
        else:
            merge(self.cases, incoming, table.name, self.author, self.tally)
        self.notes += map(without_options, [*listing.notes, *notices, *set_aside_in_words(listing.set_aside)])
        if absent := sorted({row.image for row in listing.rows} - table.digests.keys()):
            self.notes.append(
                f"{table.name} names {amount(len(absent), 'image')} that did not come with it: {in_quotes(absent)}. "
                "Their cases wait in the list, as “Image missing”, until you drop those files."
            )

    def _gather_studies(self, added: Sequence[tuple[Case, DroppedImage]]) -> None:
        """A study of one image is an exam too, if the list has others."""
        keys = list(dict.fromkeys(image.study.key for _, image in added if image.study.key))
        for case, image in added:
            self.cases.update(case.number, study_key=image.study.key)
        has_exams = self.workspace.database.value("SELECT 1 FROM cases WHERE exam NOTNULL")
        if has_exams or any(len(self.cases.where("study_key = ?", key)) > 1 for key in keys):
            for place in shuffled(len(keys)):
                self.tally.counts["exams"] += len(gather_study(self.cases, keys[place], self.author))

    def _gather_folders(self, added: Sequence[tuple[Case, DroppedImage]]) -> None:
        folders = defaultdict(list)
        for case, image in added:
            if not image.study.key:
                folders[posixpath.dirname(image.path)].append(case)
        names = list(folders)
        if len(names) < 2 or "" in names or all(len(own) == 1 for own in folders.values()):
            return
        question = f"These images lie in {len(names):,} folders, such as {min(names)}. Is each folder one exam?"
        if not self.ask("folders", question, "Yes, exams", "No, each image is a case"):
            self.notes.append("Folder names are not taken for labels or patients. A manifest can give them.")
            return
        for name in (names[place] for place in shuffled(len(names))):
            details = exam_details([case.state.details for case in folders[name]], name.partition("/")[2] or name)
            gather(self.cases, folders[name], details, self.author)
        self.tally.counts["exams"] += len(names)

    def add_unlisted(self) -> None:
        unlisted = [own for own in self.images if own.digest not in self.used and own.digest not in self.filled]
        fresh = list({own.digest: own for own in unlisted if not self.cases.showing(own.digest)}.values())
        self.tally.counts.update(new=len(fresh), known=len(unlisted) - len(fresh))
        namesakes, added = Counter(base_name(own.path) for own in self.images), []
        for image in (fresh[place] for place in shuffled(len(fresh))):
            path = PurePosixPath(image.path)
            folder = path.parent if namesakes[base_name(image.path)] > 1 else PurePosixPath()
            details = image.study.added_to(Details(id=str(folder / stem_of(path))))
            state = State(details=details, pictures=(Picture(digest=image.digest, name=image.path),))
            added.append((self.cases.add(state, self.author), image))
        self._gather_studies(added)
        self._gather_folders(added)


def _is_manifest(table: Upload) -> bool:
    """A README is no reason to refuse a folder. A table that is meant as a manifest is."""
    return table.suffix.casefold() != ".txt" or has_column(table, "image")


def _read(upload: Upload) -> _Table:
    listing = read_manifest(upload, ReadOptions())
    if listing.questions:
        raise InputError(f"{upload.name}: {' '.join(listing.questions)}")
    return _Table(upload, listing)


def take_drop(
    workspace: Workspace,
    images: Sequence[DroppedImage],
    uploads: Sequence[Upload],
    author: str,
    answers: Mapping[str, bool],
) -> list[str]:
    """All of it or none: without their manifest, images would lose their boxes and patients. Gives notes."""
    aside = [SetAside(own.path, own.set_aside) for own in images if own.set_aside]
    aside += [SetAside(own.name, "a text that is no manifest") for own in uploads if not _is_manifest(own)]
    usable = [own for own in images if not own.set_aside]
    try:
        tables = [_read(own) for own in uploads if _is_manifest(own)]
        with workspace.database.transaction():
            drop = _Drop(workspace, usable, author, answers)
            for table in tables:
                drop.pair_surely(table)
            drop.fill_gaps()
            for table in tables:
                drop.pair_within_the_drop(table)
                drop.pair_with_earlier_drops(table)
            for table in tables:
                drop.add_table(table)
            drop.add_unlisted()
    except QuestionError:
        raise
    except InputError as error:
        workspace.images.discard_unused(own.digest for own in usable)
        raise InputError(f"Nothing was added. {without_options(str(error))} {_PAGE_ADVICE}") from None
    workspace.triage.images_arrived()
    return [*drop.tally.in_words(), *drop.notes, *set_aside_in_words(aside)]
