"""`TriagePolicy`: the thresholds of `assess`, as a scikit-learn estimator."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from demur.data.labels import class_key, class_names, listed, positive_classes
from demur.data.policy import PolicySettings
from demur.data.settings import validated
from demur.errors import InputError
from demur.io.rows import ReadOptions
from demur.io.tables.scores import read_scores
from demur.report.findings.targets import Trial, why_closed
from demur.report.text import LABELLED_ALIKE
from demur.report.verdicts import open_tier_sentence
from demur.stats.arrays import Floats, Words
from demur.stats.policy import assign, fit_site
from demur.studies.assess.assess import as_given, evidence_of


def _name(label: object) -> str:
    return str(int(label) if isinstance(label, bool | np.bool_) else label)


def _check_alignment(*given: object) -> None:
    """Cases are paired by position. Series that pandas would pair another way are a mistake."""
    first, *others = [own.index for own in given if isinstance(own, pd.Series | pd.DataFrame)] or [None]
    if any(not own.equals(first) and set(own) == set(first) for own in others):
        raise InputError("probability, label and groups have the same index in different orders. Align them first.")


class UnfittedError(InputError, NotFittedError):  # type: ignore[misc]
    """`predict` was called before `fit`."""


def _probabilities(given: ArrayLike, positive: object) -> Floats:
    """One for each case. Two columns are `predict_proba`'s, of which the second is the class 1."""
    try:
        values: Floats = np.ma.filled(np.ma.asarray(given, dtype=float), np.nan)
    except (TypeError, ValueError):
        raise InputError("probability must be numbers.") from None
    if values.ndim == 2 and values.shape[1] == 2 and np.allclose(values.sum(axis=1), 1, atol=1e-3):
        if positive is not None and class_key(_name(positive)) != "1":
            raise InputError(f"Which of the two columns is {positive!r}? Give that column alone.")
        values = values[:, 1]
    elif values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(
            f"probability has the shape {values.shape}. Give one for each case, or predict_proba's two columns."
        )
    if ((values < 0) | (values > 1)).any():
        raise InputError(
            "probability has values outside 0 to 1. Divide percentages by 100, and put logits through expit."
        )
    return values


def _column(given: ArrayLike, name: str, cases: int) -> NDArray[Any]:
    values = np.asarray(given, dtype=object)
    if values.shape not in ((cases,), (cases, 1)):
        raise InputError(f"{name} has the shape {values.shape}, and there are {cases} probabilities.")
    return values.ravel()


@dataclass(kw_only=True, eq=False, repr=False)
class TriagePolicy(BaseEstimator):  # type: ignore[misc]
    """Rule cases out below one threshold and in from another, each with a confidence bound behind it.

    The bounds hold for cases drawn like those given to `fit`, if those played no part in training
    or choosing the model. Choosing the targets after seeing the result voids them. A tier that the
    cases can't certify stays closed.

    Args:
        rule_out_metric: `sensitivity` or `npv`.
        rule_out_target: What that metric must reach.
        rule_in_metric: `specificity`, or `ppv`, which holds only near the prevalence of these cases.
        rule_in_target: What that metric must reach.
        confidence: Of each tier's bound.
        ceiling: The highest risk allowed in a rule-out tier that is set by sensitivity.
        kind: `certified`; `expected`, to meet a sensitivity or specificity target only on average, from far
            fewer cases; or `empirical`, to take the targets at face value, with no bound.
        independent: Your word that the cases played no part in making the model. It changes no
            threshold, but without it the evidence is called `unverified` and not `exact`.
        positive: The positive class. Not needed for 0/1, False/True or benign/malignant.
        seed: Draws the one case that stands for each patient.

    Attributes:
        rule_out_threshold_: Cases below it are ruled out. None if the tier is closed.
        rule_in_threshold_: Cases at or above it are ruled in. None if the tier is closed.
        evidence_: `exact`, `unverified`, `expected` or `empirical`.
        policy_: Both tiers with their counts, as `policy` in `metrics.json`.
        summary_: The same in sentences, with why any tier is closed.
    """

    rule_out_metric: str = "sensitivity"
    rule_out_target: float = 0.99
    rule_in_metric: str = "specificity"
    rule_in_target: float = 0.95
    confidence: float = 0.95
    ceiling: float = 0.10
    kind: str = "certified"
    independent: bool = False
    positive: str | int | None = None
    seed: int = 42

    def _settings(self) -> PolicySettings:
        if not isinstance(self.independent, bool | np.bool_):
            raise InputError(f"TriagePolicy: independent is True or False, not {self.independent!r}.")
        if self.kind == "paper":
            raise InputError("The paper's policy needs each member's probability. Use demur.assess.")
        rule_out = {"metric": self.rule_out_metric, "target": self.rule_out_target, "ceiling": self.ceiling}
        rule_in = {"metric": self.rule_in_metric, "target": self.rule_in_target}
        shared = {"confidence": self.confidence}
        return validated(
            PolicySettings,
            {"kind": self.kind, "rule_out": rule_out | shared, "rule_in": rule_in | shared},
            "TriagePolicy",
        )

    def fit(self, probability: ArrayLike, label: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Set the thresholds, as `assess` would. The order of the cases makes no difference.

        Args:
            probability: Of the positive class, for each case.
            label: Each case's true class.
            groups: Each case's patient. Without it, every case counts as another patient.
        """
        _check_alignment(probability, label, groups)
        settings, table = self._settings(), pd.DataFrame({"probability": _probabilities(probability, self.positive)})
        table["label"] = _column(label, "label", len(table))
        if groups is not None:
            table["patient"] = _column(groups, "groups", len(table))
        named = [] if self.positive is None else [_name(self.positive)]
        scores = read_scores(table, ReadOptions(), False, [], self.seed, positive=named)
        if scores.problems:
            raise InputError(f"Every case needs a probability and a label. {scores.problems[0].detail}")
        if groups is not None and not scores.cases.patient.any():
            raise InputError("groups is given, but every one of its values is missing.")
        classes = class_names(scores.cases.label)
        positive = positive_classes(classes, named)
        cases = as_given(scores, positive)
        fit = fit_site(cases.for_policy(), cases.log_odds, settings, evidence_of(scores, self.independent))
        policy, every_case = fit.policy, Trial(cases.for_policy(), cases.for_policy(), fit.site_map)
        self.policy_, self.evidence_ = policy, policy.evidence
        self.rule_out_threshold_, self.rule_in_threshold_ = policy.rule_out.threshold, policy.rule_in.threshold
        self.summary_ = [
            open_tier_sentence(name, tier, policy) if tier.is_open else why_closed(name, every_case, policy, settings)
            for name, tier in policy.tiers.items()
        ]
        if any(tier.is_open for tier in policy.tiers.values()):
            self.summary_.append(LABELLED_ALIKE)
        if len(classes) > 2:
            self.summary_.append(f"Counted as negative: {listed([name for name in classes if name not in positive])}.")
        if groups is not None:
            self.summary_ += scores.patients.caveats(scores.keys)
        return self

    def predict(self, probability: ArrayLike) -> Words:
        """Each case's tier: `rule_out`, `rule_in` or `review`.

        Args:
            probability: Of the positive class, for each case. NaN goes to review.
        """
        if not hasattr(self, "policy_"):
            raise UnfittedError("This TriagePolicy has no thresholds yet. Call fit first.")
        values = _probabilities(probability, self.positive)
        return assign(self.policy_, values, np.zeros(len(values)), np.full(len(values), "", dtype=object)).tier
