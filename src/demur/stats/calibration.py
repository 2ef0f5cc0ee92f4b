"""Calibration: vector or temperature scaling of each member's logits, and logistic recalibration at a site.

A site map is an unpenalised `expit(slope * log_odds + intercept)` with a positive slope, so it keeps the ranks.
"""

from collections.abc import Sequence

import numpy as np
import scipy
from scipy.special import expit, log_softmax, softmax

from demur.data.policy import Scaling, SiteMap
from demur.data.recipe import CalibrationMethod
from demur.errors import FitError
from demur.stats.arrays import Bools, Floats, Ints, logit

_LOG_SCALE_LIMIT = float(np.log(100))
_SHRINKAGE = 0.5
"""Weight of the pull toward the identity, against a loss summed over cases: a unit normal prior."""

_STEPS = 200
_TOLERANCE, _NEAR_ENOUGH, _RIDGE = 1e-10, 1e-6, 1e-9

CASES_FOR_INTERCEPT = 3
CASES_FOR_SLOPE = 15
_SLOPE_LIMITS = (0.05, 10.0)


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
    # A row for each class, as NumPy sums along a short last axis slowly.
    flat = np.ascontiguousarray(logits.reshape(-1, width).T, float)
    onehot = np.arange(width)[:, None] == np.repeat(classes, passes)
    vector = method == "vector"

    def unpack(theta: Floats) -> tuple[Floats, Floats]:
        if vector:
            return np.exp(theta[:width]), theta[width:]
        return np.exp(theta).repeat(width), np.zeros(width)

    def loss(theta: Floats) -> tuple[float, Floats]:
        scale, bias = unpack(theta)
        log_probability = log_softmax(flat * scale[:, None] + bias[:, None], axis=0)
        residual = (np.exp(log_probability) - onehot) / passes
        by_scale = (residual * flat).sum(axis=1) * scale
        gradient = np.append(by_scale, residual.sum(axis=1)) if vector else by_scale.sum(keepdims=True)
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


def fit_offsets(logits: Floats, design: Floats, classes: Ints) -> Floats:
    """`(columns, classes)` weights, such that `logits + design @ weights` is best after scaling.

    `logits` is `(cases, classes)`. A unit normal prior pulls the weights toward 0.
    """
    width, columns, onehot = logits.shape[1], design.shape[1], np.eye(logits.shape[1])[classes]

    def loss(theta: Floats) -> tuple[float, Floats]:
        scale, bias, weights = theta[0], theta[1 : 1 + width], theta[1 + width :].reshape(columns, width)
        log_probability = log_softmax(scale * logits + bias + design @ weights, axis=1)
        residual = np.exp(log_probability) - onehot
        gradient = [[np.sum(residual * logits)], residual.sum(axis=0), (design.T @ residual + 2 * weights).ravel()]
        return -np.sum(log_probability * onehot) + np.sum(weights**2), np.concatenate(gradient)

    start = np.append(1.0, np.zeros(width * (1 + columns)))
    bounds = [_SLOPE_LIMITS] + [(-np.inf, np.inf)] * (len(start) - 1)
    theta = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return np.asarray(theta[1 + width :].reshape(columns, width) / theta[0])


def calibrate(logits: Floats, scalings: Sequence[Scaling]) -> Floats:
    """Calibrated `(cases, members, classes)` probabilities."""
    passes = logits.shape[1] // len(scalings)
    scale = np.repeat([scaling.scale for scaling in scalings], passes, axis=0)
    bias = np.repeat([scaling.bias for scaling in scalings], passes, axis=0)
    return np.asarray(softmax(logits * scale + bias, axis=2))


def positive_share(probabilities: Floats, positive: Sequence[int]) -> Floats:
    """The summed probability of the positive classes, which are along the last axis."""
    return np.asarray(np.minimum(probabilities[..., list(positive)].sum(axis=-1), 1.0))


def fit_intercept(label: Bools, score: Floats, start: float = 0.0, weights: Floats | None = None) -> float:
    """The intercept with the slope fixed at 1. NaN if there is one class."""
    if label.all() or not label.any():
        return float("nan")
    weights = np.ones(len(label)) if weights is None else weights
    positives = weights[label].sum()
    # The expected count rises with the intercept, so Newton's steps can be kept inside a bracket.
    base = float(np.log(positives / weights[~label].sum()))
    low, high = base - float(score.max()), base - float(score.min())
    intercept = min(max(start, low), high)
    for _ in range(_STEPS):
        fitted = expit(score + intercept)
        excess = (weights * fitted).sum() - positives
        low, high = (low, intercept) if excess > 0 else (intercept, high)
        step = float(excess / max((weights * fitted * (1 - fitted)).sum(), 1e-300))
        if step**2 < _TOLERANCE:
            return intercept - step
        intercept = intercept - step if low < intercept - step < high else (low + high) / 2
    return intercept


