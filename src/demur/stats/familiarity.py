"""How far a case lies from the training cases, in the trunk's embedding."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from demur.stats.arrays import Floats, Ints

SITE_CAP = 1.5
"""A site may raise the cut-off to this multiple of the one set in development, and no further."""
NO_LESION_LEEWAY = 1.5
"""Normal tissue is unlike any lesion, so a frame without one is unfamiliar only past this multiple of the cut-off."""
_ROOM_FOR_ROUNDING = 1 + 1e-5
"""A distance rounds otherwise alone than in a batch. The case that sets a cut-off must stay within it either way."""


@dataclass(frozen=True)
class Familiarity:
    """A Mahalanobis distance whose covariance is shrunk toward a multiple of the identity."""

    mean: Floats
    whitening: Floats

    @classmethod
    def fit(cls, embeddings: Floats) -> "Familiarity":
        """Fit to `(cases, dimensions)`, with the oracle-approximating shrinkage of Chen et al. (2010)."""
        cases, width = embeddings.shape
        mean = embeddings.mean(axis=0, dtype=float)
        covariance = np.zeros((width, width))
        for start in range(0, cases, 4096):
            centred = embeddings[start : start + 4096] - mean
            covariance += centred.T @ centred / cases
        level, square = max(float(np.trace(covariance)) / width, 1e-12), float(np.mean(covariance**2))
        room = (cases + 1) * (square - level**2 / width)
        shrinkage = min(max((square + level**2) / room, 1e-4), 1.0) if room > 0 else 1.0
        shrunk = (1 - shrinkage) * covariance + shrinkage * level * np.eye(width)
        whitening = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(shrunk))[0] / math.sqrt(width)
        return cls(mean.astype(np.float32), np.ascontiguousarray(whitening, dtype=np.float32))

    def _whitened(self, embeddings: Floats) -> Floats:
        # For a few cases BLAS's threads would spin on cores that the networks need, so they get a plain loop.
        centred = embeddings.astype(np.float32) - self.mean
        return np.asarray(np.einsum("cd,dw->cw", centred, self.whitening, optimize=len(centred) > 256), dtype=float)

    def distance(self, embeddings: Floats) -> Floats:
        """The root mean square of the whitened embedding: near 1 for a typical case of a large cohort."""
        return np.asarray(np.linalg.norm(self._whitened(embeddings), axis=1))

    def order(self, embeddings: Floats) -> Ints:
        """From the nearest to the farthest. It is quick for many at once, and may round otherwise than `distance`."""
        blocks = (embeddings[at : at + 4096] - self.mean for at in range(0, len(embeddings), 4096))
        return np.argsort(np.concatenate([np.linalg.norm(own @ self.whitening, axis=1) for own in blocks]))

    def likeness(self, embeddings: Floats) -> Floats:
        """The cosine of each pair of whitened embeddings: near 0 for unrelated cases, and 1 for copies."""
        whitened = self._whitened(embeddings)
        directions = whitened / np.maximum(np.linalg.norm(whitened, axis=1, keepdims=True), 1e-12)
        return np.asarray(directions @ directions.T)


def cutoff(held_out: Floats, keep: float) -> float:
    """The distance that at least `keep` of new, like cases stay within; the largest seen if there are few.

    The distances must be of cases that the gate was not fitted on, or the cut-off is too low.
    """
    rank = min(math.ceil((len(held_out) + 1) * keep), len(held_out))
    return float(np.sort(held_out)[rank - 1]) * _ROOM_FOR_ROUNDING


def site_cutoff(distances: Floats, keep: float, development: float) -> float:
    """The cut-off for a site. Distances past the cap are ignored, so junk images can't raise it."""
    cap = SITE_CAP * development
    plausible = distances[distances <= cap]
    return float(np.clip(cutoff(plausible, keep), development, cap)) if len(plausible) else development


def nearest_neighbour_distance(embeddings: Floats, training: Floats) -> Floats:
    """Cosine distance to the nearest training case."""
    queries, keys = (e / np.maximum(np.linalg.norm(e, axis=1, keepdims=True), 1e-12) for e in (embeddings, training))
    return np.concatenate([1 - (queries[at : at + 512] @ keys.T).max(axis=1) for at in range(0, len(queries), 512)])
