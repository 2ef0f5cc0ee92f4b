"""Certify from labels that come in rounds, and for a ladder of targets, under one error level.

Each round and each rung owns a share of the level that was fixed beforehand. So all their certificates hold
together, and a site may keep whichever it likes best.
"""

from collections.abc import Sequence
from dataclasses import replace

from demur.data.policy import Evidence, PolicySettings, Round, RuleIn, RuleOut, Tier, TierName
from demur.stats.chosen import Answers, fit_planned
from demur.stats.policy import SiteFit

ROUND_SHARES = (0.5, 0.35, 0.1, 0.05)
_RUNG_SHARES = (0.85, 0.1, 0.05)
_CUSTOMARY = (0.99, 0.98, 0.95, 0.9, 0.85, 0.8)


def weaker_targets(goal: RuleOut | RuleIn) -> list[float]:
    """The next two customary ones below the goal's."""
    return [target for target in _CUSTOMARY if target < goal.target][: len(_RUNG_SHARES) - 1]


def is_on_the_ladder(settings: PolicySettings, planned: PolicySettings) -> bool:
    """Whether the plan set a share of the level aside for these targets."""
    if planned.looks == "one":
        return settings == planned
    return all(
        own.model_copy(update={"target": goal.target}) == goal and own.target in (goal.target, *weaker_targets(goal))
        for own, goal in zip(settings.goals.values(), planned.goals.values(), strict=True)
    )


def at_look(settings: PolicySettings, look: int, planned: PolicySettings | None = None) -> PolicySettings:
    """The settings for a single test in round `look`, from 0. A target that is off the ladder takes its first rung."""
    if settings.looks == "one":
        return settings
    goals = {}
    for name, goal in settings.goals.items():
        below = weaker_targets((planned or settings).goals[name])
        share = ROUND_SHARES[look] * _RUNG_SHARES[below.index(goal.target) + 1 if goal.target in below else 0]
        goals[str(name)] = goal.model_copy(update={"confidence": 1 - share * (1 - goal.confidence)})
    return settings.model_copy(update={"looks": "one", **goals})


def _widest(name: TierName, tiers: Sequence[Tier]) -> Tier:
    """Or the last, if all are closed."""
    side = 1 if name == "rule_out" else -1
    return max((own for own in tiers if own.is_open), key=lambda own: side * (own.threshold or 0), default=tiers[-1])


def _as_strong_or_stronger(settings: PolicySettings, planned: PolicySettings) -> list[PolicySettings]:
    """The rungs above a target have their own share of the level, and what they certify meets that target too."""
    rungs = [settings]
    for name, goal in settings.goals.items() if planned.looks == "many" else ():
        ladder = [planned.goals[name].target, *weaker_targets(planned.goals[name])]
        above = (goal.model_copy(update={"target": own}) for own in ladder if own > goal.target)
        rungs += [settings.model_copy(update={name: own}) for own in above]
    return rungs


def fit_rounds(
    answers: Answers, rounds: Sequence[Round], settings: PolicySettings, planned: PolicySettings, evidence: Evidence
) -> SiteFit:
    """Each tier from whichever round makes it widest. A round rests on its own cases and all before them."""
    fits = [
        fit_planned(answers[: own.labels], own.strata, at_look(rung, look, planned), evidence)
        for rung in reversed(_as_strong_or_stronger(settings, planned))
        for look, own in enumerate(rounds)
    ]
    last = fits[-1]
    tiers = {name: _widest(name, [own.policy.tiers[name] for own in fits]) for name in settings.goals}
    if (tiers["rule_out"].threshold or 0) > (tiers["rule_in"].threshold or 1):
        tiers = last.policy.tiers
    stated = {
        str(name): tiers[name].model_copy(update={"target": own.target, "confidence": own.confidence})
        for name, own in settings.goals.items()
    }
    return replace(last, policy=last.policy.model_copy(update=stated))
