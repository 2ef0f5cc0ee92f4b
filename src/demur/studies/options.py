"""Keyword arguments that several commands share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path

from demur.arguments import Names
from demur.data.policy import PolicySettings
from demur.data.recipe import Recipe
from demur.data.settings import Overrides, as_tables, merged, validated
from demur.errors import InputError
from demur.files import PathLike
from demur.model.cache import Cache
from demur.progress import Notices


def names(value: Names) -> list[str]:
    """One name or several."""
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | Integral) else list(map(str, value))


def recipe_files(recipe: PathLike, plan: Recipe) -> list[Path]:
    """What a recipe reads, which no output may replace."""
    return [Path(recipe), Path(plan.weights).expanduser()] if plan.weights else [Path(recipe)]


@contextmanager
def optional_cache(root: PathLike | None, notices: Notices) -> Iterator[Cache | None]:
    """For commands that only save time by it, and so go on if the default folder can't be written."""
    cache = Cache(root)
    with ExitStack() as stack:
        try:
            stack.enter_context(cache.in_use())
        except OSError as error:
            if root is not None:
                raise
            notices.add(f"No features are kept, as the cache can't be used: {error.strerror}.")
            yield None
        else:
            yield cache


def changed_policy(settings: PolicySettings, overrides: Overrides) -> PolicySettings:
    """For commands that train nothing, so that only the policy's keys can be set."""
    tables = as_tables(overrides)
    changed = validated(Recipe, merged({"policy": settings.model_dump()}, tables), "--set").policy
    if others := sorted(tables.keys() - {"policy"}):
        raise InputError(f"--set {others[0]}: nothing is trained here, so only keys under policy can be set.")
    return changed
