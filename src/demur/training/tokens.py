"""A frozen trunk's tokens for a cohort, gathered from the cache into the one file that heads train on."""

import uuid
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.features.extraction import Extractor
from demur.features.scoring import batched
from demur.nets.runtime import parallel_map
from demur.nets.tokens import token_bytes
from demur.progress import track
from demur.stats.arrays import Bools, Ints
from demur.training.crop_table import CropTable, Records


@dataclass(frozen=True)
class TokenTable:
    """A record for each row of the crop table. Those that are not `used` stay zero."""

    extractor: Extractor
    crops: CropTable
    used: Bools
    records: Records

    @classmethod
    def of(cls, extractor: Extractor, crops: CropTable, cases: Ints) -> "TokenTable":
        used = np.isin(np.arange(len(crops.aspect)), crops.rows_of(cases)[0])
        path = crops.records.path.with_name(f"tokens-{uuid.uuid4().hex[:8]}.bin")
        return cls(extractor, crops, used, Records(path, np.dtype([("tokens", np.int8, extractor.type.shape)])))

    @cached_property
    def missing(self) -> int:
        """How many views must go through the trunk."""
        pixels = self.crops.pixels(self.extractor.trunk.spec.crop)
        return sum(not self.extractor.has(pixels[row]) for row in np.flatnonzero(self.used))

    @property
    def bytes_to_write(self) -> int:
        return self.missing * self.extractor.type.itemsize + len(self.used) * self.records.dtype.itemsize

    def fill(self) -> None:
        pixels = self.crops.pixels(self.extractor.trunk.spec.crop)

        def records_of(rows: list[int]) -> NDArray[Any]:
            records, used = np.zeros(len(rows), self.records.dtype), self.used[rows]
            if used.any():
                records["tokens"][used] = token_bytes(np.stack(self.extractor(list(pixels[rows][used]))))
            return records

        batches = list(batched(range(len(self.used)), self.extractor.runtime.batch))
        self.records.write(track(parallel_map(records_of, batches), "Computing features", len(batches)))
