"""The drift alarm: each block of new patients, by their first exams, against a reference."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from demur.apps.workbench.answers import StoredResult, tested_certificate
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS, Reference
from demur.model.card import Boxes
from demur.report.text import Verdict, percent, share
from demur.stats.drift import FALSE_ALARM_RATE, Batch, DriftTest, drift_tests, rate_at_look, summarise

BLOCK = 50
_FIRST_RESULTS = """
    SELECT results.rowid, tier NOT IN ('failed', 'absent') FROM (
        SELECT min(exam) AS exam FROM instances JOIN cases USING (number) WHERE exam NOTNULL GROUP BY patient
    ) LEFT JOIN results ON results.rowid = (
        SELECT rowid FROM results WHERE model = ? AND number = exam ORDER BY tier IN ('failed', 'absent'), rowid LIMIT 1
    ) ORDER BY exam
"""
"""Each patient's first exam, as it was first answered, so that no late image has a block tested twice."""
_WHAT_TO_DO = (
    "Ask whether the scanner, its settings or the referrals have changed, and look at some of these exams. Until "
    "labelled exams show that the model still holds, do not rely on its answers."
)
_NO_CERTIFICATE = "This model has no certificate in force for such exams or images, so drift is not watched."
_NEEDS_BOX = "This model needs a box and finds none itself, so every exam goes to review and drift is not watched."
_PROVISIONAL = (
    f"Provisional: this model has no certificate for exams, so the reference is the first {BLOCK} patients here, and "
    "the tiers are by the images' thresholds. It can't tell whether those patients are like the model's own."
)


def _moved(test: DriftTest) -> str:
    rose = test.batch > test.reference
    now, before = share(test.batch, 0), share(test.reference, 0)
    return {
        "unfamiliarity": f"Their images look {'less' if rose else 'more'} like those that the model learned from.",
        "probability": f"The model finds their exams {'more' if rose else 'less'} suspicious.",
        "images": f"Their exams have {'more' if rose else 'fewer'} images.",
        "rule_out": f"{now} of them were ruled out, against {before} before.",
        "rule_in": f"{now} of them were ruled in, against {before} before.",
        "stopped": f"The model could not judge {now} of them, against {before} before.",
    }[test.name]


def _latest(alarms: Sequence[DriftTest], results: Sequence[StoredResult]) -> Verdict:
    if not alarms:
        return Verdict(
            "holds", f"No alarm in the latest {BLOCK} patients. That does not show that the answers are right."
        )
    sentences = [f"Drift alarm: the latest {BLOCK} patients differ from the reference.", *map(_moved, alarms)]
    empty = sum(reason == "no_lesion_found" for own in results for reason in own.unused.values())
    if 2 * empty > sum(own.views for own in results):
        sentences.append("Most of their frames showed no lesion.")
    return Verdict("fails", " ".join([*sentences, _WHAT_TO_DO]))


class DriftWatch:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, predictor = workspace, workspace.predictor
        boxes: Boxes = "found" if predictor.finds else "none"
        self._certificate = tested_certificate(predictor, "exam", boxes)
        self._provisional = not predictor.certificate_for("exam", boxes).in_force
        self._alarms: dict[tuple[tuple[int, ...], ...], list[DriftTest]] = {}

    def _results(self, rows: Sequence[int]) -> list[StoredResult]:
        stored = (self._workspace.database.value("SELECT result FROM results WHERE rowid = ?", row) for row in rows)
        return list(map(StoredResult.model_validate_json, stored))

    def _batch(self, rows: Sequence[int]) -> Batch:
        answers = [own.answer for own in self._results(rows) if own.answer]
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
            images = [own.views for own in self._results(rows)]
            tests = drift_tests(self._reference(first), self._batch(rows), rate_at_look(look), images)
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
        verdicts = [Verdict("too_few", "There are too few patients to look for drift yet.")]
        if looks:
            verdicts = [_latest(looks[-1], self._results(tested[-1]))]
        if past := sum(map(bool, looks[:-1])):
            verdicts.append(Verdict("fails", f"Of {amount(len(looks) - 1, 'earlier block')}, {past} raised the alarm."))
        if self._provisional:
            verdicts.append(Verdict("info", _PROVISIONAL))
        return [*verdicts, Verdict("info", method)]
