"""A trunk: crops in, one feature map out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from demur.data.crop import Crop
from demur.errors import InputError, option
from demur.model.runtime import Runtime
from demur.model.specs import TOKEN_LIMIT, TrunkSpec
from demur.progress import Notices
from demur.training.nets.backbones import DISCARDED, Backbone, create_backbone, find_backbone, locate_weights
from demur.training.nets.devices import float_type
from demur.training.nets.weights import Exportable

_SMALLEST, _LARGEST = (Crop.model_json_schema()["properties"]["size"][bound] for bound in ("minimum", "maximum"))

_MAX_GRID = 16


def _cuts_patches(layer: nn.Conv2d) -> bool:
    kernel, stride = layer.kernel_size[0], layer.stride[0]
    return stride > 1 and kernel % stride == 0 and layer.padding == (0, 0)


def patch_size(network: nn.Module) -> int:
    """The stride of the unpadded convolutions that a network begins with; 1 if it does not cut patches."""
    size, channels = 1, 3
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d):
            continue
        if layer.in_channels != channels or not _cuts_patches(layer):
            break
        size, channels = size * layer.stride[0], layer.out_channels
    return size


def fitted_size(size: int, patch: int) -> int:
    """The nearest size that a crop may have and that `patch` divides. A tie goes to the larger."""
    allowed = [multiple for multiple in range(patch, _LARGEST + 1, patch) if multiple >= _SMALLEST]
    return min(allowed, key=lambda multiple: (abs(multiple - size), -multiple))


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


class Trunk(Exportable):
    spec: TrunkSpec
    mean: Tensor
    std: Tensor

    def __init__(self, spec: TrunkSpec, backbone: Any) -> None:
        super().__init__()
        self.spec, self.backbone = spec, backbone
        self._dtype = torch.float32
        if spec.layers and hasattr(backbone, "prune_intermediate_layers"):
            backbone.prune_intermediate_layers([layer - 1 for layer in spec.layers])
        for unused in DISCARDED:
            if hasattr(backbone, unused):
                setattr(backbone, unused, nn.Identity())
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(getattr(spec, name)), persistent=False)
        self.eval()

    @classmethod
    def load(cls, spec: TrunkSpec, path: Path) -> "Trunk":
        trunk = cls(spec, create_backbone(spec.architecture, spec.arguments))
        trunk.load_state_dict(load_file(path))
        return trunk

    def freeze(self, runtime: Runtime) -> "Trunk":
        """Move it to the runtime's device and precision, for inference only."""
        self._dtype = float_type(runtime)
        self.eval().requires_grad_(False).to(runtime.device)
        self.backbone.to(dtype=self._dtype, memory_format=torch.channels_last)
        return self

    def example(self) -> tuple[Tensor, ...]:
        """A crop of rings and ramps. No mirror or turn leaves it the same, so misplaced patches show."""
        size, _, bands = self.spec.crop.shape
        y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
        rings = ((x - size // 3) ** 2 + 2 * (y - size // 2) ** 2) // 29 % 128
        return (torch.stack([40.0 + rings + (x * (3 + band) + y) % 64 for band in range(bands)], dim=2)[None],)

    def forward(self, crops: Tensor) -> Tensor:
        """`(batch, size, size, 1 or 3)` pixels from 0 to 255, to `(batch, grid, grid, channels)`."""
        images = ((crops - self.mean) / self.std).to(self._dtype).permute(0, 3, 1, 2)
        if not self.spec.layers:
            return _last_map(self.backbone, images)
        tokens = []
        for feature_map in _layer_maps(self.backbone, images, self.spec.layers):
            if (side := feature_map.shape[1]) != self.spec.grid:
                planes = feature_map.permute(0, 3, 1, 2)
                planes = functional.avg_pool2d(planes, max(round(side / self.spec.grid), 1), ceil_mode=True)
                feature_map = functional.interpolate(planes, self.spec.grid, mode="bilinear").permute(0, 2, 3, 1)
            tokens.append(functional.layer_norm(feature_map, feature_map.shape[-1:]).clamp(-TOKEN_LIMIT, TOKEN_LIMIT))
        return torch.cat(tokens, dim=-1)


def _usual_layers(count: int) -> list[int]:
    """A third, half and two thirds of the way up a deep stack of blocks, or the last three of a few stages."""
    return [count * sixths // 6 for sixths in (2, 3, 4)] if count >= 8 else list(range(1, count + 1))[-3:]


def _create_fitted(backbone: Backbone, file: Path | None, size: int) -> tuple[Any, int]:
    """The network, and the nearest size to `size` that its patches cover."""
    network = create_backbone(backbone.name, backbone.arguments_for(size), file)
    fitted = fitted_size(size, patch_size(network))
    if fitted != size and backbone.fixed_size:
        network = create_backbone(backbone.name, backbone.arguments_for(fitted), file)
    return network.eval(), fitted


def pretrained_trunk(
    backbone: str,
    weights: str,
    crop: Crop,
    layers: Sequence[int] | None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    notices: Notices | None = None,
) -> Trunk:
    """`layers` is None for a trunk to fine-tune, and empty for a frozen one with the usual layers.

    An empty `mean` or `std` is the backbone's own. Cut crops by the trunk's `spec.crop`: its size
    is fitted to the backbone's patches, which `notices` is told of.
    """
    found = find_backbone(backbone)
    file, source = locate_weights(backbone, weights)
    try:
        network, size = _create_fitted(found, file, crop.size)
        with torch.no_grad():
            blank = torch.zeros(1, 3, size, size)
            maps = [_last_map(network, blank)] if layers is None else _layer_maps(network, blank, None)
    except (AssertionError, RuntimeError, TypeError) as error:
        advice = f"Try {option('overrides', {'crop.size': 224})}."
        raise InputError(f"{backbone} does not take {crop.size} px crops ({error}). {advice}") from None
    if size != crop.size:
        (Notices() if notices is None else notices).add(
            f"{backbone} reads patches of {patch_size(network)} px, and would never see the edge of a "
            f"{crop.size} px crop. Its crops are {size} px instead."
        )
    chosen = [] if layers is None else sorted(set(layers)) or _usual_layers(len(maps))
    if chosen and chosen[-1] > len(maps):
        raise InputError(f"heads.layers has {chosen[-1]}, but {backbone} has layers 1 to {len(maps)}.")
    shapes = [maps[layer - 1].shape for layer in chosen or [1]]
    middle = shapes[len(shapes) // 2][1]
    spec = TrunkSpec(
        architecture=found.name.partition(".")[0],
        arguments=found.arguments_for(size),
        layers=chosen,
        grid=min(middle, _MAX_GRID) if chosen else middle,
        channels=sum(shape[-1] for shape in shapes),
        crop=crop.model_copy(update={"size": size}),
        mean=list(mean) or found.mean,
        std=list(std) or found.std,
        source=source,
    )
    return Trunk(spec, network)
