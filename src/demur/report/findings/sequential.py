"""Verdicts on a frozen model's targets that stay valid however often they are looked at."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from demur.data.labels import amount
from demur.data.performance import Record, Standing
from demur.data.policy import Metric, Policy, Tier, TierName
from demur.report.findings.performance import USUAL_CONFIDENCE, FrozenTest
from demur.report.text import TIER_NAMES, Terms, Verdict, goal_in_words, roughly, share
from demur.stats.arrays import Bools, Floats, Ints, PerCase, Words
from demur.stats.binomial import log_evidence, log_evidence_against, wait_for_verdict

_PATH_POINTS = 400
_LOG_LIMIT = 200


@dataclass(frozen=True)
class Arrivals(PerCase):
    """Each patient's first case, in order of arrival. One that is neither positive nor negative awaits its label."""

    positive: Bools
    negative: Bools
    tier: Words


class Trials(NamedTuple):
    """Patients who bear on a metric, and those without a label who may yet."""

    right: Bools
    wrong: Bools
    may_be_right: Bools
    may_be_wrong: Bools

    @classmethod
    def of(cls, cases: Arrivals, metric: Metric) -> "Trials":
        rule_out, awaited = metric in ("sensitivity", "npv"), ~(cases.positive | cases.negative)
        inside = cases.tier == ("rule_out" if rule_out else "rule_in")
        belongs, strays = (cases.negative, cases.positive) if rule_out else (cases.positive, cases.negative)
        if metric in ("npv", "ppv"):
            return cls(inside & belongs, inside & strays, inside & awaited, inside & awaited)
        return cls(~inside & strays, inside & strays, ~inside & awaited, inside & awaited)

    def evidence(self, target: float, after: Ints) -> tuple[Floats, Floats]:
        """Log e-values for and against, `after` these patients. Each takes awaited labels to turn out worst for it."""
        right, wrong, may_be_right, may_be_wrong = (np.cumsum(own)[after] for own in self)
        return log_evidence(right, wrong + may_be_wrong, target), log_evidence_against(
            right + may_be_right, wrong, target
        )


class EvidencePath(Record):
    patients: list[int]
    supporting: list[float]
    opposing: list[float]


class SequentialTarget(Record):
    """A verdict takes an e-value of `needed`. The forecast is from the labelled patients alone."""

    verdict: Standing | Literal["closed"]
    metric: Metric
    target: float
    right: int
    wrong: int
    awaited_in_tier: int
    above_ceiling: bool
    supporting: float
    opposing: float
    needed: float
    waits_on_labels: bool
    """Whether the labelled patients alone would give a verdict."""
    more_patients: int | None
    chance_to_hold: float | None
    path: EvidencePath


class Sequential(Record):
    patients: int
    awaited: int
    decided: float
    """The share of all the patients, with a label or not, that the model decides."""
    targets: dict[TierName, SequentialTarget]


def _e_values(logs: Floats) -> Floats:
    return np.exp(np.clip(logs, -_LOG_LIMIT, _LOG_LIMIT))


def _target(cases: Arrivals, name: TierName, tier: Tier, ceiling: float) -> SequentialTarget:
    """Only the latest e-values count, so the verdict does not depend on the order of the patients."""
    trials, level = Trials.of(cases, tier.metric), 1 - (tier.confidence or USUAL_CONFIDENCE)
    shown = np.unique(np.linspace(0, len(cases) - 1, _PATH_POINTS).round().astype(int))
    supporting, opposing = map(_e_values, trials.evidence(tier.target, shown))
    too_risky = _e_values(Trials.of(cases, "npv").evidence(1 - ceiling, shown[-1:])[1])[-1]
    above_ceiling = tier.metric == "sensitivity" and too_risky >= 1 / level
    verdict: Standing | Literal["closed"] = "too_few"
    if not tier.is_open:
        verdict = "closed"
    elif above_ceiling or opposing[-1] >= 1 / level:
        verdict = "fails"
    elif supporting[-1] >= 1 / level and (cases.tier == name).any():
        verdict = "holds"
    right, wrong = int(trials.right.sum()), int(trials.wrong.sum())
    labelled_alone = max(log_evidence(right, wrong, tier.target), log_evidence_against(right, wrong, tier.target))
    more_patients = chance_to_hold = None
    if verdict == "too_few" and right + wrong:
        wait = wait_for_verdict(right, wrong, tier.target, level)
        patients_per_trial = np.sum(cases.positive | cases.negative) / (right + wrong)
        more_patients, chance_to_hold = wait.trials and round(wait.trials * patients_per_trial), wait.chance_to_hold
    return SequentialTarget(
        verdict=verdict,
        metric=tier.metric,
        target=tier.target,
        right=right,
        wrong=wrong,
        awaited_in_tier=int(trials.may_be_wrong.sum()),
        above_ceiling=above_ceiling,
        supporting=supporting[-1],
        opposing=opposing[-1],
        needed=1 / level,
        waits_on_labels=verdict == "too_few"
        and bool(trials.may_be_right.any() or trials.may_be_wrong.any())
        and labelled_alone >= -np.log(level),
        more_patients=more_patients,
        chance_to_hold=chance_to_hold,
        path=EvidencePath(patients=(shown + 1).tolist(), supporting=supporting.tolist(), opposing=opposing.tolist()),
    )


