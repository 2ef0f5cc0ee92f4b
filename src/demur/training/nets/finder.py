"""A light head that finds lesions in a frozen trunk's tokens of a whole frame.

Each token proposes a box, and one softmax shares a belief of 1 among the tokens and "no lesion".
Boxes here are xmin, ymin, xmax, ymax, as shares of the frame's width and height.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.model.specs import FINDER_DILATIONS, FINDER_LOG_SIZE, FinderSpec
from demur.training.nets.heads import initialise


def token_centres(grid: int) -> Tensor:
    """`(tokens, 2)`: x and y, row by row."""
    steps = (torch.arange(grid) + 0.5) / grid
    return torch.cartesian_prod(steps, steps).flip(1)


class FinderHead(nn.Module):
    centres: Tensor

    def __init__(self, spec: FinderSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self.generator = spec, torch.Generator().manual_seed(seed)
        self.reduce = nn.Linear(spec.channels, spec.width, device="meta")
        self.mix = nn.ModuleList(
            nn.Conv2d(spec.width, spec.width, 3, padding=step, dilation=step, device="meta")
            for step in FINDER_DILATIONS
        )
        self.propose = nn.Linear(spec.width, 5, device="meta")
        self.nothing = nn.Linear(spec.width, 1, device="meta")
        initialise(self, self.generator)
        self.register_buffer("centres", token_centres(spec.grid), persistent=False)

    def local(self, tokens: Tensor, step: float = 1.0) -> Tensor:
        """What it makes of each token alone. The tokens are `tokens * step`."""
        return functional.gelu(functional.linear(tokens, self.reduce.weight * step, self.reduce.bias))

    def conclude(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """`(batch, tokens + 1)` logits, of which the last is for no lesion, and `(batch, tokens, 4)` boxes."""
        planes = local.permute(0, 3, 1, 2)
        for layer in self.mix:
            planes = planes + functional.gelu(layer(planes))
        mixed = planes.permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(mixed.device.type, enabled=False):
            mixed = mixed.float()
            score, offset, log_size = self.propose(mixed).split([1, 2, 2], dim=2)
            nothing = self.nothing(mixed.mean(dim=1))
        centre, half = self.centres + offset / 8, (log_size + FINDER_LOG_SIZE).clamp(max=0.5).exp() / 2
        return torch.cat([score[..., 0], nothing], dim=1), torch.cat([centre - half, centre + half], dim=2)
