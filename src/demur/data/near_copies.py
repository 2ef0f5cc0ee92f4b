"""Find pictures that are copies of one another: flipped, rotated, zoomed a little or re-encoded.

Each picture's fine detail is sampled on rings about its centre, with radii in equal ratios. A
rotation is then a shift along the rings, a zoom a shift across them, and a flip a reversal. The
strength of each ring's harmonics ignores rotations and flips, so it can shortlist candidates, and
each candidate is then aligned and correlated. No network is involved: a network's features say
what a picture is of, and most of a cohort is of the same thing.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

from demur.progress import track
from demur.workers import parallel_map

RINGS, ANGLES = 32, 96
_SURE = 0.75
_LEAST = 0.33
_STANDS_OUT = 2.0
_SIDE = 64
_RADII = (_SIDE / 2 - 1) / 1.04 ** np.arange(RINGS)[::-1]
_TURNS = np.linspace(0, 2 * np.pi, ANGLES, endpoint=False)
_POINTS = (_SIDE - 1) / 2 + np.stack([np.outer(_RADII, np.sin(_TURNS)), np.outer(_RADII, np.cos(_TURNS))])
_MAX_ZOOM_RINGS = 8
_ZOOMS = np.arange(-_MAX_ZOOM_RINGS, _MAX_ZOOM_RINGS + 1)
_HARMONICS = 17
_SHORTLIST = 8
_BLOCK = 256
_PAIRS_AT_ONCE = 16
"""Few enough for their spectra to stay in a core's cache."""
_ALL_PAIRS, _CELL, _CUTS = 20_000, 1024, 8

Rings = NDArray[np.float16]
Signatures = NDArray[np.float32]
Numbers = NDArray[np.intp]

NearCopies = dict[str, dict[str, float]]
"""By a picture's digest, the digests of its near copies, each with its correlation."""


def rings(image: Image.Image) -> Rings:
    """The central square's detail, at even contrast so that a few strong edges can't carry a match."""
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    small = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    grey = scipy.ndimage.gaussian_filter(np.asarray(small, dtype=np.float32), 0.6)
    detail = grey - scipy.ndimage.gaussian_filter(grey, 1.8)
    detail /= np.sqrt(scipy.ndimage.gaussian_filter(detail**2, 2.5) + 1)
    sampled = scipy.ndimage.map_coordinates(detail, _POINTS, order=1)
    # Without each ring's mean, a round field of view or a vignette matches nothing.
    return np.asarray(sampled - sampled.mean(axis=1, keepdims=True), dtype=np.float16)


