"""Tokens at one byte each, which is how heads read them while they train."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.model.runtime import Runtime
from demur.model.specs import TOKEN_STEPS
from demur.stats.arrays import Ints
from demur.training.nets.network import Features


def token_bytes(tokens: Features) -> NDArray[np.int8]:
    """Half the memory of the stored tokens, so that a large cohort's epochs need not wait for the disk."""
    return (torch.tensor(tokens, dtype=torch.float32) * TOKEN_STEPS).round().to(torch.int8).numpy()


class TokenReader:
    """Batches of whole steps, in the runtime's type. Each batch is good until the next is read.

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
        return self._restored[: len(rows)].copy_(steps)
