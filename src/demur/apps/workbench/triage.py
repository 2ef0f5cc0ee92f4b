"""The served model's result for each case, worked out in the background. What is left to do is in the database."""

import threading
from collections.abc import Sequence

from demur.apps.workbench.cases import Cases
from demur.apps.workbench.database import Database
from demur.apps.workbench.images import AbsentError, Images
from demur.apps.workbench.records import Case, Result, State
from demur.data.case import UNUSABLE
from demur.errors import StorageError
from demur.model.answers import answer_for
from demur.model.predictor import Predictor
from demur.workers import parallel_map

_AT_ONCE = 16
_RETRY_SECONDS = 2
_UNSCORED = """NOT EXISTS (
    SELECT 1 FROM results WHERE model = ? AND results.number = cases.number AND results.inputs = cases.inputs
)"""


class Triage:
    def __init__(self, database: Database, cases: Cases, images: Images, predictor: Predictor) -> None:
        self._database, self._cases, self._images, self._predictor = database, cases, images, predictor
        self._wanted, self._stopping, self._from_the_start = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="demur-triage", daemon=True)
        self.trouble = ""
        """Why results can't be stored just now."""

    def _score(self, state: State) -> Result:
        try:
            views = list(map(self._images.view, state.pictures))
        except AbsentError as error:
            return Result(error=str(error), absent=True)
        try:
            (score,) = self._predictor.score([views], fingerprint=True, on_workers=False)
            answer = answer_for(self._predictor, views, score, "")
        except Exception as error:  # noqa: BLE001 (one case must not end the triage of all the others)
            return Result(error=f"This case could not be triaged ({type(error).__name__}).")
        faults = (detail for kind, detail in score.check.problems if kind in UNUSABLE and kind != "blank")
        return Result(answer=answer, error=next(faults, ""), fingerprints=tuple(sorted(score.check.fingerprints)))

    def store(self, model: str, number: int, state: State, result: Result) -> None:
        answer = {} if result.error else result.answer or {}
        tier = answer.get("tier", "absent" if result.absent else "failed")
        brief = tier, answer.get("reason", ""), answer.get("probability")
        self._database.write(
            "REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)",
            model,
            number,
            state.inputs,
            *brief,
            result.model_dump_json(),
        )

    def stored(self, number: int, state: State) -> Result | None:
        query = "SELECT result FROM results WHERE model = ? AND number = ? AND inputs = ?"
        text = self._database.value(query, self._predictor.id, number, state.inputs)
        return Result.model_validate_json(text) if text else None

    def by_other_models(self, number: int) -> list[Result]:
        """Each one's newest."""
        answered = "number = ? AND model != ? AND probability IS NOT NULL"
        query = f"SELECT result, max(rowid) FROM results WHERE {answered} GROUP BY model"
        return list(map(Result.model_validate_json, self._database.column(query, number, self._predictor.id)))

    def is_unreadable(self, case: Case) -> bool:
        query = "SELECT 1 FROM results WHERE number = ? AND inputs = ? AND tier = 'failed'"
        return bool(self._database.value(query, case.number, case.state.inputs))

    def results(self, wanted: Sequence[tuple[int, State]]) -> list[Result]:
        """Those that are not stored yet are worked out now."""
        found = [self.stored(*own) for own in wanted]
        missing = [own for own, result in zip(wanted, found, strict=True) if result is None]
        scored = list(parallel_map(self._score, [state for _, state in missing]))
        try:
            if missing:
                with self._database.transaction():
                    for own, result in zip(missing, scored, strict=True):
                        self.store(self._predictor.id, *own, result)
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
            if waiting := self._cases.where(next_few, done_to, self._predictor.id):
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
