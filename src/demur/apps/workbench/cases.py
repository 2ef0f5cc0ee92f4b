"""Cases and their histories. A change is added and never overwritten; the table `cases` only sums up the newest."""

import unicodedata
from pathlib import PurePosixPath

from demur.apps.workbench.database import Database
from demur.apps.workbench.records import Case, Change, Kind, State, now
from demur.errors import InputError

_NEWEST = "SELECT number, revision, state FROM cases JOIN changes USING (number, revision)"


def plain_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def base_name(name: str) -> str:
    return PurePosixPath(plain_path(name)).name


class Cases:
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
