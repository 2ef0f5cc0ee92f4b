"""Grad-CAM: where in the crop a member found its evidence. The maps are qualitative.

The map is the sum over channels of gradient times activation, at the last layer whose vectors
still stand for their own place. Where average pooling follows, the gradient is the same everywhere,
and this is Grad-CAM exactly. A token head or an attention block weighs places differently, so
averaging its gradient over places would mislead; there it is the element-wise form (HiResCAM), of
each token's difference from the crop's mean token.
"""

import math
import re
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.io.images.pixels import Pixels
from demur.stats.arrays import Floats
from demur.training.nets.heads import TokenHead
from demur.training.nets.network import Network
from demur.training.nets.trunk import Trunk


def _gradient(logits: Tensor, scale: Sequence[float], towards: Sequence[int], activation: Tensor) -> Tensor:
    """Softmax ignores what all logits share, so the class score is the log odds and not one logit."""
    scaled = logits.mean(dim=1)[0] * logits.new_tensor(scale)
    others = [index for index in range(len(scale)) if index not in towards]
    return torch.autograd.grad(scaled[list(towards)].logsumexp(0) - scaled[others].logsumexp(0), activation)[0]


def _centred(activation: Tensor) -> Tensor:
    return activation - activation.mean(dim=(1, 2), keepdim=True)


def _map_in_head(network: Network, number: int, features: Tensor, towards: Sequence[int]) -> Tensor:
    head, scale = network.heads[number], network.members[number].calibration.scale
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


def _map_in_trunk(network: Network, number: int, norm: nn.LayerNorm, image: Tensor, towards: Sequence[int]) -> Tensor:
    member, own_thread, outputs = network.members[number], threading.get_ident(), []

    def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if threading.get_ident() == own_thread:  # Other threads are running the same network.
            outputs.append(output.requires_grad_())

    with torch.enable_grad(), norm.register_forward_hook(keep):
        logits = network.heads[number](network.trunks[member.trunk](image), None)
        gradient = _gradient(logits, member.calibration.scale, towards, outputs[0])
    (channels,) = norm.normalized_shape
    # Attention makes the signed sum cancel, so that its sign differs from one training to the next.
    return (_as_grid(gradient, channels) * _centred(_as_grid(outputs[0], channels))).relu().sum(dim=3)


def gradcam(network: Network, crop: Pixels, towards: Sequence[int], members: Sequence[int]) -> Floats:
    """The mean map of `members`, which all take `crop`, for the classes `towards`. It runs from 0 to 1."""
    size, image, features = len(crop), torch.tensor(crop[None], device=network.runtime.device), {}
    total = np.zeros((size, size))
    with torch.no_grad():
        for number in members:
            trunk = network.trunks[network.members[number].trunk]
            if norm := _last_attention_norm(trunk):
                coarse = _map_in_trunk(network, number, norm, image, towards)
            else:
                if trunk not in features:
                    features[trunk] = trunk(image)
                coarse = _map_in_head(network, number, features[trunk], towards)
            fine = functional.interpolate(coarse.relu()[None], size, mode="bilinear")[0, 0].cpu().numpy()
            total += fine / max(fine.max(), 1e-12)
    return np.asarray(total / max(total.max(), 1e-12))
