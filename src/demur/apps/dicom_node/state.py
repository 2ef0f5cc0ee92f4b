"""The node's state, for the page. Nothing here names a patient or an instance."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.progress import say
from demur.report.text import Verdict

_IMAGES = """
    SELECT count(*), count(*) - count(tier), total(tier = 'failed'), total(times - 1)
    FROM instances JOIN cases USING (number) LEFT JOIN results INDEXED BY results_in_brief
    ON model = ? AND results.number = cases.number AND results.inputs = cases.inputs
"""
_UNDER_TWO_PATIENTS = """
    SELECT count(*) - count(DISTINCT substr(key, 1, instr(key, '-')))
    FROM instances JOIN cases USING (number) WHERE NOT removed
"""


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
    received, waiting, failed, repeated = map(int, rows(_IMAGES, workspace.predictor.id)[0])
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
