"""Stored weights, made ready to run: in the engine wherever it can run them, and otherwise in torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from demur.io.images.pixels import Pixels
from demur.model.engine import dinov2
from demur.model.engine.graph import Array, Graph
from demur.model.engine.old_formats import TokenHeads
from demur.model.runtime import Runtime
from demur.model.specs import FINDER_DILATIONS, FINDER_LOG_SIZE, FinderSpec, Member, TrunkSpec

if TYPE_CHECKING:
    from demur.training.nets.network import Network


class FrozenTrunk(Protocol):
    @property
    def spec(self) -> TrunkSpec: ...

    def extract(self, crops: Sequence[Pixels], views: int) -> Array: ...


class Heads(Protocol):
    members: Sequence[Member]

    def run(self, features: Sequence[Sequence[Array]], aspects: Sequence[float]) -> tuple[Array, Array]: ...


def _in_engine(runtime: Runtime) -> bool:
    return runtime.on_cpu and runtime.precision != "bf16"


def frozen_trunk(spec: TrunkSpec, file: Path, runtime: Runtime) -> FrozenTrunk:
    if _in_engine(runtime) and dinov2.suits(spec):
        return dinov2.Dinov2(spec, file, runtime.precision == "int8")
    from demur.training.nets.network import TorchTrunk
    from demur.training.nets.trunk import Trunk

    return TorchTrunk(Trunk.load(spec, file).freeze(runtime), runtime)


def frozen_heads(members: Sequence[Member], files: Sequence[Path], runtime: Runtime) -> Heads:
    if runtime.on_cpu and members[0].head.kind == "tokens":
        return TokenHeads(members, files)
    from demur.training.nets.network import Readout

    return Readout(members, files).accelerate(runtime)


@dataclass(frozen=True)
class StoredNetwork:
    """An ensemble's weights on disk."""

    trunks: Sequence[TrunkSpec]
    trunk_files: Sequence[Path]
    members: Sequence[Member]
    head_files: Sequence[Path]

    def in_torch(self) -> "Network":
        """Plain fp32 on the CPU, for what needs gradients or is to be exported."""
        from demur.training.nets.network import Network

        return Network.load(self.trunks, self.trunk_files, self.members, self.head_files)


class Proposer:
    def __init__(self, spec: FinderSpec, file: Path) -> None:
        weights = safetensors.numpy.load_file(file)

        def layer(name: str) -> tuple[Array, Array]:
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        graph = Graph((1, spec.grid, spec.grid, spec.channels))
        planes = graph("Transpose", graph("Gelu", graph.linear(graph.INPUT, *layer("reduce"))), perm=[0, 3, 1, 2])
        for number, step in enumerate(FINDER_DILATIONS):
            mixed = graph("Conv", planes, *layer(f"mix.{number}"), pads=[step] * 4, dilations=[step] * 2)
            planes = graph("Add", planes, graph("Gelu", mixed))
        tokens = graph("Transpose", graph("Reshape", planes, np.array([spec.width, -1])))
        mean = graph("ReduceMean", tokens, np.array([0]))
        self._session = graph.open(graph.linear(tokens, *layer("propose")), graph.linear(mean, *layer("nothing")))
        self._centres = (np.indices((spec.grid, spec.grid))[::-1].reshape(2, -1).T + 0.5) / spec.grid

    def run(self, features: Array) -> tuple[Array, Array]:
        """For one frame's stored features: each token's belief, and its box in shares of the frame."""
        proposals, nothing = (own.astype(float) for own in self._session(features))
        score, offset, log_size = np.split(proposals, [1, 3], axis=1)
        centre, half = self._centres + offset / 8, np.exp(np.minimum(log_size + FINDER_LOG_SIZE, 0.5)) / 2
        return softmax(np.append(score, nothing))[:-1], np.clip(np.hstack([centre - half, centre + half]), 0, 1)
