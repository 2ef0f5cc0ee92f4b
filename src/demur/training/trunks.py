"""A study's pretrained trunks."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np

from demur.data.crop import Crop, whole_frame
from demur.data.recipe import Recipe
from demur.errors import InputError, ModelError, option
from demur.files import file_digest, write_atomic
from demur.model.cache import Cache
from demur.model.engine import dinov2
from demur.model.networks import EngineTrunk, FrozenTrunk, frozen_trunk
from demur.model.runtime import PLAIN, Runtime
from demur.model.specs import TrunkSpec
from demur.progress import Notices
from demur.training.nets.network import TorchTrunk
from demur.training.nets.trunk import Trunk, pretrained_trunk
from demur.training.nets.weights import save_graph, serialise

_TOLERANCE = {"fp32": 1e-3, "int8": 0.4}
"""The mean gap allowed between the engine's tokens and timm's. Unrelated tokens are about 1 apart."""


@dataclass(frozen=True)
class StoredTrunk:
    """Its weights lie in `cache`, where a cluster's workers can reach them. `notices` are its study's."""

    spec: TrunkSpec
    file: Path
    digest: str
    cache: Cache = field(compare=False)
    notices: Notices = field(compare=False)

    def load(self) -> Trunk:
        return Trunk.load(self.spec, self.file)

    def frozen(self, runtime: Runtime) -> FrozenTrunk:
        """The trunk, ready to run. A graph that the quantiser builds must first give the tokens of timm's network."""
        trunk = frozen_trunk(self.spec, self.file, runtime)
        if isinstance(trunk, EngineTrunk) and dinov2.suits(self.spec):
            plain = TorchTrunk.load(self.spec, self.file, PLAIN)
            picture = [plain.trunk.example()[0][0].byte().numpy()]
            gap = np.abs(trunk.extract(picture, 1).astype(float) - plain.extract(picture, 1)).mean()
            if not gap <= _TOLERANCE[runtime.precision]:
                raise ModelError(
                    f"ONNX Runtime does not give {self.spec.architecture}'s own features here: in {runtime.precision} "
                    f"they are off by {gap:.3g}. {option('overrides', {'precision': 'bf16'})} runs without it. "
                    "Please report this."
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
    architecture = trunk.spec.model_dump(exclude={"source", "crop"}), trunk.spec.crop.shape
    file = cache.entry("trunks", digest, architecture) / "trunk.safetensors"
    if not file.exists() or file_digest(file) != digest:
        write_atomic(file, content)
    if trunk.spec.layers:
        save_graph(trunk, file, cache, notices)
    return StoredTrunk(trunk.spec, file, digest, cache, notices)


def store_trunks(recipe: Recipe, cache: Cache, notices: Notices) -> list[StoredTrunk]:
    """One for each pairing of a backbone and a crop. Members take them in turn."""
    if len(set(recipe.backbone)) > 1 and Path(recipe.weights).is_file():
        raise InputError("For several backbones, weights must be a folder with a BACKBONE.safetensors for each.")
    layers = recipe.heads.layers if recipe.method != "finetune" else None
    pairs = product(recipe.backbone, recipe.crops)
    trunks = [_store(backbone, crop, layers, recipe, cache, notices) for backbone, crop in pairs]
    if recipe.precision == "int8" and not all(dinov2.suits(trunk.spec) for trunk in trunks):
        raise InputError(
            "int8 is only for a frozen DINOv2 without registers, on crops of up to 224 px. "
            f"Choose {option('overrides', {'precision': 'fp32'})}."
        )
    return trunks


def store_frame_trunk(recipe: Recipe, members: StoredTrunk, size: int, depths: Sequence[float]) -> StoredTrunk:
    """The backbone of the `members`' first trunk, for whole frames. `depths` are shares of its deepest layer."""
    layers = [math.ceil(depth * members.spec.layers[-1]) for depth in depths] or members.spec.layers
    return _store(recipe.backbone[0], whole_frame(size), layers, recipe, members.cache, members.notices)
