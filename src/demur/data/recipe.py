"""A recipe: every choice that `train` makes. The defaults here are the recipe `fast`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from demur.data.base import Count, NonNegative, Positive, Rate, Share, Strict
from demur.data.crop import Crop, MaskCases, Tiling
from demur.data.expected import ExpectedExam
from demur.data.policy import PolicySettings

CalibrationMethod = Literal["vector", "temperature", "none"]
Precision = Literal["auto", "int8", "fp32", "bf16"]
Natural = Annotated[int, Field(ge=0)]


def _for_each_channel(values: list[float]) -> list[float]:
    if len(values) not in (0, 3):
        raise ValueError("give three numbers, for red, green and blue")
    if not all(0 <= value <= 1 for value in values):
        raise ValueError("these are for pixels from 0 to 1, so divide figures for 0 to 255 by 255")
    return values


ChannelMeans = Annotated[list[float], AfterValidator(_for_each_channel)]
ChannelSpreads = Annotated[list[Positive], AfterValidator(_for_each_channel)]


class Wording(Strict):
    """The words that reports and the web page show. `positive` and `negative` are empty to use the class names."""

    rule_out: str = Field(default="Ruled out", min_length=1)
    rule_in: str = Field(default="Ruled in", min_length=1)
    review: str = Field(default="Review", min_length=1)
    positive: str = ""
    negative: str = ""
    procedure: str = ""
    """What a case that is not ruled out may go on to, in the plural, as in "biopsies"."""


class Heads(Strict):
    """Light heads on a frozen trunk. `layers` counts from 1; empty picks three that suit the backbone.

    `loose_boxes` are more looks at each boxed case, through boxes that other readers might have drawn. `agreement`
    weighs how alike a head's logits must be for the two. `mirror` trains on mirror images too, and `average_mirror`
    has each new case scored both ways. `int8` lets a CPU run a DINOv2 trunk in 8-bit integers.
    """

    layers: list[Count] = Field(default_factory=list)
    mirror: bool = True
    aspect: Literal["boxes", "always", "never"] = "boxes"
    width: Count = 48
    hidden: Count = 64
    token_dropout: Rate = 0.15
    dropout: Rate = 0.3
    epochs: Count = 6
    min_steps: Count = 150
    batch: Count = 32
    learning_rate: Positive = 1e-3
    weight_decay: NonNegative = 0.1
    label_smoothing: Rate = 0.05
    loose_boxes: Natural = 0
    agreement: NonNegative = 0.1
    average_mirror: bool = True
    int8: bool = True

    @property
    def views(self) -> int:
        """Passes through the trunk for a new case."""
        return 2 if self.mirror and self.average_mirror else 1


class Finding(Strict):
    """The finder. A frame's best box needs `min_confidence`, and each further lesion `also_from`.

    It also learns from varied copies of each frame: enough to make `varied_frames` in all, but from one to five each.
    """

    size: Annotated[int, Field(ge=28, le=2048)] = 224
    depths: list[Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=list)
    """The layers that it reads, as shares of the deepest that the members read. Empty is the members' own."""
    width: Count = 64
    varied_frames: Natural = 1700
    epochs: Count = 8
    min_steps: Count = 600
    batch: Count = 16
    learning_rate: Positive = 4e-3
    weight_decay: NonNegative = 0.1
    token_dropout: Rate = 0.2
    channel_dropout: Rate = 0.3
    min_confidence: Share = 0.4
    also_from: Share = 0.25


class Augment(Strict):
    """Each strength is the largest change, either way; `*_chance` is how often it is made."""

    mirror: bool = True
    upside_down: bool = False
    rotation: NonNegative = 20.0
    translation: Rate = 0.05
    scale: Rate = 0.1
    shear: NonNegative = 5.0
    brightness: Rate = 0.2
    contrast: Rate = 0.2
    blur_sigma: NonNegative = 1.0
    blur_chance: Rate = 0.3
    sharpness: NonNegative = 2.0
    sharpness_chance: Rate = 0.3


class Finetune(Strict):
    """Whole networks, trained end to end. `hidden` 0 is a linear head and `se_reduction` 0 no SE block."""

    se_reduction: Natural = 0
    hidden: Natural = 256
    dropout: tuple[Rate, Rate] = (0.25, 0.5)
    optimizer: Literal["adamw", "adam"] = "adamw"
    learning_rate: Positive = 1e-3
    backbone_learning_rate: Positive = 1e-4
    weight_decay: NonNegative = 0.01
    frozen_epochs: Natural = 0
    epochs: Count = 20
    batch: Annotated[int, Field(ge=2)] = 32
    accumulate: Count = 1
    clip: NonNegative = 1.0
    schedule: Literal["cosine", "plateau"] = "cosine"
    plateau_epochs: Count = 5
    plateau_factor: Share = 0.1
    monitor: Literal["average_precision", "accuracy"] = "average_precision"
    patience: Count = 10
    balanced_sampler: bool = False
    label_smoothing: Rate = 0.05


