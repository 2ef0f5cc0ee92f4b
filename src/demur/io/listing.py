"""What a layout's reader makes of one input: its rows, and an account of everything else."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from demur.io.rows import Row


class SetAside(NamedTuple):
    """A file, or a row or object within one, that is no case. Those with one `reason` are counted together."""

    what: Path | str
    reason: str
    """A short noun phrase that names no file, such as "a row of totals"."""


@dataclass
class Listing:
    layout: str
    """What the input was taken for, such as "Pascal VOC"."""
    rows: list[Row]
    annotations: set[Path] = field(default_factory=set)
    """The files that gave labels, boxes, class names or splits."""
    set_aside: list[SetAside] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Conclusions that the user must hear, since they bear on a label, a patient or a box."""
    questions: list[str] = field(default_factory=list)
    """Doubts about labels or patients, each with the option that settles it.

    They stop a command that rests on those. `predict` goes on, so the rows must leave out what is in doubt.
    """
