"""What all decoders share: what they return, what they raise, and the rule that brings deep values down to 8 bits."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.data.boxes import Box
from demur.errors import InputError

Pixels = NDArray[np.uint8]
Wanted = int | Literal["all"] | None
"""Which frames to decode: one by its number from 0, all in order, or with None the middle one."""
Spacing = tuple[float, float]
"""A pixel's width and height in millimetres."""

AGAIN = "Export or copy it again."
_TOP_8, _TOP_12, _TOP_16 = 255, 4095, 65535
_WIDENING_FACTORS = {4: 1023, 16: _TOP_12, 64: 16383, 256: _TOP_16, 257: _TOP_16}
"""What an 8-bit picture is multiplied by to fill more bits, and the top of those bits."""
_LEVELS_AS_EVIDENCE = 16


class ScanRegion(NamedTuple):
    """The part of an ultrasound screen that one scan of tissue fills."""

    place: Box
    spacing: Spacing


class Acquisition(NamedTuple):
    """What a DICOM header says of a picture. Other files say nothing."""

    modality: str = ""
    body_part: str = ""
    burned_in: bool = False
    """The pixels hold text that may identify the patient."""
    doppler: bool = False
    says_colour: bool = False
    """UltrasoundColorDataPresent, which many scanners set for any picture that they store in colour."""
    regions: tuple[ScanRegion, ...] = ()
    spacing: Spacing | None = None

    def spacing_in(self, box: Box) -> Spacing | None:
        """That of the region that holds the box, or else the picture's. None if the regions under it disagree."""
        under = [region for region in self.regions if box.within(region.place).area > 0.1 * box.area]
        for region in under[1:]:
            if not all(
                math.isclose(*pair, rel_tol=0.02) for pair in zip(region.spacing, under[0].spacing, strict=True)
            ):
                return None
        holding = (region.spacing for region in under if box.within(region.place).area >= 0.9 * box.area)
        return next(holding, self.spacing)


class Decoded(NamedTuple):
    """An 8-bit RGB picture as it is meant to be shown, and which of its file's frames it is."""

    image: Image.Image
    frame: int = 0
    frames: int = 1
    pixel_aspect: float = 1.0
    """A pixel's width over its height. `image` is in stored pixels, as boxes and masks are."""
    acquisition: Acquisition = Acquisition()


class Frame(NamedTuple):
    """`Decoded` as an array, which can cross between processes."""

    values: NDArray[Any]
    frame: int
    frames: int
    pixel_aspect: float = 1.0
    acquisition: Acquisition = Acquisition()

    def as_decoded(self) -> Decoded:
        image = Image.fromarray(self.values)
        stated = Acquisition(*self.acquisition)  # It crosses as JSON, which turns tuples into lists.
        stated = stated._replace(regions=tuple(ScanRegion(Box(*place), spacing) for place, spacing in stated.regions))
        shown = image if image.mode == "RGB" else image.convert("RGB")
        return Decoded(shown, self.frame, self.frames, self.pixel_aspect, stated)


def frame_numbers(wanted: Wanted, frames: int, name: str) -> range:
    if wanted == "all":
        return range(frames)
    chosen = frames // 2 if wanted is None else wanted
    if not 0 <= chosen < frames:
        raise InputError(f"{name} has no frame {chosen}: its frames are 0 to {frames - 1}.")
    return range(chosen, chosen + 1)


class UnreadableError(Exception):
    """Raised in the decoding process, which puts the file's name before the message."""


class DecoderError(UnreadableError):
    """A C library met the damage, so the memory of its process may be corrupt."""


def cut_short() -> UnreadableError:
    return UnreadableError(f"is cut short or damaged: part of its pixel data is missing. {AGAIN}")


def disagreement(detail: str) -> UnreadableError:
    return UnreadableError(f"has a header that disagrees with its pixels: {detail}. Export it again from its source.")


def reported_damage() -> DecoderError:
    return DecoderError(f"is damaged: its decoder found faults in the compressed pixels. {AGAIN}")


def _steps(values: NDArray[Any]) -> NDArray[np.intp]:
    """The gaps between the distinct values, from 0 to 65,535. Empty if they are too few to show a pattern."""
    levels = np.flatnonzero(np.bincount(values.ravel().astype(np.uint16, copy=False)))
    return np.diff(levels if len(levels) >= _LEVELS_AS_EVIDENCE else levels[:0])


def _undeclared_white(values: NDArray[Any], brightest: int) -> float:
    if brightest <= _TOP_8:
        return _TOP_8
    if brightest > _TOP_16 // 4:
        return _TOP_16
    widened_top = _WIDENING_FACTORS.get(int(np.gcd.reduce(_steps(values))), 0)
    if brightest <= widened_top:
        return widened_top
    below, above = (_TOP_8, _TOP_12) if brightest <= _TOP_12 else (_TOP_12, _TOP_16)
    return min(above, below * (brightest / below) ** 4)


def value_range(values: NDArray[Any]) -> tuple[float, float]:
    """The values that become black and white when a file does not say.

    No rule can tell a bright 10-bit picture from a dark 12-bit one, or 14 bits from 16, and to try
    makes one of two like pictures four times as bright as the other. So non-negative integers have
    8 bits up to a maximum of 255, 12 bits from 511 to 4,095, and 16 bits from 8,191. In between,
    white slides from one to the next with no jump. An 8-bit picture that was multiplied up shows its
    depth in the step between its values, and keeps it.

    Signed bytes span their type. Floats within 0 to 1 keep that range. Anything else is stretched
    from its minimum to its maximum.
    """
    if values.dtype == np.int8:
        return -128.0, 127.0
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixel values are not finite")
    whole = values.dtype.kind in "ui"
    if low < 0 or high > (_TOP_16 if whole else 1):
        return low, high
    return 0.0, float(_undeclared_white(values, int(high))) if whole else 1.0


def declared_range(values: NDArray[Any], bits: int | None, scaled_up: bool = False) -> tuple[float, float]:
    """Black and white, where a file may say how many `bits` are in use.

    Many writers declare all 16 whatever the data, so that says nothing. Values past the declared bits
    were moved to the top of the 16. PNG has them `scaled_up` so, though not all its writers do it.
    """
    if not bits or bits >= 16 or values.dtype.kind != "u" or values.dtype.itemsize != 2:
        return value_range(values)
    if values.max() >= 2**bits:
        return 0.0, _TOP_16
    if scaled_up and len(steps := _steps(values)) and steps.min() >= 2 ** (16 - bits):
        return 0.0, _TOP_16
    return 0.0, 2.0**bits - 1


def to_8_bits(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (values.astype(np.float32) - black) * (255 / max(white - black, 1e-12))
    return np.asarray(scaled.round().clip(0, 255), dtype=np.uint8)


def channels_to_8_bits(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """As `to_8_bits`. A fourth channel is opacity, which may fill more bits or fewer than the colours do."""
    if values.ndim == 2 or values.shape[2] == 3:
        return to_8_bits(values, black, white)
    opacity = values[..., 3]
    fills_its_bits = int(opacity.max()) in (_TOP_8, _TOP_16)
    opaque = float(opacity.max()) if fills_its_bits else white
    return np.dstack([to_8_bits(values[..., :3], black, white), to_8_bits(opacity, black, opaque)])
