"""A cohort decoded once for training: its crops, and a frozen trunk's tokens of them, in the run's scratch files."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.cohort import Cohort
from demur.data.crop import Crop, Tiling
from demur.io.images.pixels import Pixels
from demur.model.networks import Extractor
from demur.model.scoring import CroppedView, ScoredCase, Scorer, batched, crop_piece, pieces
from demur.progress import track
from demur.stats.arrays import Bools, Floats, Ints
from demur.training.nets.heads import token_bytes
from demur.workers import parallel_map


@dataclass(frozen=True)
class Records:
    """A file of fixed-size records, read through a memory map so that it costs no private memory."""

    path: Path
    dtype: np.dtype[Any]

    def write(self, records: Iterable[NDArray[Any]]) -> None:
        """Plain writes make a full disk an error, not a crash."""
        with self.path.open("wb") as file:
            file.writelines(record.tobytes() for record in records)

    def read(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, self.dtype, "r"))


@dataclass(frozen=True)
class CropTable:
    """A record for each view. Cases are numbered as they were read, as in `CheckedCohort.row`."""

    records: Records
    crops: Sequence[Crop]
    views_of: list[list[int]]
    """Each case's records, in the order of what they show and not of their rows."""
    aspect: Floats
    digests: NDArray[np.bytes_]
    """`(records, crops)`: of each crop's pixels and its box's aspect."""
    checks: Sequence[ViewCheck]
    views: Sequence[View | None]

    def pixels(self, crop: Crop) -> Pixels:
        return self.records.read()[f"crop{self.crops.index(crop)}"]

    def rows_of(self, cases: Ints) -> tuple[Ints, Ints]:
        """The records of these cases' views, and for each the place of its case in `cases`."""
        rows = np.array([row for case in cases for row in self.views_of[case]], dtype=int)
        return rows, np.repeat(np.arange(len(cases)), [len(self.views_of[case]) for case in cases]).astype(int)

    def content_of(self, rows: Ints, crops: Sequence[Crop]) -> str:
        columns = [self.crops.index(crop) for crop in crops if crop in self.crops]
        return hashlib.sha256(self.digests[rows][:, columns].tobytes()).hexdigest()

    def score(self, scorer: Scorer, cases: Ints) -> list[ScoredCase]:
        """By the path that `predict` takes, from the crop onward."""
        pixels = {crop: self.pixels(crop) for crop in scorer.crops}

        def cropped(view: tuple[int, int]) -> CroppedView:
            row, place = view
            return CroppedView(
                place, self.checks[row], {crop: own[row] for crop, own in pixels.items()}, self.views[row]
            )

        return list(scorer.cases(zip(*self.rows_of(cases), strict=True), cropped))


def crop_cohort(
    cohort: Cohort, crops: Sequence[Crop], tiling: Tiling, scratch: Path
) -> tuple[list[CaseCheck], CropTable]:
    """What was found in each case's files, and its crops. An unusable view's record is black."""
    crops, views = list(dict.fromkeys(crops)), list(pieces(cohort.views, tiling))
    names = [f"crop{index}" for index in range(len(crops))]
    record = np.dtype([(name, np.uint8, crop.shape) for name, crop in zip(names, crops, strict=True)])
    checks: list[ViewCheck] = []
    digests: list[list[bytes]] = []

    def filled() -> Iterator[NDArray[Any]]:
        cut = parallel_map(partial(crop_piece, crops=crops, fingerprint=True), views)
        for view in track(cut, "Reading images", len(views)):
            pixels = np.array([tuple(view.crops.values())], record) if view.crops else np.zeros(1, record)
            checks.append(view.check)
            aspect = repr(view.check.aspect).encode()
            digests.append([hashlib.sha256(pixels[name].tobytes() + aspect).digest()[:16] for name in names])
            yield pixels

    records = Records(scratch / f"crops-{uuid.uuid4().hex[:8]}.bin", record)
    records.write(filled())
    views_of: list[list[int]] = [[] for _ in cohort.views]
    for row in sorted(range(len(views)), key=digests.__getitem__):
        views_of[views[row][0]].append(row)
    aspect = np.array([check.aspect for check in checks], dtype=np.float32)
    usable = [view if isinstance(view, View) else None for _, view in views]
    table = CropTable(records, crops, views_of, aspect, np.array(digests, dtype="S16"), checks, usable)
    return [CaseCheck(tuple(checks[row] for row in sorted(rows))) for rows in views_of], table


class Look(NamedTuple):
    """One crop of every view, and what turns it into tokens."""

    extractor: Extractor
    crop: Crop
    mirrored: bool = False

    def pixels(self, table: CropTable) -> Pixels:
        pixels = table.pixels(self.crop)
        return pixels[:, :, ::-1] if self.mirrored else pixels


@dataclass(frozen=True)
class TokenTable:
    """A record for each row of the crop table, with the views of each look in turn. Those not `used` stay zero."""

    looks: Sequence[Look]
    crops: CropTable
    used: Bools
    records: Records

    @classmethod
    def of(cls, extractor: Extractor, crops: CropTable, cases: Ints, more: Sequence[Look] = ()) -> "TokenTable":
        looks = [Look(extractor, extractor.trunk.spec.crop), *more]
        used = np.isin(np.arange(len(crops.aspect)), crops.rows_of(cases)[0])
        path = crops.records.path.with_name(f"tokens-{uuid.uuid4().hex[:8]}.bin")
        shape = sum(look.extractor.views for look in looks), *extractor.type.shape[1:]
        return cls(looks, crops, used, Records(path, np.dtype([("tokens", np.int8, shape)])))

    @property
    def extractor(self) -> Extractor:
        """Of the look that the model takes at a new case."""
        return self.looks[0].extractor

    @cached_property
    def missing(self) -> list[tuple[Extractor, int]]:
        """For each look, how many crops must go through the trunk."""

        def count(look: Look) -> int:
            pixels = look.pixels(self.crops)
            return sum(not look.extractor.has(pixels[row]) for row in np.flatnonzero(self.used))

        return [(look.extractor, count(look)) for look in self.looks]

    @property
    def bytes_to_write(self) -> int:
        features = sum(count * extractor.type.itemsize for extractor, count in self.missing)
        return features + len(self.used) * self.records.dtype.itemsize

    def fill(self) -> None:
        looks = [(look.extractor, look.pixels(self.crops)) for look in self.looks]

        def records_of(rows: list[int]) -> NDArray[Any]:
            records, used = np.zeros(len(rows), self.records.dtype), self.used[rows]
            if used.any():
                tokens = [np.stack(extractor(list(pixels[rows][used]))) for extractor, pixels in looks]
                records["tokens"][used] = token_bytes(np.concatenate(tokens, axis=1))
            return records

        batches = list(batched(range(len(self.used)), self.extractor.runtime.batch))
        self.records.write(track(parallel_map(records_of, batches), "Computing features", len(batches)))
