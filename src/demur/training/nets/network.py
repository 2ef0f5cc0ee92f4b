"""A model's trunks and heads in torch: for a GPU, for bf16, for Grad-CAM, and where there is no graph."""

import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from demur.data.policy import Scaling
from demur.io.images.pixels import Pixels
from demur.model.engine.graph import Array, Forward
from demur.model.networks import StoredNetwork
from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec, TrunkSpec
from demur.stats.arrays import Floats
from demur.training.nets.devices import scoring
from demur.training.nets.heads import AnyHead, TokenHead, new_head
from demur.training.nets.trunk import Trunk


def as_batch(images: Sequence[Pixels], runtime: Runtime) -> Tensor:
    """A batch of the runtime's fixed size, padded with copies of the first image."""
    padded = [*images, *[images[0]] * (runtime.batch - len(images))]
    return torch.from_numpy(np.stack(padded)).to(runtime.device)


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

    def extract(self, crops: Sequence[Pixels], views: int) -> Array:
        """The features of at most one batch of crops, in their stored type."""
        with scoring(self.runtime):
            images = as_batch(crops, self.runtime)
            features: Tensor = self.trunk(torch.cat([images, images.flip(2)]) if views == 2 else images)
            if not self.spec.layers:
                features = features.float().mean(dim=(1, 2), keepdim=True)
            kept = torch.unflatten(features, 0, (views, -1)).transpose(0, 1)[: len(crops)]
            return kept.to("cpu", torch.float16 if self.spec.layers else torch.float32).contiguous().numpy()


def _load_head(spec: HeadSpec, file: Path) -> AnyHead:
    head = new_head(spec)
    head.load_state_dict(load_file(file))
    return head.requires_grad_(False)


def torch_head(spec: HeadSpec, file: Path) -> Forward:
    """For a head that has no graph."""
    head = _load_head(spec, file)
    return lambda *inputs: [head(*map(torch.tensor, inputs)).numpy()]


class Network:
    """An ensemble's trunks and heads together, for Grad-CAM."""

    def __init__(self, stored: StoredNetwork, runtime: Runtime) -> None:
        self.members, self.runtime = stored.members, runtime
        trunks = zip(stored.trunks, stored.trunk_files, strict=True)
        self.trunks = [Trunk.load(spec, file).freeze(runtime) for spec, file in trunks]
        heads = zip(stored.members, stored.head_files, strict=True)
        self.heads = [_load_head(member.head, file).to(runtime.device) for member, file in heads]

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
                trunk, head, scale = self.trunks[self.members[number].trunk], self.heads[number], members[number].scale
                if norm := _last_attention_norm(trunk):
                    coarse = _map_in_trunk(trunk, head, norm, image, scale, towards)
                else:
                    if trunk not in features:
                        features[trunk] = trunk(image).float()
                    coarse = _map_in_head(head, features[trunk], scale, towards)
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


def _map_in_head(head: AnyHead, features: Tensor, scale: Sequence[float], towards: Sequence[int]) -> Tensor:
    local = head.local(features).detach().requires_grad_()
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
    trunk: Trunk, head: AnyHead, norm: nn.LayerNorm, image: Tensor, scale: Sequence[float], towards: Sequence[int]
) -> Tensor:
    own_thread, outputs = threading.get_ident(), []

    def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if threading.get_ident() == own_thread:  # Other threads are running the same network.
            outputs.append(output.requires_grad_())

    with torch.enable_grad(), norm.register_forward_hook(keep):
        gradient = _gradient(head(trunk(image), None), scale, towards, outputs[0])
    (channels,) = norm.normalized_shape
    # Attention makes the signed sum cancel, so that its sign differs from one training to the next.
    return (_as_grid(gradient, channels) * _centred(_as_grid(outputs[0], channels))).relu().sum(dim=3)
