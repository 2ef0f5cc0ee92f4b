"""What a report is made of. All text here is plain text, and the template escapes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from demur.report.summary import Summary
from demur.report.text import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    """Columns are figures, set to the right, except for the first `text_columns`. Cells from `--` on are code."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    marked: Sequence[int] = ()


@dataclass(frozen=True)
class Chart:
    """`name` is its file name in `figures/`. One with `patient_pixels` is left out of a report without images."""

    name: str
    caption: str
    draw: Callable[[], "Figure"]
    patient_pixels: bool = False


@dataclass(frozen=True)
class Gallery:
    caption: str
    pictures: Sequence[tuple[Image.Image, str]]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


Block = str | Verdict | Table | Chart | Gallery | Bullets


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Report:
    title: str
    subject: str
    verdicts: Sequence[Verdict]
    sections: Sequence[Section]
    descriptions: Sequence[str] = ()
    summary: Summary | None = None
