"""A cohort decoded once for training: its crops, and a frozen trunk's tokens of them, in the run's scratch files."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.cohort import Cohort
from demur.data.crop import Crop, Tiling
from demur.data.near_copies import Rings
from demur.errors import InputError
from demur.io.images.pixels import Pixels
from demur.model.networks import Extractor
from demur.model.scoring import CroppedView, Piece, ScoredCase, Scorer, batched, crop_piece, pieces
from demur.progress import track
from demur.stats.arrays import Bools, Floats, Ints
from demur.training.nets.heads import token_bytes
from demur.training.results import Results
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

    def fill(self) -> None:
        """Cut the crops now, if the checks came from the cache and nothing has needed pixels since."""
        if self.records.path.exists():
            return

        def cut_again(row: int) -> NDArray[Any]:
            view = self.views[row]
            assert view is not None
            again = crop_piece((row, view), self.crops, fingerprint=False)
            pixels, digests = _record_of(again, self.records.dtype)
            if not np.array_equal(digests, self.digests[row]):
                raise InputError(f"{view.path} changed while the study ran. Run the same command again.")
            return pixels

        rows = range(len(self.views))
        self.records.write(track(parallel_map(cut_again, rows), "Reading images", len(rows)))

    def pixels(self, crop: Crop) -> Pixels:
        self.fill()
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

        scored = scorer.cases(zip(*self.rows_of(cases), strict=True), cropped)
        return list(track(scored, f"Scoring held-out cases in {scorer.runtime.precision}", len(cases)))


def _record_of(view: CroppedView, record: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.bytes_]]:
    """Its crops, which are black if it can't be used, and a digest of each with its box's aspect."""
    pixels = np.array([tuple(view.crops.values())], record) if view.crops else np.zeros(1, record)
    aspect = repr(view.check.aspect).encode()
    digests = [hashlib.sha256(pixels[name].tobytes() + aspect).digest()[:16] for name in record.names or ()]
    return pixels, np.array(digests, "S16")


_Reading = tuple[ViewCheck, Rings | None, NDArray[np.bytes_]]
"""A view's check, its rings and its crops' digests."""


def _read(views: Sequence[Piece], crops: Sequence[Crop], records: Records, results: Results) -> list[_Reading]:
    """It fills `records` too, unless the cache knows some of the views."""

    def read(rows: Sequence[int]) -> list[_Reading]:
        readings = list[_Reading]()

        def cropped() -> Iterator[NDArray[Any]]:
            cut = parallel_map(partial(crop_piece, crops=crops, fingerprint=True), (views[row] for row in rows))
            for view in track(cut, "Reading images", len(rows)):
                pixels, digests = _record_of(view, records.dtype)
                readings.append((view.check, view.check.rings, digests))
                yield pixels

        records.write(cropped())
        if len(rows) < len(views):
            records.path.unlink()
        return readings

    if len(files := [[view] for _, view in views if isinstance(view, View)]) < len(views):
        return read(range(len(views)))
    return results.of(["read", list(map(repr, crops))], files, read)


def crop_cohort(
    cohort: Cohort, crops: Sequence[Crop], tiling: Tiling, scratch: Path, results: Results | None = None
) -> tuple[list[CaseCheck], CropTable]:
    """What was found in each case's files, and its crops."""
    crops, views = list(dict.fromkeys(crops)), list(pieces(cohort.views, tiling))
    record = np.dtype([(f"crop{index}", np.uint8, crop.shape) for index, crop in enumerate(crops)])
    records = Records(scratch / f"crops-{uuid.uuid4().hex[:8]}.bin", record)
    readings = _read(views, crops, records, results or Results())
    checks, digests = [replace(check, rings=rings) for check, rings, _ in readings], [own[2] for own in readings]
    views_of: list[list[int]] = [[] for _ in cohort.views]
    for row in sorted(range(len(views)), key=lambda row: digests[row].tobytes()):
        views_of[views[row][0]].append(row)
    aspect = np.array([check.aspect for check in checks], dtype=np.float32)
    usable = [view if isinstance(view, View) else None for _, view in views]
    table = CropTable(records, crops, views_of, aspect, np.array(digests, dtype="S16"), checks, usable)
    return [CaseCheck(tuple(checks[row] for row in sorted(rows))) for rows in views_of], table


class Look(NamedTuple):
    """One crop of every view, and what turns it into tokens."""

    extractor: Extractor
    crop: Crop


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
            pixels = self.crops.pixels(look.crop)
            return sum(not look.extractor.has(pixels[row]) for row in np.flatnonzero(self.used))

        return [(look.extractor, count(look)) for look in self.looks]

    @property
    def bytes_to_write(self) -> int:
        features = sum(count * extractor.type.itemsize for extractor, count in self.missing)
        return features + len(self.used) * self.records.dtype.itemsize

    def fill(self) -> None:
        looks = [(look.extractor, self.crops.pixels(look.crop)) for look in self.looks]

        def records_of(rows: list[int]) -> NDArray[Any]:
            records, used = np.zeros(len(rows), self.records.dtype), self.used[rows]
            if used.any():
                tokens = [np.stack(extractor(list(pixels[rows][used]))) for extractor, pixels in looks]
                records["tokens"][used] = token_bytes(np.concatenate(tokens, axis=1))
            return records

        batches = list(batched(range(len(self.used)), self.extractor.runtime.batch))
        self.records.write(track(parallel_map(records_of, batches), "Computing features", len(batches)))
