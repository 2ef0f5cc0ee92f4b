"""A study's pretrained trunks."""

import hashlib
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from demur.data.crop import Crop, whole_frame
from demur.data.recipe import Recipe
from demur.errors import InputError, ModelError
from demur.files import file_digest, write_atomic
from demur.io.images.crops import cut
from demur.model.cache import Cache
from demur.model.engine.dinov2 import Dinov2
from demur.model.networks import FrozenTrunk, frozen_trunk
from demur.model.probe import probe_picture
from demur.model.runtime import PLAIN, Runtime
from demur.model.specs import TrunkSpec
from demur.progress import Notices
from demur.training.nets.network import TorchTrunk
from demur.training.nets.trunk import Trunk, pretrained_trunk
from demur.training.nets.weights import serialise

_TOLERANCE = {"fp32": 1e-3, "int8": 0.4}
"""The mean gap allowed between the engine's tokens and timm's. Unrelated tokens are about 1 apart."""


@dataclass(frozen=True)
class StoredTrunk:
    """Its weights lie in the cache, where a cluster's workers can reach them."""

    spec: TrunkSpec
    file: Path
    digest: str

    def load(self) -> Trunk:
        return Trunk.load(self.spec, self.file)

    def frozen(self, runtime: Runtime) -> FrozenTrunk:
        """The engine must first give the tokens of timm's own network."""
        trunk = frozen_trunk(self.spec, self.file, runtime)
        if isinstance(trunk, Dinov2):
            picture = [cut(*probe_picture(), self.spec.crop)]
            expected = TorchTrunk(self.load(), PLAIN).extract(picture, 1).astype(float)
            if not (gap := np.abs(trunk.extract(picture, 1) - expected).mean()) <= _TOLERANCE[runtime.precision]:
                raise ModelError(
                    f"ONNX Runtime does not give {self.spec.architecture}'s own features here: in {runtime.precision} "
                    f"they are off by {gap:.3g}. --set precision=bf16 runs without it. Please report this."
                )
        return trunk

    @property
    def identity(self) -> object:
        return self.digest, self.spec.model_dump(exclude={"source"})


def _store(
    backbone: str, crop: Crop, layers: list[int] | None, recipe: Recipe, cache: Cache, notices: Notices
) -> StoredTrunk:
    trunk = pretrained_trunk(backbone, recipe.weights, crop, layers, recipe.mean, recipe.std, notices)
    content = serialise(trunk.state_dict())
    digest = hashlib.sha256(content).hexdigest()
    file = cache.entry("trunks", digest) / "trunk.safetensors"
    if not file.exists() or file_digest(file) != digest:
        write_atomic(file, content)
    return StoredTrunk(trunk.spec, file, digest)


def store_trunks(recipe: Recipe, cache: Cache, notices: Notices) -> list[StoredTrunk]:
    """One for each pairing of a backbone and a crop. Members take them in turn."""
    if len(set(recipe.backbone)) > 1 and Path(recipe.weights).is_file():
        raise InputError("For several backbones, weights must be a folder with a BACKBONE.safetensors for each.")
    layers = recipe.heads.layers if recipe.method == "heads" else None
    pairs = product(recipe.backbone, recipe.crops)
    return [_store(backbone, crop, layers, recipe, cache, notices) for backbone, crop in pairs]


def store_frame_trunk(recipe: Recipe, size: int, cache: Cache, notices: Notices) -> StoredTrunk:
    """The first backbone, frozen, for whole frames of `size` px."""
    return _store(recipe.backbone[0], whole_frame(size), recipe.heads.layers, recipe, cache, notices)
