"""The best thing that a site can do about a closed tier."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from demur.arguments import names, values_of
from demur.data.performance import Performance, Record
from demur.data.policy import Policy, PolicySettings, SiteMap, TierName
from demur.errors import flag
from demur.model.card import ModelCard
from demur.options import AdaptOptions, Reading
from demur.report.findings.targets import SiteStudy, pooled_rates
from demur.report.text import TIER_NAMES, Verdict, goal_in_words, share, supported
from demur.stats.arrays import Bools, Floats
from demur.stats.label_plan import Planner
from demur.studies.label_plan.forecast import outlook_in_words, quick_forecast
from demur.studies.scored import inherited_settings

_FEWEST_TO_FORECAST = 20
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
    """The user's own command lines, without overrides. `inherited` are the settings that `adapt` starts from."""

    adapt: str
    plan: str
    further_round: str
    train: str
    inherited: PolicySettings


def flags_for(settings: PolicySettings, start: PolicySettings) -> str:
    """The options, each after a space, that turn `start` into `settings`."""

    def flat(own: PolicySettings) -> dict[str, object]:
        values = own.model_dump(exclude={"paper"})
        nested = {f"{name}.{key}": value for name in own.goals for key, value in values.pop(name).items()}
        return values | nested

    changed = (f"{key}={str(value).lower()}" for key, value in flat(settings).items() if flat(start)[key] != value)
    return "".join(f" {flag('overrides')} policy.{setting}" for setting in changed)


def closed_tiers(policy: Policy) -> list[TierName]:
    return [name for name, tier in policy.tiers.items() if not tier.is_open]


def _on_average(settings: PolicySettings, closed: Sequence[TierName]) -> Iterator[PolicySettings]:
    """First with the targets as they are, and then with customary ones for the closed tiers."""
    same = settings.model_copy(update={"kind": "expected"})
    eased = {str(name): settings.goals[name].model_copy(update=_ON_AVERAGE[name]) for name in closed}
    yield from (own for own in (same, same.model_copy(update=eased)) if own != settings)


def _from_the_same_labels(study: SiteStudy, decided: float, commands: Commands) -> NextStep | None:
    """Targets that are met on average, if those decide clearly more than the share `decided` now."""
    closed = closed_tiers(study.final.policy(study.settings))
    for changed in _on_average(study.settings, closed):
        policy = study.final.policy(changed)
        would = pooled_rates(study.trials, changed, closed_tiers(policy)).decided.value or 0
        if would < decided + _WORTHWHILE or not any(policy.tiers[name].is_open for name in closed):
            continue
        goals = [f"{goal_in_words(tier)} ({supported(tier)})" for tier in policy.tiers.values() if tier.lower_bound]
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
    if stopped.all() or settings.rule_in.min_size_mm:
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
            return NextStep(text=text, command=f"{commands.plan} {flag('labels')} {labels}", decided=row.decided)
    return None


def best_first(steps: Sequence[NextStep | None], closed: Sequence[TierName], commands: Commands) -> list[NextStep]:
    """Those that there are, or else a new model."""
    tiers = " or ".join(TIER_NAMES[name].lower() for name in closed)
    text = (
        f"train a model that learns from this site too. With this one, neither the labels at hand nor "
        f"{_BUDGETS[-1]} chosen ones would probably open {tiers}. What a new model would decide can't be forecast."
    )
    return [step for step in steps if step] or [NextStep(text=text, command=commands.train, decided=None)]


def steps_after_a_fair_sample(study: SiteStudy, own: Performance, commands: Commands) -> list[NextStep]:
    closed = closed_tiers(study.fit.policy)
    if not closed:
        return []
    units, settings = study.cases.units, study.settings
    if (passing := int(np.sum(units.stopped_by == ""))) < _FEWEST_TO_FORECAST:
        text = f"plan from a larger pool of unlabelled patients. {passing} pass the gates here, too few for a forecast."
        return [NextStep(text=text, command=f"{commands.plan} {flag('labels')} 100", decided=None)]
    steps = [
        _from_the_same_labels(study, own.triage.by_case.decided.value or 0, commands),
        from_chosen_labels(units.probability, units.stopped_by != "", study.fit.site_map, settings, closed, commands),
    ]
    return best_first(steps, closed, commands)


