"""A model's trunks and heads in torch: for a GPU, for bf16, for Grad-CAM, and where there is no graph."""

import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from demur.data.policy import Scaling
from demur.io.images.pixels import Pixels
from demur.model.cache import Cache
from demur.model.runtime import Runtime
from demur.model.specs import FinderSpec, HeadSpec, Member, TrunkSpec
from demur.stats.arrays import Floats
from demur.training.nets.devices import float_type, scoring
from demur.training.nets.finder import FinderHead
from demur.training.nets.heads import PooledHead, TokenHead, new_head, pool_and_norm
from demur.training.nets.trunk import Trunk
from demur.training.nets.weights import graph_of, load_tensors

Features = NDArray[np.floating[Any]]


def as_batch(images: Sequence[NDArray[Any]], runtime: Runtime) -> Tensor:
    """A batch of the runtime's fixed size, padded with copies of the first image."""
    padded = [*images, *[images[0]] * (runtime.batch - len(images))]
    return torch.from_numpy(np.stack(padded)).to(runtime.device)


def embed(features: Tensor, views: int) -> Tensor:
    """One vector per image: the feature map's mean over positions and views."""
    return torch.unflatten(features.mean(dim=(1, 2), dtype=torch.float32), 0, (views, -1)).mean(dim=0)


def trunk_features(trunk: Trunk, images: Tensor, views: int) -> Tensor:
    """All that a head reads, one view after another: a frozen trunk's tokens, or a fine-tuned one's mean."""
    features: Tensor = trunk(torch.cat([images, images.flip(2)]) if views == 2 else images)
    return features if trunk.spec.layers else features.float().mean(dim=(1, 2), keepdim=True)


@dataclass(frozen=True)
class TorchTrunk:
    """A trunk that is frozen for `runtime`."""

    trunk: Trunk
    runtime: Runtime

    @classmethod
    def load(cls, spec: TrunkSpec, file: Path, runtime: Runtime) -> "TorchTrunk":
        return cls(Trunk.load(spec, file).freeze(runtime), runtime)

    @property
    def engine(self) -> str:
        return f"torch {torch.__version__} timm {timm.__version__}"

    @property
    def spec(self) -> TrunkSpec:
        return self.trunk.spec

    def extract(self, crops: Sequence[Pixels], views: int) -> Features:
        """The features of at most one batch of crops, in their stored type."""
        with scoring(self.runtime):
            features = trunk_features(self.trunk, as_batch(crops, self.runtime), views)
            kept = torch.unflatten(features, 0, (views, -1)).transpose(0, 1)[: len(crops)]
            return kept.to("cpu", torch.float16 if self.spec.layers else torch.float32).contiguous().numpy()


def exported_graph(spec: TrunkSpec | HeadSpec | FinderSpec, file: Path) -> bytes:
    """The ONNX graph for weights that were stored without one."""
    if isinstance(spec, TrunkSpec):
        return graph_of(Trunk.load(spec, file), Cache())
    return graph_of((new_head(spec) if isinstance(spec, HeadSpec) else FinderHead(spec)).eval(), Cache())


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
        self.eval().requires_grad_(False)

    def members_of(self, trunk: int) -> list[int]:
        return [number for number, member in enumerate(self.members) if member.trunk == trunk]

    def views_of(self, trunk: int) -> int:
        return len(self.members[self.members_of(trunk)[0]].views)

    def accelerate(self, runtime: Runtime) -> "Readout":
        self.runtime = runtime
        for head in self.heads:
            head.to(runtime.device)
            if isinstance(head, TokenHead):
                head.reduce.to(float_type(runtime))
        return self

    def _logits(self, trunk: int, features: Tensor, aspect: Tensor) -> Tensor:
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
        inputs = [batch.to(float_type(self.runtime)) if batch.dtype == torch.float16 else batch for batch in batches]
        with scoring(self.runtime):
            logits, embeddings = self(inputs, _aspects(aspects, self.runtime))
        return logits[: len(aspects)].cpu().numpy(), embeddings[: len(aspects)].cpu().numpy()


