"""Write a report as one offline HTML file, and its figures as PNG and SVG."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from demur.files import atomic
from demur.report.blocks import Chart, Gallery, Report, Section
from demur.report.style import STYLE
from demur.schema.model import RESEARCH_NOTICE
from demur.version import __version__

_GALLERY_SIDE = 224


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_uri(image: Image.Image) -> str:
    small, buffer = image.convert("RGB"), io.BytesIO()
    small.thumbnail((_GALLERY_SIDE, _GALLERY_SIDE))
    small.save(buffer, "JPEG", quality=88)
    return _data_uri(buffer.getvalue(), "jpeg")


def save_chart(chart: Chart, folder: Path) -> str:
    """Write both files, and return the SVG as a data URI."""
    with matplotlib.rc_context(STYLE):
        figure = chart.draw()
        with atomic(folder / f"{chart.name}.png") as png:
            figure.savefig(png, dpi=150)
        figure.set_layout_engine("none")
        with atomic(folder / f"{chart.name}.svg") as svg:
            figure.savefig(svg, metadata={"Date": None, "Creator": None})
    return _data_uri((folder / f"{chart.name}.svg").read_bytes(), "svg+xml")


def _shows_patients(block: Any) -> bool:
    return isinstance(block, Gallery) or (isinstance(block, Chart) and block.patient_pixels)


def write_report(report: Report, notices: Sequence[str], folder: Path, images: bool = True) -> None:
    kept = (
        Section(part.title, [b for b in part.blocks if images or not _shows_patients(b)]) for part in report.sections
    )
    sections = [section for section in kept if section.blocks]
    (folder / "figures").mkdir(exist_ok=True)
    charts = (block for section in sections for block in section.blocks if isinstance(block, Chart))
    environment = Environment(
        loader=PackageLoader("demur.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    html = environment.get_template("report.html.jinja").render(
        report=report,
        notices=notices,
        sections=sections,
        charts={chart.name: save_chart(chart, folder / "figures") for chart in charts},
        kind=lambda block: type(block).__name__,
        picture_uri=picture_uri,
        notice=RESEARCH_NOTICE,
        version=__version__,
    )
    (folder / "report.html").write_text(html, "utf-8", errors="backslashreplace")
