"""How pictures become a trunk's input."""

from typing import Annotated, Literal

from pydantic import Field

from demur.data.base import NonNegative, Positive, Strict

Resize = Literal["stretch", "letterbox"]
MaskCases = Literal["whole", "components"]
_Side = Annotated[int, Field(ge=28, le=2048)]


class Crop(Strict):
    """`margin` is added on each side, as a share of the box. `square` first grows the shorter side."""

    size: _Side = 126
    margin: NonNegative = 0.1
    square: bool = False
    resize: Resize = "stretch"
    grayscale: bool = False
    autocontrast: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 1 if self.grayscale else 3


def whole_frame(size: int) -> Crop:
    """A margin so wide that, whatever the box, it takes in the whole picture."""
    return Crop(size=size, margin=1e6, grayscale=True)


class LooseCrop(Crop):
    """The same crop of a box that another reader might have drawn. It is for training only, and is never stored."""

    draw: int

    @classmethod
    def of(cls, crop: Crop, draws: int) -> list["LooseCrop"]:
        return [cls(**crop.model_dump(), draw=draw) for draw in range(draws)]


class VariedFrame(Crop):
    """A whole frame as another scanner might give it. It is for learning to find lesions, and is never stored."""

    draw: int

    @classmethod
    def of(cls, frame: Crop, draws: int) -> list["VariedFrame"]:
        return [cls(**frame.model_dump(), draw=draw) for draw in range(draws)]


class Tiling(Strict):
    """Slides are read as tiles of `tile` pixels at `mpp` microns per pixel. `max_tiles` 0 is no limit."""

    mpp: Positive = 1.0
    tile: _Side = 224
    min_tissue: Annotated[float, Field(gt=0, le=1)] = 0.25
    max_tiles: Annotated[int, Field(ge=0)] = 0