def sequential_test(cases: Arrivals, policy: Policy, ceiling: float) -> Sequential:
    return Sequential(
        patients=len(cases),
        awaited=int(np.sum(~(cases.positive | cases.negative))),
        decided=float(np.mean(cases.tier != "review")),
        targets={name: _target(cases, name, tier, ceiling) for name, tier in policy.tiers.items()},
    )


def with_sequential_verdicts(test: FrozenTest, found: Sequential) -> FrozenTest:
    """So that no verdict for a single look is left for a program or a summary to read."""
    verdicts = {
        name: test.verdicts[name].model_copy(update={"verdict": own.verdict, "above_ceiling": own.above_ceiling})
        for name, own in found.targets.items()
    }
    calibration = test.calibration.model_copy(update={"verdict": "too_few"}) if found.awaited else test.calibration
    return test.model_copy(update={"verdicts": verdicts, "calibration": calibration})


def _wait_in_words(found: SequentialTarget) -> str:
    if found.waits_on_labels:
        return "The labels so far would give a verdict, but those still awaited could overturn it."
    if found.chance_to_hold is None:
        return "No labelled patient bears on it yet."
    if not found.more_patients:
        return "It runs so close to the target that a verdict may never come."
    return (
        f"By simulation, a verdict will take about {roughly(found.more_patients)} more labelled patients, and the "
        f"chance that it is in the model's favour is about {share(min(max(found.chance_to_hold, 0.01), 0.99), 0)}."
    )


def _so_far(found: SequentialTarget, terms: Terms) -> str:
    """Such as "All 11 cancers were kept, not ruled out"."""
    total = found.right + found.wrong
    who, what = {
        "sensitivity": (terms.positives, "were kept, not ruled out"),
        "specificity": (terms.negatives, "were kept out of rule-in"),
        "npv": ("patients who were ruled out", f"were {terms.negatives}"),
        "ppv": ("patients who were ruled in", f"were {terms.positives}"),
    }[found.metric]
    if found.wrong or total == 1:
        return f"Of the {who}, {found.right:,} of {total:,} {what} ({share(found.right / total)})."
    return f"All {total:,} {who} {what}."


def _verdict(name: TierName, found: SequentialTarget, terms: Terms) -> Verdict:
    tier, goal = TIER_NAMES[name], goal_in_words(found)
    if found.verdict == "closed":
        return Verdict("closed", f"{tier} is closed in this model, so there is no target to test.")
    text = {
        "holds": f"{tier} reaches its target of {goal}",
        "fails": f"{tier} fails its target of {goal}",
        "too_few": f"It is too early to tell whether {tier.lower()} reaches {goal}",
    }[found.verdict]
    if found.above_ceiling:
        text = f"{tier} fails, as its risk is above its ceiling. Its target is {goal}"
    sentences = [f"{text}."]
    if found.right + found.wrong:
        sentences.append(_so_far(found, terms))
    if found.awaited_in_tier:
        sentences.append(f"Labels are still awaited for {amount(found.awaited_in_tier, 'patient')} in this tier.")
    if found.verdict == "too_few":
        sentences.append(_wait_in_words(found))
    return Verdict(found.verdict, " ".join(sentences))


def sequential_verdicts(found: Sequential, terms: Terms) -> list[Verdict]:
    verdicts = [_verdict(name, own, terms) for name, own in found.targets.items()]
    if found.awaited:
        text = (
            f"{found.awaited} of {found.patients} patients await a label. A target's verdict is given only if it "
            f"stands however they turn out. Of all the patients, the model decides {share(found.decided)}. Every other "
            "figure leaves them out and may be biased by that, so calibration gets no verdict."
        )
        verdicts.append(Verdict("too_few", text))
    valid = "The verdicts on targets stay valid however often you look. All else here is for a single look."
    return [*verdicts, Verdict("info", valid)]
