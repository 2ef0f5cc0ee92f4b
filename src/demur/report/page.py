"""What a report is made of, and how it is written: offline HTML, with figures as PNG and SVG, and tables as CSV.

All text in a report's blocks is plain text, and the template escapes it.
"""

import base64
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from PIL import Image

from demur import __version__
from demur.files import atomic
from demur.io.tables.cells import write_csv
from demur.model.card import RESEARCH_NOTICE
from demur.report.figures import STYLE
from demur.report.summary import Summary, icon_array
from demur.report.text import NONE, Verdict, opening_and_rest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GALLERY_SIDE = 224
_PRINT_DPI = 300
_LARGEST_PRINT, _CHARACTERS_AT_LARGEST = 9.6, 2400

Pictures = Sequence[tuple[Image.Image, str]]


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
    """`name` is its file name in `figures/`."""

    name: str
    caption: str
    draw: Callable[[], "Figure"]


@dataclass(frozen=True)
class Gallery:
    caption: str
    pictures: Pictures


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
    words: Callable[[str], str] = str
    """Rewords the summary for the unit that gets a decision."""


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_uri(image: Image.Image) -> str:
    small, buffer = image.convert("RGB"), io.BytesIO()
    small.thumbnail((_GALLERY_SIDE, _GALLERY_SIDE))
    small.save(buffer, "JPEG", quality=88)
    return _data_uri(buffer.getvalue(), "jpeg")


def save_chart(chart: Chart, folder: Path) -> str:
    """Write both files, and return the SVG as a data URI."""
    import matplotlib  # Slow to import, and a prediction draws nothing.

    with matplotlib.rc_context(STYLE):
        figure = chart.draw()
        with atomic(folder / f"{chart.name}.png") as png:
            figure.savefig(png, dpi=_PRINT_DPI, pil_kwargs={"compress_level": 3})
        figure.set_layout_engine("none")
        with atomic(folder / f"{chart.name}.svg") as svg:
            figure.savefig(svg, metadata={"Date": None, "Creator": None})
    return _data_uri((folder / f"{chart.name}.svg").read_bytes(), "svg+xml")


def _is_shown(block: Block) -> bool:
    """An empty table or gallery is left out."""
    return bool(block.pictures if isinstance(block, Gallery) else block.rows if isinstance(block, Table) else block)


def _with_distinct_charts(sections: Sequence[Section]) -> list[Section]:
    """A chart is found by its name, so a repeated one gets a number."""
    uses = Counter[str]()

    def named(block: Block) -> Block:
        if not isinstance(block, Chart):
            return block
        uses[block.name] += 1
        return block if uses[block.name] == 1 else replace(block, name=f"{block.name}-{uses[block.name]}")

    return [Section(section.title, list(map(named, section.blocks))) for section in sections]


def _distinct(header: Sequence[str]) -> list[str]:
    return [f"{cell} ({at})" if cell in header[:at] else cell or "Item" for at, cell in enumerate(header)]


def _write_tables(sections: Sequence[Section], folder: Path) -> None:
    """Each is named after its section. `captions.csv` says what each holds."""
    folder.mkdir(exist_ok=True)
    captions = []
    for section in sections:
        stem = re.sub(r"[^a-z0-9]+", "-", section.title.casefold()).strip("-")
        for number, table in enumerate((block for block in section.blocks if isinstance(block, Table)), 1):
            name = f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv"
            rows = [[cell if cell != NONE else "" for cell in row] for row in table.rows]
            write_csv(pd.DataFrame(rows, columns=_distinct(table.header), dtype=object), folder / name, for_excel=True)
            captions.append((name, section.title, table.caption))
    write_csv(pd.DataFrame(captions, columns=["file", "section", "caption"], dtype=object), folder / "captions.csv")


def _summary_page(template: Template, summary: Summary, words: Callable[[str], str]) -> str:
    """The more there is to say, the smaller its print, so that it keeps to one page."""
    render = partial(
        template.render,
        summary=summary,
        words=words,
        icon_array=icon_array,
        notice=RESEARCH_NOTICE,
        version=__version__,
    )
    characters = len(Markup(render(points=_LARGEST_PRINT).partition("<body>")[2]).striptags())
    return render(points=_LARGEST_PRINT * min(math.sqrt(_CHARACTERS_AT_LARGEST / characters), 1))


def write_report(report: Report, notices: Sequence[str], folder: Path) -> None:
    kept = (Section(part.title, list(filter(_is_shown, part.blocks))) for part in report.sections)
    sections = _with_distinct_charts([section for section in kept if section.blocks])
    (folder / "figures").mkdir(exist_ok=True)
    charts = (block for section in sections for block in section.blocks if isinstance(block, Chart))
    environment = Environment(
        loader=PackageLoader("demur.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    opening, further = opening_and_rest(report.verdicts)
    html = environment.get_template("report.html.jinja").render(
        report=report,
        opening=opening,
        further=further,
        notices=notices,
        sections=sections,
        charts={chart.name: save_chart(chart, folder / "figures") for chart in charts},
        kind=lambda block: type(block).__name__,
        picture_uri=picture_uri,
        notice=RESEARCH_NOTICE,
        version=__version__,
    )
    (folder / "report.html").write_text(html, "utf-8", errors="backslashreplace")
    _write_tables(sections, folder / "tables")
    if report.summary:
        html = _summary_page(environment.get_template("summary.html.jinja"), report.summary, report.words)
        (folder / "summary.html").write_text(html, "utf-8", errors="backslashreplace")
