"""The worklist as a reader sees it. A blind reader gets no order, count or cell that depends on the model."""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from demur.apps.workbench.cases import Reader
from demur.apps.workbench.workspace import Workspace
from demur.errors import InputError

Show = Literal["all", "unlabelled", "labelled", "conflict", "failed", "removed", "review", "rule_in", "rule_out"]
Sort = Literal["tier", "probability", "id", "patient", "added", "newest"]

_LISTED = """
    cases LEFT JOIN results INDEXED BY results_in_brief
    ON model = ? AND results.number = cases.number AND results.inputs = cases.inputs
"""
_CONDITIONS = {
    "all": "1",
    "unlabelled": "label = ''",
    "labelled": "label != ''",
    "conflict": "conflict",
    "failed": "tier IN ('failed', 'absent')",
    "removed": "1",
    **{tier: f"tier = '{tier}'" for tier in ("review", "rule_in", "rule_out")},
}
_ORDERS = {
    "tier": "tier IS NULL, tier != 'review', tier = 'rule_out', tier = 'rule_in'",
    "probability": "probability DESC",
    "id": "length(id), id COLLATE NOCASE",
    "patient": "length(patient), patient COLLATE NOCASE, study",
    "added": "cases.number",
    "newest": "max(cases.number) OVER (PARTITION BY coalesce(nullif(patient, ''), cases.number)) DESC, study",
}
_BY_THE_MODEL = {"tier", "probability", "review", "rule_in", "rule_out"}


class ListCounts(BaseModel):
    cases: int
    triaged: int
    failed: int
    labelled: int
    conflicts: int
    review: int | None


class ListRow(BaseModel):
    number: int
    id: str
    patient: str
    study: str
    label: str
    conflict: bool
    removed: bool
    tier: str | None
    """Also `failed`, `absent` or `hidden`, and None while it waits."""
    reason: str | None
    probability: float | None


def counts(workspace: Workspace, reader: Reader) -> ListCounts:
    totals = (f"total({_CONDITIONS[name]})" for name in ("failed", "labelled", "conflict", "review"))
    sums = ", ".join(["count(*)", "count(tier)", *totals])
    (row,) = workspace.database.rows(f"SELECT {sums} FROM {_LISTED} WHERE NOT removed", workspace.predictor.answer_key)
    found = ListCounts(**dict(zip(ListCounts.model_fields, map(int, row), strict=True)))
    return found.model_copy(
        update={"triaged": found.triaged - found.failed, "review": None if reader.blind else found.review}
    )


def order(workspace: Workspace, reader: Reader, show: Show, sort: Sort, search: str) -> list[int]:
    """The page keeps this while the reader works, so that no label moves a row."""
    if reader.blind and _BY_THE_MODEL & {show, sort}:
        raise InputError("That would show what the model thinks. Turn blind labelling off first.")
    conditions, values = [_CONDITIONS[show], "removed" if show == "removed" else "NOT removed"], []
    for word in search.split():
        conditions.append(
            "(instr(lower(id || ' ' || patient || ' ' || study), lower(?)) "
            "OR cases.number IN (SELECT number FROM views WHERE instr(name, ?)))"
        )
        values += [word, word.casefold()]
    query = (
        f"SELECT cases.number FROM {_LISTED} WHERE {' AND '.join(conditions)} ORDER BY {_ORDERS[sort]}, cases.number"
    )
    return workspace.database.column(query, workspace.predictor.answer_key, *values)


def rows(workspace: Workspace, reader: Reader, numbers: Sequence[int]) -> list[ListRow]:
    columns = ", ".join(["cases.number", *list(ListRow.model_fields)[1:]])
    query = f"SELECT {columns} FROM {_LISTED} WHERE cases.number IN (SELECT value FROM json_each(?))"
    found = [
        ListRow.model_validate(dict(zip(ListRow.model_fields, row, strict=True)))
        for row in workspace.database.rows(query, workspace.predictor.answer_key, json.dumps(list(numbers)))
    ]
    hidden = {"tier": "hidden", "reason": None, "probability": None}
    return [
        row.model_copy(update=hidden) if reader.blind and row.tier not in ("failed", "absent") else row for row in found
    ]


def plans(workspace: Workspace) -> list[str]:
    return workspace.database.column("SELECT DISTINCT plan FROM cases WHERE plan != ''")
