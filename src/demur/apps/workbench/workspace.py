"""A workspace: the folder that holds a site's cases, their image files, and the background triage that answers them."""

import hashlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock, Timeout

from demur.apps.web import shown_answer
from demur.apps.workbench.cases import Case, Cases, Database, Picture, State, StoredResult, storing
from demur.data.case import UNUSABLE, View
from demur.data.labels import class_key
from demur.errors import InputError, LimitError, StorageError, option
from demur.files import content_key, file_digest, write_atomic
from demur.io.formats import known_suffix
from demur.model.predictor import Predictor
from demur.workers import parallel_map

DATABASE = "workspace.sqlite"
_LOCK = "workspace.lock"
_DAY, _HOUR = 86_400, 3600

_AT_ONCE = 16
_RETRY_SECONDS = 2
_UNSCORED = """NOT EXISTS (
    SELECT 1 FROM results WHERE model = ? AND results.number = cases.number AND results.inputs = cases.inputs
)"""

MEMORY_BYTES = 2**30
_OWN = "images"


def _claim(folder: Path) -> FileLock:
    if folder.is_file() or (
        folder.is_dir()
        and not (folder / DATABASE).exists()
        and {own.name for own in folder.iterdir()} - {_LOCK, "lost+found"}
    ):
        raise InputError(f"{folder} is not a workspace, and is not empty. Give {option('workspace')} a new folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    lock = FileLock(folder / _LOCK, mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another demur is serving {folder}. Several readers can share that one.") from None
    return lock


def _usual_database(predictor: Predictor) -> Path:
    """Models with the same classes share it, so that labels outlive a model."""
    folder = platformdirs.user_data_path("demur")
    with storing():
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder / f"worklist-{content_key(sorted(map(class_key, predictor.card.classes)))[:12]}.sqlite"


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


class Images:
    """Image files by content. With no `folder`, no pixel is written. Stored paths are relative, so it can move."""

    def __init__(self, database: Database, folder: Path | None) -> None:
        self._database, self._folder = database, folder
        self._held: dict[str, bytes] = {}
        self._holding = threading.Lock()

    def _hold(self, digest: str, content: bytes) -> None:
        with self._holding:
            if digest not in self._held and sum(map(len, self._held.values())) + len(content) > MEMORY_BYTES:
                raise LimitError(
                    "This server has no workspace, so it holds images in memory, and 1 GiB is full. Export and "
                    "clear the list, or ask for it to be started with a workspace."
                )
            self._held[digest] = content

    def put(self, content: bytes, name: str) -> str:
        """Gives the digest, once the file is on the disk. No part of `name` but a known suffix reaches a path."""
        digest = hashlib.sha256(content).hexdigest()
        if self._folder is None:
            self._hold(digest, content)
        elif self.path(digest) is None:
            place = f"{_OWN}/{digest}{known_suffix(PurePosixPath(name)).lower()}"
            with storing():
                (self._folder / _OWN).mkdir(0o700, exist_ok=True)
                write_atomic(self._folder / place, content)
                (self._folder / place).chmod(0o600)
                _flush_folder(self._folder / _OWN)
            try:
                self._record(digest, place, len(content), None)
            except StorageError:
                (self._folder / place).unlink(missing_ok=True)
                raise
        return digest

    def _record(self, digest: str, place: str, size: int, modified: int | None) -> None:
        self._database.write("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", digest, place, size, modified, time.time())

    def link(self, path: Path) -> str | None:
        """For a file that stays where it is. None if it can't be read."""
        try:
            status, place = path.stat(), str(path.absolute())
            query = "SELECT digest FROM images WHERE place = ? AND size = ? AND modified = ?"
            if known := self._database.value(query, place, status.st_size, status.st_mtime_ns):
                return str(known)
            digest = file_digest(path)
        except OSError:
            return None
        if self.path(digest) is None:
            self._record(digest, place, status.st_size, status.st_mtime_ns)
        return digest

    def last_place(self, digest: str) -> Path | None:
        place = self._database.value("SELECT place FROM images WHERE digest = ?", digest)
        return self._folder / place if place and self._folder else None

    def path(self, digest: str) -> Path | None:
        """None if the file is gone, or no longer has this content."""
        if (path := self.last_place(digest)) is None:
            return None
        size, modified = self._database.rows("SELECT size, modified FROM images WHERE digest = ?", digest)[0]
        try:
            status = path.stat()
            untouched = modified in (None, status.st_mtime_ns)
            return path if status.st_size == size and (untouched or file_digest(path) == digest) else None
        except OSError:
            return None

    def view(self, picture: Picture) -> View:
        """Raises InputError if the image is not at hand."""
        name, content = Path(PurePosixPath(picture.name).name or "image"), self._held.get(picture.digest)
        path = self.path(picture.digest)
        if content is None and path is None:
            raise InputError(f"The image {name} is not here: it has moved, changed or not been kept. Drop it again.")
        if path and self._folder and path.parent == self._folder / _OWN:  # So that messages have its own name.
            content = path.read_bytes()
            path = None
        return View(
            path or name, picture.frame, picture.box, picture.stated_size, picture.mpp, None, picture.fault, content
        )

    def discard(self, digests: Iterable[str]) -> None:
        """Only what the workspace stored itself. A cohort's files are never touched."""
        for digest in digests:
            with self._holding:
                self._held.pop(digest, None)
            place = self._database.value("SELECT place FROM images WHERE digest = ? AND modified IS NULL", digest)
            if place and self._folder:
                with storing():
                    (self._folder / place).unlink(missing_ok=True)
                self._database.write("DELETE FROM images WHERE digest = ?", digest)

    def discard_unused(self, digests: Iterable[str]) -> None:
        self.discard([own for own in digests if not self._database.value("SELECT 1 FROM views WHERE digest = ?", own)])


