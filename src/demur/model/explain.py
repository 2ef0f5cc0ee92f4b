"""Grad-CAM pictures of a case."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from demur.data.case import View
from demur.data.policy import Scaling
from demur.io.loading import load_view
from demur.model.networks import StoredNetwork
from demur.model.runtime import Runtime

if TYPE_CHECKING:
    from demur.training.nets.network import Network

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


class Explainer:
    """Gradients need torch, which is loaded for the first picture and not before. `check` runs then too."""

    def __init__(
        self,
        stored: StoredNetwork,
        runtime: Runtime,
        scalings: Sequence[Scaling],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._stored, self._runtime, self._scalings, self._check = stored, runtime, scalings, check
        self._network: Network | None = None
        self._loading = threading.Lock()

    def __call__(self, view: View, towards: Sequence[int], whole_ensemble: bool) -> Explanation | None:
        """The evidence for the classes `towards`, by the first member or by all. None if the view is unusable."""
        from matplotlib import colormaps

        from demur.training.nets.network import Network

        trunks = self._stored.trunks
        first = trunks[0].crop
        if not (crops := load_view(view, [first])[1]):
            return None
        # Maps of other crops cover other ground, so the mean is over the members that see the first.
        members = [at for at, member in enumerate(self._stored.members) if trunks[member.trunk].crop == first]
        scalings = {at: self._scalings[at] for at in (members if whole_ensemble else members[:1])}
        with self._loading:
            if self._network is None:
                self._check()
                self._network = Network(self._stored, self._runtime)
        heat = self._network.gradcam(crops[first], towards, scalings)
        crop = Image.fromarray(crops[first].squeeze()).convert("RGB")
        coloured = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
        return Explanation(*(image.resize(_SHOWN_SIZE, Image.Resampling.BICUBIC) for image in (crop, coloured)))
