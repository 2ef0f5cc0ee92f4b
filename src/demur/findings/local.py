"""What recalibration and newly certified thresholds give on one site's cases. For `adapt` and `assess`."""

from dataclasses import dataclass, replace

import numpy as np

from demur.cohorts.splits import assign_parts
from demur.findings.cases import Finding, Triaged
from demur.findings.targets import Trial, closed_tiers, target_table
from demur.schema.model import SiteMap
from demur.schema.policy import Evidence, Policy, PolicySettings
from demur.stats.arrays import Floats, Ints
from demur.stats.planning import forecast, smoothed_risk
from demur.stats.policy import fit_policy, triage
from demur.stats.site import apply_site_map, even_odds, fit_site_map

_FOLDS = 5


@dataclass(frozen=True)
class Local:
    """`policy`'s thresholds are on the scale of the score as given. `cross_fitted` has recalibrated
    probabilities and tiers, each from the other folds only."""

    site_map: SiteMap | None
    policy: Policy
    cross_fitted: Triaged
    fold: Ints
    final: Trial
    trials: list[Trial]


def _site_map(cases: Triaged) -> SiteMap | None:
    """From the cases that the policy will act on. Junk that the gate stops must not bend it."""
    passed = cases[~cases.for_policy().unfamiliar]
    return fit_site_map(passed.label, passed.probability)


def localise(cases: Triaged, settings: PolicySettings, evidence: Evidence, seed: int) -> Local:
    """Candidates are fixed on the score as given, so the cases that fit the map can also certify them."""
    site_map, scored = _site_map(cases), cases.for_policy()
    fold = assign_parts(cases.label.astype(int), cases.patient, [1 / _FOLDS] * _FOLDS, seed)
    probability: Floats = cases.probability.copy()
    tier, reason, trials = cases.tier.copy(), cases.reason.copy(), []
    for number in np.unique(fold):
        test = fold == number
        own_map = _site_map(cases[~test])
        trial = Trial(scored[~test], scored[test], even_odds(own_map))
        probability[test] = apply_site_map(own_map, cases.probability[test])
        tier[test], reason[test] = triage(
            fit_policy(trial.basis, settings, evidence, seed, trial.even_odds), trial.test
        )
        trials.append(trial)
    final = Trial(scored, scored, even_odds(site_map))
    policy = fit_policy(scored, settings, evidence, seed, final.even_odds)
    for name in (name for name, own in policy.tiers.items() if not own.is_open):
        # A tier that opened by luck in one fold is closed in the policy that will be used.
        reason[tier == name], tier[tier == name] = "tier_closed", "review"
    reason = np.where(np.isfinite(probability), reason, cases.reason)
    return Local(
        site_map, policy, replace(cases, probability=probability, tier=tier, reason=reason), fold + 1, final, trials
    )


def on_mapped_scale(policy: Policy, site_map: SiteMap | None) -> Policy:
    """The same tiers, for probabilities that have been through `site_map`."""
    moved = {
        name: tier.model_copy(update={"threshold": float(apply_site_map(site_map, np.array([tier.threshold]))[0])})
        for name, tier in policy.tiers.items()
        if tier.is_open
    }
    return policy.model_copy(update=moved)


def options(local: Local, settings: PolicySettings, seed: int) -> Finding:
    """The table of targets, why a tier is closed, and how many more labelled patients would probably open it."""
    table = target_table(local.final, local.trials, settings, seed)
    closed, units = closed_tiers(local.policy, settings, table), local.final.basis.units(seed)
    found: Finding = {"targets": table, "closed": closed, "forecast": None}
    if local.site_map is None or settings.kind != "certified":
        return found
    risk = smoothed_risk(units.label, np.nan_to_num(apply_site_map(local.site_map, units.probability)))
    outlook = forecast(risk, units.unfamiliar, settings, seed)
    more = {name: None if (size := outlook.needed(name, len(units))) is None else size - len(units) for name in closed}
    for name, count in more.items():
        number = f"about {round(count, 2 - len(str(count))):,} more" if count else f"even {outlook.patients[-1]:,}"
        closed[name].insert(
            1, f"By simulation, {number} labelled patients would probably {'' if count else 'not '}open it."
        )
    curve = {"patients": outlook.patients, "decided": outlook.decided, "opens": outlook.opens}
    return found | {"forecast": curve | {"have": len(units), "more_patients": more}}
