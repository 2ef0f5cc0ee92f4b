"""Cases and their histories. Each change stores the whole `State` that it led to, so a new field needs a default."""

import unicodedata
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from demur.apps.workbench.database import Database
from demur.data.boxes import Box, Size
from demur.data.problems import plan_of
from demur.errors import InputError
from demur.files import content_key
from demur.model.table import Answer

Kind = Literal["added", "label", "box", "image", "removed", "file"]

_NEWEST = "SELECT number, revision, state FROM cases JOIN changes USING (number, revision)"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Picture(FrozenRecord):
    """A view. `digest` is its file's SHA-256, or a stand-in with a colon in it while the file is awaited."""

    digest: str
    name: str
    """As the user gave it. It is shown, and never opened."""
    frame: int | None = None
    box: Box | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    fault: str = ""
    by_reader: bool = False
    """A reader set this box, so no file replaces it."""

    @property
    def awaited(self) -> bool:
        return ":" in self.digest


class Opinion(FrozenRecord):
    label: str
    author: str
    at: str
    blind: bool | None = None
    """None for a label from a file that does not say."""
    by_file: bool = False
    settles: bool = False


class Details(FrozenRecord):
    id: str
    patient: str = ""
    lesion: str = ""
    split: str = ""
    study: str = ""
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
    opinions: tuple[Opinion, ...] = ()
    removed: bool = False
    listed: dict[str, Listed] = {}
    """What each manifest or cohort last said. Only what it then changes is taken, so it undoes no reader's work."""

    @property
    def conflict(self) -> bool:
        return len({opinion.label for opinion in self.opinions}) > 1

    @property
    def label(self) -> str:
        return self.opinions[0].label if self.opinions and not self.conflict else ""

    @property
    def deciding(self) -> list[Opinion]:
        """Whoever settles a conflict has the last word."""
        return [opinion for opinion in self.opinions if opinion.settles] or list(self.opinions)

    @property
    def blind(self) -> bool:
        """Whether someone who had not seen the model's answer gave the label."""
        return any(opinion.blind is not False for opinion in self.deciding)

    @property
    def inputs(self) -> str:
        """All that a model's answer depends on."""
        return content_key([picture.model_dump(exclude={"name", "by_reader"}) for picture in self.pictures])


class Case(NamedTuple):
    number: int
    revision: int
    state: State


class Change(NamedTuple):
    revision: int
    kind: Kind
    author: str
    at: str
    undoes: int | None
    state: State


class StoredResult(FrozenRecord):
    """`error` says why there is no usable answer. `absent` is for an image that may yet come."""

    answer: Answer | None = None
    error: str = ""
    absent: bool = False
    fingerprints: tuple[str, ...] = ()


class Reader(NamedTuple):
    name: str
    blind: bool


def plain_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def base_name(name: str) -> str:
    return PurePosixPath(plain_path(name)).name


class Cases:
    """A change is added and never overwritten. The table `cases` only sums up the newest."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def where(self, condition: str, *values: object) -> list[Case]:
        """In the order in which they were added."""
        rows = self._database.rows(f"{_NEWEST} WHERE {condition} ORDER BY number", *values)
        return [Case(number, revision, State.model_validate_json(state)) for number, revision, state in rows]

    def __getitem__(self, number: int) -> Case:
        if not (found := self.where("number = ?", number)):
            raise InputError("This case is no longer in the list.")
        return found[0]

    def showing(self, digest: str) -> list[Case]:
        return self.where("number IN (SELECT number FROM views WHERE digest = ?)", digest)

    def with_file_called(self, name: str) -> list[Case]:
        return self.where("number IN (SELECT number FROM views WHERE name = ?)", base_name(name))

    def history(self, number: int) -> list[Change]:
        query = "SELECT revision, kind, author, at, undoes, state FROM changes WHERE number = ? ORDER BY revision"
        return [
            Change._make([*row, State.model_validate_json(state)]) for *row, state in self._database.rows(query, number)
        ]

    def add(self, state: State, author: str) -> Case:
        with self._database.transaction():
            return self.change(self._database.write("INSERT INTO cases DEFAULT VALUES"), "added", state, author)

    def change(self, number: int, kind: Kind, state: State, author: str, undoes: int | None = None) -> Case:
        write, details = self._database.write, state.details
        with self._database.transaction():
            change = number, kind, author, now(), undoes, state.model_dump_json(exclude_defaults=True)
            revision = write("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?)", *change)
            names = details.id, details.patient, details.study, details.plan
            summary = state.inputs, state.label, state.conflict, state.removed
            write("REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", number, revision, *names, *summary)
            write("DELETE FROM views WHERE number = ?", number)
            for picture in state.pictures:
                write("REPLACE INTO views VALUES (?, ?, ?)", number, picture.digest, base_name(picture.name))
        return Case(number, revision, state)
