"""The exams among a workspace's cases: the images of a DICOM study, scored together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from demur.apps.workbench.cases import Case, State, StoredResult
from demur.apps.workbench.workspace import Workspace
from demur.data.case import Part, View
from demur.files import content_key
from demur.io.exams import sides_apart
from demur.model.card import Boxes, Certificate
from demur.model.decide import Decider
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.model.table import answer_for


class Arrival(NamedTuple):
    """An image that the node received, in the state in which it is tested."""

    case: Case
    tested: State
    study_uid: str
    side: str


class Exam(NamedTuple):
    """A study's images, or those of one side of it, in order of arrival."""

    images: Sequence[Arrival]

    @property
    def number(self) -> int:
        return self.images[0].case.number

    @property
    def side(self) -> str:
        sides = {image.side for image in self.images}
        return sides.pop() if len(sides) == 1 else ""

    @property
    def inputs(self) -> str:
        return content_key([(image.case.number, image.tested.inputs) for image in self.images])


def as_tested(workspace: Workspace, case: Case) -> State:
    """With the boxes that it came with, or its first if the model needs one. A later box may have chased an answer."""
    needs_box = workspace.predictor.needs_box
    files = [picture.digest for picture in case.state.pictures]
    history = workspace.cases.history(case.number)
    states = [change.state for change in history if [own.digest for own in change.state.pictures] == files]
    usable = (state for state in states if all(not own.fault and (own.box or not needs_box) for own in state.pictures))
    return next(usable, case.state)


def _split(images: Iterable[Arrival], field: str) -> list[list[Arrival]]:
    groups = defaultdict(list)
    for image in images:
        groups[getattr(image, field)].append(image)
    return list(groups.values())


def exams_of(workspace: Workspace, study: str) -> list[Exam]:
    """In order of arrival. Studies with one patient, date and accession number are told apart by their UIDs."""
    rows = workspace.database.rows("SELECT number, study_uid, side FROM instances WHERE study = ? ORDER BY 1", study)
    images = [Arrival(case := workspace.cases[row[0]], as_tested(workspace, case), *row[1:]) for row in rows]
    exams = []
    for own in _split(images, "study_uid") if all(image.study_uid for image in images) else [images]:
        exams += _split(own, "side") if sides_apart(image.side for image in own) else [own]
    return sorted(map(Exam, exams), key=lambda exam: exam.number)


def tested_certificate(predictor: Predictor, boxes: Boxes) -> Certificate:
    """The exams' own. Failing that, provisional thresholds: the images', applied to the exam's score."""
    own, of_images = predictor.certificate_for("exam", boxes), predictor.certificate_for("image", boxes)
    return own if own.in_force else of_images.model_copy(update={"scope": own.scope})


def exam_views(workspace: Workspace, exam: Exam) -> list[View]:
    """One for each image, read from the disk when it is needed. An image that is gone is unreadable."""
    views = []
    for image in exam.images:
        picture, name = image.tested.pictures[0], image.case.state.details.id
        path, part = workspace.images.path(picture.digest), Part("exam", str(image.case.number), name, "")
        views.append(View(path or Path(name), picture.frame, picture.box, content=None if path else b"", part=part))
    return views


def score_exam(workspace: Workspace, exam: Exam) -> tuple[StoredResult, ScoredCase | None]:
    """Stores the result, whose tier may be provisional, and so is never sent. There is no case if the model failed."""
    predictor, views = workspace.predictor, exam_views(workspace, exam)
    case: ScoredCase | None
    try:
        (case,) = predictor.score([views], fingerprint=True)
        certificate = tested_certificate(predictor, case.boxes)
        tested = Decider.of(predictor.card, certificate).decide(predictor.measure([case], certificate))
        result = StoredResult(
            answer=answer_for(predictor, views, case, "") | {"tier": tested.tier[0], "reason": tested.reason[0]},
            absent=not all(view.on_disk for view in views),
            fingerprints=tuple(sorted(case.check.fingerprints)),
        )
    except Exception as error:  # noqa: BLE001 (one exam must not end the triage of all the others)
        case, result = None, StoredResult(error=f"This exam could not be triaged ({type(error).__name__}).")
    row = predictor.answer_key, exam.number, exam.inputs, not (result.absent or result.error), result.model_dump_json()
    workspace.database.write("REPLACE INTO exam_results VALUES (?, ?, ?, ?, ?)", *row)
    return result, case


def stored_result(workspace: Workspace, exam: Exam) -> StoredResult | None:
    """None too if images were missing then, and are all back."""
    query = "SELECT result FROM exam_results WHERE model = ? AND number = ? AND inputs = ?"
    if not (text := workspace.database.value(query, workspace.predictor.answer_key, exam.number, exam.inputs)):
        return None
    result = StoredResult.model_validate_json(text)
    return None if result.absent and all(view.on_disk for view in exam_views(workspace, exam)) else result
