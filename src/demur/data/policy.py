"""What a policy is asked to achieve, and the thresholds and evidence that it ends up with."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from demur.data.base import NonNegative, Share, Strict
from demur.data.labels import is_missing

PolicyKind = Literal["certified", "expected", "empirical", "paper"]
Metric = Literal["sensitivity", "npv", "ppv", "specificity"]
Evidence = Literal["exact", "cross-validated", "held-out", "unverified", "expected", "empirical"]
ClosedBecause = Literal["too_few", "errors", "risk", "one_class", "no_certificate", "normal_tissue"]
Looks = Literal["one", "many"]
TierName = Literal["rule_out", "rule_in"]

TIERS = ("rule_out", "review", "rule_in")
GATE_REASONS = ("unreadable", "blank", "wrong_exam", "doppler", "unfamiliar", "no_box", "no_lesion_found")
"""Why a case goes to review whatever its probability. Where several apply, the first is given."""
LABEL_SOURCES = ("biopsy", "surgery", "follow-up", "reading")
NOT_RECORDED = "not recorded"
CHOSEN_BY_SCORE = "one seeded case per patient, chosen by score"
"""The `unit` of a policy whose counts are not those of a fair sample."""

_Confidence = Annotated[float, Field(ge=0.5, lt=1)]
_Retention = Annotated[float, Field(gt=0, le=1)]


def label_source(cell: str) -> str:
    """One of `LABEL_SOURCES` in any spelling, or else the user's own word. Empty if the cell is missing."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    usual = (name for name in LABEL_SOURCES if letters(name) == letters(cell))
    return "" if is_missing(cell) else next(usual, cell.strip())


class RuleOut(Strict):
    metric: Literal["sensitivity", "npv"] = "sensitivity"
    target: Share = 0.99
    confidence: _Confidence = 0.95
    ceiling: Share = 0.10


class RuleIn(Strict):
    metric: Literal["ppv", "specificity"] = "specificity"
    target: Share = 0.95
    confidence: _Confidence = 0.95
    min_size_mm: NonNegative | None = None


class PaperRule(Strict):
    retention: _Retention = 0.5
    grid: list[_Retention] = Field(default=[0.5, 0.7, 0.8, 0.9, 0.95], min_length=1)
    npv: Share = 0.98
    ppv: Share = 0.95
    capture: Share = 0.95


class PolicySettings(Strict):
    kind: PolicyKind = "certified"
    looks: Looks = "one"
    """With `many`, a bound holds however often it is tried again as labels arrive."""
    rule_out: RuleOut = RuleOut()
    rule_in: RuleIn = RuleIn()
    paper: PaperRule = PaperRule()
    familiarity_gate: bool = True
    familiar_share: Share = 0.99

    @property
    def goals(self) -> dict[TierName, RuleOut | RuleIn]:
        return {"rule_out": self.rule_out, "rule_in": self.rule_in}


class Bound(Strict):
    value: float
    confidence: float


class Tier(Strict):
    """One side of a policy. `in_tier` and `errors` count the units that set its threshold.

    A unit in the tier whose label is unknown counts as an error. `confidence` is None unless the target is
    certified. A target that is only met on average has the `lower_bound` that its cases do support.
    """

    threshold: float | None
    metric: Metric
    target: float
    confidence: float | None = None
    lower_bound: Bound | None = None
    closed_because: ClosedBecause | None = None
    in_tier: int = 0
    errors: int = 0
    counted: int | None = None
    """The patients behind a sensitivity or a specificity, with those that a gate stops."""

    @property
    def is_open(self) -> bool:
        return self.threshold is not None


class Policy(Strict):
    """Rule out below one threshold, rule in from the other, and review the rest."""

    kind: PolicyKind
    looks: Looks = "one"
    evidence: Evidence
    bound_evidence: Evidence | None = None
    """Where the evidence is `expected`: how independent of the model the cases behind its bounds are."""
    unit: str
    units: int
    positives: int
    unknown: int = 0
    """Units whose label is missing, or was given by someone who had seen the model's answer."""
    label_sources: list[str] = []  # noqa: RUF012
    """How the labels were established: `LABEL_SOURCES`, `NOT_RECORDED` or the user's own words. Empty if unknown."""
    max_prevalence: float | None = None
    """The user's bound, where the policy rests on known positives alone."""
    max_mutual_information: float | None
    min_size_mm: float | None = None
    """A case whose deciding lesion is known to be smaller is never ruled in."""
    rule_out: Tier
    rule_in: Tier

    @property
    def tiers(self) -> dict[TierName, Tier]:
        return {"rule_out": self.rule_out, "rule_in": self.rule_in}

    def without(self, because: ClosedBecause | None, *names: TierName) -> "Policy":
        """With those tiers closed."""
        shut = {"threshold": None, "lower_bound": None, "closed_because": because, "in_tier": 0, "errors": 0}
        return self.model_copy(update={str(name): self.tiers[name].model_copy(update=shut) for name in names})

    def within(self, deployed: "Policy") -> "Policy":
        """A fold's policy, less any tier that it opened by luck and that the `deployed` one has closed."""
        return self.without(None, *(name for name, tier in deployed.tiers.items() if not tier.is_open))

    @property
    def backing(self) -> Evidence:
        """The evidence behind whatever bounds there are."""
        return self.bound_evidence or self.evidence

    @property
    def negatives(self) -> int:
        return self.units - self.positives - self.unknown

    @property
    def biopsied_only(self) -> bool:
        """Whether every label came from tissue, so that lesions which nobody samples played no part."""
        return bool(self.label_sources) and set(self.label_sources) <= {"biopsy", "surgery"}


class Scaling(Strict):
    """Calibrated logits are `scale * logits + bias`."""

    scale: list[float]
    bias: list[float]


class SiteMap(Strict):
    """The final probability is `expit(slope * logit(ensemble mean) + intercept)`."""

    slope: float
    intercept: float


class Gate(Strict):
    """Cases whose unfamiliarity is above `cutoff` go to review, if the gate is enabled."""

    kind: Literal["mahalanobis"] = "mahalanobis"
    enabled: bool
    cutoff: float
    development_cutoff: float
    tiles: tuple[int, int] | None = None
    """The fewest and the most that a bag may have. The top tiles of a larger one score higher by chance alone."""

    def for_bags_of(self, tiles: Sequence[int]) -> "Gate":
        """For sizes within a factor of two of those behind a certificate. Cases that are no bags have 0."""
        sizes = [count for count in tiles if count]
        return self.model_copy(update={"tiles": (min(sizes) // 2, 2 * max(sizes)) if sizes else None})

    @property
    def limit(self) -> float | None:
        return self.cutoff if self.enabled else None


class Reference(Strict):
    """What `monitor` compares a batch with."""

    unfamiliarity: list[float]
    probability: list[float]
    patients: int
    counts: dict[str, int]
    prevalence: float
    images: list[float] = Field(default_factory=list)
    """How many each exam has. It is empty for other units, and where that was not recorded."""


class Strata(Strict):
    """Low, middle and high scores: the cuts between them, each one's chance of being drawn, and its cases."""

    cuts: tuple[float, float]
    chances: tuple[float, float, float]
    pool: tuple[int, int, int]


class Round(Strict):
    """A plan's first `labels` cases, and how they were drawn. `strata` is None for a plain random sample."""

    labels: int
    strata: Strata | None
