"""Random changes to a whole batch at once, on the device that it is on."""

import torch
from torch import Tensor
from torch.nn import functional

from demur.data.recipe import Augment

_BLUR_REACH = 2


def _geometry(settings: Augment, draws: Tensor) -> Tensor:
    """An affine matrix per image, from output to input coordinates. `draws` are uniform on -1 to 1."""
    angle, shear = torch.deg2rad(draws[0] * settings.rotation), torch.deg2rad(draws[1] * settings.shear).tan()
    zoom = 1 / (1 + draws[2] * settings.scale)
    across = torch.where((draws[3] < 0) & settings.mirror, -zoom, zoom)
    down = torch.where((draws[4] < 0) & settings.upside_down, -zoom, zoom)
    cos, sin, shift = angle.cos(), angle.sin(), draws[5:7] * 2 * settings.translation
    entries = [across * cos, across * (cos * shear - sin), shift[0], down * sin, down * (sin * shear + cos), shift[1]]
    return torch.stack(entries, dim=1).view(-1, 2, 3)


def _blurred(images: Tensor, sigma: Tensor) -> Tensor:
    """A separable Gaussian with its own width for each image."""
    offsets = torch.arange(-_BLUR_REACH, _BLUR_REACH + 1, device=images.device)
    kernel = torch.softmax(-((offsets / sigma[:, None]) ** 2) / 2, dim=1).repeat_interleave(images.shape[1], dim=0)
    planes = functional.pad(images.flatten(0, 1)[None], [_BLUR_REACH] * 4, mode="replicate")
    for shape in ((-1, 1), (1, -1)):
        planes = functional.conv2d(planes, kernel.view(len(kernel), 1, *shape), groups=len(kernel))
    return planes.view_as(images)


def augment(crops: Tensor, settings: Augment, generator: torch.Generator) -> Tensor:
    """Flip, rotate, shift, scale and shear; then brightness, contrast, blur and sharpness.

    In and out are `(batch, size, size, channels)`, from 0 to 255. Corners that turn into view are black.
    """
    uniform = torch.rand(12, len(crops), generator=generator).to(crops.device)
    draws, images = 2 * uniform - 1, crops.permute(0, 3, 1, 2).float().contiguous()
    grid = functional.affine_grid(_geometry(settings, draws), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, align_corners=False)
    images = (images * (1 + draws[7] * settings.brightness).view(-1, 1, 1, 1)).clamp_(0, 255)
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    images = torch.lerp(mean, images, (1 + draws[8] * settings.contrast).view(-1, 1, 1, 1))
    if (chosen := uniform[9] < settings.blur_chance).any():
        images[chosen] = _blurred(images[chosen], (uniform[10][chosen] * settings.blur_sigma).clamp(min=0.1))
    if (chosen := uniform[11] < settings.sharpness_chance).any():
        part = images[chosen]
        images[chosen] = torch.lerp(_blurred(part, torch.full_like(uniform[11][chosen], 0.6)), part, settings.sharpness)
    return images.clamp_(0, 255).permute(0, 2, 3, 1)
