"""A workspace: the folder that holds a site's cases, their image files, and the triage that answers them."""

import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from demur.apps.workbench.cases import Cases
from demur.apps.workbench.database import Database, storing
from demur.apps.workbench.exams import gather_study
from demur.apps.workbench.images import Images
from demur.apps.workbench.ledger import Ledger
from demur.apps.workbench.triage import TriageQueue
from demur.data.labels import class_key
from demur.errors import InputError, StorageError, option
from demur.files import content_key, write_atomic
from demur.model.predictor import Predictor

DATABASE = "workspace.sqlite"
_LOCK = "workspace.lock"
_DAY, _HOUR = 86_400, 3600
_RECEIVED_BEFORE_EXAMS = """
    SELECT study_key FROM instances JOIN cases USING (number) WHERE exam IS NULL AND study_key != ''
    GROUP BY study_key ORDER BY min(number)
"""
_EXPIRED = """
    SELECT digest FROM images WHERE modified IS NULL AND added < ? AND digest NOT IN (
        SELECT digest FROM views JOIN cases USING (number)
        WHERE coalesce(exam, number) NOT IN (SELECT number FROM results) OR study_key IN (
            SELECT study FROM instances WHERE stage IN ('to_score', 'to_send')
            UNION SELECT study FROM outbox WHERE state IN ('packed', 'refused')))
"""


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


def own_token(folder: Path | None) -> str:
    """The secret in the page's address. It is kept beside the worklist, so that open pages outlive a restart."""
    file, token = (folder or platformdirs.user_data_path("demur")) / "token", secrets.token_hex(24)
    with suppress(OSError):
        if not file.exists():
            write_atomic(file, token.encode())
        token = file.read_text().strip() or token
    return token


class Workspace:
    """With no `folder`, it lies in the user's data folder."""

    def __init__(self, predictor: Predictor, folder: Path | None) -> None:
        self.predictor, self.folder = predictor, folder and folder.resolve()
        self._lock = self.folder and _claim(self.folder)
        file = self.folder / DATABASE if self.folder else _usual_database(predictor)
        self.database = Database(file)
        self.id: str = self.database.value("SELECT id FROM identity")
        self.images = Images(self.database, file.parent, "images" if self.folder else f"{file.stem}-images")
        self.cases = Cases(self.database)
        with self.database.transaction():
            self.cases.sum_up_migrated()
            for study in self.database.column(_RECEIVED_BEFORE_EXAMS):
                gather_study(self.cases, study, "the upgrade")
            self.database.write("UPDATE cases SET receiving = 0 WHERE receiving")
        self.triage = TriageQueue(self.database, self.cases, self.images, predictor)
        self.ledger = Ledger(self.database, predictor)
        self._closing = threading.Event()

    def start(self) -> None:
        """Begin to triage in the background."""
        self.triage.start(when_idle=self.ledger.catch_up)

    def clear(self) -> None:
        if self.folder:
            raise InputError("A workspace keeps its whole history. Remove cases one by one, or start another.")
        with self.database.transaction():
            self.images.discard(self.database.column("SELECT digest FROM images"))
            for table in ("cases", "views", "own_labels", "changes", "results", "triaged", "revealed"):
                self.database.write(f"DELETE FROM {table}")
            self.ledger.forget()

    def expire_pixels(self, days: float) -> None:
        """An image that has no result yet, or whose study's is yet to be made or to reach the archive, is kept."""
        self.images.discard(self.database.column(_EXPIRED, time.time() - days * _DAY))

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
