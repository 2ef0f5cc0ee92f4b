"""Know a sample that `plan` chose, so that it never passes for a random one."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from demur.errors import InputError

PLANNED_ID = re.compile(r"((?:chosen|random)-[0-9a-f]{8})-(\d+)")
_PLANNED = re.compile(r"(chosen|random)-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)
_CHOSEN = re.compile(r"chosen-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)


def planned_id(plan: str, place: int) -> str:
    """The mark is in the id, as that is the one column that every table of predictions keeps."""
    return f"{plan}-{place + 1:04}"


def _marks(ids: Iterable[str], extra: pd.DataFrame) -> list[str]:
    return [*ids, *(cell for name in extra if name.casefold().endswith("plan") for cell in extra[name])]


def plan_of(case: str, extra: Mapping[str, str]) -> str:
    """The name of the plan that drew a case, if one did."""
    marks = [case, *(cell for name, cell in extra.items() if name.casefold().endswith("plan"))]
    return next((mark[:15].casefold() for mark in marks if _PLANNED.fullmatch(mark)), "")


def drawn_by_a_plan(ids: Iterable[str], extra: pd.DataFrame) -> bool:
    """Also by one that drew a plain random sample."""
    return any(map(_PLANNED.fullmatch, _marks(ids, extra)))


def refuse_chosen(ids: Iterable[str], extra: pd.DataFrame) -> None:
    if first := next(filter(_CHOSEN.fullmatch, _marks(ids, extra)), None):
        raise InputError(
            f"Cases such as {first} were chosen by demur plan for their scores, so they are no fair sample, and "
            "every figure and bound from them would be biased. Use them with demur adapt --plan plan.json."
        )
