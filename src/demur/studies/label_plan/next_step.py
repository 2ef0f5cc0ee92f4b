"""The best thing that a site can do about a closed tier."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from demur.arguments import names, values_of
from demur.data.performance import Record
from demur.data.policy import PolicySettings, SiteMap, TierName
from demur.errors import flag
from demur.model.card import ModelCard
from demur.options import AdaptOptions, Reading
from demur.report.findings.targets import Trial, pooled_rates
from demur.report.text import TIER_NAMES, Verdict, goal_in_words, share, supported
from demur.stats.arrays import Bools, Floats
from demur.stats.label_plan import Planner
from demur.studies.label_plan.forecast import outlook_in_words, quick_forecast
from demur.studies.site_model import inherited_settings

_USUAL_POOL, _BUDGETS = 3000, (150, 400)
_LIKELY, _WORTHWHILE = 0.6, 0.05
_ON_AVERAGE = {
    "rule_out": {"metric": "sensitivity", "target": 0.95},
    "rule_in": {"metric": "specificity", "target": 0.9},
}


class NextStep(Record):
    """`decided` is the share of cases that it would probably lead the model to decide."""

    text: str
    command: str
    decided: float | None


@dataclass(frozen=True)
class Commands:
    """The user's own command lines, which lack only `--set`. `inherited` are the settings that `adapt` starts from."""

    adapt: str
    plan: str
    train: str
    inherited: PolicySettings


def flags_for(settings: PolicySettings, start: PolicySettings) -> str:
    """The options, each after a space, that turn `start` into `settings`."""

    def flat(own: PolicySettings) -> dict[str, object]:
        values = own.model_dump(exclude={"paper"})
        nested = {f"{name}.{key}": value for name in own.goals for key, value in values.pop(name).items()}
        return values | nested

    changed = (f"{key}={str(value).lower()}" for key, value in flat(settings).items() if flat(start)[key] != value)
    return "".join(f" --set policy.{setting}" for setting in changed)


def _on_average(settings: PolicySettings, closed: Sequence[TierName]) -> Iterator[PolicySettings]:
    """First with the targets as they are, and then with customary ones for the closed tiers."""
    same = settings.model_copy(update={"kind": "expected"})
    eased = {str(name): settings.goals[name].model_copy(update=_ON_AVERAGE[name]) for name in closed}
    yield from (own for own in (same, same.model_copy(update=eased)) if own != settings)


def from_the_same_labels(
    final: Trial, trials: Sequence[Trial], settings: PolicySettings, decided: float, commands: Commands
) -> NextStep | None:
    """Targets that are met on average, if those decide clearly more than the share `decided` now."""
    closed = [name for name, tier in final.policy(settings).tiers.items() if not tier.is_open]
    for changed in _on_average(settings, closed):
        tiers = final.policy(changed).tiers
        would = (
            pooled_rates(trials, changed, [name for name, tier in tiers.items() if not tier.is_open]).decided.value or 0
        )
        if would < decided + _WORTHWHILE or not any(tiers[name].is_open for name in closed):
            continue
        goals = [f"{goal_in_words(tier)} ({supported(tier)})" for tier in tiers.values() if tier.lower_bound]
        text = (
            f"with no new labels, aim for {' and '.join(goals)} on average. That is no certificate. Cross-fitted, it "
            f"decides {share(would, 0)} of these cases."
        )
        return NextStep(text=text, command=commands.adapt + flags_for(changed, commands.inherited), decided=would)
    return None


def from_chosen_labels(
    score: Floats,
    stopped: Bools,
    site_map: SiteMap | None,
    settings: PolicySettings,
    closed: Sequence[TierName],
    commands: Commands,
    patients: int = _USUAL_POOL,
) -> NextStep | None:
    """The least budget that would probably open a closed tier, for so many `patients` with scores like these."""
    if stopped.all():
        return None
    pool = np.random.default_rng(0).choice(score[~stopped], patients)
    planner, certified = Planner.of(pool, 0, site_map), settings.model_copy(update={"kind": "certified"})
    for labels in (budget for budget in _BUDGETS if budget < patients):
        row = quick_forecast(planner, labels, certified, float(np.mean(~stopped)))
        if likely := [name for name in closed if row.planned[name].opens >= _LIKELY]:
            text = (
                f"for a certificate, have demur choose {labels} new patients to label from about {patients:,} "
                f"unlabelled ones. By simulation, {'; '.join(outlook_in_words(name, row) for name in likely)}."
            )
            return NextStep(text=text, command=f"{commands.plan} --labels {labels}", decided=row.decided)
    return None


def best_first(steps: Sequence[NextStep | None], closed: Sequence[TierName], commands: Commands) -> list[NextStep]:
    """Those that there are, or else a new model."""
    tiers = " or ".join(TIER_NAMES[name].lower() for name in closed)
    text = (
        f"train a model that learns from this site too. With this one, neither the labels at hand nor "
        f"{_BUDGETS[-1]} chosen ones would probably open {tiers}. What a new model would decide can't be forecast."
    )
    return [step for step in steps if step] or [NextStep(text=text, command=commands.train, decided=None)]


def next_step_verdicts(steps: Sequence[NextStep]) -> list[Verdict]:
    """The best comes last, where a console leaves it in sight."""
    openings = ["Best next step", *["Another way"] * len(steps)]
    said = [
        Verdict("info", f"{opening}: {step.text} Run: {step.command}")
        for opening, step in zip(openings, steps, strict=False)
    ]
    return said[::-1]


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


def _flags(options: AdaptOptions) -> list[str]:
    """The options that read and score a cohort as it just was."""
    flags = [f"{flag('positive')}={name}" for name in names(options.positive)]
    for name, value in values_of(options, Reading).items():
        if isinstance(value, Mapping):
            flags += [f"{flag(name)}={old}={new}" for old, new in value.items()]
        elif value not in (None, "utf-8"):
            flags.append(f"{flag(name)}={value}")
    return flags + [flag(name) for name in ("cropped", "skip_bad") if getattr(options, name)]


def next_commands(model: Path, card: ModelCard, options: AdaptOptions, plan: Path | None) -> Commands:
    """For after `adapt` has written its results."""
    cohort, out = Path(options.cohort) if isinstance(options.cohort, str) else options.cohort, Path(options.out)
    flags, recipe = _flags(options), card.provenance.recipe_outline.name
    of_the_site = [flag(name) for name in ("find", "independent") if getattr(options, name)]
    cropped = [flag("cropped")] if options.cropped else []
    return Commands(
        adapt=command_line(
            "adapt",
            model,
            cohort,
            *(("--plan", plan) if plan else ()),
            *flags,
            *of_the_site,
            "--out",
            sibling(out, "next"),
        ),
        plan=command_line("plan", out / "model", "POOL", *cropped, *of_the_site, "--out", sibling(out, "plan")),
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
        inherited=inherited_settings(card.certificate),
    )