class FewShot(Strict):
    """Prototypical networks, for `benchmark` only."""

    ways: Annotated[int, Field(ge=2)] = 2
    shots: Count = 5
    queries: Count = 15
    episodes: Count = 1000
    validate_every: Count = 200
    validation_episodes: Count = 100
    learning_rate: Positive = 1e-4
    weight_decay: NonNegative = 5e-5
    test_tasks: Count = 20


class Holdout(Strict):
    """Shares of the non-test cases kept for early stopping and thresholds, and for calibration."""

    stop: Annotated[float, Field(gt=0, lt=0.5)] = 0.10
    calibrate: Annotated[float, Field(gt=0, lt=0.5)] = 0.05


class Recipe(Strict):
    """`mean` and `std` normalise pixels as the weights expect. Empty is the backbone's own."""

    name: str = "fast"
    method: Literal["heads", "finetune", "bags"] = "heads"
    backbone: list[str] = Field(default=["dinov2-small"], min_length=1)
    weights: str = ""
    mean: ChannelMeans = Field(default_factory=list)
    std: ChannelSpreads = Field(default_factory=list)
    members: Count = 5
    member_seeds: list[Natural] = Field(default_factory=list)
    dropout_passes: Natural = 0
    seed: Natural = 42
    protocol: Literal["cross-fit", "holdout"] = "cross-fit"
    folds: Annotated[int, Field(ge=2)] = 5
    run_folds: Natural = 0
    test_split: str = "test"
    calibration: CalibrationMethod = "vector"
    aggregator: str = "riskiest_lesion"
    mask_cases: MaskCases = "whole"
    explain: Literal["member", "ensemble"] = "ensemble"
    precision: Precision = "auto"
    device: str = "auto"
    find_lesions: bool = False
    inputs: list[str] = Field(default_factory=list)
    expects: ExpectedExam = ExpectedExam()
    crop: Crop = Crop()
    more_crops: list[Crop] = Field(default_factory=list)
    slides: Tiling = Tiling()
    heads: Heads = Heads()
    finder: Finding = Finding()
    finetune: Finetune = Finetune()
    augment: Augment = Augment()
    few_shot: FewShot = FewShot()
    holdout: Holdout = Holdout()
    policy: PolicySettings = PolicySettings()
    wording: Wording = Wording()

    @model_validator(mode="before")
    @classmethod
    def _loose_boxes_for_a_finder(cls, values: Any) -> Any:
        """`heads.loose_boxes = "finder"` is two with `find_lesions`, and none without."""
        heads = values.get("heads") if isinstance(values, dict) else None
        if not isinstance(heads, dict) or heads.get("loose_boxes") != "finder":
            return values
        return values | {"heads": heads | {"loose_boxes": 2 if values.get("find_lesions") else 0}}

    @field_validator("backbone", "mean", "std", "inputs", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [item.strip() for item in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.run_folds > self.folds or (self.protocol == "cross-fit" and 0 < self.run_folds < self.folds):
            raise ValueError("run_folds can't exceed folds, and leaving folds out needs protocol=holdout")
        if (trunks := len(self.backbone) * len(self.crops)) > self.members:
            raise ValueError(
                f"each pairing of a backbone and a crop needs a member, so members must be {trunks} or more"
            )
        if self.find_lesions and (self.method, self.protocol) != ("heads", "cross-fit"):
            raise ValueError("find_lesions needs method=heads and protocol=cross-fit")
        if self.method == "bags" and (
            self.protocol != "cross-fit" or trunks > 1 or self.dropout_passes or self.precision == "int8"
        ):
            raise ValueError(
                "method=bags needs protocol=cross-fit, one backbone and crop, no dropout_passes and no int8"
            )
        if len(set(self.member_seeds)) < len(self.member_seeds):
            raise ValueError("member_seeds repeats a seed, which would give identical members")
        if self.policy.kind == "paper" and self.members * self.passes < 2:
            raise ValueError("the paper's policy gates on disagreement, which needs two members or dropout passes")
        return self

    @model_validator(mode="after")
    def _passes_differ(self) -> Self:
        """`heads.token_dropout` does not count: it is off in every pass."""
        if self.method == "heads":
            key, has_dropout = "heads.dropout", self.heads.dropout > 0
        else:
            key, has_dropout = "finetune.dropout", max(self.finetune.dropout) > 0
        if self.dropout_passes and not has_dropout:
            raise ValueError(
                f"with {key} at 0, all {self.dropout_passes} dropout_passes would give the same answer and seem "
                f"certain. Raise {key}, or set dropout_passes=0"
            )
        return self

    @property
    def crops(self) -> list[Crop]:
        """`crop`, then `more_crops`, which take from it whatever they do not set."""
        more = (self.crop.model_copy(update=crop.model_dump(exclude_unset=True)) for crop in self.more_crops)
        return list(dict.fromkeys([self.crop, *more]))

    @property
    def passes(self) -> int:
        """Columns of logits that each member fills."""
        return max(self.dropout_passes, 1)

    def seed_of(self, member: int) -> int:
        return self.member_seeds[member] if member < len(self.member_seeds) else 10_000 * (self.seed + 1) + member
