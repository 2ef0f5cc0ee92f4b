"""Numbers and terms as verdicts and reports show them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from demur.data.labels import listed
from demur.data.performance import Interval, Proportion, Standing
from demur.data.policy import NOT_RECORDED, Metric, Policy, Tier
from demur.data.recipe import Wording
from demur.errors import option
from demur.model.card import ModelCard
from demur.stats.policy import ppv_condition

NONE = "–"
MOST_OPENING_VERDICTS = 5
WHOLE = ("exam", "patient")
"""The units that reports name in place of "case"."""
METRIC_NAMES = {"sensitivity": "sensitivity", "specificity": "specificity", "npv": "NPV", "ppv": "PPV"}
TIER_NAMES = {"rule_out": "Rule-out", "rule_in": "Rule-in"}
SCORE_NAMES = {
    "msp": "MSP",
    "entropy": "Entropy",
    "variance": "Variance",
    "mutual_information": "Mutual information",
    "random": "Random order",
}
DRIFT_NAMES = {
    "unfamiliarity": "unfamiliarity",
    "probability": "probability",
    "images": "number of images",
    "rule_out": "share ruled out",
    "rule_in": "share ruled in",
    "stopped": "share stopped by a gate",
}
REASONS = {
    "unreadable": "could not be read",
    "blank": "blank",
    "wrong_exam": "another organ or modality",
    "doppler": "a Doppler image",
    "no_certificate": "the model has no certificate for this kind of case",
    "unfamiliar": "unlike the training images",
    "no_box": "a whole frame, with no box",
    "no_lesion_found": "no lesion was found",
    "disagreement": "the members disagree",
    "too_small": "the lesion is too small to rule in",
    "tier_closed": "its tier is closed",
    "gray_zone": "between the thresholds",
}
_EVIDENCE = {
    "exact": "Exact: these cases played no part in training or selecting the model.",
    "cross-validated": "Cross-validated: out-of-fold cases stand in for the final model, so the bound is approximate.",
    "held-out": "Held out: these cases were not trained on, but they helped to choose checkpoints or to set the "
    "gate, so the bound is approximate.",
    "unverified": "Unverified: the bound holds only if these cases played no part in training or selecting the "
    "model, and each row names its patient. The notes say what is in doubt; assess needs {independent}.",
    "expected": "Expected: a sensitivity or specificity target is met on average over the samples that a site could "
    "draw, and this one sample may miss it. That is no certificate. Its lower bound is what the cases do support.",
    "empirical": "Empirical: the thresholds met their targets on these cases, and no confidence bound backs them.",
}
BIOPSIED = "that current care biopsies"
LABELLED_ALIKE = "If only biopsied lesions were labelled, the guarantee covers only lesions that would be biopsied."


def number(value: float | None, digits: int = 3) -> str:
    return NONE if value is None else f"{round(value, digits) + 0:.{digits}f}"


def share(value: float | None, digits: int = 1) -> str:
    """A percentage that never rounds to 0 or 100 unless it is that."""
    if value is None:
        return NONE
    step = 10.0**-digits
    if 0 < 100 * value < step / 2:
        return f"<{step:.{digits}f}%"
    return f">{100 - step:.{digits}f}%" if 100 - step / 2 <= 100 * value < 100 else f"{100 * value:.{digits}f}%"


def roughly(count: int) -> str:
    """To two significant digits."""
    return f"{round(count, 2 - len(str(count))):,}"


def percent(exact: float) -> str:
    """A target or a setting, with just the digits that it has."""
    return f"{100 * exact:.10g}%"


def estimate(found: Interval, digits: int = 3) -> str:
    """Models of format 1 may have stored an ECE interval that misses its value. That one is not shown."""
    if found.value is None or found.low is None or found.high is None or not found.low <= found.value <= found.high:
        return number(found.value, digits)
    return f"{number(found.value, digits)} ({number(found.low, digits)} to {number(found.high, digits)})"


def rate(found: Interval) -> str:
    """A proportion with its interval, if it has one."""
    return share(found.value) + ("" if found.low is None else f" ({share(found.low)} to {share(found.high)})")


def counted(found: Proportion) -> str:
    return f"{rate(found)}, {found.count}/{found.of}" if found.of else NONE


def threshold(value: float | None) -> str:
    """Enough digits to tell a threshold from 0 and from 1."""
    if value is None:
        return "closed"
    return f"{value:.4g}" if value < 0.999 else f"{value:.8g}"


def evidence_in_words(evidence: str) -> str:
    return _EVIDENCE[evidence].format(independent=option("independent", True))


class _Goal(Protocol):
    @property
    def metric(self) -> Metric: ...
    @property
    def target(self) -> float: ...


def goal_in_words(goal: _Goal) -> str:
    """Such as `95% PPV`."""
    return f"{percent(goal.target)} {METRIC_NAMES[goal.metric]}"


def supported(tier: Tier) -> str:
    """The bound behind a target that is only met on average, rounded down. Empty for any other."""
    if (bound := tier.lower_bound) is None:
        return ""
    return f"at least {math.floor(1000 * bound.value) / 10:.1f}% with {percent(bound.confidence)} confidence"


@dataclass(frozen=True)
class Terms:
    wording: Wording
    classes: Sequence[str]
    positive: Sequence[str]

    @classmethod
    def of(cls, card: ModelCard) -> "Terms":
        return cls(card.wording, card.classes, card.positive)

    def tier(self, name: str) -> str:
        return str(getattr(self.wording, name))

    def shown(self, name: str) -> str:
        """A class's name. 0 and 1 get the recipe's words too, but only where 1 is the positive class."""
        if name not in ("0", "1") or list(self.positive) not in (["1"], ["malignant"]):
            return name
        positive = self.wording.positive or ("malignant" if "malignant" in self.positive else "positive")
        negative = self.wording.negative or ("benign" if positive == "malignant" else "negative")
        return f"{positive if name == '1' else negative} ({name})"

    @property
    def positive_class(self) -> str:
        return ", ".join(map(self.shown, self.positive)) or "none in this cohort"

    @property
    def _is_cancer(self) -> bool:
        return self.positive_class.casefold() in ("malignant", "malignant (1)")

    @property
    def positives(self) -> str:
        return "cancers" if self._is_cancer else "positive cases"

    @property
    def negatives(self) -> str:
        return "benign cases" if self._is_cancer and len(self.classes) <= 2 else "negative cases"

    @property
    def procedures(self) -> str:
        return self.wording.procedure or ("biopsies" if self._is_cancer else "procedures")


def claim(tier: Tier, policy: Policy, terms: Terms) -> str:
    """What a tier's target means, as a clause with no term of statistics, limited to the cases that got a label."""
    most, rest = percent(tier.target), percent(1 - tier.target)
    positives, negatives, among = terms.positives, terms.negatives, ""
    if policy.biopsied_only:
        positives, negatives = f"the {positives} {BIOPSIED}", f"the {negatives} {BIOPSIED}"
        among = f", among the cases {BIOPSIED}"
    return {
        "sensitivity": f"no more than {rest} of {positives} are ruled out",
        "npv": f"at least {most} of those ruled out are {terms.negatives}{among}",
        "ppv": f"at least {most} of those ruled in are {terms.positives}{among}",
        "specificity": f"no more than {rest} of {negatives} are ruled in",
    }[tier.metric]