class TriageQueue:
    """Results by case, inputs and `Predictor.answer_key`, which the column `model` holds."""

    def __init__(self, database: Database, cases: Cases, images: Images, predictor: Predictor) -> None:
        self._database, self._cases, self._images, self._predictor = database, cases, images, predictor
        self._wanted, self._stopping, self._from_the_start = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="demur-triage", daemon=True)
        self.trouble = ""
        """Why results can't be stored just now."""

    def _score(self, state: State) -> StoredResult:
        try:
            views = list(map(self._images.view, state.pictures))
        except InputError as error:
            return StoredResult(error=str(error), absent=True)
        try:
            (score,) = self._predictor.score([views], fingerprint=True, on_workers=False)
            answer = shown_answer(self._predictor, views, score, "")
        except Exception as error:  # noqa: BLE001 (one case must not end the triage of all the others)
            return StoredResult(error=f"This case could not be triaged ({type(error).__name__}).")
        faults = (detail for kind, detail in score.check.problems if kind in UNUSABLE and kind != "blank")
        return StoredResult(answer=answer, error=next(faults, ""), fingerprints=tuple(sorted(score.check.fingerprints)))

    def store(self, key: str, number: int, state: State, result: StoredResult) -> None:
        answer = {} if result.error else result.answer or {}
        tier = answer.get("tier", "absent" if result.absent else "failed")
        row = key, number, state.inputs, tier, answer.get("reason", ""), answer.get("probability")
        self._database.write("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", *row, result.model_dump_json())

    def stored(self, number: int, state: State) -> StoredResult | None:
        query = "SELECT result FROM results WHERE model = ? AND number = ? AND inputs = ?"
        text = self._database.value(query, self._predictor.answer_key, number, state.inputs)
        return StoredResult.model_validate_json(text) if text else None

    def earlier_results(self, number: int) -> list[StoredResult]:
        """The newest answer under each other key: another model's, or this one's in another precision or release."""
        answered = "number = ? AND model != ? AND probability IS NOT NULL"
        query = f"SELECT result, max(rowid) FROM results WHERE {answered} GROUP BY model"
        return list(
            map(StoredResult.model_validate_json, self._database.column(query, number, self._predictor.answer_key))
        )

    def was_answered(self, case: Case) -> bool:
        """Whether its images have had an answer under any key, though they may since have been deleted."""
        query = "SELECT 1 FROM results WHERE number = ? AND inputs = ? AND tier NOT IN ('failed', 'absent')"
        return bool(self._database.value(query, case.number, case.state.inputs))

    def is_unreadable(self, case: Case) -> bool:
        query = "SELECT 1 FROM results WHERE number = ? AND inputs = ? AND tier = 'failed'"
        return bool(self._database.value(query, case.number, case.state.inputs))

    def results(self, wanted: Sequence[tuple[int, State]]) -> list[StoredResult]:
        """Those that are not stored yet are worked out now."""
        found = [self.stored(*own) for own in wanted]
        missing = [own for own, result in zip(wanted, found, strict=True) if result is None]
        scored = list(parallel_map(self._score, [state for _, state in missing]))
        try:
            if missing:
                with self._database.transaction():
                    for own, result in zip(missing, scored, strict=True):
                        self.store(self._predictor.answer_key, *own, result)
                self.trouble = ""
        except StorageError as error:
            self.trouble = str(error)
        fresh = iter(scored)
        return [result or next(fresh) for result in found]

    def wake(self) -> None:
        """For a case that was added."""
        self._wanted.set()

    def look_again(self) -> None:
        """For a change to an earlier case."""
        self._from_the_start.set()
        self.wake()

    def images_arrived(self) -> None:
        self._database.write("DELETE FROM results WHERE tier = 'absent'")
        self.look_again()

    def _run(self) -> None:
        done_to = 0
        while self._wanted.wait() and not self._stopping.is_set():
            self._wanted.clear()
            if self._from_the_start.is_set():
                self._from_the_start.clear()
                done_to = 0
            next_few = f"number IN (SELECT number FROM cases WHERE number > ? AND {_UNSCORED} LIMIT {_AT_ONCE})"
            if waiting := self._cases.where(next_few, done_to, self._predictor.answer_key):
                self.results([(case.number, case.state) for case in waiting])
                if self.trouble:
                    self._stopping.wait(_RETRY_SECONDS)
                else:
                    done_to = waiting[-1].number
                self.wake()

    def start(self) -> None:
        self.images_arrived()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join()


