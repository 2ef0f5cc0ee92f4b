"""The members' heads, and how a light one is trained on cached tokens.

A head takes a feature map and the box's aspect, and gives `(batch, passes, classes)` logits. All its randomness
comes from a generator of its own, so members can train side by side in threads.
"""

import math
from collections.abc import Callable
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
from demur.stats.arrays import Floats, Ints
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
    """Reads where things are in the crop, which pooling would lose: the rim of a nodule is not its centre."""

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

    def from_steps(self, steps: Tensor, step: float, aspect: Tensor) -> Tensor:
        """`forward` in training, on tokens that are `steps * step`. Scaling the weights is less work."""
        local = functional.gelu(functional.linear(steps, self.reduce.weight * step, self.reduce.bias))
        return self.conclude(local, aspect)

    def conclude(self, local: Tensor, aspect: Tensor) -> Tensor:
        mixed = functional.gelu(self.mix(self.drop_tokens(local).permute(0, 3, 1, 2)))
        logits: Tensor = self.output(self.drop(mixed.permute(0, 2, 3, 1).flatten(1)[:, None])).float()
        gain = ASPECT_GAIN if self.spec.aspect else 0.0
        return logits + gain * aspect.clamp(-ASPECT_LIMIT, ASPECT_LIMIT)[:, None, None] * self.aspect

    def forward(self, features: Tensor, aspect: Tensor) -> Tensor:
        return self.conclude(self.local(features), aspect)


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

    def __call__(self, rows: Ints, views: Ints) -> Tensor:
        for place, at in enumerate(zip(rows.tolist(), views.tolist(), strict=True)):
            self._steps[place] = self._tokens[at]
        steps = torch.from_numpy(self._steps[: len(rows)]).to(self._restored.device)
        return self._restored[: len(rows)].copy_(steps)


def _loss(logits: Tensor, classes: Tensor, settings: Heads) -> Tensor:
    """`logits` are `(looks, batch, classes)`. A second look, through a loose box, should agree with the first."""
    loss = functional.cross_entropy(
        logits.flatten(0, 1), classes.repeat(len(logits)), label_smoothing=settings.label_smoothing
    )
    if len(logits) == 1:
        return loss
    return loss + settings.agreement * (logits[0] - logits[1]).var(dim=1).mean()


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


def fit_one_cycle(
    head: Exportable,
    loss_of: Callable[[Ints, int], Tensor],
    count: int,
    steps_like: int,
    settings: Heads | Finding,
    rng: np.random.Generator,
) -> Trained:
    """Train a light head on `count` examples, for the steps that `steps_like` would take, or else its own.

    `loss_of` takes a batch of examples' numbers, and the epoch. The last epoch may be partial.
    """
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=settings.weight_decay, fused=True)
    per_epoch, like = math.ceil(count / settings.batch), math.ceil((steps_like or count) / settings.batch)
    steps = like * max(settings.epochs, math.ceil(settings.min_steps / like))  # Small cohorts get more epochs.
    epochs, history = steps / per_epoch, []
    for epoch in range(math.ceil(epochs)):
        losses = []
        for step, batch in enumerate(np.array_split(rng.permutation(count), per_epoch)[: steps - epoch * per_epoch]):
            optimizer.param_groups[0]["lr"] = settings.learning_rate * _one_cycle((epoch + step / per_epoch) / epochs)
            loss = loss_of(batch, epoch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        history.append({"epoch": epoch + 1.0, "loss": float(torch.stack(losses).mean())})
    return Trained(history, head.eval())


def fit_head(
    spec: HeadSpec, examples: Examples, settings: Heads, seed: int, runtime: Runtime, steps_like: int = 0
) -> Trained:
    """Each epoch shows every image once, in the next of its own views, and beside it in a loose one if there is any.

    It takes the optimiser steps of `steps_like` examples, or by default those of its own.
    """
    rng, count, views = np.random.default_rng(seed), len(examples.train), 2 if settings.mirror else 1
    loose_views = examples.inputs.shape[1] - views
    looks = 2 if loose_views else 1
    head, first_view = TokenHead(spec, seed).to(runtime.device).train(), rng.integers(views, size=count)
    classes, aspect = (
        torch.from_numpy(a).to(runtime.device) for a in (examples.train_classes, examples.aspect[examples.train])
    )
    read = TokenReader(examples.inputs, looks * settings.batch, runtime)

    def loss_of(batch: Ints, epoch: int) -> Tensor:
        shown = (first_view[batch] + epoch) % views
        if loose_views:
            shown = np.append(shown, views + (first_view[batch] + epoch) % loose_views)
        tokens = read(np.tile(examples.train[batch], looks), shown)
        with autocast(runtime):
            logits = head.from_steps(tokens, 1 / TOKEN_STEPS, aspect[batch].repeat(looks))[:, 0]
        return _loss(logits.reshape(looks, len(batch), -1), classes[batch], settings)

    return fit_one_cycle(head, loss_of, count, steps_like, settings, rng)
