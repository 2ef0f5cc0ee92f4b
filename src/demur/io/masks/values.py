"""Which pixels of a mask are lesion, and whether it is a mask at all."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from demur.data.boxes import Size
from demur.errors import InputError

Labels = NDArray[Any]
"""`(height, width)`: 0 for the background, and another whole number for each label."""

_VOID = 255
_SMALL_LABELS = 32
_MOST_LABELS = 64
_EXACT_PALETTE = 8
_SURE_SHARE_OF_EDGE = 0.75
_WITHIN_A_RIM = 0.7
_LOSSY_LABELS = 3
_SMALLEST_LOSSY_LABEL = 256
_LOSSY_BLACK = 8
_JUDGED_SIDE = 256
_STRAY_SHARE = 0.015
"""Of a mask's pixels, how many may have shades of their own away from any label."""
_OUTLINE_SHARE = 0.08
"""How many may have them in all, unless the labels are larger."""


class Plane(NamedTuple):
    """One frame of a mask as it is stored."""

    values: NDArray[Any]
    """`(height, width)`, or `(height, width, 3)` for colour."""
    lossy: bool = False
    indices: NDArray[np.uint8] | None = None
    """Into the palette that gave the colours, if there is one."""


class Layer(NamedTuple):
    """Labels that don't overlap, and the frame that they are on if the mask says."""

    labels: Labels
    frame: int | None = None


class Drawing(NamedTuple):
    """A whole mask, in any format. It is read a layer at a time."""

    size: Size
    layers: Iterable[Layer]