class Workspace:
    """With no `folder`, names, results and labels go to the user's data folder, and images stay in memory."""

    def __init__(self, predictor: Predictor, folder: Path | None) -> None:
        self.predictor, self.folder = predictor, folder and folder.resolve()
        self._lock = self.folder and _claim(self.folder)
        self.database = Database(self.folder / DATABASE if self.folder else _usual_database(predictor))
        self.id: str = self.database.value("SELECT id FROM identity")
        self.cases, self.images = Cases(self.database), Images(self.database, self.folder)
        self.triage = TriageQueue(self.database, self.cases, self.images, predictor)
        self._closing = threading.Event()

    def clear(self) -> None:
        if self.folder:
            raise InputError("A workspace keeps its whole history. Remove cases one by one, or start another.")
        with self.database.transaction():
            self.images.discard(self.database.column("SELECT DISTINCT digest FROM views"))
            for table in ("cases", "views", "changes", "results", "revealed"):
                self.database.write(f"DELETE FROM {table}")

    def expire_pixels(self, days: float) -> None:
        """An image that has no result yet, or whose study's is yet to be made or to reach the archive, is kept."""
        expired = """
            SELECT digest FROM images WHERE modified IS NULL AND added < ? AND digest NOT IN (
                SELECT digest FROM views WHERE number NOT IN (SELECT number FROM results)
                OR number IN (SELECT number FROM instances WHERE study IN (
                    SELECT study FROM instances WHERE stage IN ('to_score', 'to_send')
                    UNION SELECT study FROM outbox WHERE state IN ('packed', 'refused'))))
        """
        self.images.discard(self.database.column(expired, time.time() - days * _DAY))

    def keep_pixels_for(self, days: float) -> None:
        """From now until the workspace is closed."""

        def expire() -> None:
            while not self._closing.is_set():
                with suppress(StorageError):  # The next round tries again.
                    self.expire_pixels(days)
                self._closing.wait(min(max(days * _DAY, 1), _HOUR))

        threading.Thread(target=expire, name="demur-retention", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self.triage.stop()
        self.database.close()
        if self._lock:
            self._lock.release()
