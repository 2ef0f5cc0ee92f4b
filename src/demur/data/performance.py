"""A model's own figures, as `model.json` stores them and `metrics.json` shows them."""

import math
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

from pydantic import AfterValidator, BaseModel, ConfigDict

from demur.data.policy import Metric, TierName

T = TypeVar("T")


def _defined(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


Number = Annotated[float | None, AfterValidator(_defined)]
"""None where it is undefined."""
Standing = Literal["holds", "fails", "too_few"]
UncertaintyScore = Literal["msp", "entropy", "mutual_information", "variance", "random"]


class Record(BaseModel):
    """Keys that a later release has added are passed over."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    def fields(self) -> dict[str, Any]:
        """To build a larger record from."""
        return dict(self)


class Interval(Record):
    """A value, with its 95% interval if it has one."""

    value: Number
    low: Number
    high: Number

    @classmethod
    def of_estimate(cls, estimate: tuple[float, float, float]) -> "Interval":
        value, low, high = estimate
        return Interval(value=value, low=low, high=high)


class Proportion(Interval):
    count: int
    of: int


class Counts(Record):
    cases: int
    patients: int
    positives: int
    prevalence: float


class Metrics(Record):
    auroc: Interval
    average_precision: Interval
    ece: Interval
    brier: Interval
    calibration_slope: Interval
    calibration_intercept: Interval
    observed_expected: Interval


class CalibrationVerdict(Record):
    verdict: Standing
    ece_variant: str
    ece_floor: Number
    brier_of_prevalence: Number


class Headline(Record):
    """The metrics of the cases that have a score. `undefined` says why any is missing."""

    metrics: Metrics
    calibration: CalibrationVerdict
    scored_cases: int
    nothing_found: int = 0
    """Exams in which no lesion was found. They count in the ranking, and not in the calibration."""
    resamples: int
    undefined: list[str]


class BinaryRates(Record, Generic[T]):
    accuracy: T
    sensitivity: T
    specificity: T
    ppv: T
    npv: T


class Confusion(BinaryRates[Number]):
    tp: int
    fn: int
    tn: int
    fp: int
    mcc: Number


class AtHalf(Record):
    by_case: Confusion
    by_patient: BinaryRates[Proportion]


class Areas(Record):
    aurc: Interval
    augrc: Interval


class TierCount(Record):
    cases: int
    positives: int
    negatives: int
    risk: Proportion


class Tiers(Record):
    rule_out: TierCount
    review: TierCount
    rule_in: TierCount


class PolicyRates(Record, Generic[T]):
    """Cases sent to review count as caught, so sensitivity is the thyroid paper's malignancy capture."""

    decided: T
    rule_out: T
    review: T
    rule_in: T
    sensitivity: T
    npv: T
    ppv: T
    specificity: T
    prevalence: T

    def share_in(self, tier: TierName) -> T:
        return self.rule_out if tier == "rule_out" else self.rule_in

    def of_metric(self, metric: Metric) -> T:
        return cast(T, getattr(self, metric))


Rates = PolicyRates[Proportion]


class Triage(Record):
    tiers: Tiers
    reasons: dict[str, int]
    by_case: Rates
    by_patient: Rates


class Performance(Headline, Counts):
    """How a model and its policy did on labelled cases."""

    at_half: AtHalf
    selective: dict[UncertaintyScore, Areas]
    triage: Triage
