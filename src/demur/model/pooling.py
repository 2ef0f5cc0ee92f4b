"""One member of a model of slides. It adds two scores: one of a bag's mean vector, and one of its highest tiles.

The first does best where tumour fills a slide, and the second where it is scarce. Training sets their weights.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from demur.stats.arrays import Floats

TOP_TILES = 5
"""Stored weights mean what they do only with this."""


def highest(scores: Floats) -> Floats:
    """The top few along the first axis, which is the tiles."""
    return np.sort(scores, axis=0)[-TOP_TILES:]


def waves(means: Floats, centre: Floats, frequencies: Floats) -> Floats:
    """Random Fourier features: a linear model of them is one with a Gaussian kernel, and holds no slide's vector."""
    angles = (means - centre).astype(np.float32) @ frequencies
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


class BagHead(NamedTuple):
    centre: Floats
    frequencies: Floats
    """`(width, waves / 2)`"""
    of_waves: Floats
    """`(waves, classes)`"""
    of_tiles: Floats
    """`(width, classes)`"""
    bias: Floats

    @classmethod
    def load(cls, file: Path) -> "BagHead":
        return cls(**safetensors.numpy.load_file(file))

    def save(self, file: Path) -> None:
        safetensors.numpy.save_file({name: np.ascontiguousarray(own) for name, own in self._asdict().items()}, file)

    def logits(self, mean: Floats, top: Floats) -> Floats:
        """`top` is each class's mean over its highest tile scores."""
        return np.asarray(waves(mean, self.centre, self.frequencies) @ self.of_waves + top + self.bias, dtype=float)

    def tile_logits(self, vectors: Floats, mean: Floats) -> Floats:
        """`(tiles, classes)`: the bag's logits if all its tiles were like each one, to first order in the mean."""
        (cosine, sine), (of_cosine, of_sine) = (
            np.split(own, 2) for own in (waves(mean, self.centre, self.frequencies), self.of_waves)
        )
        slope = self.frequencies @ (cosine[:, None] * of_sine - sine[:, None] * of_cosine)
        return np.asarray(vectors @ (slope + self.of_tiles) + self.logits(mean, -mean @ slope))

    def forward(self, tokens: Floats, aspect: Floats) -> list[Floats]:
        """One picture as a bag of one tile, in the form of a head's graph. A model's probe comes this way."""
        vector = tokens.mean(axis=(0, 1, 2))
        return [self.logits(vector, vector @ self.of_tiles)[None, None]]
