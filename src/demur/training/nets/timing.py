"""Seconds per image for each kind of work, measured on blank input."""

import timeit
from collections.abc import Callable

import numpy as np
import torch

from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec
from demur.training.nets.finetune import seeded
from demur.training.nets.heads import new_head
from demur.training.nets.tokens import TokenReader
from demur.training.nets.trunk import Trunk

_OVERHEAD = 1.25
"""What the timed step leaves out: fetching rows, augmentation, the optimiser and validation."""


def per_image(step: Callable[[], object], images: int) -> float:
    return _OVERHEAD * min(timeit.repeat(step, number=1, repeat=3)) / images


def _backward(forward: Callable[[], torch.Tensor], runtime: Runtime) -> float:
    with runtime.autocast():
        loss = forward().float().mean()
    loss.backward()
    return loss.item()  # Waits for an accelerator to finish.


def head_seconds(spec: HeadSpec, runtime: Runtime) -> float:
    head, rows = new_head(spec).to(runtime.device).train(), np.zeros(32, dtype=int)
    read = TokenReader(np.zeros((1, 1, spec.grid, spec.grid, spec.channels), np.int8), len(rows), runtime)
    aspect = torch.zeros(len(rows), device=runtime.device)
    return per_image(lambda: _backward(lambda: head(read(rows, rows), aspect), runtime), len(rows))


def tuning_seconds(trunk: Trunk, runtime: Runtime) -> float:
    trunk.to(runtime.device).train().backbone.to(memory_format=torch.channels_last)
    crops = torch.zeros(8 if runtime.on_cpu else 32, *trunk.spec.crop.shape, device=runtime.device)
    with seeded(0, 0, runtime):
        return per_image(lambda: _backward(lambda: trunk(crops), runtime), len(crops))
