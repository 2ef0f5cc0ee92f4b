"""`model.json`: the format of a model folder. Every later release must read format 1."""

from typing import Any, Literal

from demur.schema.base import Strict
from demur.schema.crop import Crop, MaskCases, Tiling
from demur.schema.policy import Policy, PolicySettings
from demur.schema.recipe import Wording

FORMAT = 1
RESEARCH_NOTICE = "demur is research software, not a medical device. Do not use it to make decisions about patients."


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


class Provenance(Strict):
    """`findings` are the model's own figures: from development, or from the site that it was adapted to."""

    created: str
    versions: dict[str, str]
    recipe: dict[str, Any]
    cases: int
    patients: int
    class_counts: dict[str, int]
    findings: dict[str, Any]
    parent: str | None = None
    site_patients: int | None = None


class ModelCard(Strict):
    format: int = FORMAT
    classes: list[str]
    positive: list[str]
    wording: Wording
    inputs: Inputs
    explain: Literal["member", "ensemble"]
    trunks: list[TrunkSpec]
    members: list[Member]
    site_map: SiteMap | None = None
    gate: Gate
    policy: Policy
    policy_settings: PolicySettings
    seed: int
    reference: Reference
    probe: Probe
    provenance: Provenance
    training_images: list[str]
    adaptation_images: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    checksums: dict[str, str] = {}  # noqa: RUF012

    @property
    def random_weights(self) -> bool:
        return any(trunk.source == "random" for trunk in self.trunks)
