"""A trunk: crops in, one feature map out."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.errors import InputError
from demur.nets import packed
from demur.nets.backbones import create_backbone, locate_weights, timm_name
from demur.nets.runtime import Runtime
from demur.nets.weights import load_tensors
from demur.schema.crop import Crop
from demur.schema.model import TrunkSpec

TOKEN_STEPS = 16
TOKEN_LIMIT = 127 / TOKEN_STEPS
"""Normed tokens are clamped here, so the cache can hold them in one byte each."""
_MAX_GRID = 16


def _last_map(backbone: Any, images: Tensor) -> Tensor:
    features: Tensor = backbone.forward_features(images)
    if features.ndim == 3:
        patches = features[:, getattr(backbone, "num_prefix_tokens", 0) :]
        return torch.unflatten(patches, 1, (math.isqrt(patches.shape[1]), -1))
    return features if getattr(backbone, "output_fmt", "NCHW") == "NHWC" else features.permute(0, 2, 3, 1)


def _layer_maps(backbone: Any, images: Tensor, layers: Sequence[int] | None) -> list[Tensor]:
    """Channels-last outputs of `layers`, or of all. A network that exposes none has just its last."""
    if not hasattr(backbone, "forward_intermediates"):
        return [_last_map(backbone, images)]
    indices = layers and [layer - 1 for layer in layers]
    maps = backbone.forward_intermediates(images, indices=indices, stop_early=True, intermediates_only=True)
    return [feature_map.permute(0, 2, 3, 1) for feature_map in maps]


class Trunk(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: TrunkSpec, backbone: Any) -> None:
        super().__init__()
        self.spec, self.backbone = spec, backbone
        self._dtype = torch.float32
        self._shortcut: Callable[[Tensor], list[Tensor]] | None = None
        if spec.layers and hasattr(backbone, "prune_intermediate_layers"):
            backbone.prune_intermediate_layers([layer - 1 for layer in spec.layers])
        for unused in ("head", "pre_logits"):
            if hasattr(backbone, unused):
                setattr(backbone, unused, nn.Identity())
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(getattr(spec, name)), persistent=False)
        self.eval()

    @classmethod
    def load(cls, spec: TrunkSpec, path: Path) -> "Trunk":
        trunk = cls(spec, create_backbone(spec.architecture, spec.arguments))
        trunk.load_state_dict(load_tensors(path))
        return trunk

    def freeze(self, runtime: Runtime) -> "Trunk":
        """Make it fast, for inference only."""
        self.eval().requires_grad_(False).to(runtime.device)
        if runtime.on_cpu and self.spec.layers and packed.suits(self.spec.architecture, runtime.dtype):
            self._shortcut = packed.PackedTransformer(self.backbone, self.spec.layers, runtime.dtype)
        self.backbone.to(dtype=runtime.dtype, memory_format=torch.channels_last)
        self._dtype = runtime.dtype
        return self

    def forward(self, crops: Tensor) -> Tensor:
        """`(batch, size, size, 1 or 3)` pixels from 0 to 255, to `(batch, grid, grid, channels)`."""
        images = ((crops - self.mean) / self.std).to(self._dtype).permute(0, 3, 1, 2)
        if not self.spec.layers:
            return _last_map(self.backbone, images)
        maps = self._shortcut(images) if self._shortcut else _layer_maps(self.backbone, images, self.spec.layers)
        tokens = []
        for feature_map in maps:
            if (side := feature_map.shape[1]) != self.spec.grid:
                planes = feature_map.permute(0, 3, 1, 2)
                planes = functional.avg_pool2d(planes, max(round(side / self.spec.grid), 1), ceil_mode=True)
                feature_map = functional.interpolate(planes, self.spec.grid, mode="bilinear").permute(0, 2, 3, 1)
            tokens.append(functional.layer_norm(feature_map, feature_map.shape[-1:]).clamp(-TOKEN_LIMIT, TOKEN_LIMIT))
        return torch.cat(tokens, dim=-1)


def _usual_layers(count: int) -> list[int]:
    """A third, half and two thirds of the way up a deep stack of blocks, or the last three of a few stages."""
    return [count * sixths // 6 for sixths in (2, 3, 4)] if count >= 8 else list(range(1, count + 1))[-3:]


def pretrained_trunk(backbone: str, weights: str, crop: Crop, layers: Sequence[int] | None) -> Trunk:
    """`layers` is None for a trunk to fine-tune, and empty for a frozen one with the usual layers."""
    name, size = timm_name(backbone), crop.size
    file, source = locate_weights(backbone, weights)
    config = timm.get_pretrained_cfg(name)
    arguments = {"img_size": size} if config and config.fixed_input_size else {}
    try:
        network = create_backbone(name, arguments, file).eval()
        with torch.no_grad():
            blank = torch.zeros(1, 3, size, size)
            maps = [_last_map(network, blank)] if layers is None else _layer_maps(network, blank, None)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InputError(f"{backbone} does not take {size} px crops ({error}). Try --set crop.size=224.") from None
    chosen = [] if layers is None else sorted(set(layers)) or _usual_layers(len(maps))
    if chosen and chosen[-1] > len(maps):
        raise InputError(f"heads.layers has {chosen[-1]}, but {backbone} has layers 1 to {len(maps)}.")
    shapes = [maps[layer - 1].shape for layer in chosen or [1]]
    middle = shapes[len(shapes) // 2][1]
    spec = TrunkSpec(
        architecture=name.partition(".")[0],
        arguments=arguments,
        layers=chosen,
        grid=min(middle, _MAX_GRID) if chosen else middle,
        channels=sum(shape[-1] for shape in shapes),
        crop=crop,
        mean=list(network.pretrained_cfg["mean"]),
        std=list(network.pretrained_cfg["std"]),
        source=source,
    )
    return Trunk(spec, network)
