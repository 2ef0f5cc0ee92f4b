"""What recalibration and newly certified thresholds give on one site's cases. For `adapt` and `assess`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from demur.data.patients import assign_parts
from demur.data.performance import Record
from demur.data.policy import Evidence, PolicySettings, SiteMap, TierName
from demur.report.findings.cases import Triaged
from demur.report.findings.targets import Thresholds, Trial, thresholds
from demur.stats.arrays import Bools, Ints
from demur.stats.policy import FORECAST_SIZES, SiteFit, assign, fit_site, forecast, smoothed_risk
from demur.stats.site import mapped_log_odds

_FOLDS = 5
_LIKELY = 0.8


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
            tier[test], reason[test] = assign(
                fit.policy, cases.probability[test], cases.mutual_information[test], cases.stopped_by[test]
            )
        for name in (name for name, own in self.fit.policy.tiers.items() if not own.is_open):
            # A tier that opened by luck in one fold is closed in the policy that will be used.
            reason[tier == name], tier[tier == name] = "tier_closed", "review"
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
    decided, *chances = forecast(risk, units.stopped_by != "", study.settings, seed).tolist()
    tiers, more = study.fit.policy.tiers, np.array(FORECAST_SIZES) - len(units)
    opens = dict(zip(tiers, chances, strict=True))
    enough = {name: more[(more > 0) & (np.array(own) >= _LIKELY)].tolist() for name, own in opens.items()}
    needed = {name: min(enough[name], default=None) for name, tier in tiers.items() if not tier.is_open}
    return LabellingForecast(
        patients=list(FORECAST_SIZES), decided=decided, opens=opens, have=len(units), more_patients=needed
    )


def _more_labels(outlook: LabellingForecast, tier: TierName) -> str:
    if count := outlook.more_patients[tier]:
        return (
            f"By simulation, about {round(count, 2 - len(str(count))):,} more labelled patients would probably open it."
        )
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
