"""A model's trunks and heads as one network, for inference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from demur.images.pixels import Pixels
from demur.nets import packed
from demur.nets.heads import PooledHead, TokenHead, new_head, pool_and_norm
from demur.nets.runtime import Runtime
from demur.nets.trunk import Trunk
from demur.nets.weights import load_tensors
from demur.schema.crop import Crop
from demur.schema.model import Member, TrunkSpec
from demur.stats.arrays import Floats


def as_batch(images: Sequence[Pixels], runtime: Runtime) -> Tensor:
    """A batch of the runtime's fixed size, padded with copies of the first image."""
    padded = [*images, *[images[0]] * (runtime.batch - len(images))]
    return torch.from_numpy(np.stack(padded)).to(runtime.device)


def with_mirror(images: Tensor) -> Tensor:
    return torch.cat([images, images.flip(2)])


def embed(features: Tensor, views: int) -> Tensor:
    """One vector per image: the feature map's mean over positions and views."""
    return torch.unflatten(features.mean(dim=(1, 2), dtype=torch.float32), 0, (views, -1)).mean(dim=0)


class Network(nn.Module):
    """Starts as plain fp32 on the CPU, which is what the probe checks and what ONNX exports."""

    def __init__(
        self,
        trunks: Sequence[TrunkSpec],
        trunk_files: Sequence[Path],
        members: Sequence[Member],
        head_files: Sequence[Path],
    ) -> None:
        super().__init__()
        self.members, self.runtime = members, Runtime("cpu", "fp32")
        self.trunks = [Trunk.load(spec, file) for spec, file in zip(trunks, trunk_files, strict=True)]
        self.heads: list[TokenHead | PooledHead] = [new_head(member.head) for member in members]
        for head, file in zip(self.heads, head_files, strict=True):
            head.load_state_dict(load_tensors(file))
        self.parts = nn.ModuleList([*self.trunks, *self.heads])
        self.crops = list(dict.fromkeys(spec.crop for spec in trunks))
        self._stacks: dict[int, packed.StackedHeads] = {}
        self._crop_of = [self.crops.index(spec.crop) for spec in trunks]
        self.eval().requires_grad_(False)

    def accelerate(self, runtime: Runtime) -> "Network":
        self.runtime = runtime
        for trunk in self.trunks:
            trunk.freeze(runtime)
        for index in range(len(self.trunks)):
            own = [self.heads[number].to(runtime.device) for number in self._members_of(index)]
            light = [head for head in own if isinstance(head, TokenHead)]
            if light and not light[0].spec.passes and runtime.on_cpu and packed.available(runtime.dtype):
                self._stacks[index] = packed.StackedHeads(light, runtime.dtype)
            for head in light:
                head.reduce.to(runtime.dtype)
        return self

    def _members_of(self, trunk: int) -> list[int]:
        return [number for number, member in enumerate(self.members) if member.trunk == trunk]

    def _logits(self, trunk: int, features: Tensor, aspect: Tensor) -> Tensor:
        if trunk in self._stacks:
            return self._stacks[trunk](features, aspect)
        return torch.cat([self.heads[number](features, aspect) for number in self._members_of(trunk)], dim=1)

    def forward(self, crops: Sequence[Tensor], aspect: Tensor) -> tuple[Tensor, Tensor]:
        """`(batch, members, classes)` logits, and the first trunk's embeddings. `crops` follow `self.crops`."""
        logits: dict[int, Tensor] = {}
        embeddings = []
        for index, trunk in enumerate(self.trunks):
            own = self._members_of(index)
            views = len(self.members[own[0]].views)
            images = crops[self._crop_of[index]]
            features = trunk(with_mirror(images) if views == 2 else images)
            # Strange images excite a fine-tuned trunk weakly, so without the norm they would seem the most typical.
            embeddings.append(embed(features, views) if trunk.spec.layers else pool_and_norm(features))
            averaged = torch.unflatten(self._logits(index, features, aspect.repeat(views)), 0, (views, -1)).mean(dim=0)
            logits.update(zip(own, averaged.chunk(len(own), dim=1), strict=True))
        return torch.cat([logits[number] for number in sorted(logits)], dim=1), embeddings[0]

    def run(self, crops: Sequence[Mapping[Crop, Pixels]], aspects: Sequence[float]) -> tuple[Floats, Floats]:
        """`forward` on at most one batch of views, as arrays."""
        inputs = [as_batch([view[crop] for view in crops], self.runtime) for crop in self.crops]
        aspect = torch.tensor([*aspects, *[0.0] * (len(inputs[0]) - len(aspects))], device=self.runtime.device)
        with torch.inference_mode():
            logits, embeddings = self(inputs, aspect)
        return logits[: len(crops)].cpu().numpy(), embeddings[: len(crops)].cpu().numpy()
