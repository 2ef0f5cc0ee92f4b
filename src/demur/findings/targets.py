"""What other targets would give, and what to do about a closed tier."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from demur.findings.cases import Finding
from demur.findings.triage import rates
from demur.schema.policy import Policy, PolicySettings, RuleIn, RuleOut
from demur.stats.binomial import best_target, trials_needed
from demur.stats.policy import Scored, fit_policy, triage

METRIC_NAMES = {"sensitivity": "sensitivity", "specificity": "specificity", "npv": "NPV", "ppv": "PPV"}
TIER_NAMES = {"rule_out": "Rule-out", "rule_in": "Rule-in"}
_MENU = {
    "rule_out": {"sensitivity": (0.99, 0.98, 0.95, 0.9), "npv": (0.98, 0.95, 0.9)},
    "rule_in": {"ppv": (0.98, 0.95, 0.9, 0.8), "specificity": (0.98, 0.95, 0.9)},
}
_COUNTED = {
    "sensitivity": "positive patients",
    "specificity": "negative patients",
    "npv": "negative patients in the tier",
    "ppv": "positive patients in the tier",
}


class Trial(NamedTuple):
    """Thresholds are set on `basis` and tried on `test`."""

    basis: Scored
    test: Scored
    even_odds: float = 0.5


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def _available(metric: str, positives: int, units: int) -> int:
    return positives if metric in ("sensitivity", "ppv") else units - positives


def set_flags(name: str, goal: RuleOut | RuleIn, current: PolicySettings) -> str:
    """The `--set` options that turn `current` into a certified policy with this goal."""
    flags = ["policy.kind=certified"] * (current.kind != "certified")
    flags += [f"policy.{name}.metric={goal.metric}"] * (goal.metric != getattr(current, name).metric)
    return " ".join(f"--set {flag}" for flag in [*flags, f"policy.{name}.target={goal.target:g}"])


def capacity(positives: int, patients: int, settings: PolicySettings) -> list[str]:
    """What so many patients could certify at best, before any model exists."""
    lines = [f"{patients} patients: {positives} positive and {patients - positives} negative."]
    for name, title in TIER_NAMES.items():
        goal = getattr(settings, name)
        have, need = _available(goal.metric, positives, patients), trials_needed(goal.target, goal.confidence)
        line = (
            f"{title} at {percent(goal.target)} {METRIC_NAMES[goal.metric]}, with {percent(goal.confidence)} "
            f"confidence, needs at least {need} {_COUNTED[goal.metric]}"
        )
        if have >= need:
            lines.append(f"{line}: within reach, if the model makes few enough errors.")
        elif best := best_target(have, goal.confidence):
            flags = set_flags(name, goal.model_copy(update={"target": best}), settings)
            lines.append(f"{line}, so it will stay closed. {have} could certify {percent(best)}: try {flags}")
        else:
            lines.append(f"{line}, so it will stay closed. {have} are too few for any target of 80% or more.")
    return lines


def tried(trials: Sequence[Trial], settings: PolicySettings, seed: int) -> list[tuple[Scored, np.ndarray]]:
    """Each trial's test cases, with the tiers that thresholds from its basis give them."""
    policies = (fit_policy(trial.basis, settings, "cross-validated", seed, trial.even_odds) for trial in trials)
    return [(trial.test, triage(policy, trial.test)[0]) for trial, policy in zip(trials, policies, strict=True)]


def pooled_rates(trials: Sequence[Trial], settings: PolicySettings, seed: int) -> dict[str, Finding]:
    results = tried(trials, settings, seed)
    return rates(np.concatenate([test.label for test, _ in results]), np.concatenate([tier for _, tier in results]))


def target_table(final: Trial, trials: Sequence[Trial], settings: PolicySettings, seed: int) -> list[Finding]:
    """A row for each customary target of one tier, with the other tier's target left as it is."""
    rows = []
    for name, menu in _MENU.items():
        own = getattr(settings, name)
        for metric, targets in menu.items():
            for target in sorted({*targets, *[own.target] * (metric == own.metric)}, reverse=True):
                goal = own.model_copy(update={"metric": metric, "target": target})
                changed = settings.model_copy(update={"kind": "certified", name: goal})
                policy = fit_policy(final.basis, changed, "cross-validated", seed, final.even_odds)
                seen = pooled_rates(trials, changed, seed) if trials else {}
                rows.append(
                    {
                        "tier": name,
                        "metric": metric,
                        "target": target,
                        "chosen": changed == settings,
                        "threshold": policy.tiers[name].threshold,
                        "final_share": float(np.mean(triage(policy, final.basis)[0] == name)),
                        "share": seen.get(name, {}).get("value"),
                        "decided": seen.get("decided", {}).get("value"),
                        "observed": seen.get(metric, {}).get("value"),
                        "set": set_flags(name, goal, settings),
                    }
                )
    return rows


def _why_closed(name: str, policy: Policy, settings: PolicySettings) -> str:
    tier = policy.tiers[name]
    goal = f"{percent(tier.target)} {METRIC_NAMES[tier.metric]}"
    if tier.closed_because == "one_class":
        return "the cases that pass the gates do not include both classes"
    if tier.closed_because == "too_few" and tier.confidence:
        have = _available(tier.metric, policy.positives, policy.units)
        return (
            f"there are too few patients for {goal}. It needs at least {trials_needed(tier.target, tier.confidence)} "
            f"{_COUNTED[tier.metric]}, and only {have} {_COUNTED[tier.metric].split()[0]} patients pass the gates"
        )
    if tier.closed_because == "risk" and name == "rule_out":
        ceiling = percent(settings.rule_out.ceiling)
        return f"no tier that keeps {goal} is shown to have a risk below both the prevalence and the {ceiling} ceiling"
    if tier.closed_because == "risk":
        return f"no tier that keeps {goal} is shown to have a risk above the prevalence"
    return f"even the most confident cases hold too many errors to show {goal}"


def closed_tiers(policy: Policy, settings: PolicySettings, table: Sequence[Finding]) -> dict[str, list[str]]:
    """Sentences for each closed tier: why, and the strictest target that these cases do support."""
    advice = {}
    for name, tier in policy.tiers.items():
        if tier.is_open:
            continue
        supported = [row for row in table if row["tier"] == name and row["threshold"] is not None]
        if supported:
            best = max(supported, key=lambda row: (row["metric"] == tier.metric, row["target"]))
            text = f"These cases do support {percent(best['target'])} {METRIC_NAMES[best['metric']]}: try {best['set']}"
        else:
            text = "These cases support none of the customary targets for it."
            have = _available(tier.metric, policy.positives, policy.units)
            if tier.closed_because == "too_few" and (best_by_count := best_target(have, tier.confidence or 0.95)):
                goal = getattr(settings, name).model_copy(update={"target": best_by_count})
                text += f" Their number would allow {set_flags(name, goal, settings)}, but the model's errors do not."
        advice[name] = [f"{TIER_NAMES[name]} is closed: {_why_closed(name, policy, settings)}.", text]
    return advice
