"""Every way in which a site can spend so many labels, and which of them is best."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from demur.data.performance import Record
from demur.data.policy import PolicySettings
from demur.errors import flag
from demur.report.page import Table
from demur.report.text import Verdict, goal_in_words, share
from demur.stats.arrays import logit
from demur.stats.calibration import mapped_log_odds
from demur.stats.known_positives import fit_known_positives
from demur.stats.label_plan import Planner, Simulation

_SITES = 100
_CLEARLY_MORE = 0.05
_PREVALENCE_MARGIN = 1.5


class Way(Record):
    """`decided` is the forecast share of the pool. `how` is empty for the plan itself."""

    name: str
    certified: bool
    decided: float
    how: str


def _from_known_positives(planner: Planner, count: int, settings: PolicySettings) -> float:
    rng, score = np.random.default_rng(0), planner.score
    risk = expit(mapped_log_odds(planner.site_map, logit(score)))
    most = min(_PREVALENCE_MARGIN * float(risk.mean()), 1)
    lists = rng.choice(score, (_SITES, count), p=risk / risk.sum())
    tiers = (fit_known_positives(own, score, settings, most, "exact").rule_out for own in lists)
    return float(np.mean([np.mean(score < (tier.threshold or 0)) for tier in tiers]))


def other_ways(planner: Planner, labels: int, settings: PolicySettings, passing: float) -> list[Way]:
    """For the same targets. `passing` is the share of the pool that passes the gates."""
    on_average = settings.model_copy(update={"kind": "expected"})
    expected = sum(Simulation(planner, planner.score, labels, on_average, _SITES).random().share)
    ways = [
        Way(
            name=f"{labels} random labels, with the targets met only on average",
            certified=False,
            decided=passing * expected,
            how=f"demur adapt with {flag('overrides')} policy.kind=expected",
        )
    ]
    if settings.rule_out.metric == "sensitivity":
        listed = Way(
            name=f"a list of {labels} known positives, for {goal_in_words(settings.rule_out)} with no new label",
            certified=True,
            decided=passing * _from_known_positives(planner, labels, settings),
            how=f"demur adapt with {flag('known_positives')}",
        )
        ways.append(listed)
    return ways


def best_way(ways: Sequence[Way]) -> Verdict:
    """The plan comes first among `ways`. A way with no certificate must decide clearly more to be named."""
    own, certified = ways[0], max((way for way in ways if way.certified), key=lambda way: way.decided)
    best = certified if certified.decided > own.decided + _CLEARLY_MORE else own
    most = max(ways, key=lambda way: way.decided)
    if most.decided < 0.01:
        return Verdict("closed", "No way to spend this many labels is likely to decide anything at these targets.")
    text = f"The best way to a certificate is {best.name}: it would decide about {share(best.decided, 0)} of cases."
    if best.decided < 0.01:
        text = "No way to spend this many labels is likely to give a certificate at these targets."
    elif best.how:
        text += f" If you have one, use {best.how}. This plan would decide {share(own.decided, 0)}."
    if most.decided > best.decided + _CLEARLY_MORE:
        text += f" With no certificate, {most.name} would decide {share(most.decided, 0)}: use {most.how}."
    return Verdict("info", text)


def ways_table(ways: Sequence[Way]) -> Table:
    rows = [
        [own.name[0].upper() + own.name[1:], "yes" if own.certified else "no", own.how, share(own.decided, 0)]
        for own in ways
    ]
    return Table("The ways open to this site.", ["Way", "A certificate", "How", "Decided"], rows, 3, [0])
