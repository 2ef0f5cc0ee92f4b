"""What the feature cache holds of each image: a frozen trunk's tokens, one byte each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.data.pixels import Pixels
from demur.nets.network import as_batch, embed, with_mirror
from demur.nets.runtime import Runtime
from demur.nets.trunk import TOKEN_STEPS, Trunk
from demur.schema.model import TrunkSpec


def token_record(spec: TrunkSpec, mirror: bool) -> np.dtype[Any]:
    shape = (1 + mirror, spec.grid, spec.grid, spec.channels)
    return np.dtype([("embedding", np.float32, spec.channels), ("tokens", np.int8, shape)])


def compute_tokens(trunk: Trunk, crops: Sequence[Pixels], mirror: bool, runtime: Runtime) -> NDArray[Any]:
    """Records for at most one batch of crops."""
    images, records = as_batch(crops, runtime), np.empty(len(crops), token_record(trunk.spec, mirror))
    with torch.inference_mode():
        features = trunk(with_mirror(images) if mirror else images)
        records["embedding"] = embed(features, 1 + mirror)[: len(crops)].cpu().numpy()
        steps = (features * TOKEN_STEPS).round().to(torch.int8).unflatten(0, (-1, len(images)))
        records["tokens"] = steps.transpose(0, 1)[: len(crops)].cpu().numpy()
    return records


def restore_tokens(steps: NDArray[np.int8], runtime: Runtime) -> Tensor:
    return torch.from_numpy(steps).to(runtime.device).to(runtime.dtype).mul_(1 / TOKEN_STEPS)
