"""The drift alarm: each block of new patients, by their first exams, against a reference."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from demur.apps.workbench.answers import StoredResult, tested_certificate
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS, Reference
from demur.model.card import Boxes
from demur.report.text import Verdict, share
from demur.stats.drift import BLOCKS_TO_FALSE_ALARM, Batch, DriftDetector, Shift, summarise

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


def _moved(test: Shift) -> str:
    rose = test.now > test.reference
    now, before = share(test.now, 0), share(test.reference, 0)
    return {
        "unfamiliarity": f"Their images look {'less' if rose else 'more'} like those that the model learned from.",
        "probability": f"The model finds their exams {'more' if rose else 'less'} suspicious.",
        "images": f"Their exams have {'more' if rose else 'fewer'} images.",
        "rule_out": f"{now} of them were ruled out, against {before} before.",
        "rule_in": f"{now} of them were ruled in, against {before} before.",
        "stopped": f"The model could not judge {now} of them, against {before} before.",
    }[test.name]


def _latest(alarms: Sequence[Shift], results: Sequence[StoredResult]) -> Verdict:
    if not alarms:
        return Verdict(
            "holds", f"No alarm in the latest {BLOCK} patients. That does not show that the answers are right."
        )
    sentences = ["Drift alarm: recent patients differ from the reference.", *map(_moved, alarms)]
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
        self._blocks: dict[tuple[int, ...], tuple[Batch, list[int]]] = {}

    def _results(self, rows: Sequence[int]) -> list[StoredResult]:
        stored = (self._workspace.database.value("SELECT result FROM results WHERE rowid = ?", row) for row in rows)
        return list(map(StoredResult.model_validate_json, stored))

    def _batch(self, rows: Sequence[int]) -> Batch:
        answered = [(own.answer, own.unused) for own in self._results(rows) if own.answer]
        answers = [answer for answer, _ in answered]
        unfamiliarity = np.array([own["unfamiliarity"] for own in answers], dtype=float)
        probability = np.array([own["probability"] for own in answers], dtype=float)
        # An exam with no lesion is stored without a probability, but a model's reference holds it, ranked lowest.
        has_empty_frames = np.array(["no_lesion_found" in unused.values() for _, unused in answered], dtype=bool)
        probability[np.isnan(probability) & has_empty_frames] = 0
        tiers = np.array([own["tier"] for own in answers], dtype=object)
        return Batch(unfamiliarity, probability, tiers, np.array([own["reason"] in GATE_REASONS for own in answers]))

    def _reference(self, first: Sequence[int]) -> Reference:
        """An exam's score is its riskiest lesion's, so it can't be set against those of single images."""
        if not self._provisional:
            return self._certificate.reference
        return summarise(self._batch(first), self._certificate.reference.prevalence)

    def _alarms(self, first: Sequence[int], blocks: Sequence[tuple[int, ...]]) -> list[list[Shift]]:
        for rows in set(blocks) - self._blocks.keys():
            self._blocks[rows] = self._batch(rows), [own.views for own in self._results(rows)]
        detector = DriftDetector(self._reference(first))
        return [detector.add(*self._blocks[rows]) for rows in blocks]

    def verdicts(self) -> list[Verdict]:
        if self._workspace.predictor.needs_box:
            return [Verdict("closed", _NEEDS_BOX)]
        if not self._certificate.in_force:
            return [Verdict("closed", _NO_CERTIFICATE)]
        firsts = self._workspace.database.rows(_FIRST_RESULTS, self._workspace.predictor.answer_key)
        rows = [row for row, whole in takewhile(lambda first: first[0], firsts) if whole]
        blocks = [tuple(rows[at * BLOCK : (at + 1) * BLOCK]) for at in range(len(rows) // BLOCK)]
        tested = blocks[1:] if self._provisional else blocks
        looks = self._alarms(blocks[0], tested) if tested else []
        method = (
            f"Each block of {BLOCK} new patients adds to the evidence, by their first exams; the next has "
            f"{len(rows) % BLOCK}. If nothing has changed, a false alarm comes on average after "
            f"{BLOCK * BLOCKS_TO_FALSE_ALARM:,} patients or more."
        )
        verdicts = [Verdict("too_few", "There are too few patients to look for drift yet.")]
        if looks:
            verdicts = [_latest(looks[-1], self._results(tested[-1]))]
        if past := sum(map(bool, looks[:-1])):
            verdicts.append(Verdict("fails", f"Of {amount(len(looks) - 1, 'earlier block')}, {past} raised the alarm."))
        if self._provisional:
            verdicts.append(Verdict("info", _PROVISIONAL))
        return [*verdicts, Verdict("info", method)]
