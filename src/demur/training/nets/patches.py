"""Crop sizes that a network's patches cover. Pixels past the last whole patch would never be seen."""

from torch import nn

from demur.data.crop import Crop

_SMALLEST, _LARGEST = (Crop.model_json_schema()["properties"]["size"][bound] for bound in ("minimum", "maximum"))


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
