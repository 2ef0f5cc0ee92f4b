"""Know a sample that `plan` chose, so that it never passes for a random one."""

import re
from collections.abc import Iterable

import pandas as pd

from demur.errors import InputError

PLANNED_ID = re.compile(r"((?:chosen|random)-[0-9a-f]{8})-(\d+)")
_CHOSEN = re.compile(r"chosen-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)


def planned_id(plan: str, place: int) -> str:
    """The mark is in the id, as that is the one column that every table of predictions keeps."""
    return f"{plan}-{place + 1:04}"


def refuse_chosen(ids: Iterable[str], extra: pd.DataFrame) -> None:
    marks = [*ids, *(cell for name in extra if name.casefold().endswith("plan") for cell in extra[name])]
    if first := next(filter(_CHOSEN.fullmatch, marks), None):
        raise InputError(
            f"Cases such as {first} were chosen by demur plan for their scores, so they are no fair sample, and "
            "every figure and bound from them would be biased. Use them with demur adapt --plan plan.json."
        )
