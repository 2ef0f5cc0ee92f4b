"""A light head that finds lesions in a frozen trunk's tokens of a whole frame, and its training.

Each token proposes a box, and one softmax shares a belief of 1 among the tokens and "no lesion".
Boxes here are xmin, ymin, xmax, ymax, as shares of the frame's width and height.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from demur.data.recipe import Finding
from demur.model.runtime import Runtime
from demur.model.specs import FINDER_DILATIONS, FINDER_LOG_SIZE, TOKEN_STEPS, FinderSpec
from demur.stats.arrays import Floats, Ints
from demur.training.nets.devices import autocast, float_type
from demur.training.nets.fitting import Trained, fit_one_cycle
from demur.training.nets.heads import example_map, initialise
from demur.training.nets.weights import Exportable

_SPREAD, _LEAST_SPREAD = 1 / 6, 0.4
"""A target's Gaussian has this share of its box's side as its SD, and at least this share of a token's."""
_IOU_WEIGHT, _L1_WEIGHT = 2.0, 1.5
_LEAST_SIDE = 1 / 32
Tokens = Sequence[NDArray[np.int8]]


class FinderHead(Exportable):
    spec: FinderSpec
    centres: Tensor
    """`(tokens, 2)`: x and y, row by row."""

    def __init__(self, spec: FinderSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self.generator = spec, torch.Generator().manual_seed(seed)
        self.reduce = nn.Linear(spec.channels, spec.width, device="meta")
        self.mix = nn.ModuleList(
            nn.Conv2d(spec.width, spec.width, 3, padding=step, dilation=step, device="meta")
            for step in FINDER_DILATIONS
        )
        self.propose = nn.Linear(spec.width, 5, device="meta")
        self.nothing = nn.Linear(spec.width, 1, device="meta")
        initialise(self, self.generator)
        steps = (torch.arange(spec.grid) + 0.5) / spec.grid
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1), persistent=False)

    def local(self, tokens: Tensor, step: float = 1.0) -> Tensor:
        """What it makes of each token alone. The tokens are `tokens * step`."""
        return functional.gelu(functional.linear(tokens, self.reduce.weight * step, self.reduce.bias))

    def conclude(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """`(batch, tokens + 1)` logits, of which the last is for no lesion, and `(batch, tokens, 4)` boxes."""
        planes = local.permute(0, 3, 1, 2)
        for layer in self.mix:
            planes = planes + functional.gelu(layer(planes))
        mixed = planes.permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(mixed.device.type, enabled=False):
            mixed = mixed.float()
            score, offset, log_size = self.propose(mixed).split([1, 2, 2], dim=2)
            nothing = self.nothing(mixed.mean(dim=1))
        centre, half = self.centres + offset / 8, (log_size + FINDER_LOG_SIZE).clamp(max=0.5).exp() / 2
        return torch.cat([score[..., 0], nothing], dim=1), torch.cat([centre - half, centre + half], dim=2)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's belief, and its box inside the frame."""
        logits, boxes = self.conclude(self.local(tokens))
        return logits.softmax(dim=1)[:, :-1], boxes.clamp(0, 1)

    def example(self) -> tuple[Tensor, ...]:
        return (example_map(self.spec.grid, self.spec.channels),)


def _overlap(one: Tensor, other: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(dim=-1)

    shared = area(torch.maximum(one[..., :2], other[..., :2]), torch.minimum(one[..., 2:], other[..., 2:]))
    return shared / (area(one[..., :2], one[..., 2:]) + area(other[..., :2], other[..., 2:]) - shared + 1e-9)


def _targets(boxes: Tensor, centres: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """The belief that each token should hold, with no lesion last, and the box that each should propose."""
    present, boxes = boxes[..., 0].isfinite(), boxes.nan_to_num(0.5)
    middle, spread = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) * _SPREAD
    distance = (centres - middle[:, :, None]) / spread.clamp(min=_LEAST_SPREAD / grid)[:, :, None]
    heat = (-distance.square().sum(dim=3) / 2).softmax(dim=2) * present[..., None]
    lesions = present.sum(dim=1, keepdim=True)
    belief = torch.cat([heat.sum(dim=1) / lesions.clamp(min=1), (lesions == 0).float()], dim=1)
    return belief, boxes.gather(1, heat.argmax(dim=1)[..., None].expand(-1, -1, 4))


def _loss(logits: Tensor, proposed: Tensor, belief: Tensor, wanted: Tensor) -> Tensor:
    """An edge's error counts as a share of its box's side, as small lesions are the ones that are boxed badly."""
    sides = (wanted[..., 2:] - wanted[..., :2]).clamp(min=_LEAST_SIDE).repeat(1, 1, 2)
    edge_error = ((proposed - wanted).abs() / sides).sum(dim=2)
    misfit = _IOU_WEIGHT * (1 - _overlap(proposed, wanted)) + _L1_WEIGHT * edge_error
    return functional.cross_entropy(logits, belief) + (belief[:, :-1] * misfit).sum(dim=1).mean()


def _mirrored(local: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The map of tokens is mirrored, and not the picture, which would take the trunk a second pass."""
    return local.flip(2), torch.stack([1 - boxes[..., 2], boxes[..., 1], 1 - boxes[..., 0], boxes[..., 3]], dim=-1)


def fit_finder(
    spec: FinderSpec, frames: Tokens, lesions: Floats, settings: Finding, seed: int, runtime: Runtime, steps_like: int
) -> Trained:
    """`lesions` is `(frames, boxes, 4)`, padded with NaN. It takes the steps of `steps_like` frames."""
    rng, head = np.random.default_rng(seed), FinderHead(spec, seed).to(runtime.device)
    head.mix.to(memory_format=torch.channels_last)
    all_boxes = torch.tensor(lesions, dtype=torch.float32, device=runtime.device)
    stored = np.empty((settings.batch, *frames[0].shape), np.int8)
    restored = torch.empty(stored.shape, dtype=float_type(runtime), device=runtime.device)

    def loss_of(batch: Ints, _epoch: int) -> Tensor:
        np.stack([frames[frame] for frame in batch], out=stored[: len(batch)])
        tokens, boxes = restored[: len(batch)].copy_(torch.from_numpy(stored[: len(batch)])), all_boxes[batch]
        with autocast(runtime):
            local = head.local(tokens, 1 / TOKEN_STEPS)
            if rng.random() < 0.5:
                local, boxes = _mirrored(local, boxes)
            kept = torch.rand(*local.shape[:3], 1, generator=head.generator) >= settings.token_dropout
            logits, proposed = head.conclude(local * (kept / (1 - settings.token_dropout)).to(local))
        return _loss(logits, proposed, *_targets(boxes, head.centres, spec.grid))

    return fit_one_cycle(head, loss_of, len(lesions), steps_like, settings, rng)
