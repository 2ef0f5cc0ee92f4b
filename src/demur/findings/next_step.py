"""The best thing that a site can do about a closed tier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from demur.findings.plan import outlook_in_words, quick_forecast
from demur.findings.targets import Trial, pooled_rates
from demur.findings.text import METRIC_NAMES, TIER_NAMES, percent, share, supported
from demur.findings.verdict import Verdict
from demur.schema.findings import Record
from demur.schema.model import SiteMap
from demur.schema.policy import PolicySettings, TierName
from demur.stats.arrays import Bools, Floats
from demur.stats.label_plan import Planner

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
        goals = [
            f"{percent(tier.target)} {METRIC_NAMES[tier.metric]} ({supported(tier)})"
            for tier in tiers.values()
            if tier.lower_bound
        ]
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
