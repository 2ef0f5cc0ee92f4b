"""From a DICOM file to frames as a viewer shows them (PS3.3 C.11 and C.7.6.3), and the shape of their pixels.

This runs in the decoding process: elsewhere, call `images.decoding`. Lookup tables are read here, as pydicom
fails on packed tables, on 12-bit modality tables and on tables that start below zero.
"""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, pixels, uid

from demur.io.dicom.frames import (
    DicomFile,
    Layout,
    PixelElement,
    Stored,
    check_width,
    first_of,
    fragments,
    frame_header,
    joined,
    open_dicom,
    read_layout,
    stored_frames,
    values_of,
)
from demur.io.dicom.header import WHOLE_SLIDE, kind_and_advice, other_object, reading_elements
from demur.io.images.pixels import (
    AGAIN,
    Frame,
    Pixels,
    UnreadableError,
    Wanted,
    disagreement,
    frame_numbers,
    to_8_bits,
    value_range,
)

Values = NDArray[Any]
Step = Callable[[Values], Values]

_STRIP_PIXELS = 2**20
_STATED_ENDS = (
    "SmallestPixelValueInSeries",
    "LargestPixelValueInSeries",
    "SmallestImagePixelValue",
    "LargestImagePixelValue",
)
_PRIMARIES = ("Red", "Green", "Blue")
_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing")
_TWO_DIMENSIONAL, _CENTIMETRES = 1, 3
_AGREEMENT = 0.03
_NOT_FINITE = "has pixel values that are not finite. Export it with whole numbers."


