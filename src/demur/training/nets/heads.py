"""The members' heads, and how a light one is trained on cached tokens.

A head takes a feature map and the box's aspect, and gives `(batch, passes, classes)` logits. All its randomness
comes from a generator of its own, so folds can train side by side in threads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from demur.data.recipe import Finding, Heads
from demur.model.runtime import Runtime
from demur.model.specs import ASPECT_GAIN, ASPECT_LIMIT, TOKEN_STEPS, HeadSpec
from demur.stats.arrays import Bools, Floats, Ints
from demur.training.nets.devices import autocast, float_type
from demur.training.nets.weights import Exportable

History = list[dict[str, float]]
_WARM_UP = 0.3


class Dropout(nn.Module):
    """Ordinary dropout in training. At inference it is off, or gives one output for each MC pass.

    A pass's mask is drawn once and saved with the weights, so a case's passes differ from one
    another but never from one run or batch to the next. No other layer is put in training mode.
    """

    masks: Tensor

    def __init__(self, rate: float, features: int, passes: int, generator: torch.Generator) -> None:
        super().__init__()
        self.rate, self.generator = rate, generator
        self.register_buffer("masks", torch.rand(passes, features, generator=generator) >= rate)

    def forward(self, x: Tensor) -> Tensor:
        """The last axis is the one dropped. Outside training, the one before it is the passes."""
        if self.training:
            kept = (torch.rand(*x.shape[:-1], self.masks.shape[1], generator=self.generator) >= self.rate).to(x.device)
        elif len(self.masks):
            kept = self.masks
        else:
            return x
        return x * (kept.to(x.dtype) / (1 - self.rate))


def initialise(network: nn.Module, generator: torch.Generator) -> None:
    """torch's default initialisation, from a generator of the network's own."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            bound = layer.to_empty(device="cpu").weight[0].numel() ** -0.5
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=generator)
    network.eval()


def example_map(grid: int, channels: int) -> Tensor:
    """`(1, grid, grid, channels)` features, the same every time."""
    return torch.randn(1, grid, grid, channels, generator=torch.Generator().manual_seed(0))


class Head(Exportable):
    spec: HeadSpec

    def __init__(self, spec: HeadSpec, seed: int) -> None:
        super().__init__()
        self.spec, self.generator = spec, torch.Generator().manual_seed(seed)

    def example(self) -> tuple[Tensor, ...]:
        grid = self.spec.grid if self.spec.kind == "tokens" else 1
        return example_map(grid, self.spec.channels), torch.tensor([0.3])


