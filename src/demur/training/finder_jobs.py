"""Whole frames and their boxes, and the jobs that train a finder on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.cohorts.checked import CheckedCohort
from demur.features.extraction import Extractor
from demur.images.checks import ViewCheck
from demur.nets.examples import Trained
from demur.nets.fit_finder import Frames, fit_finder
from demur.nets.runtime import Runtime
from demur.schema.model import FinderSpec
from demur.stats.arrays import Floats, Ints
from demur.training.crop_table import CropTable, Records
from demur.training.jobs import Job
from demur.training.tokens import TokenTable
from demur.workers import one_thread


@dataclass(frozen=True)
class FinderJob(Job):
    """`train` has the rows of `tokens`, and `boxes` their lesions. `empty` are rows of `empty_tokens`."""

    head: FinderSpec
    tokens: Records
    boxes: Floats
    empty_tokens: Records | None
    empty: Ints

    @property
    def input_file(self) -> Path:
        return self.tokens.path

    @property
    def images_shown(self) -> int:
        settings = self.recipe.finder
        return max((len(self.boxes) + len(self.empty)) * settings.epochs, settings.min_steps * settings.batch)

    def _train(self, runtime: Runtime) -> Trained:
        sources = [(self.tokens, self.train.rows), *([(self.empty_tokens, self.empty)] if self.empty_tokens else [])]
        tables = [(records.read()["tokens"], rows) for records, rows in sources]
        tokens = [stored[row, 0] for stored, rows in tables for row in rows]
        boxes = np.concatenate([self.boxes, np.full((len(self.empty), *self.boxes.shape[1:]), np.nan)])
        with one_thread():
            return fit_finder(self.head, Frames(tokens, boxes), self.recipe.finder, self.seed, runtime)


@dataclass(frozen=True)
class FrameSet:
    """Checked cases, with the tokens of their whole frames."""

    cases: CheckedCohort
    table: CropTable
    tokens: TokenTable

    @classmethod
    def of(cls, cases: CheckedCohort, table: CropTable, extractor: Extractor) -> "FrameSet":
        return cls(cases, table, TokenTable.of(extractor, table, cases.row))

    def rows(self, cases: Ints) -> Ints:
        return self.table.rows_of(self.cases.row[cases])[0]

    def boxes(self, cases: Ints) -> tuple[Ints, Floats]:
        """The rows of these boxed cases, and `(rows, lesions, 4)`: every box that any of them has on that picture."""
        rows = self.rows(cases)
        checks: Sequence[ViewCheck] = [self.table.checks[row] for row in rows]
        on_picture = defaultdict(set)
        for check in checks:
            on_picture[check.digest].add(tuple(np.divide(check.box or (), check.size * 2)))
        boxes = np.full((len(rows), max(map(len, on_picture.values()), default=1), 4), np.nan)
        for place, check in enumerate(checks):
            boxes[place, : len(on_picture[check.digest])] = sorted(on_picture[check.digest])
        return rows, boxes
