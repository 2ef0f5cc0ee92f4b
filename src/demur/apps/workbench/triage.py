"""The triage of a workspace's entries, in the background and on demand, and the results that it stores."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from demur.apps.workbench.answers import StoredResult, result_of, with_grounds_only
from demur.apps.workbench.cases import IS_ENTRY, Case, Cases, FrozenRecord, joint_inputs
from demur.apps.workbench.database import Database
from demur.apps.workbench.images import Images
from demur.data.case import Part, View
from demur.errors import InputError, StorageError
from demur.model.card import Boxes, Unit
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.workers import parallel_map

WITH_TRIAGE = """
    cases LEFT JOIN triaged INDEXED BY triaged_in_brief
    ON model = ?1 AND triaged.number = cases.number AND triaged.inputs = cases.inputs
"""
"""Its parameter, ?1, is the answer key. `tier` is NULL for an entry that waits."""
_WAITING = f"""number IN (
    SELECT cases.number FROM {WITH_TRIAGE} WHERE {IS_ENTRY} AND cases.number >= ? AND tier IS NULL AND NOT receiving
    ORDER BY cases.number LIMIT ?
)"""
_AT_ONCE = 16
_RETRY_SECONDS = 2


class Trial(FrozenRecord):
    """An entry as Standing tests it: with the boxes that it came with, as a later box may have chased an answer."""

    unit: Unit
    boxes: Boxes
    tier: str
    fingerprints: tuple[str, ...]
    chosen: bool
    """It came with a plan that chose cases by their scores."""


class TriageQueue:
    """Results are stored by case, inputs and `Predictor.answer_key`, which the column `model` holds."""

    def __init__(self, database: Database, cases: Cases, images: Images, predictor: Predictor) -> None:
        self._database, self._cases, self._images, self._predictor = database, cases, images, predictor
        self._wanted, self._stopping, self._from_the_start = threading.Event(), threading.Event(), threading.Event()
        self._urgent: int | None = None
        self._thread: threading.Thread | None = None
        self.trouble = ""
        """Why results can't be stored just now."""

    def as_tested(self, image: Case) -> Case:
        """With the boxes that it came with, or its first if the model needs one."""
        needs_box, files = self._predictor.needs_box, [picture.digest for picture in image.state.pictures]
        for change in self._cases.history(image.number):
            pictures = change.state.pictures
            is_usable = all(not own.fault and (own.box or not needs_box) for own in pictures)
            if is_usable and [own.digest for own in pictures] == files:
                return image._replace(state=change.state)
        return image

    def as_answered(self, entry: Case) -> list[Case]:
        """The images that an entry's answer is for. A reader's box changes an exam's only if the model needs boxes."""
        images = self._cases.images_of(entry)
        if not entry.is_exam or self._predictor.needs_box:
            return images
        return [self.as_tested(own) if any(view.by_reader for view in own.state.pictures) else own for own in images]

    def exam_views(self, images: Sequence[Case]) -> list[View]:
        return [
            replace(self._images.on_disk(picture), part=Part("exam", str(image.number), image.state.details.id, ""))
            for image in images
            for picture in image.state.pictures
        ]

    def _score_image(self, image: Case) -> StoredResult:
        try:
            views = list(map(self._images.view, image.state.pictures))
        except InputError as error:
            return StoredResult(error=str(error), absent=True)
        try:
            (case,) = self._predictor.score([views], fingerprint=True, on_workers=False)
            return result_of(self._predictor, views, case)
        except Exception as error:  # noqa: BLE001 (one case must not end the triage of all the others)
            return StoredResult(error=f"This case could not be triaged ({type(error).__name__}).")

    def _in_users_names(self, result: StoredResult, images: Sequence[Case], views: Sequence[View]) -> StoredResult:
        """The files were read under their checksums, and some may be gone."""
        pictures = [picture for image in images for picture in image.state.pictures]
        gone = {at: pictures[at].why_absent for at, view in enumerate(views) if not view.on_disk}
        faults = {at: text.replace(views[at].path.name, pictures[at].file) for at, text in result.faults.items()}
        return result.replace(
            answer=result.answer and result.answer | {"notices": list(self._predictor.notices), "lesions": ""},
            faults=faults | gone,
            error=next(iter(gone.values()), ""),
            absent=bool(gone),
        )

    def score_exam(self, exam: Case, images: Sequence[Case]) -> tuple[StoredResult, ScoredCase | None]:
        """Scores these images as one exam, and stores the result. There is no case if the model failed."""
        views, case = self.exam_views(images), None
        try:
            (case,) = self._predictor.score([views], fingerprint=True)
            result = self._in_users_names(result_of(self._predictor, views, case), images, views)
        except Exception as error:  # noqa: BLE001 (one exam must not end the triage of all the others)
            result = StoredResult(error=f"This exam could not be triaged ({type(error).__name__}).")
        owners = [image for image in images for _ in image.state.pictures]
        with self._database.transaction():
            self.store(self._predictor.answer_key, exam.number, joint_inputs(images), result)
            for at, fault in result.faults.items():
                if views[at].on_disk:
                    self._store_image(owners[at], StoredResult(error=fault))
        return result, case

    def store(self, key: str, number: int, inputs: str, result: StoredResult) -> None:
        answer = {} if result.error else result.answer or {}
        row = key, number, inputs, result.tier, answer.get("reason", ""), answer.get("probability")
        self._database.write("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", *row, result.model_dump_json())

    def _store_image(self, image: Case, result: StoredResult) -> None:
        self.store(self._predictor.answer_key, image.number, image.state.inputs, result)

    def stored(self, number: int, inputs: str) -> StoredResult | None:
        query = "SELECT result FROM results WHERE model = ? AND number = ? AND inputs = ?"
        text = self._database.value(query, self._predictor.answer_key, number, inputs)
        return StoredResult.model_validate_json(text) if text else None

    def earlier_results(self, number: int) -> list[StoredResult]:
        """The newest answer under each other key: another model's, or this one's in another precision or release."""
        answered = "number = ? AND model != ? AND probability IS NOT NULL"
        query = f"SELECT result, max(rowid) FROM results WHERE {answered} GROUP BY model"
        return list(
            map(StoredResult.model_validate_json, self._database.column(query, number, self._predictor.answer_key))
        )

    def is_unreadable(self, image: Case) -> bool:
        query = "SELECT 1 FROM results WHERE number = ? AND inputs = ? AND tier = 'failed'"
        return bool(self._database.value(query, image.number, image.state.inputs))

    def image_results(self, images: Sequence[Case]) -> list[StoredResult]:
        """Each image's answer by itself. Those that are not stored yet are worked out now."""
        found = [self.stored(image.number, image.state.inputs) for image in images]
        missing = [image for image, result in zip(images, found, strict=True) if result is None]
        scored = list(parallel_map(self._score_image, missing))
        try:
            if missing:
                with self._database.transaction():
                    for image, result in zip(missing, scored, strict=True):
                        self._store_image(image, result)
        except StorageError as error:
            self.trouble = str(error)
        fresh = iter(scored)
        return [result or next(fresh) for result in found]

    def _result(self, entry: Case, images: Sequence[Case]) -> StoredResult:
        if not entry.is_exam:
            return self.image_results(images)[0]
        return self.stored(entry.number, joint_inputs(images)) or self.score_exam(entry, images)[0]

    def _trial(self, entry: Case, result: StoredResult) -> Trial:
        answer = result.answer or {}
        usual = "given" if self._predictor.card.inputs.trained_on_boxes else "none"
        return Trial(
            unit="exam" if entry.is_exam else answer.get("unit", "image"),
            boxes=answer.get("boxes", usual),
            tier="review" if result.tier == "failed" else result.tier,
            fingerprints=result.fingerprints,
            chosen=self._cases.history(entry.number)[0].state.details.plan.startswith("chosen-"),
        )

    def _settle(self, number: int) -> None:
        """Gives an entry its row in `triaged`. If it changes meanwhile, that row is seen to be out of date."""
        with self._database.transaction():
            entry = self._cases[number]
            inputs = self._database.value("SELECT inputs FROM cases WHERE number = ?", number)
            answered, tested = self.as_answered(entry), list(map(self.as_tested, self._cases.images_of(entry)))
        result, trial = self._result(entry, answered), self._trial(entry, self._result(entry, tested))
        answer = {} if result.error else with_grounds_only(result.answer or {})
        brief = result.tier, answer.get("reason", ""), answer.get("probability"), bool(answer.get("provisional"))
        with self._database.transaction():
            row = self._predictor.answer_key, number, inputs, *brief, trial.model_dump_json()
            self._database.write("REPLACE INTO triaged VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)
            self._cases.update(number)

    def step(self, first: int = 0) -> int | None:
        """Triages a few waiting entries from number `first` on. Gives the last one's number, or None if none waits."""
        waiting = self._cases.where(_WAITING, self._predictor.answer_key, first, _AT_ONCE)
        if exams := [place for place, entry in enumerate(waiting) if entry.is_exam]:
            waiting = waiting[: max(exams[0], 1)]
        self.image_results([entry for entry in waiting if not entry.is_exam])
        for entry in waiting:
            self._settle(entry.number)
        return waiting[-1].number if waiting else None

    def wake(self) -> None:
        """For an entry that was added."""
        self._wanted.set()

    def hurry(self, number: int) -> None:
        """For an entry that waits, and that a reader is looking at."""
        self._urgent = number
        self.wake()

    def look_again(self) -> None:
        """For a change to an earlier entry."""
        self._from_the_start.set()
        self.wake()

    def images_arrived(self) -> None:
        with self._database.transaction():
            self._database.write("DELETE FROM results WHERE tier = 'absent'")
            self._database.write("DELETE FROM triaged WHERE tier = 'absent'")
        self.look_again()

    def _run(self, when_idle: Callable[[], None]) -> None:
        done_to = 0
        while self._wanted.wait() and not self._stopping.is_set():
            self._wanted.clear()
            if self._from_the_start.is_set():
                self._from_the_start.clear()
                done_to = 0
            urgent, self._urgent = self._urgent, None
            try:
                if urgent:
                    self.step(urgent)
                elif last := self.step(done_to + 1):
                    done_to = last
                else:
                    when_idle()
                    continue
                self.trouble = ""
            except StorageError as error:
                self.trouble = str(error)
                self._stopping.wait(_RETRY_SECONDS)
            except InputError:  # The list was cleared.
                pass
            self.wake()

    def start(self, when_idle: Callable[[], None]) -> None:
        self.images_arrived()
        self._thread = threading.Thread(target=self._run, args=[when_idle], name="demur-triage", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()
        if self._thread:
            self._thread.join()
