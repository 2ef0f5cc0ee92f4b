"""Choose where to spend a budget of labels, by simulating sites like this one.

The model's probabilities steer the choice and make the forecast. No bound rests on them, so a wrong
model costs power and never validity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from demur.data.policy import PolicySettings, Round, SiteMap, Strata
from demur.stats.arrays import Floats, Ints, logit
from demur.stats.calibration import mapped_log_odds
from demur.stats.certify import choose_tiers
from demur.stats.chosen import Sample, certified_tiers, draw, draw_more, stratum_of
from demur.stats.rounds import at_look

_PILOT_SHARE, _LARGEST_PILOT, _SMALLEST_PILOT = 0.2, 1000, 40
_SIMULATED_SCORES = 4000
_CHOICES = (
    (0.03, 0.05, 0.07, 0.085, 0.1, 0.12, 0.15, 0.2, 0.25, 0.32, 0.4, 0.5, 0.6, 0.7, 0.8),
    (0.03, 0.06, 0.1, 0.15, 0.2, 0.27, 0.35, 0.42, 0.5, 0.57, 0.65, 0.75, 0.85),
    (0.05, 0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8),
    (0.06, 0.1, 0.16, 0.25),
)
_STARTS = ((3, 7, 6, 0), (4, 8, 8, 0), (4, 6, 11, 1), (9, 3, 7, 1), (11, 2, 8, 2), (0, 7, 0, 1))
_MOVES = [
    step * move
    for move in (*np.eye(4, dtype=int), np.array([1, 0, 1, 0]), np.array([1, 1, 0, 0]))
    for step in (-2, -1, 1, 2)
]
"""A wider low stratum only pays together with more labels in it, or with a wider high one."""
_WIDENINGS = (1, 1.2, 1.4, 1.7, 2.0, 2.5)
_SPLITS = ((0.8, 0.05, 0.15), (0.6, 0.1, 0.3), (0.6, 0.3, 0.1), (0.35, 0.15, 0.5), (0.35, 0.4, 0.25), (0.1, 0.2, 0.7))
_LEAST_LEFT = 0.25
"""A later round may widen the low stratum by these factors, if that leaves this part of its labels to split."""
_MISCALIBRATION = 0.3
"""The SD, over simulated sites, of a shift in the log odds."""
_SLOPES = (0.9, 1.1)
_TIER_WEIGHTS = (1.5, 1.0)
"""Rule-out weighs more, as it is the tier that spares a procedure."""
_CLEAR_GAIN, _LEAST_KEPT = 1.05, 0.9
_MOST_OF_POOL = 0.75
_USUAL_BUDGET, _FEWEST_SITES = 300, 25
"""Larger budgets vary less from site to site, and get fewer simulated sites."""


@dataclass(frozen=True)
class Design:
    """Scores under the first cut are low, and those from the second high. Only the rates' ratios matter."""

    cuts: tuple[float, float]
    rates: tuple[float, float, float]


class Outlook(NamedTuple):
    """For rule-out and rule-in: how often it opens, and the mean share of the pool that it takes, closed or not."""

    opens: tuple[float, float]
    share: tuple[float, float]

    @classmethod
    def of(cls, shares: Floats) -> "Outlook":
        return cls(tuple((shares > 0).mean(axis=1).tolist()), tuple(shares.mean(axis=1).tolist()))

    @property
    def worth(self) -> float:
        """Roots, so that a second tier counts for more than the same cases added to the first."""
        return float(np.sqrt(self.share) @ _TIER_WEIGHTS)

    def worth_beside(self, plain: "Outlook") -> float:
        """It falls steeply where clearly fewer cases are decided than by a `plain` random sample."""
        kept = sum(self.share) / (_LEAST_KEPT * sum(plain.share)) if sum(plain.share) else 1
        return self.worth * min(kept, 1) ** 4


