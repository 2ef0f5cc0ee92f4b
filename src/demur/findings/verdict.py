"""A conclusion in a sentence or two."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from demur.schema.findings import Standing


class Verdict(NamedTuple):
    """The text gives the status too, so that colour never must."""

    status: Standing | Literal["closed", "info"]
    text: str


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: verdict.status != "fails")
