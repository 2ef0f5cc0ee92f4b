"""Train a whole network on augmented crops, epoch by epoch, from a checkpoint if there is one."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

import numpy as np
import safetensors.torch
import torch
from scipy.special import log_softmax
from torch import Tensor, nn
from torch.nn import functional

from demur.data.recipe import Augment, Finetune, Recipe
from demur.errors import FitError
from demur.files import atomic
from demur.model.cache import read_sealed, seal
from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec
from demur.progress import duration, say
from demur.stats.arrays import Floats, Ints
from demur.stats.metrics import Ranking
from demur.training.nets.devices import autocast
from demur.training.nets.heads import Examples, Head, History, Trained, new_head
from demur.training.nets.trunk import Trunk
from demur.training.nets.weights import serialise

_BLUR_REACH = 2

_SCORING_BATCH = 32


def _geometry(settings: Augment, draws: Tensor) -> Tensor:
    """An affine matrix per image, from output to input coordinates. `draws` are uniform on -1 to 1."""
    angle, shear = torch.deg2rad(draws[0] * settings.rotation), torch.deg2rad(draws[1] * settings.shear).tan()
    zoom = 1 / (1 + draws[2] * settings.scale)
    across = torch.where((draws[3] < 0) & settings.mirror, -zoom, zoom)
    down = torch.where((draws[4] < 0) & settings.upside_down, -zoom, zoom)
    cos, sin, shift = angle.cos(), angle.sin(), draws[5:7] * 2 * settings.translation
    entries = [across * cos, across * (cos * shear - sin), shift[0], down * sin, down * (sin * shear + cos), shift[1]]
    return torch.stack(entries, dim=1).view(-1, 2, 3)


def _blurred(images: Tensor, sigma: Tensor) -> Tensor:
    """A separable Gaussian with its own width for each image."""
    offsets = torch.arange(-_BLUR_REACH, _BLUR_REACH + 1, device=images.device)
    kernel = torch.softmax(-((offsets / sigma[:, None]) ** 2) / 2, dim=1).repeat_interleave(images.shape[1], dim=0)
    planes = functional.pad(images.flatten(0, 1)[None], [_BLUR_REACH] * 4, mode="replicate")
    for shape in ((-1, 1), (1, -1)):
        planes = functional.conv2d(planes, kernel.view(len(kernel), 1, *shape), groups=len(kernel))
    return planes.view_as(images)


def augment(crops: Tensor, settings: Augment, generator: torch.Generator) -> Tensor:
    """Flip, rotate, shift, scale and shear; then brightness, contrast, blur and sharpness.

    In and out are `(batch, size, size, channels)`, from 0 to 255. Corners that turn into view are black.
    """
    uniform = torch.rand(12, len(crops), generator=generator).to(crops.device)
    draws, images = 2 * uniform - 1, crops.permute(0, 3, 1, 2).float().contiguous()
    grid = functional.affine_grid(_geometry(settings, draws), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, align_corners=False)
    images = (images * (1 + draws[7] * settings.brightness).view(-1, 1, 1, 1)).clamp_(0, 255)
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    images = torch.lerp(mean, images, (1 + draws[8] * settings.contrast).view(-1, 1, 1, 1))
    if (chosen := uniform[9] < settings.blur_chance).any():
        images[chosen] = _blurred(images[chosen], (uniform[10][chosen] * settings.blur_sigma).clamp(min=0.1))
    if (chosen := uniform[11] < settings.sharpness_chance).any():
        part = images[chosen]
        images[chosen] = torch.lerp(_blurred(part, torch.full_like(uniform[11][chosen], 0.6)), part, settings.sharpness)
    return images.clamp_(0, 255).permute(0, 2, 3, 1)


@contextmanager
def seeded(seed: int, epoch: int, runtime: Runtime) -> Iterator[tuple[np.random.Generator, torch.Generator]]:
    """Randomness that depends on the seed and the epoch alone.

    Backbones draw on torch's global generators, so the CPU's and this device's are seeded, and put back after.
    """
    rng, device = np.random.default_rng([seed, epoch]), torch.device(runtime.device)
    global_seed = int(rng.integers(2**62))
    borrowed = nullcontext() if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    with torch.random.fork_rng(devices=[]), borrowed:
        torch.default_generator.manual_seed(global_seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(global_seed)
        elif device.type == "mps":
            torch.mps.manual_seed(global_seed)
        yield rng, torch.Generator().manual_seed(int(rng.integers(2**62)))


def crops_of(examples: Examples, rows: Ints, runtime: Runtime) -> Tensor:
    return torch.from_numpy(examples.inputs[rows]).to(runtime.device)


def apply_in_batches(function: Callable[[Tensor], Tensor], examples: Examples, rows: Ints, runtime: Runtime) -> Floats:
    with torch.no_grad(), autocast(runtime):
        batches = (rows[at : at + _SCORING_BATCH] for at in range(0, len(rows), _SCORING_BATCH))
        return torch.cat([function(crops_of(examples, batch, runtime)).float().cpu() for batch in batches]).numpy()


def epoch_order(classes: Ints, balanced: bool, rng: np.random.Generator) -> Ints:
    """A shuffle, or as many draws with replacement, each class as likely as another."""
    if not balanced:
        return rng.permutation(len(classes))
    weights = 1 / np.bincount(classes)[classes]
    return rng.choice(len(classes), len(classes), p=weights / weights.sum())


def best_epoch(history: History) -> int:
    """The index of the highest monitored value. Small sets tie often; the lower loss then wins."""
    return max(range(len(history)), key=lambda at: (history[at]["monitored"], -history[at]["stop_loss"]))


def rate_factor(settings: Finetune, history: History) -> float:
    """The share of the learning rates that the next epoch uses."""
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * len(history) / settings.epochs)) / 2
    factor, best, stale = 1.0, -math.inf, 0
    for record in history:
        best, stale = (record["monitored"], 0) if record["monitored"] > best else (best, stale + 1)
        if stale == settings.plateau_epochs:
            factor, stale = factor * settings.plateau_factor, 0
    return factor


def should_stop(settings: Finetune, history: History) -> bool:
    """Patience only runs once the backbone is unfrozen, or the frozen phase could end the training."""
    if not history:
        return False
    waited = len(history) - max(best_epoch(history) + 1, settings.frozen_epochs)
    return len(history) >= settings.epochs or waited >= settings.patience


class Finetuner:
    def __init__(self, trunk: Trunk, head: Head, settings: Finetune, changes: Augment, runtime: Runtime) -> None:
        self.trunk, self.head, self.settings, self.changes, self.runtime = (trunk, head, settings, changes, runtime)
        self.network = nn.ModuleList([trunk, head]).to(runtime.device)
        trunk.backbone.to(memory_format=torch.channels_last)
        kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        groups = [{"params": part.parameters()} for part in (trunk, head)]
        self.optimizer = kind(groups, weight_decay=settings.weight_decay, fused=True)

    def logits(self, crops: Tensor) -> Tensor:
        logits: Tensor = self.head(self.trunk(crops), None)
        return logits

    def train_epoch(self, examples: Examples, history: History, seed: int) -> float:
        """The epoch after `history`. Returns its mean loss."""
        settings, factor = self.settings, rate_factor(self.settings, history)
        for group, rate in zip(
            self.optimizer.param_groups, (settings.backbone_learning_rate, settings.learning_rate), strict=True
        ):
            group["lr"] = rate * factor
        unfrozen = len(history) >= settings.frozen_epochs
        self.trunk.train(unfrozen).requires_grad_(unfrozen)
        self.head.train()
        total = torch.zeros((), device=self.runtime.device)
        with seeded(seed, len(history), self.runtime) as (rng, generator):
            self.head.generator.manual_seed(int(rng.integers(2**62)))
            order = epoch_order(examples.train_classes, settings.balanced_sampler, rng)
            batches = np.array_split(order, math.ceil(len(order) / settings.batch))
            for start in range(0, len(batches), settings.accumulate):
                together = batches[start : start + settings.accumulate]
                for batch in together:
                    crops = augment(crops_of(examples, examples.train[batch], self.runtime), self.changes, generator)
                    with autocast(self.runtime):
                        logits = self.logits(crops)[:, 0]
                    classes = torch.from_numpy(examples.train_classes[batch]).to(self.runtime.device)
                    loss = functional.cross_entropy(logits, classes, label_smoothing=settings.label_smoothing)
                    (loss / len(together)).backward()
                    total += loss.detach()
                if settings.clip:
                    nn.utils.clip_grad_norm_(self.network.parameters(), settings.clip)
                self.optimizer.step()
                self.optimizer.zero_grad()
        self.network.eval()
        return float(total) / len(batches)

    def validate(self, examples: Examples) -> dict[str, float]:
        logits = apply_in_batches(self.logits, examples, examples.stop, self.runtime).mean(axis=1)
        if not np.isfinite(logits).all():
            raise FitError("Fine-tuning diverged. Lower finetune.learning_rate and finetune.backbone_learning_rate.")
        log_probability, classes = log_softmax(logits.astype(float), axis=1), examples.stop_classes
        rows, score = np.arange(len(classes)), np.exp(log_probability[:, examples.positive]).sum(axis=1)
        if self.settings.monitor == "accuracy":
            monitored = np.mean(logits.argmax(axis=1) == classes)
        else:
            monitored = Ranking.of(np.isin(classes, examples.positive), score).areas(rows)[1]
        return {"stop_loss": float(-log_probability[rows, classes].mean()), "monitored": float(monitored)}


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


@dataclass(frozen=True)
class NetworkRun:
    """The training of one whole network. `name` is for its progress lines."""

    name: str
    examples: Examples
    recipe: Recipe
    seed: int
    runtime: Runtime
    checkpoint_file: Path

    def train(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        epoch_after: Callable[[History], dict[str, float]],
        is_finished: Callable[[History], bool],
    ) -> History:
        """Train, from the checkpoint if there is one, and leave `network` with its best epoch's weights."""
        state = Checkpoint(self.checkpoint_file, network, optimizer)
        state.resume()
        while not is_finished(state.history):
            started, record = monotonic(), {"epoch": len(state.history) + 1.0} | epoch_after(state.history)
            state.finish_epoch(record, best_epoch([*state.history, record]) == len(state.history))
            say(
                f"{self.name}, epoch {len(state.history)}: loss {record['loss']:.3f}, "
                f"validation {record['monitored']:.3f} ({duration(monotonic() - started)})"
            )
        network.eval().load_state_dict(state.best)
        return state.history


def finetune(trunk: Trunk, spec: HeadSpec, run: NetworkRun) -> Trained:
    tuner = Finetuner(trunk, new_head(spec, run.seed), run.recipe.finetune, run.recipe.augment, run.runtime)

    def epoch_after(history: History) -> dict[str, float]:
        return {"loss": tuner.train_epoch(run.examples, history, run.seed)} | tuner.validate(run.examples)

    history = run.train(tuner.network, tuner.optimizer, epoch_after, partial(should_stop, tuner.settings))
    return Trained(history, tuner.head, trunk)
