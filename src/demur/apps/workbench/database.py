"""One SQLite file, private to its owner. A change is on the disk before its transaction returns."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from demur.apps.workbench.migrations import MIGRATIONS
from demur.errors import StorageError

_WAIT_SECONDS = 20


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
