"""A model's trunks and heads, for inference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.errors import ModelError
from demur.images.pixels import Pixels
from demur.nets import packed
from demur.nets.heads import PooledHead, TokenHead, new_head, pool_and_norm
from demur.nets.runtime import Runtime
from demur.nets.trunk import Trunk
from demur.nets.weights import load_tensors
from demur.schema.crop import Crop
from demur.schema.model import Member, TrunkSpec
from demur.stats.arrays import Floats

Features = NDArray[np.floating[Any]]

_STACK_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


def as_batch(images: Sequence[NDArray[Any]], runtime: Runtime) -> Tensor:
    """A batch of the runtime's fixed size, padded with copies of the first image."""
    padded = [*images, *[images[0]] * (runtime.batch - len(images))]
    return torch.from_numpy(np.stack(padded)).to(runtime.device)


def with_mirror(images: Tensor) -> Tensor:
    return torch.cat([images, images.flip(2)])


def embed(features: Tensor, views: int) -> Tensor:
    """One vector per image: the feature map's mean over positions and views."""
    return torch.unflatten(features.mean(dim=(1, 2), dtype=torch.float32), 0, (views, -1)).mean(dim=0)


def trunk_features(trunk: Trunk, images: Tensor, views: int) -> Tensor:
    """All that a head reads, one view after another: a frozen trunk's tokens, or a fine-tuned one's mean."""
    features: Tensor = trunk(with_mirror(images) if views == 2 else images)
    return features if trunk.spec.layers else features.float().mean(dim=(1, 2), keepdim=True)


def feature_type(spec: TrunkSpec, views: int) -> np.dtype[Any]:
    """One image's features as they are stored. Half precision holds normed bf16 tokens exactly."""
    if spec.layers:
        return np.dtype((np.float16, (views, spec.grid, spec.grid, spec.channels)))
    return np.dtype((np.float32, (views, 1, 1, spec.channels)))


def extract(trunk: Trunk, crops: Sequence[Pixels], views: int, runtime: Runtime) -> Features:
    """The features of at most one batch of crops, in their stored type."""
    with torch.inference_mode():
        features = torch.unflatten(trunk_features(trunk, as_batch(crops, runtime), views), 0, (views, -1))
        kept = features.transpose(0, 1)[: len(crops)]
        return kept.to("cpu", torch.float16 if trunk.spec.layers else torch.float32).contiguous().numpy()


def _aspects(aspects: Sequence[float], runtime: Runtime) -> Tensor:
    return torch.tensor([*aspects, *[0.0] * (runtime.batch - len(aspects))], device=runtime.device)


