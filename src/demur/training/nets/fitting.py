"""What all training shares: its examples and result, the schedule of light heads, and checkpoints."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.data.recipe import Finding, Heads
from demur.files import atomic
from demur.model.cache import read_sealed, seal
from demur.progress import say
from demur.stats.arrays import Floats, Ints
from demur.training.nets.weights import Exportable, serialise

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


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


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
        content = read_sealed(self.path)
        if content is None:
            say(f"Note: The checkpoint {self.path} is damaged, so this member's training starts again.")
            self.path.unlink()
            return
        tensors = safetensors.torch.load(bytes(content))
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
        tensors = {f"{group}.{name}": tensor for group, part in groups.items() for name, tensor in part.items()}
        tensors["history"] = torch.frombuffer(bytearray(json.dumps(self.history).encode()), dtype=torch.uint8)
        content = serialise(tensors)
        with atomic(self.path) as scratch, scratch.open("wb") as file:
            file.writelines([content, seal(self.path, content)])
