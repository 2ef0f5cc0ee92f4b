"""A found box may not be the lesion. Its logits count as far as the finder believes in it, and a fallback fills in."""

from collections.abc import Sequence

import numpy as np
import scipy
from scipy.special import log_softmax

from demur.stats.arrays import Floats, Ints


def with_doubt(logits: Floats, confidence: float | Floats, fallback: Sequence[float] | Floats) -> Floats:
    """Classes are along the last axis, and `confidence` is broadcast against `logits`."""
    return np.asarray(confidence * logits + (1 - confidence) * np.asarray(fallback))


def fit_fallback(logits: Floats, confidence: Floats, classes: Ints) -> list[float]:
    """By cross-entropy, from `(cases, members, classes)` logits.

    A unit normal prior pulls it toward the classes' prevalence, which is all there is to go by if no box is in doubt.
    """
    mean, belief, onehot = logits.mean(axis=1), confidence[:, None], np.eye(logits.shape[2])[classes]
    log_counts = np.log(onehot.sum(axis=0) + 1)
    prior = log_counts - log_counts.mean()

    def loss(fallback: Floats) -> tuple[float, Floats]:
        log_probability, pull = log_softmax(with_doubt(mean, belief, fallback), axis=1), fallback - prior
        gradient = ((np.exp(log_probability) - onehot) * (1 - belief)).sum(axis=0)
        return -(log_probability * onehot).sum() + pull @ pull / 2, gradient + pull

    return [float(own) for own in scipy.optimize.minimize(loss, prior, jac=True, method="L-BFGS-B").x]