def _by_strips(step: Step, values: Values) -> Pixels:
    """`step` on a few rows at a time, since it makes copies in 64-bit floats."""
    rows = max(_STRIP_PIXELS // values.shape[1], 1)
    return np.concatenate([step(values[start : start + rows]) for start in range(0, len(values), rows)])


@dataclass(frozen=True)
class _LookupTable:
    entries: Values
    first: int
    bits: int

    def __call__(self, values: Values) -> Values:
        places = values.astype(np.float64).round() - self.first
        return self.entries[places.clip(0, len(self.entries) - 1).astype(np.intp)]

    @property
    def white(self) -> int:
        """The declared depth, unless the entries exceed it, or it is 16 and they fill fewer bits."""
        top = int(self.entries.max())
        if self.bits < 16 and top < 2**self.bits:
            return int(2**self.bits - 1)
        return next(white for white in (255, 1023, 4095, 16383, 65535) if top <= white)


def _as_signed(value: int) -> int:
    """The 16 bits as a signed number. Writers, and implicit VR, often give US where SS is meant."""
    return value - 2**16 if value >= 2**15 else value


def _read_table(header: Dataset, descriptor: list[int], content: Any, signed_input: bool) -> _LookupTable:
    count, first, bits = descriptor[0] % 2**16 or 2**16, descriptor[1], descriptor[2]
    if isinstance(content, bytes):
        words = np.frombuffer(content, ">u2" if header.original_encoding[1] is False else "<u2")
    else:
        words = np.atleast_1d(content).astype(np.uint16)
    is_packed = len(words) == math.ceil(count / 2) < count
    entries = words.astype("<u2").view(np.uint8) if is_packed else words
    if len(entries) < count:
        raise disagreement(f"a lookup table is said to have {count:,} entries, and has {len(words):,}")
    return _LookupTable(entries[:count], _as_signed(first) if signed_input else first, bits)


def _grey_table(header: Dataset, sequence: str, signed_input: bool) -> _LookupTable | None:
    for item in header.get(sequence) or []:
        descriptor = values_of(item, "LUTDescriptor")
        if descriptor and "LUTData" in item and not item["LUTData"].is_empty:
            table = _read_table(header, descriptor, item.LUTData, signed_input)
            if table.bits > 8 * table.entries.itemsize:
                raise disagreement("a lookup table has half of the entries that it is said to have")
            return table
    return None


def _rescale(header: Dataset) -> tuple[float, float]:
    slope, intercept = float(first_of(header, "RescaleSlope", 1)), float(first_of(header, "RescaleIntercept", 0))
    if slope == 0 or not math.isfinite(slope + intercept):
        raise disagreement(f"it rescales them by {slope:g} and {intercept:g}")
    return slope, intercept


def _window(header: Dataset, layout: Layout, table: _LookupTable | None) -> Dataset | None:
    """The first window, in the form that pydicom applies. The other elements set only its output's range."""
    centre, width = float(first_of(header, "WindowCenter", "nan")), float(first_of(header, "WindowWidth", "nan"))
    if not math.isfinite(centre + width) or width <= 0:
        return None
    function = str(first_of(header, "VOILUTFunction", "LINEAR")).strip().upper()
    if function not in ("LINEAR", "LINEAR_EXACT", "SIGMOID"):
        raise UnreadableError("has a VOILUTFunction that is not in the standard. Export it again from its source.")
    window = Dataset()
    window.PhotometricInterpretation, window.WindowCenter, window.WindowWidth = "MONOCHROME2", centre, width
    # Under LINEAR a width of 1 is a threshold, which is not what it means for fractions.
    is_fractional = width < 1 or (width == 1 and abs(centre) < 1)
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and is_fractional else function
    window.BitsStored = table.bits if table else layout.bits_stored
    window.PixelRepresentation = int(layout.signed and not table)
    slope, intercept = _rescale(header)
    if slope > 0 and not table:
        window.RescaleSlope, window.RescaleIntercept = slope, intercept
    return window


def _stated(header: Dataset, keyword: str, layout: Layout) -> float | None:
    """The value of an element that is in the pixels' own units, signed as they are."""
    value = first_of(header, keyword)
    if not isinstance(value, int):
        return value if isinstance(value, float) else None
    return _as_signed(value) if layout.signed else value % 2**16


def _padding(header: Dataset, layout: Layout) -> Callable[[Values], NDArray[np.bool_]]:
    """A test for pixels that only fill out the rectangle (C.7.5.1.1.2)."""
    for kind in ("", "Float", "DoubleFloat"):
        ends = [_stated(header, f"{kind}PixelPadding{end}", layout) for end in ("Value", "RangeLimit")]
        if ends[0] is not None:
            low, high = sorted((ends[0], ends[0] if ends[1] is None else ends[1]))
            return lambda values: np.isnan(values) if math.isnan(low) else (values >= low) & (values <= high)
    return lambda values: np.zeros(values.shape, bool)


def _range_without_window(header: Dataset, stored: Stored, modality: Step) -> tuple[float, float]:
    """Black and white. Rescaled values are stretched. Others follow the depth, which a cohort shares."""
    layout, is_padding = stored.layout, _padding(header, stored.layout)
    levels = np.unique(stored.values[~is_padding(stored.values)])
    if not levels.size:
        return 0.0, 0.0
    extremes = levels[[0, -1]]
    if not np.isfinite(extremes).all():
        raise UnreadableError(_NOT_FINITE)
    rescaled = np.sort(modality(levels))[[0, -1]]
    if not np.array_equal(rescaled, extremes) or not np.array_equal(modality(extremes), extremes):
        return float(rescaled[0]), float(rescaled[1])
    if extremes.dtype.kind == "f":
        return value_range(extremes)
    if not layout.signed and layout.bits_stored < 16:
        return 0.0, 2.0**layout.bits_stored - 1
    stated = [_stated(header, keyword, layout) for keyword in _STATED_ENDS]
    believed = [value for value in stated if value is not None and not is_padding(np.array(value))]
    return value_range(np.append(extremes, np.array(believed).astype(extremes.dtype)))


def _grey(header: Dataset, stored: Stored) -> Pixels:
    """The modality transform, then the first VOI table or window, then at most one inversion."""
    layout, table = stored.layout, _grey_table(header, "ModalityLUTSequence", stored.layout.signed)
    slope, intercept = (1.0, 0.0) if table else _rescale(header)
    modality: Step = table or (lambda values: values.astype(np.float64) * slope + intercept)
    may_be_negative = not table and (layout.signed or slope < 0 or intercept < 0)
    voi: Step | None = None
    if voi_table := _grey_table(header, "VOILUTSequence", may_be_negative):
        voi, black, white = voi_table, 0.0, float(voi_table.white)
    elif window := _window(header, layout, table):
        voi = partial(pixels.apply_windowing, ds=window)
        black, white = voi(np.array([-np.inf, np.inf]))
    else:
        black, white = _range_without_window(header, stored, modality)
    is_inverse = layout.colours == "MONOCHROME1" or first_of(header, "PresentationLUTShape") == "INVERSE"
    is_padding = _padding(header, layout)

    def show(strip: Values) -> Pixels:
        values = modality(strip)
        if not (np.isfinite(values) | is_padding(strip)).all():
            raise UnreadableError(_NOT_FINITE)
        shown = to_8_bits(voi(values) if voi else values, black, white)
        if is_inverse:
            shown = 255 - shown
        if not voi:
            shown[is_padding(strip) & ~((values >= black) & (values <= white))] = 0
        return shown

    return _by_strips(show, stored.values)


def _palette(header: Dataset, stored: Stored) -> Pixels:
    descriptor = values_of(header, "RedPaletteColorLookupTableDescriptor")
    contents = [header.get(f"{primary}PaletteColorLookupTableData") for primary in _PRIMARIES]
    if descriptor and all(contents):
        tables = [_read_table(header, descriptor, content, stored.layout.signed) for content in contents]
        first, entries = tables[0].first, np.stack([table.entries for table in tables], axis=1)
    elif descriptor and header.get("SegmentedRedPaletteColorLookupTableData"):
        first = descriptor[1]
        entries = pixels.apply_color_lut(np.arange(descriptor[0] or 2**16) + first, header)[:, :3]
    else:
        raise disagreement("it says PALETTE COLOR, and has no palette")
    palette = _LookupTable(to_8_bits(entries, 0, 255 if entries.max() < 256 else 65535), first, 8)
    return _by_strips(palette, stored.values)


def _as_rgb(stored: Stored) -> Values:
    if stored.layout.colours != "YBR_FULL":
        return stored.values
    if stored.values.dtype != np.uint8:
        raise UnreadableError("is YBR that is signed or of over 8 bits, which demur does not read. Export it as RGB.")
    return _by_strips(lambda strip: pixels.convert_color_space(strip, "YBR_FULL", "RGB"), stored.values)


def _check_colour_space(values: Pixels, colours: str) -> None:
    """Refuse a frame that is mostly grey in the other colour space, and so would show as teal, green or pink."""
    first, second, third = np.moveaxis(values[::4, ::4].astype(np.int16) - 128, 2, 0)
    grey = 0 if colours == "RGB" else first
    neutral = (abs(second - grey) <= 3) & (abs(third - grey) <= 3)
    if neutral.mean() > 0.5 and (neutral & (abs(first) > 16)).mean() > 0.25:
        stated, found = ("RGB", "YBR") if colours == "RGB" else ("YBR", "RGB")
        raise disagreement(f"they are marked as {stated}, and are a grey picture in {found}")


def _colour(stored: Stored) -> Pixels:
    values, layout = stored
    if layout.signed:
        raise disagreement("it says that their colours are signed")
    if values.dtype == np.uint8:
        _check_colour_space(values, layout.colours)
    rgb = _as_rgb(stored)
    if rgb.dtype == np.uint8 and layout.bits_stored == 8:
        return rgb
    return _by_strips(lambda strip: to_8_bits(strip, 0, 2**layout.bits_stored - 1), rgb)


def _ratio(pair: list[float]) -> float | None:
    """Width over height, from an element that gives the height first. None unless it holds two lengths."""
    lengths = [abs(length) for length in pair if isinstance(length, int | float)]
    if len(lengths) != 2 or not all(0 < length < math.inf for length in lengths):
        return None
    return lengths[1] / lengths[0]


def _of_regions(header: Dataset) -> Iterator[float]:
    """The pixel aspect of each ultrasound region, except Doppler and M-mode ones, which have time on one axis."""
    for region in header.get("SequenceOfUltrasoundRegions") or []:
        units = [first_of(region, f"PhysicalUnits{axis}Direction") for axis in "XY"]
        if first_of(region, "RegionSpatialFormat") == _TWO_DIMENSIONAL and units == [_CENTIMETRES] * 2:
            ratio = _ratio([first_of(region, "PhysicalDeltaY"), first_of(region, "PhysicalDeltaX")])
            if ratio:
                yield ratio


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_AGREEMENT)


