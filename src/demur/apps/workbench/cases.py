"""Cases and their histories, in the workspace's SQLite file. A change is on the disk before its transaction returns.

Each change stores the whole `State` that it led to, so a new field needs a default.
"""

import sqlite3
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from demur.data.boxes import Box, Size
from demur.data.checked import plan_of
from demur.errors import InputError, StorageError
from demur.files import content_key
from demur.model.table import Answer

_WAIT_SECONDS = 20

MIGRATIONS = (
    """
    CREATE TABLE images (
        digest TEXT PRIMARY KEY, place TEXT NOT NULL, size INTEGER NOT NULL, modified INTEGER, added REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX images_by_place ON images (place);
    CREATE TABLE cases (
        number INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL DEFAULT 0,
        id TEXT, patient TEXT, study TEXT, plan TEXT, inputs TEXT, label TEXT, conflict INTEGER, removed INTEGER
    );
    CREATE INDEX cases_by_id ON cases (id);
    CREATE INDEX cases_of_plans ON cases (plan) WHERE plan != '';
    CREATE TABLE views (
        number INTEGER NOT NULL, digest TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (number, digest, name)
    ) WITHOUT ROWID;
    CREATE INDEX views_by_digest ON views (digest);
    CREATE INDEX views_by_name ON views (name);
    CREATE TABLE changes (
        revision INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER NOT NULL, kind TEXT NOT NULL,
        author TEXT NOT NULL, at TEXT NOT NULL, undoes INTEGER, state TEXT NOT NULL
    );
    CREATE INDEX changes_by_case ON changes (number);
    CREATE TABLE results (
        model TEXT NOT NULL, number INTEGER NOT NULL, inputs TEXT NOT NULL, tier TEXT NOT NULL, reason TEXT NOT NULL,
        probability REAL, result TEXT NOT NULL, PRIMARY KEY (model, number, inputs)
    );
    CREATE INDEX results_in_brief ON results (model, number, inputs, tier, reason, probability);
    CREATE INDEX results_by_case ON results (number);
    CREATE INDEX results_absent ON results (tier) WHERE tier = 'absent';
    CREATE TABLE identity (id TEXT NOT NULL);
    INSERT INTO identity VALUES (lower(hex(randomblob(8))));
    CREATE TABLE readers (name TEXT PRIMARY KEY, saw_answers_to INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE revealed (name TEXT NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (name, number)) WITHOUT ROWID;
    """,
    """
    CREATE TABLE instances (
        key TEXT PRIMARY KEY, number INTEGER, digest TEXT, set_aside TEXT NOT NULL, times INTEGER NOT NULL DEFAULT 1
    ) WITHOUT ROWID;
    CREATE INDEX instances_by_case ON instances (number);
    CREATE TABLE outbox (
        number INTEGER NOT NULL, kind TEXT NOT NULL, state TEXT NOT NULL, content BLOB,
        tries INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0, PRIMARY KEY (number, kind)
    );
    CREATE INDEX outbox_by_state ON outbox (state, due);
    """,
    """
    ALTER TABLE instances ADD COLUMN study TEXT;
    ALTER TABLE instances ADD COLUMN study_uid TEXT NOT NULL DEFAULT '';
    ALTER TABLE instances ADD COLUMN side TEXT NOT NULL DEFAULT '';
    ALTER TABLE instances ADD COLUMN arrived REAL NOT NULL DEFAULT 0;
    ALTER TABLE instances ADD COLUMN stage TEXT NOT NULL DEFAULT 'done';
    CREATE INDEX instances_by_study ON instances (study);
    CREATE INDEX instances_by_stage ON instances (stage);
    UPDATE instances SET study = (
        SELECT CASE cases.study WHEN '' THEN key ELSE patient || char(10) || cases.study END
        FROM cases WHERE cases.number = instances.number
    );
    UPDATE instances SET stage = 'unfit' WHERE number IN (SELECT number FROM outbox WHERE state = 'unfit');
    UPDATE instances SET stage = 'to_send'
    WHERE number IN (SELECT number FROM outbox WHERE state IN ('due', 'packed', 'refused'));
    ALTER TABLE outbox RENAME TO image_outbox;
    CREATE TABLE outbox (
        number INTEGER PRIMARY KEY, kind TEXT NOT NULL, state TEXT NOT NULL, content BLOB,
        tries INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0,
        model TEXT, study TEXT, images TEXT, inputs TEXT, series TEXT, uid TEXT
    );
    INSERT INTO outbox (kind, state) SELECT kind, state FROM image_outbox WHERE state = 'sent';
    DROP TABLE image_outbox;
    CREATE INDEX outbox_by_state ON outbox (state, due);
    CREATE INDEX outbox_by_study ON outbox (study);
    CREATE TABLE exam_results (
        model TEXT NOT NULL, number INTEGER NOT NULL, inputs TEXT NOT NULL, whole INTEGER NOT NULL,
        result TEXT NOT NULL, PRIMARY KEY (model, number, inputs)
    );
    """,
)
"""The schema's version is the number of these steps that it has had. Steps are added, never edited."""

Kind = Literal["added", "label", "box", "image", "removed", "file"]

_NEWEST = "SELECT number, revision, state FROM cases JOIN changes USING (number, revision)"


@contextmanager
def storing() -> Iterator[None]:
    """Turns the disk's refusals into one error, which names no file."""
    try:
        yield
    except (sqlite3.DatabaseError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"Not saved: the workspace's disk is full or can't be written ({cause}).") from error


class Database:
    def __init__(self, file: Path) -> None:
        self._lock = threading.RLock()
        try:
            file.touch(0o600)
            self._connection = sqlite3.connect(file, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
            )
            self._migrate(file)
        except (sqlite3.DatabaseError, OSError) as error:
            raise StorageError(
                f"{file} can't be opened: {error}. If it is damaged, restore it from a backup."
            ) from None

    def _migrate(self, file: Path) -> None:
        with self.transaction():
            version = self.value("PRAGMA user_version")
            if version > len(MIGRATIONS):
                raise StorageError(
                    f"{file} has schema {version}; this demur reads up to {len(MIGRATIONS)}. Upgrade it."
                )
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                for statement in [*script.split(";"), f"PRAGMA user_version = {number}"]:
                    self._connection.execute(statement)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. One inside another is a part of it."""
        with self._lock, storing():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._connection.commit()
            finally:
                self._connection.rollback()

    def rows(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock, storing():
            return self._connection.execute(query, values).fetchall()

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(query, *values)]

    def value(self, query: str, *values: object) -> Any:
        return next(iter(self.column(query, *values)), None)

    def write(self, statement: str, *values: object) -> int:
        """Gives the number of the row that it added, if it added one."""
        with self.transaction():
            return self._connection.execute(statement, values).lastrowid or 0

    def close(self) -> None:
        with self._lock:
            self._connection.close()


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
