"""A frozen trunk's tokens for a cohort, gathered from the cache into the one file that heads train on."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.data.crop import Crop
from demur.io.images.pixels import Pixels
from demur.model.extraction import Extractor
from demur.model.scoring import batched
from demur.progress import track
from demur.stats.arrays import Bools, Ints
from demur.training.crop_table import CropTable, Records
from demur.training.nets.heads import token_bytes
from demur.workers import parallel_map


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
