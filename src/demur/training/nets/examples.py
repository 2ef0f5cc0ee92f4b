"""What a member trains on, and what its training gives back."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from demur.stats.arrays import Floats, Ints


@dataclass(frozen=True)
class Examples:
    """`inputs` and `aspect` have a row for every view. Labels exist only for the rows that may use them."""

    inputs: NDArray[Any]
    aspect: Floats
    train: Ints
    train_classes: Ints
    stop: Ints
    stop_classes: Ints
    positive: list[int]


@dataclass
class Trained:
    head: dict[str, Tensor]
    history: list[dict[str, float]]
    trunk: dict[str, Tensor] = field(default_factory=dict)
