"""Recalibrate and certify from the labels that a plan asked for."""

from dataclasses import dataclass

import numpy as np

from demur.data.policy import Evidence, Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Strata, Tier
from demur.stats.arrays import Bools, Floats, PerCase, logit
from demur.stats.certify import choose_tiers
from demur.stats.chosen import LOW, Sample, certified_tiers, stratum_of
from demur.stats.site import apply_site_map, even_odds, fit_site_map
from demur.stats.site_fit import SiteFit

_ROUNDS_OFF = 1e-12
"""Nearer than this to 0 or 1, a site map may give different scores one value."""


@dataclass(frozen=True)
class Answers(PerCase):
    """Every case of a plan. One that is neither positive nor negative has no label."""

    score: Floats
    positive: Bools
    negative: Bools

    @property
    def known(self) -> Bools:
        return self.positive | self.negative

    def weights(self, strata: Strata | None) -> Floats:
        """How many of the pool's patients each labelled case stands for. The others get 0."""
        if strata is None:
            return self.known.astype(float)
        stratum = stratum_of(self.score, strata.cuts)
        labelled = np.bincount(stratum[self.known], minlength=3)
        return np.asarray(self.known * (np.array(strata.pool) / np.maximum(labelled, 1))[stratum])


def _chosen_tier(answers: Answers, strata: Strata, goal: RuleOut | RuleIn, site_map: SiteMap | None) -> Tier:
    """The widest certified tier that a threshold can cut off. `answers` are by rising score."""
    rule_out, score = isinstance(goal, RuleOut), answers.score
    stratum, rates, pool = stratum_of(score, strata.cuts), np.array(strata.chances), np.array(strata.pool)
    sample = Sample(stratum[None], answers.positive[None], answers.negative[None], rates, pool)
    if not rule_out:
        sample, score = sample.mirrored(), score[::-1]
    found, inside = certified_tiers(sample, goal), int(np.sum(sample.stratum == LOW))
    last, following = score[:inside], score[1 : inside + 1]
    if rule_out:
        thresholds = np.append(following[: inside - 1], strata.cuts[0])[:inside]
        cuts_cleanly = apply_site_map(site_map, last) < apply_site_map(site_map, thresholds)
    else:
        thresholds, mapped = last, apply_site_map(site_map, last)
        cuts_cleanly = (np.append(following, -1)[:inside] < last) & (np.minimum(mapped, 1 - mapped) > _ROUNDS_OFF)
    usable = np.flatnonzero(found.passes[0, :inside] & cuts_cleanly)
    favoured = usable[(last[usable] < even_odds(site_map)) == rule_out]
    if goal.metric in ("npv", "ppv"):
        usable = favoured if len(favoured) else usable[:1]
    return Tier(
        threshold=float(thresholds[usable[-1]]) if len(usable) else None,
        metric=goal.metric,
        target=goal.target,
        confidence=goal.confidence,
        closed_because=None if len(usable) else "too_few" if found.too_few[0] else "errors",
    )


def _counted(tier: Tier, answers: Answers, rule_out: bool) -> Tier:
    if tier.threshold is None:
        return tier
    inside = (answers.score < tier.threshold) == rule_out
    right = answers.negative if rule_out else answers.positive
    return tier.model_copy(update={"in_tier": int(inside.sum()), "errors": int(np.sum(inside & ~right))})


def fit_planned(answers: Answers, strata: Strata | None, settings: PolicySettings, evidence: Evidence) -> SiteFit:
    """`strata` is None for a plain random sample. Either way, a missing label counts against its tier."""
    answers = answers[np.argsort(answers.score, kind="stable")]
    known = answers.known
    site_map = fit_site_map(answers.positive[known], logit(answers.score[known]), answers.weights(strata)[known])
    if strata:
        out, into = (_chosen_tier(answers, strata, goal, site_map) for goal in settings.goals.values())
    else:
        goals = settings.rule_out, settings.rule_in
        out, into = choose_tiers(
            answers.positive, answers.score, *goals, "certified", even_odds(site_map), site_map, ~known
        )
    policy = Policy(
        kind="certified",
        evidence=evidence,
        unit="one seeded case per patient, chosen by score" if strata else "one seeded case per patient",
        units=len(answers),
        positives=int(answers.positive.sum()),
        max_mutual_information=None,
        rule_out=_counted(out, answers, rule_out=True),
        rule_in=_counted(into, answers, rule_out=False),
    )
    return SiteFit(site_map, policy)
