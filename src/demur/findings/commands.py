"""What each command finds: the content of its `metrics.json`."""

from demur.cohorts.cohort import Problem
from demur.findings.breakdown import Breakdown
from demur.findings.characteristics import Characteristics
from demur.findings.description import Description
from demur.findings.folds import BothPolicies, ClassificationByFold
from demur.findings.found import FoundBoxes
from demur.findings.monitoring import Drift
from demur.findings.next_step import NextStep
from demur.findings.robustness import Disturbed
from demur.findings.sequential import Sequential
from demur.findings.site import SiteThresholds
from demur.findings.sites import Sites
from demur.findings.targets import Thresholds
from demur.findings.triage import FrozenTest
from demur.schema.findings import Headline, Performance
from demur.schema.model import Gate
from demur.schema.policy import Policy


class Study(Breakdown, Description):
    """What every command that has labels says of its cohort."""

    sites: Sites | None
    characteristics: Characteristics


class Development(Study, Thresholds, Performance):
    """From `train`. The performance is out of fold. Comparisons are of left-out sites, if every site was."""

    compared_left_out: bool
    found_boxes: FoundBoxes | None
    policies: BothPolicies
    folds: ClassificationByFold
    uncalibrated: Headline
    test: FrozenTest | None
    histories: list[list[dict[str, float]]]
    capacity: list[str]


class Evaluation(Study, FrozenTest):
    model: str
    policy: Policy
    development: Performance
    warnings: list[str]
    robustness: list[Disturbed]
    sequential: Sequential | None
    """If it is there, `verdicts` are its own."""


class Adaptation(Study, SiteThresholds, Performance):
    """The performance is cross-fitted, and `frozen` is the parent's."""

    parent: str
    gate: Gate
    frozen: FrozenTest
    next_steps: list[NextStep]


class Assessment(Study, SiteThresholds, Performance):
    """The metrics are of the scores as given, and the tiers are cross-fitted."""

    recalibrated: Headline


class Monitoring(Drift):
    cases: int
    cohort: str
    model: str
    policy: Policy
    left_out: list[Problem]
