"""Stored weights, made ready to run: in the engine wherever it can run them, and otherwise in torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from demur.io.images.pixels import Pixels
from demur.model.engine import dinov2
from demur.model.engine.graph import Array
from demur.model.engine.heads import TokenHeads
from demur.model.runtime import Runtime
from demur.model.specs import Member, TrunkSpec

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