class TokenHead(Head):
    """Reads where things are in the crop, which pooling would lose: the rim of a nodule is not its centre.

    It is given the box's aspect because resizing erases the taller-than-wide sign.
    """

    def __init__(self, spec: HeadSpec, seed: int) -> None:
        super().__init__(spec, seed)
        flat = spec.hidden * ((spec.grid + 1) // 2) ** 2
        self.reduce = nn.Linear(spec.channels, spec.width, device="meta")
        self.drop_tokens = Dropout(spec.dropout[0], 1, 0, self.generator)
        self.mix = nn.Conv2d(spec.width, spec.hidden, 3, stride=2, padding=1, device="meta")
        self.drop = Dropout(spec.dropout[1], flat, spec.passes, self.generator)
        self.output = nn.Linear(flat, spec.classes, device="meta")
        self.aspect = nn.Parameter(torch.zeros(spec.classes))
        initialise(self, self.generator)

    def local(self, features: Tensor) -> Tensor:
        """What the head makes of each token alone."""
        return functional.gelu(self.reduce(features))

    def conclude(self, local: Tensor, aspect: Tensor) -> Tensor:
        mixed = functional.gelu(self.mix(self.drop_tokens(local).permute(0, 3, 1, 2)))
        logits: Tensor = self.output(self.drop(mixed.permute(0, 2, 3, 1).flatten(1)[:, None])).float()
        gain = ASPECT_GAIN if self.spec.aspect else 0.0
        return logits + gain * aspect.clamp(-ASPECT_LIMIT, ASPECT_LIMIT)[:, None, None] * self.aspect

    def forward(self, features: Tensor, aspect: Tensor) -> Tensor:
        return self.conclude(self.local(features), aspect)


def logits_together(heads: Sequence[TokenHead], steps: Tensor, aspect: Tensor) -> Tensor:
    """`(heads, batch, classes)`: each head's `forward` in training, on tokens that are `steps / TOKEN_STEPS`.

    Nearly all of a head's work is its first layer, and one wide product does that for all of them.
    """
    weight, bias = torch.cat([own.reduce.weight for own in heads]), torch.cat([own.reduce.bias for own in heads])
    local = functional.gelu(functional.linear(steps, weight * (1 / TOKEN_STEPS), bias)).chunk(len(heads), dim=-1)
    return torch.stack([head.conclude(own, aspect)[:, 0] for head, own in zip(heads, local, strict=True)])


class PooledHead(Head):
    """The papers' head: average pooling, an optional SE block, and dropout before each linear layer."""

    def __init__(self, spec: HeadSpec, seed: int) -> None:
        super().__init__(spec, seed)
        squeezed, width = max(spec.channels // max(spec.se_reduction, 1), 1), spec.hidden or spec.channels
        self.excite = (
            nn.Sequential(
                nn.Linear(spec.channels, squeezed, bias=False, device="meta"),
                nn.ReLU(),
                nn.Linear(squeezed, spec.channels, bias=False, device="meta"),
                nn.Sigmoid(),
            )
            if spec.se_reduction
            else None
        )
        hidden = [nn.Linear(spec.channels, width, device="meta"), nn.ReLU()] if spec.hidden else []
        self.classify = nn.Sequential(
            Dropout(spec.dropout[0], spec.channels, spec.passes, self.generator),
            *hidden,
            Dropout(spec.dropout[1], width, spec.passes, self.generator),
            nn.Linear(width, spec.classes, device="meta"),
        )
        initialise(self, self.generator)

    def local(self, features: Tensor) -> Tensor:
        """The map, scaled so that its mean over places is the normed vector that the head reads.

        Grad-CAM starts here. Differentiating the norm as well would cancel the very features that a
        lesion excites most, and light up everything else.
        """
        pooled = features.float().mean(dim=(1, 2), keepdim=True)
        variance, mean = torch.var_mean(pooled, dim=3, keepdim=True, correction=0)
        return (features - mean) / (variance + 1e-5).sqrt()

    def conclude(self, local: Tensor, aspect: Tensor) -> Tensor:
        return self._classify(local.mean(dim=(1, 2)))

    def forward(self, features: Tensor, aspect: Tensor) -> Tensor:
        """Backbones end on very different scales. This norm is the one that ConvNeXt's own head starts with."""
        return self._classify(functional.layer_norm(features.float().mean(dim=(1, 2)), features.shape[-1:]))

    def _classify(self, pooled: Tensor) -> Tensor:
        if self.excite is not None:
            pooled = pooled * self.excite(pooled)
        logits: Tensor = self.classify(pooled[:, None])
        return logits.float()


AnyHead = TokenHead | PooledHead


def new_head(spec: HeadSpec, seed: int = 0) -> AnyHead:
    return TokenHead(spec, seed) if spec.kind == "tokens" else PooledHead(spec, seed)


def token_bytes(tokens: NDArray[np.float16]) -> NDArray[np.int8]:
    """Half the memory of the stored tokens, so that a large cohort's epochs need not wait for the disk."""
    return (torch.tensor(tokens, dtype=torch.float32) * TOKEN_STEPS).round().to(torch.int8).numpy()


class TokenReader:
    """Batches of whole steps, in the runtime's type. Each batch is good until the next is read.

    The buffers are reused because fresh ones of this size come from the operating system page by
    page, which took longer than the head's arithmetic.
    """

    def __init__(self, tokens: NDArray[np.int8], batch: int, runtime: Runtime) -> None:
        self._tokens, self._steps = tokens, np.empty((batch, *tokens.shape[2:]), np.int8)
        self._restored = torch.empty(self._steps.shape, dtype=float_type(runtime), device=runtime.device)

    def __call__(self, rows: Ints, views: Ints, flipped: Bools) -> Tensor:
        for place, (row, view, flip) in enumerate(zip(rows.tolist(), views.tolist(), flipped.tolist(), strict=True)):
            self._steps[place] = self._tokens[row, view, :, :: -1 if flip else 1]
        steps = torch.from_numpy(self._steps[: len(rows)]).to(self._restored.device)
        return self._restored[: len(rows)].copy_(steps)


def _losses(logits: Tensor, classes: Tensor, settings: Heads) -> Tensor:
    """Each head's, from `(heads, looks, batch, classes)`. A look through a loose box should agree with the first."""
    losses = functional.cross_entropy(
        logits.movedim(3, 1),
        classes.expand(logits.shape[:3]),
        reduction="none",
        label_smoothing=settings.label_smoothing,
    ).mean(dim=(1, 2))
    if logits.shape[1] == 1:
        return losses
    return losses + settings.agreement * (logits[:, 0] - logits[:, 1]).var(dim=2).mean(dim=1)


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


@dataclass(frozen=True)
class Trained:
    """`trunk` is None where it stayed frozen, and `head` where there is none."""

    history: History
    head: Exportable | None = None
    trunk: Exportable | None = None


def _one_cycle(progress: float) -> float:
    """The learning rate's share of its peak: a cosine up from a 25th, then a cosine down to nothing."""
    if progress < _WARM_UP:
        return 0.04 + 0.96 * (1 - math.cos(math.pi * progress / _WARM_UP)) / 2
    return (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def step_count(settings: Heads | Finding, examples: float) -> int:
    """Optimiser steps for so many training examples. A small cohort gets more epochs."""
    return max(settings.epochs * math.ceil(examples / settings.batch), settings.min_steps)


def fit_one_cycle(
    heads: Sequence[Exportable],
    losses_of: Callable[[Ints, int], Tensor],
    count: int,
    steps: int,
    settings: Heads | Finding,
    rng: np.random.Generator,
) -> list[Trained]:
    """Train light heads on the same batches of `count` examples. The last epoch may be partial.

    `losses_of` takes a batch of examples' numbers and the epoch, and gives each head's loss.
    """
    parameters = [own for head in heads for own in head.parameters()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
    per_epoch, by_epoch = math.ceil(count / settings.batch), []
    for epoch, done in enumerate(range(0, steps, per_epoch)):
        losses = []
        for step, batch in enumerate(np.array_split(rng.permutation(count), per_epoch)[: steps - done], done):
            optimizer.param_groups[0]["lr"] = settings.learning_rate * _one_cycle(step / steps)
            loss = losses_of(batch, epoch)
            loss.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        by_epoch.append(torch.stack(losses).mean(dim=0).tolist())
    return [
        Trained([{"epoch": epoch + 1.0, "loss": loss} for epoch, loss in enumerate(losses)], head.eval())
        for head, losses in zip(heads, zip(*by_epoch, strict=True), strict=True)
    ]


def fit_heads(
    spec: HeadSpec, examples: Examples, settings: Heads, seeds: Sequence[int], runtime: Runtime, steps: int
) -> list[Trained]:
    """A head for each seed. They see the same batches, and differ in their first weights and their dropout.

    Each epoch shows every image once, and beside it a loose view if there is any. Every other epoch it is mirrored.
    Where no mirror image went through the trunk, its map of tokens is flipped, which teaches as well at no cost.
    """
    rng, count, views = np.random.default_rng(seeds[0]), len(examples.train), settings.views
    loose_views = examples.inputs.shape[1] - views
    looks, first_turn = 2 if loose_views else 1, rng.integers(2, size=count)
    heads = [TokenHead(spec, seed).to(runtime.device).train() for seed in seeds]
    classes, aspect = (
        torch.from_numpy(a).to(runtime.device) for a in (examples.train_classes, examples.aspect[examples.train])
    )
    read = TokenReader(examples.inputs, looks * settings.batch, runtime)

    def losses_of(batch: Ints, epoch: int) -> Tensor:
        turn = first_turn[batch] + epoch
        shown, flipped = turn % views, (turn % 2 == 1) & (settings.mirror and views == 1)
        if loose_views:
            shown = np.append(shown, views + turn % loose_views)
            flipped = np.append(flipped, (rng.random(len(batch)) < 0.5) & settings.mirror)
        tokens = read(np.tile(examples.train[batch], looks), shown, flipped)
        with autocast(runtime):
            logits = logits_together(heads, tokens, aspect[batch].repeat(looks))
        return _losses(logits.unflatten(1, (looks, -1)), classes[batch], settings)

    return fit_one_cycle(heads, losses_of, count, steps, settings, rng)
