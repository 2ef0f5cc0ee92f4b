"""A study's pretrained trunks, and the tokens that the frozen ones give its cohort."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from demur.errors import InputError
from demur.files import write_atomic
from demur.nets.runtime import Runtime, parallel_map
from demur.nets.tokens import compute_tokens, token_record
from demur.nets.trunk import Trunk, pretrained_trunk
from demur.nets.weights import serialise
from demur.progress import track
from demur.schema.model import TrunkSpec
from demur.schema.recipe import Recipe
from demur.training.cache import Cache, Records
from demur.training.prepare import Prepared


@dataclass(frozen=True)
class StoredTrunk:
    """Its weights lie in the cache, where a cluster's workers can reach them."""

    spec: TrunkSpec
    file: Path
    crop_field: str
    """Where its crop is in the cache's records."""

    def load(self) -> Trunk:
        return Trunk.load(self.spec, self.file)

    @property
    def identity(self) -> object:
        return self.file.parent.name, self.spec.model_dump(exclude={"source"})


def store_trunks(recipe: Recipe, cache: Cache) -> list[StoredTrunk]:
    """One for each pairing of a backbone and a crop. Members take them in turn."""
    if len(set(recipe.backbone)) > 1 and Path(recipe.weights).is_file():
        raise InputError("For several backbones, weights must be a folder with a BACKBONE.safetensors for each.")
    stored = []
    for backbone, crop in product(recipe.backbone, recipe.crops):
        layers = recipe.heads.layers if recipe.method == "heads" else None
        trunk = pretrained_trunk(backbone, recipe.weights, crop, layers)
        content = serialise(trunk.state_dict())
        file = cache.entry("trunks", hashlib.sha256(content).hexdigest()) / "trunk.safetensors"
        if not file.exists():
            write_atomic(file, content)
        stored.append(StoredTrunk(trunk.spec, file, f"crop{recipe.crops.index(crop)}"))
    return stored


def token_store(trunk: StoredTrunk, prepared: Prepared, recipe: Recipe, runtime: Runtime, cache: Cache) -> Records:
    """Where the tokens go. `fill_tokens` computes those that are missing."""
    entry = cache.entry("tokens", prepared.crops.path.parent.name, trunk.identity, recipe.heads.mirror, repr(runtime))
    return Records(entry / "tokens.bin", token_record(trunk.spec, recipe.heads.mirror), prepared.crops.count)


def fill_tokens(store: Records, trunk: StoredTrunk, prepared: Prepared, recipe: Recipe, runtime: Runtime) -> None:
    def produce(first: int) -> Iterator[NDArray[Any]]:
        network, crops = trunk.load().freeze(runtime), prepared.crops.read()[trunk.crop_field]

        def compute(start: int) -> NDArray[Any]:
            return compute_tokens(network, list(crops[start : start + runtime.batch]), recipe.heads.mirror, runtime)

        starts = range(first, store.count, runtime.batch)
        return track(parallel_map(compute, starts), "Computing features", len(starts))

    store.fill(produce)
