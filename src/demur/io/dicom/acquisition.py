"""What a DICOM header says of how a picture was taken: its modality, organ, Doppler mode and scale."""

import math
import re
from typing import Any

from pydicom import Dataset
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue

from demur.data.boxes import Box
from demur.io.dicom.frames import Layout, first_of, values_of
from demur.io.images.pixels import Acquisition, ScanRegion, Spacing

_TWO_DIMENSIONAL, _CENTIMETRES = 1, 3
_TISSUE, _DOPPLER_TYPES = 1, range(2, 8)
"""Values of RegionDataType. Doppler's are colour flow, spectra and their traces (PS3.3 C.8.5.5.1.2)."""
_DOPPLER_MODES = 0x0004 | 0x0008 | 0x0010 | 0x0020 | 0x0100
"""Bits of ImageType's fourth value: continuous, pulsed, colour, colour M-mode and power (C.8.5.6.1.1)."""
_CORNERS = ("MinX0", "MinY0", "MaxX1", "MaxY1")


def _spacing(lengths: list[Any], millimetres: float = 1) -> Spacing | None:
    if len(lengths) != 2 or not all(isinstance(own, int | float) and 0 < abs(own) < math.inf for own in lengths):
        return None
    return abs(lengths[0]) * millimetres, abs(lengths[1]) * millimetres


def region_spacing(region: Dataset) -> Spacing | None:
    """A pixel's size in an ultrasound region. Spectra and M-mode have none, since one axis is time."""
    units = [first_of(region, f"PhysicalUnits{axis}Direction") for axis in "XY"]
    if first_of(region, "RegionSpatialFormat") != _TWO_DIMENSIONAL or units != [_CENTIMETRES] * 2:
        return None
    return _spacing([first_of(region, f"PhysicalDelta{axis}") for axis in "XY"], 10)


def _place(region: Dataset) -> Box:
    left, top, right, bottom = (int(first_of(region, f"RegionLocation{corner}", 0)) for corner in _CORNERS)
    return Box(left, top, right + 1, bottom + 1)


def _fit(places: list[Box], layout: Layout) -> bool:
    """Regions that overhang were written before the picture was resized.

    If they end just at its right edge, it has kept its width, and has only lost some rows.
    """
    across = max(place.xmax for place in places) - layout.columns
    down = max(place.ymax for place in places) - layout.rows
    return across in (0, 1) or (across < 0 and down <= 1)


def _scale(header: Dataset, regions: list[Dataset], layout: Layout) -> tuple[tuple[ScanRegion, ...], Spacing | None]:
    if regions and not _fit([_place(region) for region in regions], layout):
        return (), None
    scans = []
    for region in regions:
        place, spacing = _place(region).within(Box(0, 0, layout.columns, layout.rows)), region_spacing(region)
        if spacing and place.area and first_of(region, "RegionDataType", _TISSUE) == _TISSUE:
            scans.append(ScanRegion(place, spacing))
    stated = values_of(header, "PixelSpacing")[::-1]
    # Converters write 1 by 1 where they know nothing.
    return tuple(scans), None if stated == [1, 1] else _spacing(stated)


def _has_doppler_mode(header: Dataset) -> bool:
    image_type = header.get("ImageType")  # Its third value may be empty, and still has its place.
    modes = str(image_type[3]) if isinstance(image_type, MultiValue) and len(image_type) > 3 else ""
    return bool(re.fullmatch("[0-9A-Fa-f]{4}", modes) and int(modes, 16) & _DOPPLER_MODES)


def read_acquisition(header: Dataset, layout: Layout) -> Acquisition:
    """Elements that can't be parsed give no scale. They do not make the picture unreadable."""
    modality, body_part = (" ".join(map(str, values_of(header, own))) for own in ("Modality", "BodyPartExamined"))
    burned_in = str(first_of(header, "BurnedInAnnotation")).upper() == "YES"
    try:
        regions = list(header.get("SequenceOfUltrasoundRegions") or [])
        says_colour = first_of(header, "UltrasoundColorDataPresent") == 1
        doppler = (
            any(first_of(region, "RegionDataType") in _DOPPLER_TYPES for region in regions)
            or (modality == "US" and _has_doppler_mode(header))
            or (says_colour and not regions and layout.colours.startswith("MONOCHROME"))
        )
        return Acquisition(modality, body_part, burned_in, doppler, says_colour, *_scale(header, regions, layout))
    except (BytesLengthException, TypeError, ValueError):
        return Acquisition(modality, body_part, burned_in)
