"""What other targets would give, what to do about a closed tier, and what recalibration gives on one site's cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import expit

from demur.data.patients import assign_parts
from demur.data.performance import Number, Rates, Record
from demur.data.policy import Evidence, Metric, Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Tier, TierName
from demur.errors import flag, option
from demur.report.findings.performance import Triaged, rates
from demur.report.text import METRIC_NAMES, TIER_NAMES, goal_in_words, percent, roughly
from demur.stats.arrays import Bools, Ints, Words
from demur.stats.binomial import best_target, trials_for_average, trials_needed
from demur.stats.calibration import even_odds, mapped_log_odds
from demur.stats.certify import choose_tier
from demur.stats.policy import (
    FORECAST_SIZES,
    Scored,
    SiteFit,
    assign,
    fit_policy,
    fit_site,
    forecast,
    smoothed_risk,
    tiers_of,
    too_small,
)

_MENU: dict[TierName, dict[Metric, tuple[float, ...]]] = {
    "rule_out": {"sensitivity": (0.99, 0.98, 0.95, 0.9), "npv": (0.98, 0.95, 0.9)},
    "rule_in": {"ppv": (0.98, 0.95, 0.9, 0.8), "specificity": (0.98, 0.95, 0.9)},
}
_COUNTED = {
    "sensitivity": "positive patients",
    "specificity": "negative patients",
    "npv": "negative patients in the tier",
    "ppv": "positive patients in the tier",
}

_FOLDS = 5
_LIKELY = 0.8


class Trial(NamedTuple):
    """Thresholds are set on `basis` and tried on `test`."""

    basis: Scored
    test: Scored
    site_map: SiteMap | None = None

    def policy(self, settings: PolicySettings) -> Policy:
        return fit_policy(self.basis, settings, "cross-validated", even_odds(self.site_map), site_map=self.site_map)

    def tiers(self, settings: PolicySettings) -> Words:
        return tiers_of(self.policy(settings), self.test)


class TargetRow(Record):
    """One target of one tier. `final_share` is of the cases that set the threshold; the rest is cross-validated."""

    tier: TierName
    metric: Metric
    target: float
    chosen: bool
    threshold: float | None
    final_share: float
    share: Number
    decided: Number
    observed: Number
    flags: str = Field(serialization_alias="set")


def _available(metric: str, positives: int, negatives: int) -> int:
    return positives if metric in ("sensitivity", "ppv") else negatives


def _behind(tier: Tier, policy: Policy) -> int:
    return tier.counted or _available(tier.metric, policy.positives, policy.negatives)


def _overrides(name: TierName, goal: RuleOut | RuleIn, current: PolicySettings) -> dict[str, object]:
    """The settings that turn `current` into a certified policy with this goal."""
    changed: dict[str, object] = {}
    if current.kind != "certified":
        changed["policy.kind"] = "certified"
    if goal.metric != current.goals[name].metric:
        changed[f"policy.{name}.metric"] = goal.metric
    return changed | {f"policy.{name}.target": float(f"{goal.target:g}")}


def set_flags(name: TierName, goal: RuleOut | RuleIn, current: PolicySettings) -> str:
    """Those settings as part of a command line, whoever called: they end commands that a report offers."""
    return " ".join(f"{flag('overrides')} {key}={value}" for key, value in _overrides(name, goal, current).items())


def capacity(positives: int, patients: int, settings: PolicySettings) -> list[str]:
    """What so many patients could certify at best, before any model exists."""
    lines = [f"{patients} patients: {positives} positive and {patients - positives} negative."]
    for name, goal in settings.goals.items():
        have = _available(goal.metric, positives, patients - positives)
        need = trials_needed(goal.target, goal.confidence, repeated=settings.looks == "many")
        opening = f"{TIER_NAMES[name]} at {goal_in_words(goal)}"
        if settings.kind == "expected" and goal.metric in ("sensitivity", "specificity"):
            need = trials_for_average(goal.target)
            ending = ": within reach" if have >= need else ", so it will stay closed"
            lines.append(f"{opening}, on average, needs at least {need} {_COUNTED[goal.metric]}{ending}.")
            continue
        line = f"{opening}, with {percent(goal.confidence)} confidence, needs at least {need} {_COUNTED[goal.metric]}"
        if have >= need:
            lines.append(f"{line}: within reach, if the model makes few enough errors.")
        elif best := best_target(have, goal.confidence, settings.looks == "many"):
            eased = option("overrides", _overrides(name, goal.model_copy(update={"target": best}), settings))
            lines.append(f"{line}, so it will stay closed. {have} could certify {percent(best)}: try {eased}")
        else:
            lines.append(f"{line}, so it will stay closed. {have} are too few for any target of 80% or more.")
    return lines


def pooled_rates(trials: Sequence[Trial], settings: PolicySettings, closed: Sequence[str] = ()) -> Rates:
    """Cases that a fold puts in a `closed` tier go to review."""
    cases = Scored.joined([trial.test for trial in trials])
    tier = np.concatenate([trial.tiers(settings) for trial in trials])
    return rates(cases.label, np.where(np.isin(tier, closed), "review", tier), unknown=cases.unknown)


def _customary_goals(settings: PolicySettings) -> Iterator[tuple[TierName, RuleOut | RuleIn]]:
    """With the goals that were asked for among them."""
    for name, own in settings.goals.items():
        for metric, targets in _MENU[name].items():
            asked = {own.target} if metric == own.metric else set()
            for target in sorted({*targets, *asked}, reverse=True):
                yield name, own.model_copy(update={"metric": metric, "target": target})


def target_table(final: Trial, trials: Sequence[Trial], settings: PolicySettings, as_deployed: bool) -> list[TargetRow]:
    """A row for each customary target of one tier, with the other tier's target left as it is.

    With `as_deployed`, a tier that is closed in the final policy takes no case in any fold.
    """
    rows = []
    for name, goal in _customary_goals(settings):
        changed = settings.model_copy(update={"kind": "certified", name: goal})
        policy = final.policy(changed)
        closed = [own for own, tier in policy.tiers.items() if as_deployed and not tier.is_open]
        seen = pooled_rates(trials, changed, closed)
        rows.append(
            TargetRow(
                tier=name,
                metric=goal.metric,
                target=goal.target,
                chosen=changed == settings,
                threshold=policy.tiers[name].threshold,
                final_share=float(np.mean(tiers_of(policy, final.basis) == name)),
                share=seen.share_in(name).value,
                decided=seen.decided.value,
                observed=seen.of_metric(goal.metric).value,
                flags=set_flags(name, goal, settings),
            )
        )
    return rows


def stored_reason(name: TierName, policy: Policy, ceiling: float) -> str:
    """Why a tier is closed, as far as the policy alone can tell."""
    tier, opening = policy.tiers[name], f"{TIER_NAMES[name]} is closed:"
    goal = goal_in_words(tier)
    if tier.closed_because == "no_certificate":
        return f"{opening} the model has no certificate for this kind of case."
    if tier.closed_because == "normal_tissue":
        return f"{TIER_NAMES[name]} is closed for single frames, as the model never saw one without a lesion."
    if tier.closed_because == "one_class":
        return f"{opening} the cases that pass the gates do not include both classes."
    if tier.closed_because == "too_few":
        need, have = trials_for_average(tier.target), _behind(tier, policy)
        if tier.confidence:
            need = trials_needed(tier.target, tier.confidence, repeated=policy.looks == "many")
        return (
            f"{opening} there are too few patients for {goal}. It needs at least "
            f"{need} {_COUNTED[tier.metric]}, and there are only {have} "
            f"{_COUNTED[tier.metric].split()[0]} patients to count."
        )
    if tier.closed_because == "risk" and name == "rule_out":
        return (
            f"{opening} no tier that keeps {goal} is shown to have a risk below both the prevalence and the "
            f"{percent(ceiling)} ceiling."
        )
    if tier.closed_because == "risk":
        return f"{opening} no tier that keeps {goal} is shown to have a risk above the prevalence."
    return f"{opening} even the most confident cases hold too many errors to show {goal}."


def why_closed(name: TierName, final: Trial, policy: Policy, settings: PolicySettings) -> str:
    tier, opening = policy.tiers[name], f"{TIER_NAMES[name]} is closed:"
    goal = goal_in_words(tier)
    if policy.unknown and final._replace(basis=final.basis.labelled).policy(settings).tiers[name].is_open:
        return (
            f"{opening} {policy.unknown} labels are missing or were not given blind, and each counts as the worst "
            f"outcome. The other cases alone would show {goal}, so get those labels, blind to the model's answers."
        )
    units, half = final.basis.units, even_odds(final.site_map)
    small = too_small(units.size_mm, policy.min_size_mm)
    of_class = final.basis.wrong_class(name == "rule_out", None if name == "rule_out" else policy.min_size_mm)
    if (
        settings.kind != "paper"
        and choose_tier(
            units.label,
            units.probability,
            settings.goals[name],
            settings.kind,
            half,
            units.unknown,
            small,
            of_class,
            settings.looks == "many",
        ).is_open
    ):
        return (
            f"{opening} the tier that shows {goal} takes cases that the other tier takes too, and no narrower one is "
            "shown to keep it. A stricter target for the other tier would leave it room."
        )
    reason = stored_reason(name, policy, settings.rule_out.ceiling)
    if name == "rule_in" and small.any():
        reason += f" It may not take the {small.sum()} patients whose lesion is under {policy.min_size_mm:g} mm."
    return reason


def _picked_afterwards(target: float, metric: Metric, flags: str) -> str:
    return (
        "A target that is picked after seeing the labels needs new cases to confirm it. These cases do support "
        f"{percent(target)} {METRIC_NAMES[metric]}: try {flags}"
    )


def _what_is_supported(
    name: TierName, final: Trial, policy: Policy, settings: PolicySettings, table: Sequence[TargetRow]
) -> str:
    tier = policy.tiers[name]
    if supported := [row for row in table if row.tier == name and row.threshold is not None]:
        best = max(supported, key=lambda row: (row.metric == tier.metric, row.target))
        return _picked_afterwards(best.target, best.metric, best.flags)
    text = "These cases support none of the customary targets for it."
    by_count = best_target(_behind(tier, policy), settings.goals[name].confidence, settings.looks == "many")
    if tier.closed_because != "too_few" or not by_count:
        return text
    goal = settings.goals[name].model_copy(update={"target": by_count})
    lowered = settings.model_copy(update={name: goal})
    if (tried := final.policy(lowered)).tiers[name].is_open:
        return _picked_afterwards(by_count, goal.metric, set_flags(name, goal, settings))
    obstacle = why_closed(name, final, tried, lowered).partition(": ")[2]
    return f"{text} There are enough patients for a target of {percent(by_count)}, but {obstacle}"


class Thresholds(Record):
    """A policy that was just set, and its alternatives."""

    policy: Policy
    targets: list[TargetRow]
    closed: dict[TierName, list[str]]
    """Sentences for each closed tier: why, and the strictest target that these cases do support."""


def thresholds(
    policy: Policy, final: Trial, trials: Sequence[Trial], settings: PolicySettings, as_deployed: bool = False
) -> Thresholds:
    table = target_table(final, trials, settings, as_deployed)
    closed = {
        name: [why_closed(name, final, policy, settings), _what_is_supported(name, final, policy, settings, table)]
        for name, tier in policy.tiers.items()
        if not tier.is_open
    }
    return Thresholds(policy=policy, targets=table, closed=closed)


@dataclass(frozen=True)
class SiteStudy:
    """The fit to all of a site's cases, and each fold's cases with the fit to the others."""

    cases: Triaged
    settings: PolicySettings
    fit: SiteFit
    fold: Ints
    folds: list[tuple[Bools, SiteFit]]

    @classmethod
    def of(
        cls, cases: Triaged, settings: PolicySettings, evidence: Evidence, seed: int, label_sources: Sequence[str] = ()
    ) -> "SiteStudy":
        scored, strata = cases.for_policy(), np.where(cases.unknown, 2, cases.label)
        fold = assign_parts(strata, cases.patient, [1 / _FOLDS] * _FOLDS, seed)
        fit = fit_site(scored, cases.log_odds, settings, evidence)
        fit = replace(fit, policy=fit.policy.model_copy(update={"label_sources": list(label_sources)}))
        tests = (fold == number for number in np.unique(fold))
        folds = [(test, fit_site(scored[~test], cases.log_odds[~test], settings, evidence)) for test in tests]
        return cls(cases, settings, fit, fold + 1, folds)

    @property
    def final(self) -> Trial:
        return Trial(self.cases.for_policy(), self.cases.for_policy(), self.fit.site_map)

    @property
    def trials(self) -> list[Trial]:
        scored = self.cases.for_policy()
        return [Trial(scored[~test], scored[test], fit.site_map) for test, fit in self.folds]

    def cross_fitted(self) -> Triaged:
        """Each case's probability and tier, from the other folds only.

        The ranking stays as it was. The deployed map keeps every rank, though five folds' maps would shuffle a few.
        """
        cases = self.cases
        probability, log_odds = cases.probability.copy(), cases.log_odds.copy()
        tier, reason = cases.tier.copy(), cases.reason.copy()
        for test, fit in self.folds:
            if fit.site_map:
                log_odds[test] = mapped_log_odds(fit.site_map, cases.log_odds[test])
                probability[test] = expit(log_odds[test])
            own = cases[test]
            tier[test], reason[test] = assign(
                fit.policy.within(self.fit.policy), own.probability, own.mutual_information, own.stopped_by, own.size_mm
            )
        return replace(cases, probability=probability, log_odds=log_odds, tier=tier, reason=reason)


class LabellingForecast(Record):
    """For each number of labelled `patients`: the share decided, and how often each tier opens."""

    patients: list[int]
    decided: list[float]
    opens: dict[TierName, list[float]]
    have: int
    more_patients: dict[TierName, int | None]


class SiteThresholds(Thresholds):
    site_map: SiteMap | None
    forecast: LabellingForecast | None


def _forecast(study: SiteStudy, seed: int) -> LabellingForecast:
    units = study.cases.labelled.units
    risk = smoothed_risk(units.label, np.nan_to_num(expit(mapped_log_odds(study.fit.site_map, units.log_odds))))
    decided, *chances = forecast(risk, units.stopped_by != "", study.settings, seed, units.size_mm).tolist()
    tiers, more = study.fit.policy.tiers, np.array(FORECAST_SIZES) - len(units)
    opens = dict(zip(tiers, chances, strict=True))
    enough = {name: more[(more > 0) & (np.array(own) >= _LIKELY)].tolist() for name, own in opens.items()}
    needed = {name: min(enough[name], default=None) for name, tier in tiers.items() if not tier.is_open}
    return LabellingForecast(
        patients=list(FORECAST_SIZES), decided=decided, opens=opens, have=len(units), more_patients=needed
    )


def _more_labels(outlook: LabellingForecast, tier: TierName) -> str:
    if count := outlook.more_patients[tier]:
        return f"By simulation, about {roughly(count)} more labelled patients would probably open it."
    return f"By simulation, even {outlook.patients[-1]:,} labelled patients would probably not open it."


def site_thresholds(study: SiteStudy, seed: int) -> SiteThresholds:
    """The table of targets, why a tier is closed, and how many more labelled patients would probably open it."""
    site_map = study.fit.site_map
    found = thresholds(study.fit.policy, study.final, study.trials, study.settings, as_deployed=True)
    outlook = None
    # The forecast is of cohorts in which every case has a label, so it would promise too much to one with gaps.
    if site_map and study.settings.kind == "certified" and not study.fit.policy.unknown:
        outlook = _forecast(study, seed)
        closed = {name: [why, _more_labels(outlook, name), advice] for name, (why, advice) in found.closed.items()}
        found = found.model_copy(update={"closed": closed})
    return SiteThresholds(**found.fields(), site_map=site_map, forecast=outlook)


def on_mapped_scale(found: SiteThresholds, fit: SiteFit) -> SiteThresholds:
    """With every threshold as it applies to the recalibrated probability."""
    rows = [
        row if row.threshold is None else row.model_copy(update={"threshold": fit.mapped(row.threshold)})
        for row in found.targets
    ]
    return found.model_copy(update={"policy": fit.mapped_policy, "targets": rows})