def fit_line(
    label: Bools, score: Floats, start: tuple[float, float] = (0.0, 0.0), weights: Floats | float = 1.0
) -> tuple[float, float]:
    """Slope and intercept. NaN if there is one class or the score separates them: no fit exists then."""
    positive, negative = score[label], score[~label]
    if not (len(positive) and len(negative)):
        return np.nan, np.nan
    if positive.min() >= negative.max() or negative.min() >= positive.max():
        return np.nan, np.nan
    line, step, best = np.array(start), np.zeros(2), -np.inf
    for _ in range(_STEPS):
        linear = line[0] * score + line[1]
        fitted = expit(linear)
        residual = weights * (label - fitted)
        likelihood = -(weights * np.logaddexp(0, np.where(label, -linear, linear))).sum()
        if likelihood < best - 1e-6:
            step /= 2
            line = line - step
            continue
        best, weight = likelihood, weights * fitted * (1 - fitted)
        moment = weight * score
        hessian = np.array([[(moment * score).sum(), moment.sum()], [moment.sum(), weight.sum()]])
        step = np.linalg.lstsq(hessian, np.array([(residual * score).sum(), residual.sum()]))[0]
        line = line + step
        if step @ step < _TOLERANCE:
            return float(line[0]), float(line[1])
    return np.nan, np.nan


def refit_lines(label: Bools, score: Floats, counts: Floats, start: tuple[float, float], free_slope: bool) -> Floats:
    """`(resamples, 2)` slopes and intercepts, all fitted at once from `start`. NaN where no fit exists.

    `counts` is `(resamples, cases)`: how often each resample has each case.
    """
    drawn, design = counts > 0, np.column_stack([score * free_slope, np.ones(len(score))])
    lowest, highest = (
        [pick(np.where(drawn & side, score, absent), axis=1) for side in (label, ~label)]
        for pick, absent in ((np.min, np.inf), (np.max, -np.inf))
    )
    overlap = (lowest[0] < highest[1]) & (lowest[1] < highest[0])
    exists = np.asarray((overlap if free_slope else np.isfinite(lowest).all(axis=0)) & np.isfinite(start).all())
    lines, unsettled = np.where(exists[:, None], start, np.nan), np.flatnonzero(exists)
    products = (design[:, :, None] * design[:, None]).reshape(-1, 4)
    for _ in range(_STEPS):
        if not len(unsettled):
            break
        fitted, weights = expit(lines[unsettled, :1] * score + lines[unsettled, 1:]), counts[unsettled]
        hessian = ((weights * fitted * (1 - fitted)) @ products).reshape(-1, 2, 2) + _RIDGE * np.eye(2)
        step = np.linalg.solve(hessian, ((weights * (label - fitted)) @ design)[..., None])[..., 0]
        # A full step from a poor start overshoots, so none may move a case's log odds far.
        reach = np.abs(step) @ np.abs(design).mean(axis=0)
        lines[unsettled] += (
            step / np.maximum(reach / (0.5 + 0.25 * np.abs(lines[unsettled, 0]) * free_slope), 1)[:, None]
        )
        unsettled = unsettled[np.square(step).sum(axis=1) >= _NEAR_ENOUGH]
    lines[unsettled] = np.nan
    return np.asarray(lines)


def effective_cases(weights: Floats) -> float:
    """How many unweighted cases would say as much (Kish)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def fit_site_map(label: Bools, log_odds: Floats, weights: Floats | None = None) -> SiteMap | None:
    """An intercept from 3 cases of the rarer class, a slope too from 15, and None from fewer."""
    rarer = min(label.sum(), (~label).sum())
    if rarer < CASES_FOR_INTERCEPT:
        return None
    weights = np.ones(len(label)) if weights is None else weights / weights.mean()
    enough = min(effective_cases(weights[side]) for side in (label, ~label)) >= CASES_FOR_SLOPE
    slope = fit_line(label, log_odds, weights=weights)[0] if enough else np.nan
    slope = 1.0 if np.isnan(slope) else float(np.clip(slope, *_SLOPE_LIMITS))
    return SiteMap(slope=slope, intercept=fit_intercept(label, slope * log_odds, weights=weights))


def mapped_log_odds(site: SiteMap | None, log_odds: Floats) -> Floats:
    return log_odds if site is None else site.slope * log_odds + site.intercept


def apply_site_map(site: SiteMap | None, probability: Floats) -> Floats:
    return probability if site is None else np.asarray(expit(mapped_log_odds(site, logit(probability))))


def even_odds(site: SiteMap | None) -> float:
    """The probability that the map takes to one half."""
    return 0.5 if site is None else float(expit(-site.intercept / site.slope))
