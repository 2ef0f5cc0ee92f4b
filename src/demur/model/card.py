"""`model.json`: what a model is, and the certificates that say which cases it may decide.

This is format 3, and `migrations` brings earlier ones up to it. A key may be added to any type that is stored here,
with a default that says what a file without it meant. Any other change is a new format.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self, cast

from pydantic import Field, field_validator, model_validator

from demur.data.bags import Encoder
from demur.data.base import Strict
from demur.data.covariates import Covariates
from demur.data.crop import MaskCases, Tiling
from demur.data.expected import ExpectedExam
from demur.data.performance import Performance, Record
from demur.data.policy import ClosedBecause, Gate, Policy, PolicySettings, Reference, Scaling, SiteMap, TierName
from demur.data.recipe import Wording
from demur.model.aggregators import AGGREGATORS, FOR_EXAMS
from demur.model.runtime import Runtime
from demur.model.specs import FinderSpec, Member, Probe, TrunkSpec

FORMAT = 3

RESEARCH_NOTICE = "demur is research software, not a medical device. Do not use it to make decisions about patients."

Unit = Literal["image", "cine", "slide", "exam", "patient"]
"""What gets one decision. An `image` is a still, or the views of one lesion."""
JOINED: tuple[Unit, ...] = ("cine", "exam", "patient")
"""The units that are made of several images."""
Boxes = Literal["given", "found", "none"]
Arithmetic = Literal["int8", "fp32", "bf16", "gpu-bf16", "unrecorded"]
"""Format 1 did not record its arithmetic, so its certificate stands for any."""

_BOXES_IN_WORDS = {"given": " with given boxes", "found": " with found boxes", "none": " without boxes"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def arithmetic_of(runtime: Runtime) -> Arithmetic:
    """fp32 and int8 round alike on every device. bf16 does not."""
    return cast(Arithmetic, "gpu-bf16" if runtime.precision == "bf16" and not runtime.on_cpu else runtime.precision)


class Named(Strict):
    """A model or a cohort, in a person's own words."""

    name: str = ""
    description: str = ""


class Source(Named):
    """A cohort or a site that a model rests on."""

    cases: int
    without_patient: int


class Scope(Strict):
    """The kind of case that a certificate speaks for, and how such a case is scored."""

    unit: Unit
    aggregator: str
    boxes: Boxes
    arithmetic: Arithmetic

    @field_validator("aggregator")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in AGGREGATORS:
            raise ValueError(f"there is no aggregator {name!r}; this demur has {', '.join(AGGREGATORS)}")
        return name

    @property
    def cases(self) -> str:
        """Such as "images with found boxes"."""
        return f"{self.unit}s{'' if (self.unit, self.boxes) == ('slide', 'none') else _BOXES_IN_WORDS[self.boxes]}"

    def __str__(self) -> str:
        return self.cases if self.arithmetic == "unrecorded" else f"{self.cases}, in {self.arithmetic}"


class Adaptation(Strict):
    """Where `adapt` set a certificate's thresholds. `images` are the hashes of the pictures that it used."""

    parent: str
    site: Source | None
    patients: int
    plan: str | None = None
    images: list[str]


class Certificate(Strict):
    """The calibration, gate and thresholds for one scope, with their evidence.

    One that is not `in_force` still gives its cases a probability, but never a tier.
    """

    scope: Scope
    in_force: bool = True
    created: str
    calibrations: list[Scaling]
    fallback: list[float] | None = None
    """The logits that stand in for a found box's own, as far as that box is in doubt."""
    covariates: Covariates | None = None
    site_map: SiteMap | None = None
    gate: Gate
    policy: Policy
    settings: PolicySettings
    """What the policy was asked to achieve, which `adapt` starts from."""
    reference: Reference
    performance: Performance
    """Out of fold, or at the site of its adaptation. After a plan it is the parent's, as chosen cases are no test."""
    adaptation: Adaptation | None = None

    def without(self, because: ClosedBecause, *names: TierName) -> "Certificate":
        """With those tiers closed."""
        return self.model_copy(update={"policy": self.policy.without(because, *names)})

    def closed(self) -> "Certificate":
        """Out of force, with no threshold left in it."""
        return self.without("no_certificate", "rule_out", "rule_in").model_copy(update={"in_force": False})


class Inputs(Strict):
    trained_on_boxes: bool
    mask_cases: MaskCases
    slides: Tiling
    expects: ExpectedExam = ExpectedExam()
    encoder: Encoder | None = None
    """What makes the vectors of a model of bags: its own trunk, or if it has none, the user's."""


class Finder(Strict):
    """The network that boxes lesions in a whole frame."""

    trunk: TrunkSpec
    head: FinderSpec
    min_confidence: float
    also_from: float
    empty_frames: int
    """How many frames without a lesion it learned from."""
    probe: list[float]
    """The box that it proposes for the probe picture, as a belief-weighted mean in shares of the frame."""


