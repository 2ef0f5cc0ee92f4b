"""A trunk's features for each crop, from the cache where it has them."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from demur.io.images.pixels import Pixels
from demur.model.cache import Cache, cache_key, read_sealed, write_sealed
from demur.model.engine.graph import Array
from demur.model.networks import FrozenTrunk
from demur.model.runtime import Runtime
from demur.model.specs import TrunkSpec


def feature_type(spec: TrunkSpec, views: int) -> np.dtype[Any]:
    """One image's features as they are stored. Half precision holds normed bf16 tokens exactly."""
    if spec.layers:
        return np.dtype((np.float16, (views, spec.grid, spec.grid, spec.channels)))
    return np.dtype((np.float32, (views, 1, 1, spec.channels)))


class Extractor:
    """Gives the same features, to the bit, with or without a cache.

    They are keyed on the crop's own pixels, which stand for the file, its decoder, the box and the
    way of cropping together, and on the trunk, the precision and the libraries that run it.
    """

    def __init__(
        self,
        trunk: FrozenTrunk,
        weights_digest: str,
        views: int,
        runtime: Runtime,
        cache: Cache | None = None,
        room: float = np.inf,
    ) -> None:
        """`trunk` is frozen for `runtime`. Once `room` bytes are added to the cache, no more are."""
        self.trunk, self.views, self.runtime = trunk, views, runtime
        self.type = feature_type(trunk.spec, views)
        self._digest, self._cache, self._room = weights_digest, cache, room
        spec = trunk.spec.model_dump(exclude={"source", "crop"})
        self.identity = cache_key(weights_digest, spec, views, runtime.device, runtime.precision, trunk.engine)

    def with_cache(self, cache: Cache, room: float) -> "Extractor":
        return Extractor(self.trunk, self._digest, self.views, self.runtime, cache, room)

    def _file(self, crop: Pixels) -> Path | None:
        if self._cache is None:
            return None
        key = hashlib.sha256(f"{self.identity} {crop.shape}".encode() + crop.tobytes()).hexdigest()[:24]
        return self._cache.feature_file(key)

    def has(self, crop: Pixels) -> bool:
        """Whether the cache seems to hold this crop's features. They are only checked when they are read."""
        file = self._file(crop)
        return file is not None and file.exists()

    def _stored(self, file: Path | None) -> Array | None:
        if file is None or (content := read_sealed(file)) is None:
            return None
        with suppress(OSError):  # It may be another user's, or just evicted.
            os.utime(file)
        return np.frombuffer(content, self.type.base).reshape(self.type.shape)

    def __call__(self, crops: Sequence[Pixels]) -> list[Array]:
        """Each crop's features, for at most one batch of crops."""
        files = [self._file(crop) for crop in crops]
        found = {place: own for place, own in enumerate(map(self._stored, files)) if own is not None}
        if missing := [place for place in range(len(crops)) if place not in found]:
            computed = self.trunk.extract([crops[place] for place in missing], self.views)
            for place, features in zip(missing, computed, strict=True):
                found[place] = features
                if (file := files[place]) and self._room >= features.nbytes:
                    self._room -= features.nbytes
                    write_sealed(file, features.tobytes())
        return [found[place] for place in range(len(crops))]
