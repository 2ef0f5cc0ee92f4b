"""The drift alarm: each block of new patients, by their first exams, against a reference."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from demur.apps.workbench.cases import StoredResult
from demur.apps.workbench.exams import tested_certificate
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS, Reference
from demur.model.card import Boxes
from demur.report.text import DRIFT_NAMES, Verdict, percent
from demur.stats.drift import FALSE_ALARM_RATE, Batch, DriftTest, drift_tests, rate_at_look, summarise

BLOCK = 50
_FIRST_IMAGES = """
    SELECT min(number) AS number, instances.study FROM instances JOIN cases USING (number)
    GROUP BY coalesce(nullif(patient, ''), number)
"""
_FIRST_RESULTS = f"""
    SELECT exam_results.rowid, whole FROM ({_FIRST_IMAGES}) AS firsts LEFT JOIN exam_results ON exam_results.rowid = (
        SELECT rowid FROM exam_results WHERE model = ? AND exam_results.number = firsts.number
        ORDER BY NOT whole, rowid LIMIT 1
    ) ORDER BY firsts.number
"""
"""Each patient's first exam, as it was first answered, so that no late image has a block tested twice."""
_WITHOUT_RESULT = f"""
    SELECT number, study FROM ({_FIRST_IMAGES}) AS firsts WHERE number > ?
    AND NOT EXISTS (SELECT 1 FROM exam_results WHERE model = ? AND exam_results.number = firsts.number)
    AND study NOT IN (SELECT study FROM instances WHERE stage IN ('to_score', 'to_send')) ORDER BY number LIMIT 1
"""
_NO_CERTIFICATE = "This model has no certificate in force for such exams or images, so drift is not watched."
_NEEDS_BOX = "This model needs a box and finds none itself, so every exam goes to review and drift is not watched."
_PROVISIONAL = (
    f"Provisional: this model has no certificate for exams, so the reference is the first {BLOCK} patients here, and "
    "the tiers are by the images' thresholds. It can't tell whether those patients are like the model's own."
)


def first_without_result(workspace: Workspace, after: int) -> tuple[int, str] | None:
    """The case and study of the next patient whose first exam only another model has answered."""
    rows = workspace.database.rows(_WITHOUT_RESULT, after, workspace.predictor.answer_key)
    return (rows[0][0], rows[0][1]) if rows else None


def _moved(test: DriftTest) -> str:
    if test.name == "probability":  # Its median may be that of an exam with no lesion, which is only a rank.
        return "the exams' scores"
    return f"{DRIFT_NAMES[test.name]} from {test.reference:.2f} to {test.batch:.2f}"


def _latest(alarms: Sequence[DriftTest]) -> Verdict:
    if moved := "; ".join(map(_moved, alarms)):
        return Verdict("fails", f"Drift alarm. The latest {BLOCK} patients differ from the reference: {moved}.")
    return Verdict("holds", f"No alarm in the latest {BLOCK} patients. That does not show that the answers are right.")


class DriftWatch:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, predictor = workspace, workspace.predictor
        boxes: Boxes = "found" if predictor.finds else "none"
        self._certificate = tested_certificate(predictor, boxes)
        self._provisional = not predictor.certificate_for("exam", boxes).in_force
        self._alarms: dict[tuple[tuple[int, ...], ...], list[DriftTest]] = {}

    def _batch(self, rows: Sequence[int]) -> Batch:
        stored = (
            self._workspace.database.value("SELECT result FROM exam_results WHERE rowid = ?", row) for row in rows
        )
        answers = [answer for text in stored if text and (answer := StoredResult.model_validate_json(text).answer)]
        unfamiliarity = np.array([own["unfamiliarity"] for own in answers], dtype=float)
        probability = np.array([own["probability"] for own in answers], dtype=float)
        tiers = np.array([own["tier"] for own in answers], dtype=object)
        return Batch(unfamiliarity, probability, tiers, np.array([own["reason"] in GATE_REASONS for own in answers]))

    def _reference(self, first: Sequence[int]) -> Reference:
        """An exam's score is its riskiest lesion's, so it can't be set against those of single images."""
        if not self._provisional:
            return self._certificate.reference
        own = summarise(self._batch(first), self._certificate.reference.prevalence)
        scored = {name: list(filter(np.isfinite, getattr(own, name))) for name in ("unfamiliarity", "probability")}
        return own.model_copy(update=scored)

    def _look(self, look: int, first: tuple[int, ...], rows: tuple[int, ...]) -> list[DriftTest]:
        if (first, rows) not in self._alarms:
            tests = drift_tests(self._reference(first), self._batch(rows), rate_at_look(look))
            self._alarms[first, rows] = [test for test in tests if test.alarm]
        return self._alarms[first, rows]

    def verdicts(self) -> list[Verdict]:
        if self._workspace.predictor.needs_box:
            return [Verdict("closed", _NEEDS_BOX)]
        if not self._certificate.in_force:
            return [Verdict("closed", _NO_CERTIFICATE)]
        firsts = self._workspace.database.rows(_FIRST_RESULTS, self._workspace.predictor.answer_key)
        rows = [row for row, whole in takewhile(lambda first: first[0], firsts) if whole]
        blocks = [tuple(rows[at * BLOCK : (at + 1) * BLOCK]) for at in range(len(rows) // BLOCK)]
        tested = blocks[1:] if self._provisional else blocks
        looks = [self._look(look, blocks[0], block) for look, block in enumerate(tested, 1)]
        method = (
            f"Each block of {BLOCK} new patients is tested once, by their first exams; the next has "
            f"{len(rows) % BLOCK}. If nothing has changed, the chance of any false alarm, ever, is at most "
            f"{percent(FALSE_ALARM_RATE)}."
        )
        verdicts = [
            _latest(looks[-1]) if looks else Verdict("too_few", "There are too few patients to look for drift yet.")
        ]
        if past := sum(map(bool, looks[:-1])):
            verdicts.append(Verdict("fails", f"Of {amount(len(looks) - 1, 'earlier block')}, {past} raised the alarm."))
        if self._provisional:
            verdicts.append(Verdict("info", _PROVISIONAL))
        return [*verdicts, Verdict("info", method)]