def _edge(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _commonest(codes: NDArray[Any]) -> NDArray[Any]:
    """The commonest value, as an array that is empty if `codes` is."""
    present, counts = np.unique(codes, return_counts=True)
    return present[np.argsort(counts)[-1:]]


def _distance(values: NDArray[Any], colour: NDArray[Any] | float) -> NDArray[np.float32]:
    """Each pixel's distance from `colour`, in the channel that differs most. The last axis is the channels."""
    channels = np.moveaxis(values, -1, 0)
    parts = np.broadcast_to(np.asarray(colour, np.float32), len(channels))
    apart = np.zeros(channels.shape[1:], np.float32)
    for channel, part in zip(channels, parts, strict=True):
        np.maximum(apart, np.abs(channel - part), out=apart)
    return apart


def _codes(values: NDArray[Any]) -> NDArray[Any]:
    """One number for each colour."""
    if values.shape[2] == 1:
        return values[..., 0]
    red, green, blue = (values[..., channel].astype(np.int64) for channel in range(3))
    return np.asarray(red << 32 | green << 16 | blue)


def _painted(codes: NDArray[Any]) -> NDArray[Any]:
    """The values that fill areas. Noise and a softened outline have few pixels with like ones all round."""
    middle = codes[1:-1, 1:-1]
    inner = (middle == codes[:-2, 1:-1]) & (middle == codes[2:, 1:-1])
    inner &= (middle == codes[1:-1, :-2]) & (middle == codes[1:-1, 2:])
    filling, filled = np.unique(middle[inner], return_counts=True)
    present, counts = np.unique(codes, return_counts=True)
    return filling[2 * filled >= counts[np.searchsorted(present, filling)]]


def _channels(plane: Plane) -> NDArray[Any]:
    values = np.atleast_3d(plane.values)
    if values.dtype.kind == "f":
        return np.asarray(np.nan_to_num(values, posinf=1, neginf=0))
    is_grey = all(np.array_equal(values[..., 0], values[..., own]) for own in range(1, values.shape[2]))
    return values[..., :1] if is_grey else values


def _at_flat_levels(values: NDArray[Any], apart: NDArray[np.float32], lossy: bool) -> NDArray[np.bool_]:
    """Pixels of the strongest label, or of any other that is painted. `apart` is their distance from the background."""
    peak, codes = float(apart.max()), _codes(values)
    flat, painted = apart >= peak * 7 / 8, _painted(codes)
    is_painted = np.isin(codes, painted) & (apart > peak / 8)
    if not lossy:
        is_enlarged_picture = len(painted) > _MOST_LABELS and values.dtype.itemsize == 1
        return flat if is_enlarged_picture else flat | is_painted
    levels, counts = np.unique(apart[is_painted], return_counts=True)
    for rank in np.argsort(-counts)[:_LOSSY_LABELS]:
        with_its_noise = np.abs(apart - levels[rank]) <= peak / 16
        if 4 * counts[rank] >= max(with_its_noise.sum(), _SMALLEST_LOSSY_LABEL):
            flat |= with_its_noise
    return flat


def is_picture(plane: Plane) -> bool:
    """Whether the plane has a picture's many shades. A mask has a few flat values, some noise and a soft outline."""
    if plane.indices is not None and len(np.unique(plane.indices)) <= _EXACT_PALETTE:
        return False
    step = max(1, min(plane.values.shape[:2]) // _JUDGED_SIDE)
    values = _channels(Plane(plane.values[::step, ::step]))
    edge = _edge(values)
    # Otherwise the deep shadow of an ultrasound frame would pass for a label on a grey background.
    is_on_black = np.mean(_distance(edge, 0) <= (_LOSSY_BLACK if plane.lossy else 0)) >= 1 - _SURE_SHARE_OF_EDGE
    apart = _distance(values, 0 if is_on_black else np.quantile(edge, 0.5, axis=0, method="lower"))
    marked = apart > apart.max() / 8
    flat = marked & _at_flat_levels(values, apart, plane.lossy)
    near_outline = scipy.ndimage.maximum_filter(flat, size=max(min(flat.shape) // 8, 21))
    stray = (scipy.ndimage.uniform_filter(apart, size=5) > apart.max() / 24) & ~near_outline
    return bool(stray.mean() > _STRAY_SHARE or (marked & ~flat).mean() > max(_OUTLINE_SHARE, flat.mean()))


def refuse_picture(plane: Plane, name: str) -> None:
    if is_picture(plane):
        raise InputError(
            f"{name} has the many shades of a picture, or of an overlay on one. Export the mask alone, with one "
            "value for the background and one for each label."
        )


def _background(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Black if a quarter of the edge is, and otherwise the colour of most of the edge."""
    edge, black = _edge(values), np.zeros(values.shape[2])
    span = float(values.max()) - float(values.min())
    noise = span / 16 if span >= 128 or values.dtype.kind == "f" else 0
    if np.mean(_distance(edge, black) <= noise) >= 1 - _SURE_SHARE_OF_EDGE:
        return black
    usual = np.quantile(edge, 0.5, axis=0, method="lower")
    fills_edge = np.mean(_distance(edge, usual) <= noise) >= _SURE_SHARE_OF_EDGE
    if not fills_edge or np.mean(_distance(values, black) <= noise) > 0.5 > np.mean(_distance(values, usual) <= noise):
        raise InputError(f"{name} does not show which of its values is the background. Save it with a black one.")
    return np.asarray(usual)


def _without_void(labels: Labels, is_palette: bool) -> Labels:
    """Pascal VOC rims its small labels with 255, for pixels that are neither lesion nor background."""
    void, small = labels == _VOID, (labels > 0) & (labels < (_VOID if is_palette else _SMALL_LABELS))
    if not (void.any() and small.any()):
        return labels
    if not is_palette:
        void = scipy.ndimage.binary_propagation(scipy.ndimage.binary_dilation(small) & void, np.ones((3, 3)), void)
    return np.where(void, 0, labels)


def _palette_labels(colours: NDArray[Any], indices: NDArray[np.uint8]) -> Labels:
    """The background is index 0, unless an optimiser has put the palette in another order."""
    on_edge = np.bincount(_edge(indices), minlength=_VOID + 1) / len(_edge(indices))
    usual, labels = int(on_edge.argmax()), indices.astype(np.int16)
    is_black = not colours[indices == usual].any()
    if (is_black and on_edge[usual] > 0.5) or on_edge[0] < 1 - _SURE_SHARE_OF_EDGE:
        labels = np.where(indices == usual, 0, np.where(indices == 0, _VOID + 1, labels))
    return _without_void(labels, is_palette=True)


def _has_exact_palette(indices: NDArray[np.uint8]) -> bool:
    """Whether each index is a label, and not a shade that was fitted to a softened outline."""
    used = np.unique(indices)
    return len(used) <= _EXACT_PALETTE or 2 * len(_painted(indices)) >= len(used)


def _nearest_label(lesion: NDArray[np.bool_], codes: NDArray[Any], painted: NDArray[Any]) -> Labels:
    """A softened outline belongs to the painted area beside it."""
    if len(painted) < 2:
        return lesion.view(np.uint8)
    unpainted = ~np.isin(codes, painted)
    if (unpainted & lesion).any():
        codes = codes[
            tuple(scipy.ndimage.distance_transform_edt(unpainted, return_distances=False, return_indices=True))
        ]
    return np.where(lesion, np.searchsorted(painted, codes) + 1, 0)


def _without_rim(plane: Plane) -> Plane:
    """An export may rule a thin frame round the mask. What lies just inside it is carried out to the edge."""
    values = _channels(plane)
    apart = _distance(values, values[0, 0])
    inside = apart > apart.max() / 4
    if _edge(inside).any() or inside.mean() < _WITHIN_A_RIM / 4:
        return plane
    ((rows, columns),) = scipy.ndimage.find_objects(inside.view(np.uint8))
    within = values[rows, columns]
    is_framed = (
        within.size >= _WITHIN_A_RIM * values.size and _edge(inside[rows, columns]).mean() >= _SURE_SHARE_OF_EDGE
    )
    if not is_framed or _distance(within, within[0, 0]).max() <= apart.max() * plane.lossy / 4:
        return plane
    down, across = (
        np.arange(side).clip(own.start, own.stop - 1) for side, own in zip(inside.shape, (rows, columns), strict=True)
    )
    nearest = np.ix_(down, across)
    return Plane(plane.values[nearest], plane.lossy, None if plane.indices is None else plane.indices[nearest])


def lesion_labels(plane: Plane, name: str) -> Labels:
    """The plane's labels. Small ones (0/1, 0/1/2) are taken exactly, and brighter ones with room for noise."""
    refuse_picture(plane := _without_rim(plane), name)
    values = _channels(plane)
    if plane.indices is not None and _has_exact_palette(plane.indices):
        return _palette_labels(values, plane.indices)
    if (values == values[0, 0]).all():
        return np.zeros(values.shape[:2], np.uint8)
    apart, codes = _distance(values, _background(values, name)), _codes(values)
    peak = float(apart.max())
    around = scipy.ndimage.find_objects((apart > 0).view(np.uint8))[0]
    near_apart, near_codes = apart[around], codes[around]
    is_painted = np.isin(near_codes, _painted(near_codes)) & (near_apart > 0)
    if plane.lossy or (values.dtype.kind == "f" and not np.array_equal(values, values.round())):
        faintest = float(near_apart[is_painted & (near_apart > peak / 8)].min(initial=peak))
        return np.asarray(apart > (faintest if faintest < 0.75 * peak else peak) / 2).view(np.uint8)
    on_edge = _edge(codes)[_edge(apart) <= peak / 16]
    painted = np.setdiff1d(near_codes[is_painted], _commonest(on_edge))
    has_noise = len(np.unique(near_codes)) > 2 * len(painted) + 2
    if has_noise and peak >= 128:
        painted = np.unique(near_codes[is_painted & (near_apart > peak / 8)])
    lesion = (apart > (peak / 4 if peak >= 128 else 0)) | np.isin(codes, painted)
    has_small_labels = values.shape[2] == 1 and ((painted > 0) & (painted < _SMALL_LABELS)).any()
    if has_small_labels and peak == _VOID:
        return _without_void(np.where(lesion, codes, 0), is_palette=False)
    return _nearest_label(lesion, codes, painted)


def refuse_one_value(plane: Plane, name: str) -> None:
    """All of one grey could be an empty mask on that background, or a lesion that fills the picture."""
    values = _channels(plane)
    is_labelled = plane.indices is None or plane.indices.any()
    if values.shape[2] == 1 and is_labelled and values.min() == values.max() > (_LOSSY_BLACK if plane.lossy else 0):
        raise InputError(
            f"{name} is {values.max():g} all over, so it is either empty or marks everything. To use the whole "
            "image, give it no mask. Save an empty mask as black."
        )
