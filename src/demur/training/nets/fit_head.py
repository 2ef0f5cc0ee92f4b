"""Train one light head on cached tokens."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from demur.data.recipe import Heads
from demur.model.runtime import Runtime
from demur.model.specs import TOKEN_STEPS, HeadSpec
from demur.training.nets.examples import Examples, Trained
from demur.training.nets.heads import TokenHead
from demur.training.nets.tokens import TokenReader

_WARM_UP = 0.3


def one_cycle(progress: float) -> float:
    """The learning rate's share of its peak: a cosine up from a 25th, then a cosine down to nothing."""
    if progress < _WARM_UP:
        return 0.04 + 0.96 * (1 - math.cos(math.pi * progress / _WARM_UP)) / 2
    return (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def epochs_for(settings: Heads, examples: int) -> int:
    """Small cohorts get more epochs, so that they still take `min_steps` steps."""
    return max(settings.epochs, math.ceil(settings.min_steps / math.ceil(examples / settings.batch)))


def _loss(logits: Tensor, classes: Tensor, settings: Heads) -> Tensor:
    """`logits` are `(looks, batch, classes)`. A second look, through a loose box, should agree with the first."""
    loss = functional.cross_entropy(
        logits.flatten(0, 1), classes.repeat(len(logits)), label_smoothing=settings.label_smoothing
    )
    if len(logits) == 1:
        return loss
    return loss + settings.agreement * (logits[0] - logits[1]).var(dim=1).mean()


def fit_head(spec: HeadSpec, examples: Examples, settings: Heads, seed: int, runtime: Runtime) -> Trained:
    """Each epoch shows every image once, in the next of its own views, and beside it in a loose one if there is any."""
    rng, count, views = np.random.default_rng(seed), len(examples.train), 2 if settings.mirror else 1
    loose_views = examples.inputs.shape[1] - views
    looks = 2 if loose_views else 1
    head = TokenHead(spec, seed).to(runtime.device).train()
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=settings.weight_decay, fused=True)
    epochs, steps = epochs_for(settings, count), math.ceil(count / settings.batch)
    first_view, history = rng.integers(views, size=count), []
    classes, aspect = (
        torch.from_numpy(a).to(runtime.device) for a in (examples.train_classes, examples.aspect[examples.train])
    )
    read = TokenReader(examples.inputs, looks * settings.batch, runtime)
    for epoch in range(epochs):
        total = torch.zeros((), device=runtime.device)
        for step, batch in enumerate(np.array_split(rng.permutation(count), steps)):
            optimizer.param_groups[0]["lr"] = settings.learning_rate * one_cycle((epoch + step / steps) / epochs)
            shown = (first_view[batch] + epoch) % views
            if loose_views:
                shown = np.append(shown, views + (first_view[batch] + epoch) % loose_views)
            tokens = read(np.tile(examples.train[batch], looks), shown)
            with runtime.autocast():
                logits = head.from_steps(tokens, 1 / TOKEN_STEPS, aspect[batch].repeat(looks))[:, 0]
            loss = _loss(logits.reshape(looks, len(batch), -1), classes[batch], settings)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
        history.append({"epoch": epoch + 1.0, "loss": float(total) / steps})
    return Trained(head.eval().state_dict(), history)