def _pixel_aspect(header: Dataset) -> float | None:
    """A pixel's width over its height, or None if the header does not say.

    Spacings outrank PixelAspectRatio. Converters write 1 by 1 where they know nothing, so that is ignored.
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


def _video_frames(dicom: DicomFile, data: PixelElement, layout: Layout, name: str, wanted: Wanted) -> Iterator[Frame]:
    from demur.io.images.video import video_frames

    video = io.BytesIO(joined(dicom.stream, fragments(dicom.stream, data.start)))
    for found in video_frames(video, name, wanted, stated_frames=layout.frames):
        rows, columns = found.values.shape[:2]
        if sorted((rows, columns)) != sorted((layout.rows, layout.columns)):
            raise disagreement(f"it says {layout.columns} x {layout.rows}, and they are {columns} x {rows}")
        aspect = _pixel_aspect(frame_header(dicom.header, found.frame))
        yield found if aspect is None else found._replace(pixel_aspect=aspect if rows == layout.rows else 1 / aspect)


def _pixel_data(dicom: DicomFile, of_any_object: bool) -> PixelElement:
    data = dicom.pixels if dicom.pixels and dicom.pixels.length else None
    is_tiled = bool(first_of(dicom.header, "TotalPixelMatrixColumns")) and not other_object(dicom.sop_class)
    kind, advice = kind_and_advice(WHOLE_SLIDE if is_tiled else dicom.sop_class)
    if kind and not (data and of_any_object):
        raise UnreadableError(f"is {kind}, not a single picture. {advice}")
    if data is None:
        raise UnreadableError(f"is a DICOM file with no pixel data: it is cut short, or holds no picture. {AGAIN}")
    return data


def dicom_frames(file: IO[bytes], name: str, wanted: Wanted, as_stored: bool) -> Iterator[Frame]:
    """The wanted frames as a viewer shows them.

    `as_stored`, for masks, takes any object that has pixels, and applies no rescale, window, palette or inversion.
    """
    with reading_elements(name, "is not a readable DICOM image: it is damaged or cut short"):
        dicom = open_dicom(file, name)
        data, layout = _pixel_data(dicom, of_any_object=as_stored), read_layout(dicom, name)
        numbers = frame_numbers(wanted, layout.frames, name)
        if dicom.syntax in uid.MPEGTransferSyntaxes and not as_stored:
            yield from _video_frames(dicom, data, layout, name, wanted)
            return
        for index, stored in zip(numbers, stored_frames(dicom, data, layout, numbers), strict=True):
            if as_stored:
                yield Frame(_as_rgb(stored), index, layout.frames)
                continue
            if dicom.syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
                check_width(stored, data)
            header = frame_header(dicom.header, index)
            show = _palette if layout.colours == "PALETTE COLOR" else _grey
            shown = show(header, stored) if layout.samples == 1 else _colour(stored)
            yield Frame(shown, index, layout.frames, _pixel_aspect(header) or 1.0)
