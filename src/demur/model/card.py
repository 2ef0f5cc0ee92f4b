"""`model.json`: the format of a model folder. Every later release must read every format.

Format 2 adds keys to format 1, each with a default that says what format 1 meant.

The types here stand apart from a recipe's, so a new recipe key changes no stored file. `Crop` and
`Tiling` alone serve both: they say what a model does to pixels, so a new key there is a new format.
"""

from typing import Any, Literal, Self

from pydantic import model_validator

from demur.data.base import Strict
from demur.data.crop import MaskCases, Tiling
from demur.data.performance import Performance, Record
from demur.data.policy import Gate, Policy, Reference, Scaling, SiteMap
from demur.model.specs import FinderSpec, Member, Probe, TrunkSpec

FORMAT = 2
BoxKind = Literal["given", "found"]
RESEARCH_NOTICE = "demur is research software, not a medical device. Do not use it to make decisions about patients."


class Inputs(Strict):
    trained_on_boxes: bool
    mask_cases: MaskCases
    slides: Tiling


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