class Network(nn.Module):
    """Trunks and heads together. It starts as plain fp32 on the CPU."""

    def __init__(self, trunks: Sequence[Trunk], readout: Readout) -> None:
        super().__init__()
        self.trunks, self.readout = list(trunks), readout
        self.parts = nn.ModuleList(trunks)
        self.members, self.heads = readout.members, readout.heads
        self.crops = list(dict.fromkeys(trunk.spec.crop for trunk in trunks))
        self.eval().requires_grad_(False)

    @classmethod
    def load(
        cls,
        trunks: Sequence[TrunkSpec],
        trunk_files: Sequence[Path],
        members: Sequence[Member],
        head_files: Sequence[Path],
    ) -> "Network":
        loaded = [Trunk.load(spec, file) for spec, file in zip(trunks, trunk_files, strict=True)]
        return cls(loaded, Readout(members, head_files))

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

    def gradcam(self, crop: Pixels, towards: Sequence[int], members: Mapping[int, Scaling]) -> Floats:
        """The mean map of `members`, which all take `crop`, for the classes `towards`. It runs from 0 to 1.

        The map is the sum over channels of gradient times activation, at the last layer whose vectors still stand
        for their own place. Where average pooling follows, the gradient is the same everywhere, and this is
        Grad-CAM exactly. A token head or an attention block weighs places differently, so there it is the
        element-wise form (HiResCAM), of each token's difference from the crop's mean token.
        """
        size, image, features = len(crop), torch.tensor(crop[None], device=self.runtime.device), {}
        total = np.zeros((size, size))
        with torch.no_grad():
            for number in members:
                trunk = self.trunks[self.members[number].trunk]
                if norm := _last_attention_norm(trunk):
                    coarse = _map_in_trunk(self, number, norm, image, members[number].scale, towards)
                else:
                    if trunk not in features:
                        features[trunk] = trunk(image)
                    coarse = _map_in_head(self, number, features[trunk], members[number].scale, towards)
                fine = functional.interpolate(coarse.relu()[None], size, mode="bilinear")[0, 0].cpu().numpy()
                total += fine / max(fine.max(), 1e-12)
        return np.asarray(total / max(total.max(), 1e-12))


def _gradient(logits: Tensor, scale: Sequence[float], towards: Sequence[int], activation: Tensor) -> Tensor:
    """Softmax ignores what all logits share, so the class score is the log odds and not one logit."""
    scaled = logits.mean(dim=1)[0] * logits.new_tensor(scale)
    others = [index for index in range(len(scale)) if index not in towards]
    return torch.autograd.grad(scaled[list(towards)].logsumexp(0) - scaled[others].logsumexp(0), activation)[0]


def _centred(activation: Tensor) -> Tensor:
    return activation - activation.mean(dim=(1, 2), keepdim=True)


def _map_in_head(
    network: Network, number: int, features: Tensor, scale: Sequence[float], towards: Sequence[int]
) -> Tensor:
    head = network.heads[number]
    local = head.local(features).float().detach().requires_grad_()
    with torch.enable_grad():
        gradient = _gradient(head.conclude(local, local.new_zeros(1)), scale, towards, local)
    return (gradient * (_centred(local) if isinstance(head, TokenHead) else local)).sum(dim=3)


def _last_attention_norm(trunk: Trunk) -> nn.LayerNorm | None:
    """What feeds a fine-tuned transformer's last attention. After that, any token may hold the lesion."""
    blocks = [
        block for name, block in trunk.named_modules() if re.search(r"\.blocks\.\d+$", name) and hasattr(block, "attn")
    ]
    norm = getattr(blocks[-1], "norm1", None) if blocks and not trunk.spec.layers else None
    return norm if isinstance(norm, nn.LayerNorm) else None


def _as_grid(tokens: Tensor, channels: int) -> Tensor:
    """`(1, side, side, channels)`, without any class or register tokens."""
    flat = (tokens if tokens.shape[-1] == channels else tokens.movedim(1, -1)).reshape(-1, channels)
    side = math.isqrt(len(flat))
    return flat[-(side**2) :].float().reshape(1, side, side, channels)


def _map_in_trunk(
    network: Network, number: int, norm: nn.LayerNorm, image: Tensor, scale: Sequence[float], towards: Sequence[int]
) -> Tensor:
    member, own_thread, outputs = network.members[number], threading.get_ident(), []

    def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if threading.get_ident() == own_thread:  # Other threads are running the same network.
            outputs.append(output.requires_grad_())

    with torch.enable_grad(), norm.register_forward_hook(keep):
        logits = network.heads[number](network.trunks[member.trunk](image), None)
        gradient = _gradient(logits, scale, towards, outputs[0])
    (channels,) = norm.normalized_shape
    # Attention makes the signed sum cancel, so that its sign differs from one training to the next.
    return (_as_grid(gradient, channels) * _centred(_as_grid(outputs[0], channels))).relu().sum(dim=3)
