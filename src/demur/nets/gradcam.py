"""Grad-CAM: where in the crop a member found its evidence. The maps are qualitative.

The map is the sum over channels of gradient times activation, at the last layer that still has
one vector for each place. Under average pooling the gradient is the same everywhere, and this is
Grad-CAM exactly. A token head weighs places differently, so averaging its gradient over places
would mislead; there it is the element-wise form (HiResCAM), of each token's difference from the
crop's mean token. Only the head is differentiated, so frozen trunks work like any other.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from demur.data.pixels import Pixels
from demur.nets.heads import TokenHead
from demur.nets.network import Network
from demur.stats.arrays import Floats


def _member_map(network: Network, number: int, features: Tensor, towards: Sequence[int]) -> Tensor:
    head, scale = network.heads[number], network.members[number].calibration.scale
    local = head.local(features).float().detach().requires_grad_()
    with torch.enable_grad():
        logits = head.conclude(local, local.new_zeros(1)).mean(dim=1)[0] * local.new_tensor(scale)
        others = [index for index in range(len(scale)) if index not in towards]
        # Softmax ignores what all logits share, so the class score is the log odds and not one logit.
        (gradient,) = torch.autograd.grad(logits[list(towards)].logsumexp(0) - logits[others].logsumexp(0), local)
    activation = local.detach()
    if isinstance(head, TokenHead):
        activation = activation - activation.mean(dim=(1, 2), keepdim=True)
    return (gradient * activation).sum(dim=3).relu()


def gradcam(network: Network, crop: Pixels, towards: Sequence[int], members: Sequence[int]) -> Floats:
    """The mean map of `members`, which all take `crop`, for the classes `towards`. It runs from 0 to 1."""
    size, features = len(crop), {}
    total = np.zeros((size, size))
    with torch.no_grad():
        for number in members:
            index = network.members[number].trunk
            if index not in features:
                trunk = network.trunks[index]
                features[index] = trunk(torch.tensor(crop[None], device=network.runtime.device))
            coarse = _member_map(network, number, features[index], towards)
            fine = functional.interpolate(coarse[None], size, mode="bilinear")[0, 0].cpu().numpy()
            total += fine / max(fine.max(), 1e-12)
    return np.asarray(total / max(total.max(), 1e-12))