class Simulation:
    """Sites like one whose pool has these scores. Every design meets the same luck, so they compare closely."""

    def __init__(
        self, planner: "Planner", score: Floats, labels: int, settings: PolicySettings, sites: int, seed: int = 0
    ) -> None:
        rng, sites = np.random.default_rng(seed), int(np.clip(sites * _USUAL_BUDGET // labels, _FEWEST_SITES, sites))
        self.pool, self.settings = len(planner.others), at_look(settings, planner.look)
        self.score = np.quantile(score, (np.arange(_SIMULATED_SCORES) + 0.5) / _SIMULATED_SCORES, method="inverted_cdf")
        self.log_odds = mapped_log_odds(planner.site_map, logit(self.score))
        shift = _MISCALIBRATION * ndtri((rng.permutation(sites) + 0.5) / sites)[:, None]
        self.log_odds_to_be_positive = (rng.logistic(size=(sites, labels)) - shift) / rng.uniform(*_SLOPES, (sites, 1))
        # `(sites, labels)`: where each labelled case falls among the scores, from 0 to 1, ascending.
        self.place = np.sort(rng.random((sites, labels)), axis=1)

    def _shares_of_pool(self, design: Design) -> Floats:
        return np.bincount(stratum_of(self.score, design.cuts), minlength=3) / len(self.score)

    def design(self, low: float, high: float, labels_low: float, labels_middle: float) -> Design | None:
        """From the outer strata's shares of the pool, and two strata's shares of the labels. None if it can't be."""
        first, second = np.quantile(self.score, [low, 1 - high], method="inverted_cdf").tolist()
        shares = self._shares_of_pool(Design((first, second), (1, 1, 1)))
        if low + high > 0.95 or shares.min() == 0:
            return None
        spent = np.array([labels_low, labels_middle, 1 - labels_low - labels_middle])
        rates = spent * self.place.shape[1] / (shares * self.pool)
        return Design((first, second), tuple(rates.tolist())) if rates.min() > 0 and rates.max() <= 1 else None

    def chosen(self, design: Design) -> Outlook:
        shares, rates = self._shares_of_pool(design), np.array(design.rates)
        edges, tilted = np.append(0, shares.cumsum()), np.append(0, (shares * rates).cumsum())
        rank = np.interp(self.place, tilted / tilted[-1], edges)
        at = np.minimum((rank * len(self.score)).astype(int), len(self.score) - 1)
        positive = self.log_odds[at] > self.log_odds_to_be_positive
        stratum, pool = stratum_of(self.score, design.cuts)[at], np.round(shares * self.pool).astype(int)
        sample, taken = Sample(stratum, positive, ~positive, rates, pool), []
        for side, goal, reach in (
            (sample, self.settings.rule_out, rank),
            (sample.mirrored(), self.settings.rule_in, 1 - rank[:, ::-1]),
        ):
            taken.append(np.where(certified_tiers(side, goal).passes, reach, 0).max(axis=1))
        return Outlook.of(np.array(taken))

    def random(self) -> Outlook:
        taken, goals = [], (self.settings.rule_out, self.settings.rule_in)
        even_odds = float(np.mean(self.log_odds < 0))
        kind: Literal["expected", "certified"] = "expected" if self.settings.kind == "expected" else "certified"
        for place, needed in zip(self.place, self.log_odds_to_be_positive, strict=True):
            at = (place * len(self.score)).astype(int)
            out, into = choose_tiers(self.log_odds[at] > needed, place, *goals, kind, even_odds)
            taken.append([out.threshold or 0, 1 - (into.threshold or 1)])
        return Outlook.of(np.array(taken).T)

    def best_design(self, plain: Outlook) -> tuple[Design, Outlook] | None:
        """By climbing, from the best of a few usual designs."""
        tried: dict[tuple[int, ...], tuple[Design, Outlook] | None] = {}

        def worth(picks: tuple[int, ...]) -> float:
            if picks not in tried:
                design = self.design(*(own[pick] for own, pick in zip(_CHOICES, picks, strict=True)))
                tried[picks] = (design, self.chosen(design)) if design else None
            found = tried[picks]
            return found[1].worth_beside(plain) if found else -1

        def climb(best: tuple[int, ...]) -> tuple[int, ...]:
            moved = (tuple(np.add(best, move).tolist()) for move in _MOVES)
            near = [
                picks for picks in moved if all(0 <= at < len(own) for at, own in zip(picks, _CHOICES, strict=True))
            ]
            better = max(near, key=worth)
            return climb(better) if worth(better) > worth(best) else best

        return tried[max(map(climb, sorted(_STARTS, key=worth)[-2:]), key=worth)]

    def wider_designs(self, strata: Strata, more: int) -> Iterator[tuple[Design, Design]]:
        """Ways to spend `more` labels after those of `strata`: each as it would end, and with how its chances rise."""
        before, (low, high) = np.array(strata.chances), strata.cuts
        low_share = float(np.mean(self.score < low))
        for widening, spent in product(_WIDENINGS, _SPLITS):
            cuts = max(float(np.quantile(self.score, min(widening * low_share, 1))), low) if widening > 1 else low, high
            cases = self._shares_of_pool(Design(cuts, (1, 1, 1))) * self.pool
            left = more - (cases[0] - low_share * self.pool) * (before[0] - before[1])
            if cuts[0] > high or cases.min() == 0 or left < _LEAST_LEFT * more or (widening > 1 and left > more):
                continue
            rises = np.array(spent) / cases
            steps = np.linspace(0, 1 / rises.min(), 4000)[:, None]
            added = (np.minimum(before + steps * rises, 1) - before) @ cases
            chances = np.minimum(before + np.interp(left, added, steps[:, 0]) * rises, 1)
            yield Design(cuts, tuple(chances.tolist())), Design(cuts, tuple(rises.tolist()))


class Choice(NamedTuple):
    """`design` is None where a plain random sample should do as well. `outlook` is that of whichever is chosen."""

    design: Design | None
    outlook: Outlook
    if_random: Outlook


@dataclass(frozen=True)
class Planner:
    """A part of the pool is set aside to choose the design, which must not depend on the cases that can be drawn."""

    score: Floats
    site_map: SiteMap | None
    pilot: Ints
    others: Ints
    seed: int
    look: int = 0
    """The round that is being planned, from 0."""

    @classmethod
    def of(cls, score: Floats, seed: int, site_map: SiteMap | None = None) -> "Planner":
        """`score` has one case for each patient that passes the gates. `site_map` makes a risk of it."""
        order = np.random.default_rng(seed).permutation(len(score))
        pilot = min(int(_PILOT_SHARE * len(score)), _LARGEST_PILOT)
        return cls(score, site_map, order[:pilot], order[pilot:], seed)

    def has_a_choice(self, labels: int) -> bool:
        return len(self.pilot) >= _SMALLEST_PILOT and labels <= _MOST_OF_POOL * len(self.others)

    def _drawable(self, first_labels: int) -> Ints:
        """The pilot is kept out only if the first round's design could rest on it."""
        return self.others if self.has_a_choice(first_labels) else np.arange(len(self.score))

    def choose(self, labels: int, settings: PolicySettings, sites: int = 400) -> Choice:
        if not self.has_a_choice(labels):
            return self.forecast(None, labels, settings, sites)
        simulation = Simulation(self, self.score[self.pilot], labels, settings, sites)
        plain = simulation.random()
        best = simulation.best_design(plain)
        if best and best[1].worth_beside(plain) > _CLEAR_GAIN * plain.worth:
            return Choice(*best, plain)
        return Choice(None, plain, plain)

    def forecast(self, design: Design | None, labels: int, settings: PolicySettings, sites: int = 300) -> Choice:
        """From the whole pool and fresh luck, as the figures that chose a design flatter it."""
        simulation = Simulation(self, self.score, labels, settings, sites, seed=1)
        plain = simulation.random()
        return Choice(design, simulation.chosen(design) if design else plain, plain)

    def draw(self, design: Design | None, labels: int) -> tuple[Ints, Strata | None]:
        """The cases to label, in random order."""
        among = self._drawable(labels)
        rng = np.random.default_rng([self.seed, 1])
        if design is None:
            return rng.permutation(among)[:labels], None
        stratum = stratum_of(self.score[among], design.cuts)
        drawn, chances = draw(stratum, np.array(design.rates), labels, rng)
        pool = np.bincount(stratum, minlength=3)
        return among[drawn], Strata(cuts=design.cuts, chances=chances.tolist(), pool=pool.tolist())

    def left_to_draw(self, rounds: Sequence[Round]) -> int:
        return len(self._drawable(rounds[0].labels)) - rounds[-1].labels

    def draw_more(
        self, rounds: Sequence[Round], drawn: Ints, more: int, settings: PolicySettings, sites: int = 300
    ) -> tuple[Ints, Round]:
        """The next round's new cases, after those `drawn`. No label steers it, so every earlier one still counts."""
        total, strata = rounds[-1].labels + more, rounds[-1].strata
        if strata is None:
            order = np.random.default_rng([self.seed, 1]).permutation(self._drawable(rounds[0].labels))
            return order[~np.isin(order, drawn)][:more], Round(labels=total, strata=None)
        simulation = Simulation(replace(self, look=len(rounds)), self.score[self.pilot], total, settings, sites)
        designs = sorted(simulation.wider_designs(strata, more), key=lambda own: -simulation.chosen(own[0]).worth)
        for design in (*(rises for _, rises in designs), Design(strata.cuts, strata.chances)):
            stratum, rng = stratum_of(self.score[self.others], design.cuts), np.random.default_rng([self.seed, 1])
            how = np.isin(self.others, drawn), np.array(strata.chances), np.array(design.rates)
            if found := draw_more(stratum, *how, more, rng):
                pool = np.bincount(stratum, minlength=3).tolist()
                widened = Strata(cuts=design.cuts, chances=found[1].tolist(), pool=pool)
                return self.others[found[0]], Round(labels=total, strata=widened)
        raise AssertionError("The cases that were drawn are not those of this pool's priorities.")
