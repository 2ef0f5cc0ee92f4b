"""A study's pretrained trunks."""

import hashlib
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from demur.errors import InputError
from demur.features.cache import Cache
from demur.files import file_digest, write_atomic
from demur.nets.trunk import Trunk, pretrained_trunk
from demur.nets.weights import serialise
from demur.progress import Notices
from demur.schema.crop import Crop, whole_frame
from demur.schema.model import TrunkSpec
from demur.schema.recipe import Recipe


@dataclass(frozen=True)
class StoredTrunk:
    """Its weights lie in the cache, where a cluster's workers can reach them."""

    spec: TrunkSpec
    file: Path
    digest: str

    def load(self) -> Trunk:
        return Trunk.load(self.spec, self.file)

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


def store_finder_trunk(recipe: Recipe, cache: Cache, notices: Notices) -> StoredTrunk:
    return _store(recipe.backbone[0], whole_frame(recipe.finder.size), recipe.heads.layers, recipe, cache, notices)
