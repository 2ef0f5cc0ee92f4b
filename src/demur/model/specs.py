"""What a stored network is: the shapes that its weights fit, and the constants that they rely on."""

from typing import Literal

from demur.data.base import Strict
from demur.data.crop import Crop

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
    """`tokens` reads the whole feature map, `pooled` its mean, and `bag` a slide. `passes` above 0 is MC dropout."""

    kind: Literal["tokens", "pooled", "bag"]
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


class Member(Strict):
    trunk: int
    head: HeadSpec
    views: list[Literal["plain", "mirror"]]
    seed: int


class Probe(Strict):
    """The fp32 logits, `(members, classes)`, of a picture that is generated again at every load."""

    logits: list[list[float]]
    tolerance: float = 0.02
    int8_logits: list[list[float]] | None = None
