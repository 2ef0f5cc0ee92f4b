"""The shape of a DICOM pixel: its width over its height."""

import math
from collections.abc import Iterator

from pydicom import Dataset

from demur.io.dicom.file import first_of, values_of
from demur.io.images.damage import UnreadableError

_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing")
_TWO_DIMENSIONAL, _CENTIMETRES = 1, 3
_AGREEMENT = 0.03


def _ratio(pair: list[float]) -> float | None:
    """Every such element gives the height first. One that is not two lengths says nothing."""
    lengths = [abs(length) for length in pair if isinstance(length, int | float)]
    if len(lengths) != 2 or not all(0 < length < math.inf for length in lengths):
        return None
    return lengths[1] / lengths[0]


def _of_regions(header: Dataset) -> Iterator[float]:
    """Doppler and M-mode regions have time along one side, and no shape."""
    for region in header.get("SequenceOfUltrasoundRegions") or []:
        units = [first_of(region, f"PhysicalUnits{axis}Direction") for axis in "XY"]
        if first_of(region, "RegionSpatialFormat") == _TWO_DIMENSIONAL and units == [_CENTIMETRES] * 2:
            ratio = _ratio([first_of(region, "PhysicalDeltaY"), first_of(region, "PhysicalDeltaX")])
            if ratio:
                yield ratio


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_AGREEMENT)


def pixel_aspect(header: Dataset) -> float | None:
    """None if the header does not say. Lengths outrank PixelAspectRatio, which is for files without them.

    Converters write 1 by 1 where they know nothing, so that counts for nothing.
    """
    spacings = [_ratio(pair) for keyword in _SPACINGS if (pair := values_of(header, keyword)) != [1, 1]]
    measured = [ratio for ratio in spacings if ratio][:1] + list(_of_regions(header))
    stated = _ratio(values_of(header, "PixelAspectRatio"))
    if stated and not _agree(stated, 1) and not (measured and _agree(measured[0], 1)):
        measured.append(stated)
    for other in measured[1:]:
        if not _agree(measured[0], other):
            raise UnreadableError(
                f"gives its pixels two shapes: {measured[0]:.3g} and {other:.3g} times as wide as high. "
                "Correct its header, or export the picture as PNG."
            )
    return measured[0] if measured else None
