"""Stored weights made ready to run, on ONNX Runtime or else in torch, and their features through the cache."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from demur.files import file_digest
from demur.io.images.pixels import Pixels
from demur.model.cache import Cache, cache_key, read_sealed, write_sealed
from demur.model.engine import dinov2, old_formats
from demur.model.engine.graph import Array, Forward, Session, graph_file, onnx_runtime, with_weights
from demur.model.pooling import BagHead
from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec, Member, TrunkSpec


class FrozenTrunk(Protocol):
    @property
    def spec(self) -> TrunkSpec: ...

    @property
    def engine(self) -> str:
        """The libraries and the graph that run it, which its features depend on to the last bit."""

    def extract(self, crops: Sequence[Pixels], views: int) -> Array:
        """`(crops, views, grid, grid, channels)` for at most one batch. A fine-tuned trunk's grid is its mean."""


def exported(file: Path) -> Session | None:
    """The weights in `file` on the graph that lies beside them, or None if there is no graph."""
    graph = graph_file(file)
    return Session(with_weights(graph.read_bytes(), file)) if graph.exists() else None


@dataclass(frozen=True)
class EngineTrunk:
    spec: TrunkSpec
    engine: str
    forward: Forward

    def extract(self, crops: Sequence[Pixels], views: int) -> Array:
        maps = [[self.forward(view[None])[0][0] for view in (crop, crop[:, ::-1])[:views]] for crop in crops]
        return np.array(maps, np.float16) if self.spec.layers else np.mean(maps, axis=(2, 3), keepdims=True)


def frozen_trunk(spec: TrunkSpec, file: Path, runtime: Runtime) -> FrozenTrunk:
    """Under int8, a trunk that has no quantiser runs in fp32, as the heads do."""
    if runtime.on_cpu and runtime.precision != "bf16":
        in_int8, has_graph = runtime.precision == "int8", graph_file(file).exists()
        engine = f"onnxruntime {onnx_runtime().__version__} {file_digest(graph_file(file)) if has_graph else ''}"
        if dinov2.suits(spec) and (in_int8 or not has_graph):
            return EngineTrunk(spec, engine, Session(dinov2.build(spec, file, in_int8, exact=has_graph)))
        if session := exported(file):
            return EngineTrunk(spec, engine, session)
    return torch_trunk(spec, file, runtime)


def torch_trunk(spec: TrunkSpec, file: Path, runtime: Runtime) -> FrozenTrunk:
    from demur.training.nets.network import TorchTrunk

    return TorchTrunk.load(spec, file, runtime)


@dataclass(frozen=True)
class FrozenHeads:
    """Heads are small, so they run in fp32 on the CPU, wherever their trunks do."""

    members: Sequence[Member]
    forwards: Sequence[Forward]

    def _logits(self, views: Sequence[Array], aspect: float) -> Array:
        """For one image: each member's passes in turn, averaged over its trunk's `views`."""
        aspects = np.array([aspect], np.float32)
        by_member = [
            np.mean([forward(view[None], aspects)[0][0] for view in views[member.trunk]], axis=0)
            for member, forward in zip(self.members, self.forwards, strict=True)
        ]
        return np.concatenate(by_member)

    def run(self, features: Sequence[Sequence[Array]], aspects: Sequence[float]) -> tuple[Array, Array]:
        """`(images, members, classes)` logits, and the first trunk's embeddings. `features` go by trunk."""
        images = [[own.astype(np.float32) for own in image] for image in zip(*features, strict=True)]
        logits = np.stack([self._logits(views, aspect) for views, aspect in zip(images, aspects, strict=True)])
        embeddings = np.stack([views[0].mean(axis=(0, 1, 2)) for views in images])
        if self.members[0].head.kind == "pooled":  # Unnormed, strange images would seem the most typical.
            centred = embeddings - embeddings.mean(axis=1, keepdims=True)
            embeddings = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5)
        return logits, embeddings


def _without_graph(spec: HeadSpec, file: Path) -> Forward:
    if spec.kind == "bag":
        return BagHead.load(file).forward
    if spec.kind == "tokens":
        return old_formats.token_head(spec, file)
    from demur.training.nets.network import torch_head

    return torch_head(spec, file)


def frozen_heads(members: Sequence[Member], files: Sequence[Path]) -> FrozenHeads:
    pairs = zip(members, files, strict=True)
    return FrozenHeads(members, [exported(file) or _without_graph(own.head, file) for own, file in pairs])


@dataclass(frozen=True)
class StoredNetwork:
    """An ensemble's weights on disk."""

    trunks: Sequence[TrunkSpec]
    trunk_files: Sequence[Path]
    members: Sequence[Member]
    head_files: Sequence[Path]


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
        # One image's features as they are stored. Half precision holds normed bf16 tokens exactly.
        kind, grid = (np.float16, trunk.spec.grid) if trunk.spec.layers else (np.float32, 1)
        self.type: np.dtype[Any] = np.dtype((kind, (views, grid, grid, trunk.spec.channels)))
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
