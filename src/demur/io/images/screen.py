"""What an ultrasound screen shows besides one grey scan: colour flow, and a second scan beside the first."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.data.boxes import Box
from demur.io.images.pixels import Pixels

Mask = NDArray[np.bool_]

_GLANCE_SIDE, _WORKING_SIDE = 300, 900
_LIT, _TINGED, _VIVID = 20, 16, 45
"""Out of 255: the least brightness of tissue, and how far apart the channels are in a tint and in flow."""
_THINNEST, _THICKER_THAN_TEXT = 2.2, 4.5
"""Radii of the largest disc inside a patch of colour, in pixels."""
_SEAM_GAP = 4


def _sampled(image: Image.Image, side: int) -> Image.Image:
    step = max(round(max(image.size) / side), 1)
    return image.resize((max(image.width // step, 1), max(image.height // step, 1)), Image.Resampling.NEAREST)


def _planes(image: Image.Image) -> Pixels:
    return np.stack([np.asarray(band) for band in image.split()])


def _tint(glance: Image.Image) -> NDArray[np.int16] | None:
    """The usual red, green and blue at each brightness, or None if much of the picture is grey."""
    planes, grey = _planes(glance)[:, ::3, ::3], np.asarray(glance.convert("L"))[::3, ::3]
    spread = np.ptp(planes, axis=0)[(grey > 2 * _LIT) & (grey < 200)]
    if not spread.size or (spread > _TINGED).mean() < 0.75:
        return None
    bands = [grey // 8 == band for band in np.unique(grey // 8)]
    levels = [grey[band].mean() for band in bands]
    colours = np.array([np.median(planes[:, band], axis=1) for band in bands])
    return np.array([np.interp(np.arange(256), levels, channel) for channel in colours.T], np.int16)


def _colours(image: Image.Image, tint: NDArray[np.int16] | None) -> tuple[Mask, Mask]:
    """The vivid pixels that are not of the tint, and those of them that are red or blue, not yellow, green or cyan."""
    planes = _planes(image)
    top, spread = planes.max(axis=0), np.ptp(planes, axis=0)
    vivid = (spread > _VIVID) & (spread > top // 2)
    if tint is not None and vivid.any():
        vivid[vivid] = np.ptp(planes[:, vivid] - tint[:, np.asarray(image.convert("L"))[vivid]], axis=0) > _VIVID
    return vivid, vivid & (planes[1] < top - top // 5)


def _is_vessel(patch: Mask, red_or_blue: Mask) -> bool:
    """Whether a patch of colour is thick or a solid speck. Calipers, letters and colour bars are neither."""
    from scipy.ndimage import distance_transform_edt

    if patch.mean() > 0.9 and max(patch.shape) > 2.5 * min(patch.shape):
        return False
    depth = distance_transform_edt(np.pad(patch, 1))[1:-1, 1:-1]
    if depth.max() < _THINNEST or (red_or_blue & (depth > 1)).sum() < 6:
        return False
    ellipse = 4 * math.pi * math.sqrt(max(np.linalg.det(np.cov(np.nonzero(patch))), 0))
    return bool(depth.max() >= _THICKER_THAN_TEXT or patch.sum() > 0.8 * ellipse)


def _vessels(vivid: Mask, red_or_blue: Mask) -> Iterator[tuple[slice, slice, Mask]]:
    from scipy import ndimage

    labels = ndimage.label(vivid, np.ones((3, 3)))[0]
    places = ndimage.find_objects(labels)
    for label in np.flatnonzero(np.bincount(labels[red_or_blue]) >= 12):
        rows, columns = places[label - 1]
        patch = labels[rows, columns] == label
        if _is_vessel(patch, red_or_blue[rows, columns]):
            yield rows, columns, patch


def _is_in_scan(rows: slice, columns: slice, tissue: Mask) -> bool:
    """Whether there is tissue to the left, to the right and above. Logos and colour bars lie at the scan's edge."""
    height, width = tissue.shape
    across, down = tissue[rows].mean(axis=0) > 0.6, tissue[:, columns].mean(axis=1) > 0.6
    beside = min(across[: columns.start].sum(), across[columns.stop :].sum())
    return bool(beside > 0.03 * width and down[: rows.start].sum() > 0.015 * height)


