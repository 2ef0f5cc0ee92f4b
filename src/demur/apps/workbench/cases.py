"""Cases and their histories. A case is an exam, an image of one, or a lone image.

Exams and lone images are the entries of the list. Each change stores the whole `State` that it led to, so a new field
needs a default.
"""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from demur.apps.workbench.database import Database
from demur.data.boxes import Box, Size
from demur.data.checked import plan_of
from demur.data.labels import class_key
from demur.errors import InputError
from demur.files import content_key

Kind = Literal["added", "label", "box", "image", "removed", "file", "regrouped"]

IS_ENTRY = "exam IS NULL AND images IS NOT 0"
"""An exam whose images have all gone to another is no entry."""
_NEWEST = "SELECT number, revision, state, exam FROM cases JOIN changes USING (number, revision)"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Picture(FrozenRecord):
    """A view. `digest` is its file's SHA-256, or a stand-in with a colon in it while the file is awaited."""

    digest: str
    name: str
    """As the user gave it. It is shown, and never opened."""
    frame: int | None = None
    box: Box | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    spacing: tuple[float, float] | None = None
    fault: str = ""
    by_reader: bool = False
    """A reader set this box, so no file replaces it."""

    @property
    def awaited(self) -> bool:
        return ":" in self.digest

    @property
    def file(self) -> str:
        return PurePosixPath(self.name).name or "image"

    @property
    def why_absent(self) -> str:
        if self.awaited:
            return f"The image {self.file} did not come. Drop it."
        return f"The image {self.file} is not here: it has moved, changed or not been kept. Drop it again."


class Opinion(FrozenRecord):
    label: str
    author: str
    at: str
    blind: bool | None = None
    """None for a label from a file that does not say."""
    source: str = ""
    """What the label rests on, such as biopsy or reading. Empty if that was not recorded."""
    by_file: bool = False
    joined: bool = False
    """It is from a table of outcomes, which no manifest replaces."""
    settles: bool = False
    revised: bool = False
    """Its reader gave it after seeing another label, so it is no independent reading."""

    @property
    def reader(self) -> str:
        """Empty for a file's label."""
        return "" if self.by_file else self.author.casefold()


class Details(FrozenRecord):
    id: str
    patient: str = ""
    lesion: str = ""
    split: str = ""
    study: str = ""
    date: str = ""
    accession: str = ""
    side: str = ""
    extra: dict[str, str] = {}

    @property
    def plan(self) -> str:
        return plan_of(self.id, self.extra)


class Listed(FrozenRecord):
    """A case as a file gives it."""

    details: Details
    pictures: tuple[Picture, ...]
    label: str = ""


class State(FrozenRecord):
    details: Details
    pictures: tuple[Picture, ...]
    """An exam has none of its own."""
    opinions: tuple[Opinion, ...] = ()
    removed: bool = False
    listed: dict[str, Listed] = {}
    """What each manifest or cohort last said. Only what it then changes is taken, so it undoes no reader's work."""

    @property
    def counting(self) -> list[Opinion]:
        """A reading gives way to biopsy, surgery or follow-up."""
        has_outcome = any(own.source not in ("", "reading") for own in self.opinions)
        return [own for own in self.opinions if not (has_outcome and own.source == "reading")]

    @property
    def conflict(self) -> bool:
        return len({class_key(own.label) for own in self.counting}) > 1

    @property
    def label(self) -> str:
        return self.counting[0].label if self.opinions and not self.conflict else ""

    @property
    def deciding(self) -> list[Opinion]:
        """Whoever settles a conflict has the last word."""
        return [own for own in self.counting if own.settles] or self.counting

    @property
    def blind(self) -> bool:
        """Whether someone who had not seen the model's answer gave the label."""
        return any(own.blind is not False for own in self.deciding)

    @property
    def inputs(self) -> str:
        """All that a model's answer for its pictures depends on."""
        shown_only = {"name", "by_reader"}
        return content_key(
            [own.model_dump(exclude=shown_only if own.spacing else shown_only | {"spacing"}) for own in self.pictures]
        )


class Case(NamedTuple):
    number: int
    revision: int
    state: State
    exam: int | None = None
    """The exam that it is an image of."""

    @property
    def is_exam(self) -> bool:
        return not self.state.pictures


class Change(NamedTuple):
    revision: int
    kind: Kind
    author: str
    at: str
    undoes: int | None
    state: State


def plain_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def base_name(name: str) -> str:
    return PurePosixPath(plain_path(name)).name


def joint_inputs(images: Sequence[Case]) -> str:
    return content_key([(image.number, image.state.inputs) for image in images])


def _in_file_order(image: Case) -> list[str]:
    """IM2 comes before IM10."""
    return [part.zfill(20) for part in re.split(r"(\d+)", plain_path(image.state.pictures[0].name))]


