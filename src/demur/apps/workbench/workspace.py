"""A workspace's parts, and the folder that holds them."""

import threading
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from demur.apps.workbench.cases import Cases
from demur.apps.workbench.database import Database, storing
from demur.apps.workbench.images import Images
from demur.apps.workbench.triage import Triage
from demur.data.labels import class_key
from demur.errors import InputError, StorageError
from demur.files import content_key
from demur.model.predictor import Predictor

DATABASE = "workspace.sqlite"
_LOCK = "workspace.lock"
_DAY, _HOUR = 86_400, 3600


def _claim(folder: Path) -> FileLock:
    if folder.is_file() or (
        folder.is_dir()
        and not (folder / DATABASE).exists()
        and {own.name for own in folder.iterdir()} - {_LOCK, "lost+found"}
    ):
        raise InputError(f"{folder} is not a workspace, and is not empty. Give --workspace a new folder.")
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


class Workspace:
    """With no `folder`, names, results and labels go to the user's data folder, and images stay in memory."""

    def __init__(self, predictor: Predictor, folder: Path | None) -> None:
        self.predictor, self.folder = predictor, folder and folder.resolve()
        self._lock = self.folder and _claim(self.folder)
        self.database = Database(self.folder / DATABASE if self.folder else _usual_database(predictor))
        self.id: str = self.database.value("SELECT id FROM identity")
        self.cases, self.images = Cases(self.database), Images(self.database, self.folder)
        self.triage = Triage(self.database, self.cases, self.images, predictor)
        self._closing = threading.Event()

    def clear(self) -> None:
        if self.folder:
            raise InputError("A workspace keeps its whole history. Remove cases one by one, or start another.")
        with self.database.transaction():
            self.images.discard(self.database.column("SELECT DISTINCT digest FROM views"))
            for table in ("cases", "views", "changes", "results", "revealed"):
                self.database.write(f"DELETE FROM {table}")

    def expire_pixels(self, days: float) -> None:
        """An image that has no result yet, or whose result is still to be packed for the archive, is kept."""
        needed = """
            SELECT 1 FROM views WHERE digest = ? AND (
                number NOT IN (SELECT number FROM results WHERE results.number = views.number)
                OR number IN (SELECT number FROM outbox WHERE state = 'due'))
        """
        old = self.images.stored_before(time.time() - days * _DAY)
        self.images.discard(digest for digest in old if not self.database.value(needed, digest))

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
