"""Commands that a result tells its user to run next."""

import os
import shlex
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from demur.cohorts.rows import Reading
from demur.findings.next_step import Commands
from demur.schema.model import ModelCard
from demur.workflows.site_model import inherited_settings


def command_line(*words: object) -> str:
    """Quoted for a shell. What is no path or text, such as a DataFrame, is left for the user to name."""

    def as_text(word: object) -> str:
        if isinstance(word, os.PathLike):
            return f"./{word}" if str(word).startswith("-") else str(word)
        return word if isinstance(word, str) else "COHORT"

    return shlex.join(["demur", *map(as_text, words)])


def sibling(folder: Path, ending: str) -> Path:
    """A folder beside this one that does not exist yet."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    names = (folder.with_name(f"{folder.name}-{ending}{number if number > 1 else ''}") for number in count(1))
    return next(path for path in names if not path.exists())


def reading_flags(reading: Reading, positive: Sequence[str], **switches: bool) -> list[str]:
    """The options that read a cohort as it was just read."""
    flags = [f"--positive={name}" for name in positive]
    for name, value in reading.items():
        flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            flags += [f"{flag}={old}={new}" for old, new in value.items()]
        elif value not in (None, "utf-8"):
            flags.append(f"{flag}={value}")
    return flags + [f"--{name.replace('_', '-')}" for name, on in switches.items() if on]


def next_commands(
    model: Path, card: ModelCard, cohort: object, out: Path, flags: Sequence[str], plan: Path | None
) -> Commands:
    """For after `adapt` has written to `out`."""
    cohort, cropped = Path(cohort) if isinstance(cohort, str) else cohort, [own for own in flags if own == "--cropped"]
    recipe = card.provenance.recipe_outline.name
    return Commands(
        adapt=command_line(
            "adapt", model, cohort, *(("--plan", plan) if plan else ()), *flags, "--out", sibling(out, "next")
        ),
        plan=command_line("plan", out / "model", "POOL", *cropped, "--out", sibling(out, "plan")),
        train=command_line(
            "train",
            "FIRST_COHORT",
            "RANDOM_LOCAL_COHORT" if plan else cohort,
            "--recipe",
            recipe,
            *flags,
            "--out",
            sibling(out, "trained"),
        ),
        inherited=inherited_settings(card),
    )