class Readout(nn.Module):
    """The members' heads: each trunk's features in, logits and an embedding out."""

    def __init__(self, members: Sequence[Member], head_files: Sequence[Path]) -> None:
        super().__init__()
        self.members, self.runtime = members, Runtime("cpu", "fp32")
        self.heads: list[TokenHead | PooledHead] = [new_head(member.head) for member in members]
        for head, file in zip(self.heads, head_files, strict=True):
            head.load_state_dict(load_tensors(file))
        self.parts = nn.ModuleList(self.heads)
        self._stacks: dict[int, packed.StackedHeads] = {}
        self.eval().requires_grad_(False)

    def members_of(self, trunk: int) -> list[int]:
        return [number for number, member in enumerate(self.members) if member.trunk == trunk]

    def views_of(self, trunk: int) -> int:
        return len(self.members[self.members_of(trunk)[0]].views)

    def _stacked(self, heads: Sequence[TokenHead]) -> packed.StackedHeads:
        """The heads on our own kernels, once they have been seen to give the plain heads' logits."""
        stack, spec = packed.StackedHeads(heads, self.runtime.dtype), heads[0].spec
        tokens = torch.randn(2, spec.grid, spec.grid, spec.channels, generator=torch.Generator().manual_seed(0))
        aspect = torch.tensor([-1.0, 1.0])
        plain = torch.cat([head(tokens, aspect) for head in heads], dim=1)
        error = (stack(tokens.to(self.runtime.dtype), aspect) - plain).abs().max() / plain.abs().max().clamp(min=1)
        if not error <= _STACK_TOLERANCE[self.runtime.precision]:
            raise ModelError(
                f"The fast kernels give other logits than the plain heads here, by {error:.3g}, with torch "
                f"{torch.__version__}. Set the environment variable {packed.SWITCH}=1 to run without them."
            )
        return stack

    def accelerate(self, runtime: Runtime) -> "Readout":
        self.runtime = runtime
        for trunk in {member.trunk for member in self.members}:
            own = [self.heads[number].to(runtime.device) for number in self.members_of(trunk)]
            light = [head for head in own if isinstance(head, TokenHead)]
            if light and not light[0].spec.passes and runtime.on_cpu and packed.available(runtime.dtype):
                self._stacks[trunk] = self._stacked(light)
            for head in light:
                head.reduce.to(runtime.dtype)
        return self

    def _logits(self, trunk: int, features: Tensor, aspect: Tensor) -> Tensor:
        if trunk in self._stacks:
            return self._stacks[trunk](features, aspect)
        return torch.cat([self.heads[number](features, aspect) for number in self.members_of(trunk)], dim=1)

    def forward(self, features: Sequence[Tensor], aspect: Tensor) -> tuple[Tensor, Tensor]:
        """`(batch, members, classes)` logits, and the first trunk's embeddings."""
        logits: dict[int, Tensor] = {}
        for trunk, own in enumerate(features):
            members, views = self.members_of(trunk), self.views_of(trunk)
            averaged = torch.unflatten(self._logits(trunk, own, aspect.repeat(views)), 0, (views, -1)).mean(dim=0)
            logits.update(zip(members, averaged.chunk(len(members), dim=1), strict=True))
        # Strange images excite a fine-tuned trunk weakly, so without the norm they would seem the most typical.
        reads_tokens = self.members[0].head.kind == "tokens"
        embedding = embed(features[0], self.views_of(0)) if reads_tokens else pool_and_norm(features[0])
        return torch.cat([logits[number] for number in sorted(logits)], dim=1), embedding

    def run(self, features: Sequence[Sequence[Features]], aspects: Sequence[float]) -> tuple[Floats, Floats]:
        """`forward` on at most one batch, as arrays. `features` has each image's, for each trunk."""
        batches = [as_batch(own, self.runtime).transpose(0, 1).flatten(0, 1) for own in features]
        inputs = [batch.to(self.runtime.dtype) if batch.dtype == torch.float16 else batch for batch in batches]
        with torch.inference_mode():
            logits, embeddings = self(inputs, _aspects(aspects, self.runtime))
        return logits[: len(aspects)].cpu().numpy(), embeddings[: len(aspects)].cpu().numpy()


class Network(nn.Module):
    """Trunks and heads together. It starts as plain fp32 on the CPU, which is what ONNX exports."""

    def __init__(self, trunks: Sequence[Trunk], readout: Readout) -> None:
        super().__init__()
        self.trunks, self.readout = list(trunks), readout
        self.parts = nn.ModuleList(trunks)
        self.members, self.heads = readout.members, readout.heads
        self.crops = list(dict.fromkeys(trunk.spec.crop for trunk in trunks))
        self.eval().requires_grad_(False)

    @property
    def runtime(self) -> Runtime:
        return self.readout.runtime

    def accelerate(self, runtime: Runtime) -> "Network":
        for trunk in self.trunks:
            trunk.freeze(runtime)
        self.readout.accelerate(runtime)
        return self

    def forward(self, crops: Sequence[Tensor], aspect: Tensor) -> tuple[Tensor, Tensor]:
        """As `Readout.forward`, from pixels. `crops` follow `self.crops`."""
        features = [
            trunk_features(trunk, crops[self.crops.index(trunk.spec.crop)], self.readout.views_of(index))
            for index, trunk in enumerate(self.trunks)
        ]
        return self.readout.forward(features, aspect)

    def run(self, crops: Sequence[Mapping[Crop, Pixels]], aspects: Sequence[float]) -> tuple[Floats, Floats]:
        """`forward` on at most one batch of views, as arrays."""
        inputs = [as_batch([view[crop] for view in crops], self.runtime) for crop in self.crops]
        with torch.inference_mode():
            logits, embeddings = self(inputs, _aspects(aspects, self.runtime))
        return logits[: len(crops)].cpu().numpy(), embeddings[: len(crops)].cpu().numpy()
