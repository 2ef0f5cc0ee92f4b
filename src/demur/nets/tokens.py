"""What the feature cache holds of each image: a frozen trunk's tokens, one byte each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.images.pixels import Pixels
from demur.nets.network import as_batch, embed, with_mirror
from demur.nets.runtime import Runtime
from demur.nets.trunk import TOKEN_STEPS, Trunk
from demur.schema.model import TrunkSpec
from demur.stats.arrays import Ints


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


class TokenReader:
    """Batches of cached tokens as the trunk gave them. Each batch is good until the next is read.

    The buffers are reused because fresh ones of this size come from the operating system page by
    page, which took longer than the head's arithmetic.
    """

    def __init__(self, tokens: NDArray[np.int8], batch: int, runtime: Runtime) -> None:
        self._tokens, self._steps = tokens, np.empty((batch, *tokens.shape[2:]), np.int8)
        self._restored = torch.empty(self._steps.shape, dtype=runtime.dtype, device=runtime.device)

    def __call__(self, rows: Ints, views: Ints) -> Tensor:
        for place, at in enumerate(zip(rows.tolist(), views.tolist(), strict=True)):
            self._steps[place] = self._tokens[at]
        steps = torch.from_numpy(self._steps[: len(rows)]).to(self._restored.device)
        return self._restored[: len(rows)].copy_(steps).mul_(1 / TOKEN_STEPS)
