"""The node's counts and its drift alarm, for the page. Nothing here names a patient or an instance."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from pydantic import BaseModel

from demur.apps.workbench.cases import StoredResult
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS
from demur.model.table import Answer
from demur.progress import say
from demur.report.text import DRIFT_NAMES, Verdict, percent
from demur.stats.drift import FALSE_ALARM_RATE, Batch, DriftTest, drift_tests, rate_at_look

_IMAGES = """
    SELECT count(*), count(*) - count(tier), total(tier = 'failed'), total(times - 1)
    FROM instances JOIN cases USING (number) LEFT JOIN results INDEXED BY results_in_brief
    ON model = ? AND results.number = cases.number AND results.inputs = cases.inputs
"""
_UNDER_TWO_PATIENTS = """
    SELECT count(*) - count(DISTINCT substr(key, 1, instr(key, '-')))
    FROM instances JOIN cases USING (number) WHERE NOT removed
"""

BLOCK = 50
_FIRSTS = """
    SELECT results.rowid, tier FROM (
        SELECT min(number) AS number FROM instances JOIN cases USING (number)
        GROUP BY coalesce(nullif(patient, ''), number)
    ) AS firsts LEFT JOIN results ON results.rowid = (
        SELECT rowid FROM results WHERE model = ? AND results.number = firsts.number
        ORDER BY tier IN ('failed', 'absent'), rowid LIMIT 1
    ) ORDER BY firsts.number
"""
"""Each patient's first image, with its result from before any reader drew a box."""
_NOT_WATCHED = "This model needs a box and finds none itself, so every image goes to review and drift is not watched."


@dataclass
class Live:
    """What is known only since the node started."""

    rejected: int = 0
    too_large: int = 0
    troubles: dict[str, str] = field(default_factory=dict)

    def report(self, part: str, trouble: str) -> None:
        if trouble != self.troubles.get(part, ""):
            say(f"DICOM node: {trouble or f'{part} works again.'}")
        self.troubles[part] = trouble


class NodeState(BaseModel):
    summary: str
    sends: bool
    received: int
    waiting: int
    failed: int
    repeated: int
    sent: int
    unsent: int
    refused: int
    set_aside: dict[str, int]
    troubles: list[str]
    drift: list[Verdict]


def node_state(workspace: Workspace, live: Live, summary: str, sends: bool, drift: list[Verdict]) -> NodeState:
    rows = workspace.database.rows
    received, waiting, failed, repeated = map(int, rows(_IMAGES, workspace.predictor.answer_key)[0])
    outbox = dict(rows("SELECT state, count(*) FROM outbox GROUP BY state"))
    unsent, unfit = outbox.get("due", 0) + outbox.get("packed", 0), outbox.get("unfit", 0) // 2
    ((twice,),) = rows(_UNDER_TWO_PATIENTS)
    troubles = {
        f"The same instance UID came under more than one patient or study, for {amount(twice, 'image')}. Each is a "
        "case. If an id was corrected, remove the earlier one.": twice,
        f"Since the start, {amount(live.rejected, 'connection')} did not get in: "
        "an unknown caller, bad TLS, or too many.": live.rejected,
        f"Since the start, {amount(live.too_large, 'connection')} broke the size limit.": live.too_large,
        f"No result can be sent for {amount(unfit, 'image')}, as the header lacks a UID or is damaged.": unfit,
        f"The outbox holds {amount(unsent, 'object')} from an earlier run. This node sends nothing.": unsent
        and not sends,
    }
    return NodeState(
        summary=summary,
        sends=sends,
        received=received,
        waiting=waiting,
        failed=failed,
        repeated=repeated,
        sent=outbox.get("sent", 0),
        unsent=unsent,
        refused=outbox.get("refused", 0),
        set_aside=dict(rows("SELECT set_aside, count(*) FROM instances WHERE set_aside != '' GROUP BY set_aside")),
        troubles=[*filter(None, live.troubles.values()), *filter(troubles.get, troubles)],
        drift=drift,
    )


def _batch(answers: Sequence[Answer]) -> Batch:
    def numbers(name: str) -> np.ndarray:
        return np.array([answer[name] for answer in answers], dtype=float)

    tiers = np.array([answer["tier"] for answer in answers], dtype=object)
    return Batch(
        numbers("unfamiliarity"),
        numbers("probability"),
        tiers,
        np.array([own["reason"] in GATE_REASONS for own in answers]),
    )


def _moved(tests: Sequence[DriftTest]) -> str:
    return "; ".join(f"{DRIFT_NAMES[test.name]} from {test.reference:.2f} to {test.batch:.2f}" for test in tests)


class DriftWatch:
    """Tests each block of new patients, by their first images, against the model's reference."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, predictor = workspace, workspace.predictor
        self._reference = predictor.certificate_for("image", "found" if predictor.finds else "none").reference
        self._alarms: dict[tuple[int, ...], list[DriftTest]] = {}

    def _look(self, look: int, rows: tuple[int, ...]) -> list[DriftTest]:
        if rows not in self._alarms:
            stored = (self._workspace.database.value("SELECT result FROM results WHERE rowid = ?", row) for row in rows)
            answers = [answer for text in stored if (answer := StoredResult.model_validate_json(text).answer)]
            tests = drift_tests(self._reference, _batch(answers), rate_at_look(look))
            self._alarms[rows] = [test for test in tests if test.alarm]
        return self._alarms[rows]

    def verdicts(self) -> list[Verdict]:
        if self._workspace.predictor.needs_box:
            return [Verdict("closed", _NOT_WATCHED)]
        firsts = self._workspace.database.rows(_FIRSTS, self._workspace.predictor.answer_key)
        rows = [row for row, tier in takewhile(lambda first: first[0], firsts) if tier not in ("failed", "absent")]
        looks = [self._look(at + 1, tuple(rows[at * BLOCK : (at + 1) * BLOCK])) for at in range(len(rows) // BLOCK)]
        method = (
            f"Each block of {BLOCK} new patients is tested once, by their first images; the next has "
            f"{len(rows) % BLOCK}. If nothing has changed, the chance of any false alarm, ever, is at most "
            f"{percent(FALSE_ALARM_RATE)}."
        )
        if not looks:
            latest = Verdict("too_few", "There are too few patients to look for drift yet.")
        elif looks[-1]:
            latest = Verdict(
                "fails",
                f"Drift alarm. The latest {BLOCK} patients differ from the model's reference: {_moved(looks[-1])}.",
            )
        else:
            latest = Verdict(
                "holds", f"No alarm in the latest {BLOCK} patients. That does not show that the answers are right."
            )
        earlier = sum(map(bool, looks[:-1]))
        past = (
            [Verdict("fails", f"Of {amount(len(looks) - 1, 'earlier block')}, {earlier} raised the alarm.")]
            if earlier
            else []
        )
        return [latest, *past, Verdict("info", method)]
