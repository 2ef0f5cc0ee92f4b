"""The workspace's SQLite file and its schema. A change is on the disk before its transaction returns."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from demur.errors import StorageError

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
    ALTER TABLE cases ADD COLUMN exam INTEGER;
    ALTER TABLE cases ADD COLUMN images INTEGER;
    ALTER TABLE cases ADD COLUMN image_labels INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE cases ADD COLUMN receiving INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE cases ADD COLUMN study_key TEXT NOT NULL DEFAULT '';
    ALTER TABLE cases ADD COLUMN date TEXT NOT NULL DEFAULT '';
    ALTER TABLE cases ADD COLUMN blind INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE cases ADD COLUMN touched INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX cases_by_exam ON cases (exam, number, images, removed, label, conflict, inputs);
    CREATE INDEX cases_by_study ON cases (study_key);
    CREATE INDEX cases_by_touch ON cases (touched);
    CREATE TABLE own_labels (
        reader TEXT NOT NULL, number INTEGER NOT NULL, label TEXT NOT NULL, PRIMARY KEY (number, reader)
    ) WITHOUT ROWID;
    CREATE TABLE triaged (
        model TEXT NOT NULL, number INTEGER NOT NULL, inputs TEXT NOT NULL, tier TEXT NOT NULL, reason TEXT NOT NULL,
        probability REAL, provisional INTEGER NOT NULL, trial TEXT NOT NULL, PRIMARY KEY (model, number)
    );
    CREATE INDEX triaged_in_brief ON triaged (model, number, inputs, tier, reason, probability, provisional);
    CREATE INDEX triaged_absent ON triaged (tier) WHERE tier = 'absent';
    DROP INDEX results_in_brief;
    ALTER TABLE readers ADD COLUMN blind INTEGER NOT NULL DEFAULT 1;
    UPDATE cases SET study_key = CASE study WHEN '' THEN '' ELSE patient || char(10) || study END
    WHERE number IN (SELECT number FROM instances);
    ALTER TABLE instances ADD COLUMN study TEXT;
    ALTER TABLE instances ADD COLUMN arrived REAL NOT NULL DEFAULT 0;
    ALTER TABLE instances ADD COLUMN stage TEXT NOT NULL DEFAULT 'done';
    CREATE INDEX instances_by_study ON instances (study);
    CREATE INDEX instances_by_stage ON instances (stage);
    UPDATE instances SET study = (SELECT study_key FROM cases WHERE cases.number = instances.number);
    UPDATE instances SET stage = 'unfit' WHERE number IN (SELECT number FROM outbox WHERE state = 'unfit');
    UPDATE instances SET stage = 'to_send'
    WHERE study != '' AND number IN (SELECT number FROM outbox WHERE state IN ('due', 'packed', 'refused'));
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
    """,
)
"""The schema's version is the number of these steps that it has had. A released step is never edited.

`changes` holds every state of every case. `cases`, `views` and `own_labels` sum up the newest, and `cases` also says
which exam an image is in, and which DICOM study it came with. `results` has every answer that a model gave, and
`triaged` the one that stands for each entry of the list.
"""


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