class RecipeOutline(Record):
    """The part of a stored recipe that demur reads back. The rest is kept for people."""

    name: str
    protocol: str
    folds: int
    calibration: str
    aggregator: str = "riskiest_lesion"


class Provenance(Strict):
    """How the networks were trained. `images` are the hashes of the pictures that they learned from."""

    versions: dict[str, str]
    recipe: dict[str, Any]
    cases: int
    patients: int
    class_counts: dict[str, int]
    trained_on: list[Source]
    images: list[str]

    @property
    def libraries(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    @property
    def recipe_outline(self) -> RecipeOutline:
        return RecipeOutline.model_validate(self.recipe)

    @model_validator(mode="after")
    def _has_an_outline(self) -> Self:
        RecipeOutline.model_validate(self.recipe)
        return self


class ModelCard(Strict):
    format: int = FORMAT
    about: Named
    classes: list[str]
    positive: list[str]
    wording: Wording
    inputs: Inputs
    explain: Literal["member", "ensemble"]
    seed: int
    device: Literal["cpu", "auto"]
    """Where it runs unless it is told otherwise."""
    trunks: list[TrunkSpec]
    members: list[Member]
    finder: Finder | None = None
    probe: Probe
    certificates: list[Certificate] = Field(min_length=1)
    """At most one for each unit, source of boxes and arithmetic."""
    provenance: Provenance
    checksums: dict[str, str] = Field(default_factory=dict)

    @property
    def certificate(self) -> Certificate:
        """The one that reports and pages describe."""
        return self.certificates[0]

    def led_by(self, certificate: Certificate) -> "ModelCard":
        """The same model, for a report on that certificate."""
        others = [own for own in self.certificates if own.scope != certificate.scope]
        return self.model_copy(update={"certificates": [certificate, *others]})

    def certificate_for(self, unit: Unit, boxes: Boxes, arithmetic: Arithmetic) -> Certificate:
        """The certificate of such cases. If there is none, the nearest one, closed, which gives only a probability."""

        def likeness(own: Certificate) -> tuple[bool, ...]:
            same_arithmetic = own.scope.arithmetic in (arithmetic, "unrecorded")
            return own.scope.boxes == boxes, own.scope.unit == unit, own.in_force, same_arithmetic

        nearest = max(self.certificates, key=likeness)
        if all(likeness(nearest)):
            return nearest
        aggregator = FOR_EXAMS if unit in JOINED else self.provenance.recipe_outline.aggregator
        scope = Scope(unit=unit, aggregator=aggregator, boxes=boxes, arithmetic=arithmetic)
        return nearest.closed().model_copy(update={"scope": scope})

    @property
    def kinds(self) -> list[tuple[Unit, Boxes]]:
        """Of the cases that it has any certificate for."""
        return list(dict.fromkeys((own.scope.unit, own.scope.boxes) for own in self.certificates))

    def recertified(self, renewed: Sequence[Certificate]) -> "ModelCard":
        """With these certificates in force. The others are closed, as they speak for another site's cases."""
        kinds = {(own.scope.unit, own.scope.boxes) for own in renewed}
        others = {(own.scope.unit, own.scope.boxes): own.closed() for own in reversed(self.certificates)}
        kept = [own for kind, own in others.items() if kind not in kinds]
        return self.model_copy(update={"certificates": [*renewed, *kept]})

    @property
    def clinical_inputs(self) -> list[str]:
        """The columns that it takes beside the image."""
        covariates = self.certificate.covariates
        return [own.name for own in covariates.variables] if covariates else []

    @property
    def positive_indices(self) -> list[int]:
        return [self.classes.index(name) for name in self.positive]

    @property
    def withholds_rule_in(self) -> bool:
        """Whether it could rule in a single frame's found box, but does so only if told that each shows a lesion."""
        of_frames = (own for own in self.certificates if (own.scope.unit, own.scope.boxes) == ("image", "found"))
        return not self.empty_frames and any(own.policy.rule_in.is_open for own in of_frames)

    @property
    def finds_lesions(self) -> bool:
        return self.finder is not None

    @property
    def empty_frames(self) -> int:
        """How many frames without a lesion it learned from."""
        return self.finder.empty_frames if self.finder else 0

    @property
    def adaptation_images(self) -> set[str]:
        return {image for own in self.certificates if own.adaptation for image in own.adaptation.images}

    @property
    def name(self) -> str:
        """The name that it was given, or else its recipe's."""
        adapted = ", adapted" if any(own.adaptation for own in self.certificates) else ""
        return self.about.name or f"The {self.provenance.recipe_outline.name} model{adapted}"

    @property
    def random_weights(self) -> bool:
        return any(trunk.source == "random" for trunk in self.trunks)
