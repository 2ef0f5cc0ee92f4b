"""`model.json`: the format of a model folder. Every later release must read every format.

Format 2 adds keys to format 1, each with a default that says what format 1 meant.

The types here stand apart from a recipe's, so a new recipe key changes no stored file. `Crop` and
`Tiling` alone serve both: they say what a model does to pixels, so a new key there is a new format.
"""

from typing import Any, Literal, Self

from pydantic import model_validator

from demur.schema.base import Strict
from demur.schema.crop import Crop, MaskCases, Tiling
from demur.schema.findings import Performance, Record
from demur.schema.policy import Policy

FORMAT = 2
BoxKind = Literal["given", "found"]
RESEARCH_NOTICE = "demur is research software, not a medical device. Do not use it to make decisions about patients."

# Stored weights mean what they do only with these.
TOKEN_STEPS = 16
TOKEN_LIMIT = 127 / TOKEN_STEPS
"""Normed tokens are clamped here, so that heads can train on them at one byte each."""
ASPECT_GAIN, ASPECT_LIMIT = 4.0, 1.5
"""Log aspects are small beside the features. The gain lets their weight grow in a short training."""
FINDER_DILATIONS, FINDER_LOG_SIZE = (1, 2, 1), -1.5


class TrunkSpec(Strict):
    """A timm network and the preprocessing that travels with its weights.

    A frozen trunk gives the layer-normed outputs of `layers`, counted from 1, on a `grid` x `grid`
    map. With no layers it gives its last feature map as it is.
    """

    architecture: str
    arguments: dict[str, int]
    layers: list[int]
    grid: int
    channels: int
    crop: Crop
    mean: list[float]
    std: list[float]
    source: str


class HeadSpec(Strict):
    """`tokens` reads the whole feature map, and `pooled` its mean. `passes` above 0 is MC dropout."""

    kind: Literal["tokens", "pooled"]
    channels: int
    grid: int
    classes: int
    width: int = 0
    hidden: int
    se_reduction: int = 0
    dropout: tuple[float, float]
    aspect: bool = False
    passes: int = 0


class FinderSpec(Strict):
    channels: int
    grid: int
    width: int


class Scaling(Strict):
    """Calibrated logits are `scale * logits + bias`."""

    scale: list[float]
    bias: list[float]


class Member(Strict):
    trunk: int
    head: HeadSpec
    views: list[Literal["plain", "mirror"]]
    seed: int
    calibration: Scaling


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


class Inputs(Strict):
    trained_on_boxes: bool
    mask_cases: MaskCases
    slides: Tiling


class Probe(Strict):
    """The fp32 logits, `(members, classes)`, of a picture that is generated again at every load."""

    logits: list[list[float]]
    tolerance: float = 0.02
    int8_logits: list[list[float]] | None = None


class TierWords(Strict):
    """What reports and the page call the tiers. `positive` is empty to use the class names."""

    rule_out: str
    rule_in: str
    review: str
    positive: str
    negative: str = ""
    procedure: str = ""


class StoredRuleOut(Strict):
    metric: Literal["sensitivity", "npv"]
    target: float
    confidence: float
    ceiling: float


class StoredRuleIn(Strict):
    metric: Literal["ppv", "specificity"]
    target: float
    confidence: float


class StoredPaperRule(Strict):
    retention: float
    grid: list[float]
    npv: float
    ppv: float
    capture: float


class StoredPolicySettings(Strict):
    """What the policy was asked to achieve, which `adapt` starts from."""

    kind: Literal["certified", "expected", "empirical", "paper"]
    rule_out: StoredRuleOut
    rule_in: StoredRuleIn
    paper: StoredPaperRule
    familiarity_gate: bool
    familiar_share: float


class RecipeOutline(Record):
    """The part of a stored recipe that demur reads back. The rest is kept for people."""

    name: str
    protocol: str
    folds: int
    calibration: str


class Named(Strict):
    """A model or a cohort, in a person's own words."""

    name: str = ""
    description: str = ""


class Source(Named):
    """A cohort or a site that a model rests on."""

    cases: int
    without_patient: int


