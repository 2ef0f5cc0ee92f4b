"""Keyword arguments that several commands share."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from demur.cohorts.rows import ReadOptions
from demur.errors import InputError
from demur.schema.policy import PolicySettings
from demur.schema.recipe import Recipe
from demur.schema.settings import Overrides, as_tables, merged, validated

Names = str | Sequence[str] | None


class Reading(TypedDict, total=False):
    """How to read a cohort: `--split`, `--column`, `--encoding`, `--label-map` and `--mpp`."""

    split: str | None
    columns: Mapping[str, str] | None
    encoding: str
    label_map: Mapping[str, str] | None
    mpp: float | None


def read_options(reading: Reading) -> ReadOptions:
    given = {name: value for name, value in reading.items() if value is not None}
    return ReadOptions(**given)  # type: ignore[arg-type]


def names(value: Names) -> list[str]:
    """One name or several."""
    return [] if value is None else [str(value)] if isinstance(value, str | int) else list(map(str, value))


def changed_policy(settings: PolicySettings, overrides: Overrides) -> PolicySettings:
    """For commands that train nothing, so that only the policy's keys can be set."""
    tables = as_tables(overrides)
    changed = validated(Recipe, merged({"policy": settings.model_dump()}, tables), "--set").policy
    if others := sorted(tables.keys() - {"policy"}):
        raise InputError(f"--set {others[0]}: nothing is trained here, so only keys under policy can be set.")
    return changed