def ppv_caveat(tier: Tier, policy: Policy) -> str:
    """Sentences to append to an open PPV tier's promise, with a leading space. Empty for any other tier."""
    if tier.metric != "ppv" or not tier.is_open:
        return ""
    if (needs := ppv_condition(policy)) is None:
        return " It needs a prevalence like that of the cohort behind it. Its counts can't give its specificity."
    return (
        f" Its specificity was {share(needs.specificity)}, so reaching that target needs a prevalence of about "
        f"{share(needs.prevalence, 0)} or more. These cases had "
        f"{share(policy.positives / (policy.positives + policy.negatives), 0)}."
    )


def label_scope(policy: Policy) -> str:
    """Which cases a policy's promises cover, given where its labels came from."""
    if policy.max_prevalence:
        return (
            "This rests on a list of known positives. It covers only those that would get onto such a list, and only "
            "if the list is complete or random, and was imaged as other cases are. The bound on the risk needs a "
            f"prevalence of at most {percent(policy.max_prevalence)}."
        )
    if policy.biopsied_only:
        return f"Every label came from biopsy or surgery, so this covers only the cases {BIOPSIED}, and no others."
    if policy.label_sources and NOT_RECORDED not in policy.label_sources:
        sources = listed(policy.label_sources)
        return f"The labels came from: {sources}. This covers only cases that get a label as these did."
    return (
        f"Where {'some' if policy.label_sources else 'the'} labels came from is not recorded. {LABELLED_ALIKE} To "
        "record it, add a column label_source, with biopsy, surgery, follow-up or reading."
    )


class Verdict(NamedTuple):
    """One finding. Its text states the status too, so that no reader depends on colour."""

    status: Standing | Literal["closed", "info"]
    text: str


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: verdict.status != "fails")


def opening_and_rest(verdicts: Sequence[Verdict]) -> tuple[list[Verdict], list[Verdict]]:
    """The few that a report opens with, and the others, each in the order given.

    The first verdict and the first that is no failure always open it. Then come the failures, and then any other.
    """
    places = range(len(verdicts))
    leading = 0, next((at for at in places if verdicts[at].status != "fails"), 0)
    chosen = sorted(places, key=lambda at: (at not in leading, verdicts[at].status != "fails"))[:MOST_OPENING_VERDICTS]
    return [verdicts[at] for at in sorted(chosen)], [verdicts[at] for at in places if at not in chosen]