class Cases:
    """A change is added and never overwritten."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def where(self, condition: str, *values: object) -> list[Case]:
        """In the order in which they were added."""
        rows = self.database.rows(f"{_NEWEST} WHERE {condition} ORDER BY number", *values)
        return [Case(number, revision, State.model_validate_json(text), exam) for number, revision, text, exam in rows]

    def __getitem__(self, number: int) -> Case:
        if not (found := self.where("number = ?", number)):
            raise InputError("This case is no longer in the list.")
        return found[0]

    def entry_of(self, case: Case) -> Case:
        return self[case.exam] if case.exam else case

    def images_of(self, entry: Case) -> list[Case]:
        """An exam's images in the order of their names, or a lone image by itself."""
        return sorted(self.where("exam = ?", entry.number), key=_in_file_order) if entry.is_exam else [entry]

    def showing(self, digest: str) -> list[Case]:
        return self.where("number IN (SELECT number FROM views WHERE digest = ?)", digest)

    def with_file_called(self, name: str) -> list[Case]:
        return self.where("number IN (SELECT number FROM views WHERE name = ?)", base_name(name))

    def history(self, number: int) -> list[Change]:
        query = "SELECT revision, kind, author, at, undoes, state FROM changes WHERE number = ? ORDER BY revision"
        return [
            Change._make([*row, State.model_validate_json(state)]) for *row, state in self.database.rows(query, number)
        ]

    def add(self, state: State, author: str) -> Case:
        with self.database.transaction():
            return self.change(self.database.write("INSERT INTO cases DEFAULT VALUES"), "added", state, author)

    def change(self, number: int, kind: Kind, state: State, author: str, undoes: int | None = None) -> Case:
        with self.database.transaction():
            change = number, kind, author, now(), undoes, state.model_dump_json(exclude_defaults=True)
            revision = self.database.write("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?)", *change)
            case = Case(number, revision, state, self.database.value("SELECT exam FROM cases WHERE number = ?", number))
            self._sum_up(case)
            if case.exam:
                self._sum_up_images(case.exam)
        return case

    def swap_image(self, case: Case, old: str, new: str, author: str) -> None:
        """Give a case the file with the digest `new`, wherever it had `old`."""

        def swapped(pictures: Sequence[Picture]) -> tuple[Picture, ...]:
            return tuple(own.replace(digest=new) if own.digest == old else own for own in pictures)

        state = self[case.number].state
        listed = {name: own.replace(pictures=swapped(own.pictures)) for name, own in state.listed.items()}
        self.change(case.number, "image", state.replace(pictures=swapped(state.pictures), listed=listed), author)

    def put_in_exam(self, exam: int, images: Sequence[Case]) -> None:
        """Whoever has seen the answer for one of these images has seen something of the exam's."""
        with self.database.transaction():
            for image in images:
                self.update(image.number, exam=exam)
                self.database.write(
                    "INSERT OR IGNORE INTO revealed SELECT name, ?1 FROM revealed WHERE number = ?2 "
                    "UNION SELECT name, ?1 FROM readers WHERE saw_answers_to >= ?2",
                    exam,
                    image.exam or image.number,
                )
            for number in {exam, *(image.exam for image in images if image.exam)}:
                self._sum_up_images(number)

    def update(self, number: int, **columns: object) -> None:
        """Sets columns of `cases`. `touched` tells those who keep up with the table which rows are new."""
        changes = "".join(f"{name} = ?, " for name in columns) + "touched = 1 + (SELECT max(touched) FROM cases)"
        self.database.write(f"UPDATE cases SET {changes} WHERE number = ?", *columns.values(), number)

    def _sum_up(self, case: Case) -> None:
        number, state, write = case.number, case.state, self.database.write
        names = state.details.model_dump(include={"id", "patient", "study", "date"}) | {"plan": state.details.plan}
        labels = {"label": state.label, "conflict": state.conflict, "blind": state.blind, "removed": state.removed}
        inputs = {} if case.is_exam else {"inputs": state.inputs}
        self.update(number, revision=case.revision, **names, **labels, **inputs)
        write("DELETE FROM views WHERE number = ?", number)
        write("DELETE FROM own_labels WHERE number = ?", number)
        for picture in state.pictures:
            write("REPLACE INTO views VALUES (?, ?, ?)", number, picture.digest, base_name(picture.name))
        for opinion in (own for own in state.opinions if own.reader):
            write("REPLACE INTO own_labels VALUES (?, ?, ?)", opinion.reader, number, opinion.label)

    def _sum_up_images(self, exam: int) -> None:
        query = "SELECT number, inputs, label != '' OR conflict FROM cases WHERE exam = ? ORDER BY number"
        rows = self.database.rows(query, exam)
        inputs, labelled = content_key([row[:2] for row in rows]), sum(row[2] for row in rows)
        self.update(exam, images=len(rows), image_labels=labelled, inputs=inputs)

    def sum_up_migrated(self) -> None:
        """Fills the columns that an earlier schema lacked."""
        for case in self.where("touched = 0"):
            self._sum_up(case)
