"""Recalibrate and certify on one site's cases."""

from dataclasses import dataclass

import numpy as np

from demur.data.policy import Evidence, Policy, PolicySettings, SiteMap
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.policy import Scored, fit_policy
from demur.stats.site import apply_site_map, even_odds, fit_site_map


@dataclass(frozen=True)
class SiteFit:
    """`policy`'s thresholds are on the scale of the probability as it was given."""

    site_map: SiteMap | None
    policy: Policy

    def mapped(self, threshold: float) -> float:
        return float(apply_site_map(self.site_map, np.array([threshold]))[0])

    @property
    def mapped_policy(self) -> Policy:
        """The same tiers, for probabilities that have been through the map.

        They are the same only if the policy was fitted for this map, as `fit_site` does.
        """
        moved = {
            str(name): tier.model_copy(update={"threshold": self.mapped(tier.threshold)})
            for name, tier in self.policy.tiers.items()
            if tier.threshold is not None
        }
        return self.policy.model_copy(update=moved)


def fit_site(cases: Scored, log_odds: Floats, settings: PolicySettings, evidence: Evidence) -> SiteFit:
    """Candidates are fixed on the score as given, so the cases that fit the map can also certify them.

    The map comes from the cases that the policy will act on: junk that a gate stops must not bend it.
    """
    passed = ~cases.stopped
    site_map = fit_site_map(cases.label[passed], log_odds[passed])
    return SiteFit(site_map, fit_policy(cases, settings, evidence, even_odds(site_map), site_map=site_map))


def cross_fit_site(
    cases: Scored, log_odds: Floats, fold: Ints, settings: PolicySettings, evidence: Evidence
) -> list[tuple[Bools, SiteFit]]:
    """Each fold's cases, with the fit to all the other folds."""
    tests = (fold == number for number in np.unique(fold))
    return [(test, fit_site(cases[~test], log_odds[~test], settings, evidence)) for test in tests]