class Provenance(Strict):
    """`findings` are the model's own figures: from development, or from the site that it was adapted to.

    A model that was adapted by a `plan` keeps its parent's, as chosen cases are no fair test.
    """

    created: str
    versions: dict[str, str]
    recipe: dict[str, Any]
    cases: int
    patients: int
    class_counts: dict[str, int]
    findings: dict[str, Any]
    parent: str | None = None
    site_patients: int | None = None
    trained_on: list[Source] = []  # noqa: RUF012
    adapted_to: Source | None = None
    plan: str | None = None

    @property
    def performance(self) -> Performance:
        return Performance.model_validate(self.findings)

    @property
    def recipe_outline(self) -> RecipeOutline:
        return RecipeOutline.model_validate(self.recipe)

    @model_validator(mode="after")
    def _readable(self) -> Self:
        """Released programs read these two as dicts, so they stay so, and are checked here."""
        Performance.model_validate(self.findings)
        RecipeOutline.model_validate(self.recipe)
        return self


class Certificate(Strict):
    """All that rests on how the boxes were come by. A `ModelCard` has the same fields, for given boxes."""

    calibrations: list[Scaling]
    site_map: SiteMap | None = None
    gate: Gate
    policy: Policy
    policy_settings: StoredPolicySettings
    reference: Reference
    provenance: Provenance
    adaptation_images: list[str] = []  # noqa: RUF012


class Finder(Strict):
    """`probe` is the box that it proposes for the probe picture, as a belief-weighted mean in shares of the frame."""

    trunk: TrunkSpec
    head: FinderSpec
    min_confidence: float
    also_from: float
    fallback: list[float]
    """The logits that stand in for a found box's own, as far as the finder doubts it."""
    empty_frames: int
    """How many frames without a lesion it learned from."""
    probe: list[float]
    certificate: Certificate


class ModelCard(Strict):
    format: int = FORMAT
    about: Named = Named()
    classes: list[str]
    positive: list[str]
    wording: TierWords
    inputs: Inputs
    explain: Literal["member", "ensemble"]
    trunks: list[TrunkSpec]
    members: list[Member]
    site_map: SiteMap | None = None
    gate: Gate
    policy: Policy
    policy_settings: StoredPolicySettings
    seed: int
    reference: Reference
    probe: Probe
    provenance: Provenance
    training_images: list[str]
    adaptation_images: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    checksums: dict[str, str] = {}  # noqa: RUF012
    finder: Finder | None = None
    precision: str = ""
    """Of the trunks, if the newest thresholds were set on a CPU. Format 1 does not say."""

    @property
    def certificate(self) -> Certificate:
        shared = {name: getattr(self, name) for name in Certificate.model_fields if name != "calibrations"}
        return Certificate(calibrations=[member.calibration for member in self.members], **shared)

    def under(self, certificate: Certificate) -> "ModelCard":
        """The same networks, with that certificate as their only one."""
        fields = dict(certificate)
        scalings = zip(self.members, fields.pop("calibrations"), strict=True)
        members = [member.model_copy(update={"calibration": scaling}) for member, scaling in scalings]
        return self.model_copy(update={**fields, "members": members, "finder": None})

    def updated_by(self, other: "ModelCard", boxes: BoxKind | None) -> "ModelCard":
        """With the name of `other`, and its certificate in place of that for these `boxes`."""
        if boxes != "found" or self.finder is None:
            return other.model_copy(update={"finder": self.finder})
        finder = self.finder.model_copy(update={"certificate": other.certificate})
        return self.model_copy(update={"about": other.about, "finder": finder, "precision": other.precision})

    @property
    def name(self) -> str:
        """The name that it was given, or else its recipe's."""
        if self.about.name:
            return self.about.name
        parent = self.provenance.parent or (self.finder and self.finder.certificate.provenance.parent)
        adapted = ", adapted" if parent else ""
        return f"The {self.provenance.recipe_outline.name} model{adapted}"

    @property
    def random_weights(self) -> bool:
        return any(trunk.source == "random" for trunk in self.trunks)