def has_flow(image: Image.Image, box: Box | None = None) -> bool:
    """Whether an RGB picture has colour flow in the box, or with no box anywhere in its scan."""
    glance = _sampled(image, _GLANCE_SIDE)
    if not _colours(glance, None)[1].any():
        return False
    tint = _tint(glance)
    if tint is not None and not _colours(glance, tint)[1].any():
        return False
    working = _sampled(image, _WORKING_SIDE)
    vivid, red_or_blue = _colours(working, tint)
    vessels = list(_vessels(vivid, red_or_blue))
    tissue = (np.asarray(working.convert("L")) > _LIT) & ~vivid
    in_scan = any(_is_in_scan(rows, columns, tissue) for rows, columns, _ in vessels)
    if box is None:
        return in_scan
    left, top, right, bottom = map(round, box.scaled(working.width / image.width, working.height / image.height))
    inside = np.zeros_like(vivid)
    inside[top:bottom, left:right] = True
    # Where the scan is known to show flow, a speck too small to judge by its shape is flow too.
    has_specks = in_scan and bool(red_or_blue[inside].any())
    return has_specks or any(inside[rows, columns][patch].any() for rows, columns, patch in vessels)


def _likeness(strip: NDArray[Any], gap: int) -> NDArray[np.float64]:
    """The correlation of each column's layers with those of the column `gap` to its right."""
    layers = np.diff(strip.astype(np.float32), axis=0).clip(-12, 12)
    layers /= np.linalg.norm(layers, axis=0) + 1e-6
    return np.asarray((layers[:, :-gap] * layers[:, gap:]).sum(axis=0))


def _seam(image: Image.Image) -> int | None:
    """The column near the middle at which all layers of tissue break off. They carry on behind a drawn line."""
    width, height = image.size
    if width < 200 or height < 100:
        return None
    start = round(0.4 * width)
    strip = image.crop((start, 0, width - start, height)).convert("L").reduce((1, max(height // 150, 1)))
    likeness = _likeness(np.asarray(strip), _SEAM_GAP)
    usual = np.median(likeness)
    broken = np.flatnonzero(likeness < 0.4 * usual)
    if usual < 0.5 or len(broken) < _SEAM_GAP or np.ptp(broken) >= len(broken) + _SEAM_GAP:
        return None
    if broken[0] < _SEAM_GAP or broken[-1] >= len(likeness) - _SEAM_GAP:
        return None
    before, after = int(broken[0]) - 1, int(broken[-1]) + _SEAM_GAP + 1
    across = _likeness(np.asarray(strip), after - before)
    return start + (before + after + 1) // 2 if across[before] < 0.5 * np.median(across) else None


def split_panes(image: Image.Image, scans: list[Box]) -> tuple[Box, ...]:
    """The left and right of a split screen, by the `scans` that its header lists or by a seam. Empty if in doubt."""
    panes = sorted(set(scans))
    if len(panes) != 2:
        seam = _seam(image)
        if seam is None:
            return ()
        panes = [Box(0, 0, seam, image.height), Box(seam, 0, *image.size)]
    left, right = panes
    shared_height = min(left.ymax, right.ymax) - max(left.ymin, right.ymin)
    is_level = shared_height > 0.7 * max(left.height, right.height)
    if not is_level or left.overlap(right) > 0.02 or not 0.5 < left.width / right.width < 2:
        return ()
    shown = (np.asarray(image.resize((32, 32), Image.Resampling.NEAREST, pane).convert("L")) for pane in panes)
    return (left, right) if all((grey > _LIT).mean() > 0.15 for grey in shown) else ()