def next_step_verdicts(steps: Sequence[NextStep]) -> list[Verdict]:
    """The best comes last, where a console leaves it in sight."""
    return [
        Verdict("info", f"{'Another way' if place else 'Best next step'}: {step.text} Run: {step.command}")
        for place, step in reversed(list(enumerate(steps)))
    ]


def command_line(out: Path, *words: object) -> str:
    """Quoted for a shell. What is no path or text, such as a DataFrame, is left for the user to name."""

    def as_text(word: object) -> str:
        if isinstance(word, os.PathLike):
            return f"./{word}" if str(word).startswith("-") else str(word)
        return word if isinstance(word, str) else "COHORT"

    return shlex.join(["demur", *map(as_text, [*words, flag("out"), out])])


def sibling(folder: Path, ending: str) -> Path:
    """A folder beside this one that does not exist yet."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    names = (folder.with_name(f"{folder.name}-{ending}{number if number > 1 else ''}") for number in count(1))
    return next(path for path in names if not path.exists())


def per_flags(per: str) -> list[str]:
    return [] if per == "image" else [flag("per"), per]


def _flags(options: AdaptOptions) -> list[str]:
    """The options that read and score a cohort as it just was."""
    flags = [f"{flag('positive')}={name}" for name in names(options.positive)]
    for name, value in values_of(options, Reading).items():
        if isinstance(value, Mapping):
            flags += [f"{flag(name)}={old}={new}" for old, new in value.items()]
        elif value is True:
            flags.append(flag(name))
        elif value is not False and value not in (None, "utf-8"):
            flags.append(f"{flag(name)}={value}")
    return flags + [flag(name) for name in ("cropped", "skip_bad") if getattr(options, name)]


def adapt_command(options: AdaptOptions, plan: Path, per: str) -> str:
    """The user's own command, for another `per`."""
    model, cohort = (Path(own) if isinstance(own, str) else own for own in (options.model, options.cohort))
    of_the_site = [flag(name) for name in ("find", "independent") if getattr(options, name)]
    flags = *_flags(options), *per_flags(per), *of_the_site
    return command_line(Path(options.out), "adapt", getattr(model, "path", model), cohort, flag("plan"), plan, *flags)


def next_commands(model: Path, card: ModelCard, options: AdaptOptions, plan: Path | None) -> Commands:
    """For after `adapt` has written its results."""
    cohort, out = Path(options.cohort) if isinstance(options.cohort, str) else options.cohort, Path(options.out)
    flags, recipe = _flags(options) + per_flags(options.per), card.provenance.recipe_outline.name
    of_the_site = [flag(name) for name in ("find", "independent") if getattr(options, name)]
    of_a_case = ([flag("cropped")] if options.cropped else []) + per_flags(options.per)
    with_plan, local = ([flag("plan"), plan], "RANDOM_LOCAL_COHORT") if plan else ([], cohort)
    renamed = [f"{flag('label_map')}={old}={new}" for old, new in (options.label_map or {}).items()]
    so_far = flag("after"), plan, flag("labelled"), cohort, *renamed
    positive = [] if options.positive else [f"{flag('positive')}={name}" for name in card.positive]
    return Commands(
        adapt=command_line(sibling(out, "next"), "adapt", model, cohort, *with_plan, *flags, *of_the_site),
        plan=command_line(sibling(out, "plan"), "plan", out / "model", "POOL", *of_a_case, *of_the_site),
        further_round=command_line(sibling(out, "round"), "plan", model, "POOL", *so_far, *of_a_case, *of_the_site),
        train=command_line(
            sibling(out, "trained"), "train", "FIRST_COHORT", local, flag("recipe"), recipe, *positive, *flags
        ),
        inherited=inherited_settings(card.certificate),
    )
