"""Member-wise calibration of logits: vector scaling and temperature scaling."""

from collections.abc import Sequence

import numpy as np
import scipy
from scipy.special import log_softmax, softmax

from demur.data.policy import Scaling
from demur.data.recipe import CalibrationMethod
from demur.errors import FitError
from demur.stats.arrays import Floats, Ints

_LOG_SCALE_LIMIT = float(np.log(100))
_SHRINKAGE = 0.5
"""Weight of the pull toward the identity, against a loss summed over cases: a unit normal prior."""


def fit_scaling(logits: Floats, classes: Ints, method: CalibrationMethod) -> Scaling:
    """Fit one member's `scale * logits + bias` by cross-entropy.

    `logits` is `(cases, passes, classes)`; the dropout passes of a member share its calibration.
    Scales are searched in log space between 0.01 and 100, so they stay positive, and the weak pull
    toward the identity keeps the fit finite on separable cases.
    """
    cases, passes, width = logits.shape
    if not np.isfinite(logits).all():
        raise FitError("A member's logits are not finite, so its training diverged. Lower the learning rate.")
    if method == "none":
        return Scaling(scale=[1.0] * width, bias=[0.0] * width)
    flat, onehot = logits.reshape(-1, width).astype(float), np.eye(width)[np.repeat(classes, passes)]
    vector = method == "vector"

    def unpack(theta: Floats) -> tuple[Floats, Floats]:
        if vector:
            return np.exp(theta[:width]), theta[width:]
        return np.exp(theta).repeat(width), np.zeros(width)

    def loss(theta: Floats) -> tuple[float, Floats]:
        scale, bias = unpack(theta)
        log_probability = log_softmax(flat * scale + bias, axis=1)
        residual = (np.exp(log_probability) - onehot) / passes
        by_scale = (residual * flat).sum(axis=0) * scale
        gradient = np.append(by_scale, residual.sum(axis=0)) if vector else by_scale.sum(keepdims=True)
        value = -(log_probability * onehot).sum() / passes + _SHRINKAGE * theta @ theta
        return value / cases, (gradient + 2 * _SHRINKAGE * theta) / cases

    scales: list[tuple[float, float]] = [(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)]
    bounds = scales * width + [(-np.inf, np.inf)] * width if vector else scales
    options = {"ftol": 1e-14, "gtol": 1e-8, "maxiter": 2000}
    fit = scipy.optimize.minimize(
        loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    if not fit.success and not np.abs(fit.jac).max() < 1e-5:
        raise FitError(f"{method.capitalize()} scaling did not converge on {cases} cases: {fit.message}")
    scale, bias = unpack(fit.x)
    return Scaling(scale=scale.tolist(), bias=bias.tolist())


def fit_members(logits: Floats, classes: Ints, method: CalibrationMethod, passes: int = 1) -> list[Scaling]:
    """One scaling for each run of `passes` columns of `(cases, members, classes)` logits."""
    return [fit_scaling(logits[:, at : at + passes], classes, method) for at in range(0, logits.shape[1], passes)]


def calibrate(logits: Floats, scalings: Sequence[Scaling]) -> Floats:
    """Calibrated `(cases, members, classes)` probabilities."""
    passes = logits.shape[1] // len(scalings)
    scale = np.repeat([scaling.scale for scaling in scalings], passes, axis=0)
    bias = np.repeat([scaling.bias for scaling in scalings], passes, axis=0)
    return np.asarray(softmax(logits * scale + bias, axis=2))


def positive_share(probabilities: Floats, positive: Sequence[int]) -> Floats:
    """The summed probability of the positive classes, which are along the last axis."""
    return np.asarray(np.minimum(probabilities[..., list(positive)].sum(axis=-1), 1.0))
