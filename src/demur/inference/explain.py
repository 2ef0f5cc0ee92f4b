"""Grad-CAM pictures of a case."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image

from demur.images.loading import load_view
from demur.images.views import View
from demur.nets.gradcam import gradcam
from demur.nets.network import Network

_SHOWN_SIZE = (336, 336)


class Explanation(NamedTuple):
    crop: Image.Image
    heat: Image.Image

    @property
    def overlay(self) -> Image.Image:
        return Image.blend(self.crop, self.heat, 0.45)

    @property
    def side_by_side(self) -> Image.Image:
        return Image.fromarray(np.hstack([np.asarray(self.crop), np.asarray(self.overlay)]))


def explain(network: Network, view: View, towards: Sequence[int], whole_ensemble: bool) -> Explanation | None:
    """The evidence for the classes `towards`, by the first member or by all. None if the view is unusable."""
    crops = load_view(view, network.crops)[1]
    if not crops:
        return None
    first = network.crops[0]
    # Maps of other crops cover other ground, so the mean is over the members that see the first.
    members = [at for at, member in enumerate(network.members) if network.trunks[member.trunk].spec.crop == first]
    heat = gradcam(network, crops[first], towards, members if whole_ensemble else members[:1])
    crop = Image.fromarray(crops[first].squeeze()).convert("RGB")
    coloured = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Explanation(*(image.resize(_SHOWN_SIZE, Image.Resampling.BICUBIC) for image in (crop, coloured)))
