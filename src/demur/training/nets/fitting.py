"""What all training shares: its examples and result, the schedule of light heads, and checkpoints."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from demur.data.recipe import Finding, Heads
from demur.progress import say
from demur.stats.arrays import Floats, Ints
from demur.training.nets.weights import Exportable, load_tensors, save_tensors

History = list[dict[str, float]]
_WARM_UP = 0.3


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


def step_count(settings: Heads | Finding, examples: int) -> int:
    """The optimiser steps for so many examples. Small cohorts get more epochs, so that they take `min_steps`."""
    per_epoch = math.ceil(examples / settings.batch)
    return per_epoch * max(settings.epochs, math.ceil(settings.min_steps / per_epoch))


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
    per_epoch, steps = math.ceil(count / settings.batch), step_count(settings, steps_like or count)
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


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return _as_tensor(digest.digest())


def _read_verified(path: Path) -> dict[str, Tensor] | None:
    """The tensors, or None if they are not those that were saved."""
    try:
        tensors = {name: tensor.clone() for name, tensor in load_tensors(path).items()}
    except (SafetensorError, RuntimeError):
        return None
    stated = tensors.pop("checksum", None)
    return tensors if stated is not None and stated.tolist() == _checksum(tensors).tolist() else None


@dataclass
class Checkpoint:
    """A network, its optimiser, its best weights so far and a line of history for each finished epoch.

    Schedules and early stopping are worked out from the history, and each epoch seeds its own
    randomness, so nothing else is needed to carry on exactly.
    """

    path: Path
    network: nn.Module
    optimizer: torch.optim.Optimizer
    history: History = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def resume(self) -> None:
        """Carry on from the file, if there is one. A damaged one is dropped, and nothing is taken from it."""
        if not self.path.exists():
            return
        tensors = _read_verified(self.path)
        if tensors is None:
            say(f"Note: The checkpoint {self.path} is damaged, so this member's training starts again.")
            self.path.unlink()
            return
        self.network.load_state_dict(_under("now.", tensors))
        self.best, self.history = _under("best.", tensors), json.loads(tensors["history"].numpy().tobytes())
        state = self.optimizer.state_dict()
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            # The fused optimiser walks memory in order, so its moments must be laid out as their parameter is.
            if saved := _under(f"optimizer.{index}.", tensors):
                state["state"][index] = {
                    name: value if name == "step" else torch.empty_like(parameter).copy_(value)
                    for name, value in saved.items()
                }
        self.optimizer.load_state_dict(state)

    def finish_epoch(self, record: dict[str, float], is_best: bool) -> None:
        self.history.append(record)
        now = self.network.state_dict()
        if is_best:
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in now.items()}
        groups = {"now": now, "best": self.best}
        groups |= {f"optimizer.{index}": state for index, state in self.optimizer.state_dict()["state"].items()}
        tensors = {
            f"{group}.{name}": tensor.cpu().contiguous()
            for group, part in groups.items()
            for name, tensor in part.items()
        }
        tensors["history"] = _as_tensor(json.dumps(self.history).encode())
        save_tensors(tensors | {"checksum": _checksum(tensors)}, self.path)