def _signatures(pictures: Rings) -> list[Signatures]:
    """Unit vectors that ignore rotation and flips, one array for each step of zoom."""
    strength = np.concatenate(
        [
            np.abs(scipy.fft.rfft(pictures[at : at + _BLOCK, 1::2].astype(np.float32))[..., 1:_HARMONICS])
            for at in range(0, len(pictures), _BLOCK)
        ]
    )
    strength -= strength.mean(axis=0)
    strength /= strength.std(axis=0) + 1e-6
    steps = _MAX_ZOOM_RINGS // 2
    windows = (strength[:, steps - step : RINGS // 2 - step].reshape(len(pictures), -1) for step in range(steps + 1))
    return [window / (np.linalg.norm(window, axis=1, keepdims=True) + 1e-6) for window in windows]


def _cells(
    signatures: Sequence[Signatures], rows: Numbers, of_zooms: Sequence[Numbers], rng: np.random.Generator
) -> Iterator[tuple[Numbers, Numbers]]:
    """Halve `rows` by random planes until few are left. With each cell come the pictures in it at any zoom."""
    if len(rows) <= _CELL:
        yield rows, np.unique(np.concatenate(of_zooms))
        return
    direction = np.subtract(*signatures[0][rng.choice(rows, 2, replace=False)])
    along = signatures[0][rows] @ direction
    middle = np.median(along)
    below = [own[kept] @ direction <= middle for own, kept in zip(signatures, of_zooms, strict=True)]
    for half, is_lower in zip(np.array_split(rows[np.argsort(along)], 2), (True, False), strict=True):
        inside = [kept[side == is_lower] for kept, side in zip(of_zooms, below, strict=True)]
        yield from _cells(signatures, half, inside, rng)


def _nearest(signatures: Sequence[Signatures], rows: Numbers, among: Numbers) -> Iterator[NDArray[np.float64]]:
    """Rows of a picture, one of the few `among` the others that are most like it at any zoom, and their likeness."""
    others = [zoomed[among].T for zoomed in signatures]
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        likeness, places = signatures[0][block] @ others[0], np.arange(len(block))
        for zoomed in others[1:]:
            np.maximum(likeness, signatures[0][block] @ zoomed, out=likeness)
        likeness[block[:, None] == among] = -np.inf
        for _ in range(min(_SHORTLIST, len(among) - 1)):
            nearest = likeness.argmax(axis=1)
            yield np.column_stack([block, among[nearest], likeness[places, nearest]])
            likeness[places, nearest] = -np.inf


def _shortlist(pictures: Rings) -> Numbers:
    """Pairs worth aligning: each picture with the few whose signatures are nearest.

    In a small cohort every pair is compared. A large one is cut into cells several times over, and only pictures
    that share a cell are compared, which takes n log n time. A close copy nearly always shares one.
    """
    signatures, rows, rng = _signatures(pictures), np.arange(len(pictures)), np.random.default_rng(0)
    cuts = (cell for _ in range(_CUTS) for cell in _cells(signatures, rows, [rows] * len(signatures), rng))
    cells = [(rows, rows)] if len(rows) <= _ALL_PAIRS else cuts
    found = np.concatenate([own for cell in cells for own in _nearest(signatures, *cell)])
    found = found[np.unique(found[:, 0] * len(rows) + found[:, 1], return_index=True)[1]]
    pairs = found[np.lexsort((-found[:, 2], found[:, 0])), :2].astype(np.intp)
    rank = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return np.unique(np.sort(pairs[rank < _SHORTLIST], axis=1), axis=0)


def _energies(stack: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    """`(pictures, zooms)`: the sum of squares of the rings that each zoom leaves opposite another picture's."""
    ring = np.arange(RINGS)[:, None]
    return np.asarray(np.square(stack).sum(axis=2) @ ((ring >= _ZOOMS) & (ring < RINGS + _ZOOMS)))


def _best_correlation(one: Rings, other: Rings) -> NDArray[np.float32]:
    """For stacks of pairs: the highest correlation over every rotation, flip and zoom.

    One Fourier transform gives it for all turns and zooms at once. Empty rings keep the zooms from wrapping round.
    """
    weight, padded = np.sqrt(_RADII, dtype=np.float32)[:, None], RINGS + _MAX_ZOOM_RINGS
    first, second = one * weight, other * weight
    ours, theirs = (scipy.fft.rfft2(stack, (padded, ANGLES)) for stack in (first, second))
    flips = np.stack([theirs.conj(), theirs[:, -np.arange(padded)]])
    products = scipy.fft.ifft(ours * flips, axis=2)[:, :, _ZOOMS]
    peaks = scipy.fft.irfft(products, 2 * ANGLES).max(axis=(0, 3)) * 2
    return np.asarray((peaks / (np.sqrt(_energies(first) * _energies(second)[:, ::-1]) + 1e-6)).max(axis=1))


def _usual_scores(pairs: Numbers, scores: NDArray[np.float32]) -> NDArray[np.float64]:
    """Each picture's median correlation with its shortlist: how alike its mere look-alikes are."""
    return np.asarray(scipy.ndimage.median(np.repeat(scores, 2), pairs.ravel(), np.arange(pairs.max() + 1)))


def near_copies(by_digest: Mapping[str, Rings]) -> NearCopies:
    """The near copies of each picture that has any. A picture with many copies is linked to some of them.

    A copy that was also stretched aligns less well than two different chest X-rays do. So a modest
    correlation counts only where it is twice what is usual for both pictures.
    """
    if len(digests := sorted(by_digest)) < 2:
        return {}
    pictures = np.array([by_digest[digest] for digest in digests])
    pairs = _shortlist(pictures)
    blocks = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
    aligned = parallel_map(lambda block: _best_correlation(pictures[block[:, 0]], pictures[block[:, 1]]), blocks)
    scores = np.concatenate(list(track(aligned, "Looking for near copies", len(blocks))))
    matched = scores >= np.clip(_STANDS_OUT * _usual_scores(pairs, scores)[pairs].max(axis=1), _LEAST, _SURE)
    found: NearCopies = {}
    for pair, score in zip(pairs[matched].tolist(), scores[matched].tolist(), strict=True):
        for one, other in (pair, pair[::-1]):
            found.setdefault(digests[one], {})[digests[other]] = score
    return found
