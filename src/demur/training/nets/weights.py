"""A network on disk: its weights in safetensors, and beside them its ONNX graph.

The graph takes the weights as inputs, by their names in the file. So one export, which takes seconds, serves
every network of the same architecture, and the weights are stored only once.
"""

import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from demur.data.base import Strict
from demur.errors import ModelError
from demur.files import write_atomic
from demur.model.cache import Cache, cache_key, read_sealed, write_sealed
from demur.model.engine.graph import Session, graph_file, with_weights
from demur.progress import Notices

_OPSET = 18
_TOLERANCE = 1e-3
"""The gap allowed between a graph's outputs and torch's, as a share of the largest output or of 1."""

_graphs: dict[str, bytes] = {}
_export_lock = threading.Condition()
_threads_in_torch: set[int] = set()
_threads_waiting: set[int] = set()


class Exportable(nn.Module):
    """A network whose graph depends on nothing but its class, its `spec` and the shapes of its inputs."""

    spec: Strict

    def example(self) -> tuple[Tensor, ...]:
        """Inputs for `forward`, a batch of one, to export it on and to check the graph with."""
        raise NotImplementedError


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    write_atomic(path, serialise(tensors))


@contextmanager
def between_exports() -> Iterator[None]:
    """For threads that run torch side by side.

    The exporter patches torch for the whole process, so it waits until each has left or wants a graph itself.
    """
    with _export_lock:
        _threads_in_torch.add(threading.get_ident())
    try:
        yield
    finally:
        with _export_lock:
            _threads_in_torch.remove(threading.get_ident())
            _export_lock.notify_all()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hold back the exporter's warnings and logs, and then leave both as they were."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _export(network: Exportable) -> bytes:
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    example = network.example()

    class Weightless(nn.Module):
        def forward(self, *inputs: Tensor) -> object:
            given = dict(zip(weights, inputs[len(example) :], strict=True))
            return torch.func.functional_call(network, given, inputs[: len(example)])

    with _quiet_exporter(), torch.no_grad():
        program = torch.onnx.export(
            Weightless().eval(),
            (*example, *weights.values()),
            dynamo=True,
            verbose=False,
            opset_version=_OPSET,
            input_names=[*(f"input{number}" for number in range(len(example))), *weights],
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # Stack traces, with this machine's paths in them.
    return bytes(model.SerializeToString())


def graph_of(network: Exportable, cache: Cache) -> bytes:
    """From this process's memory or the cache, or else exported now."""
    spec = network.spec.model_dump(exclude={"source", "crop"})
    key = cache_key(spec, [own.shape for own in network.example()], *map(version, ("torch", "timm", "onnxscript")))
    file = cache.entry("graphs", key) / "graph"
    if stored := read_sealed(file):
        return bytes(stored)
    with _export_lock:
        _threads_waiting.add(threading.get_ident())
        try:
            _export_lock.wait_for(lambda: key in _graphs or _threads_in_torch <= _threads_waiting)
            if key not in _graphs:
                _graphs[key] = _export(network)
        finally:
            _threads_waiting.remove(threading.get_ident())
            _export_lock.notify_all()
    write_sealed(file, _graphs[key])
    return _graphs[key]


def _check(graph: bytes, network: Exportable, file: Path) -> None:
    example = network.example()
    with torch.no_grad():
        outputs = network(*example)
    found = Session(with_weights(graph, file))(*(own.numpy() for own in example))
    for ours, theirs in zip(found, outputs if isinstance(outputs, tuple) else [outputs], strict=True):
        gap = np.abs(ours - theirs.numpy()).max()
        if ours.shape != theirs.shape or not gap <= _TOLERANCE * max(float(theirs.abs().max()), 1):
            raise ModelError(f"its graph differs from torch by {gap:.3g}")


def save_graph(network: Exportable, file: Path, cache: Cache, notices: Notices) -> None:
    """Put a graph beside the network's weights in `file`, if it can be exported and then gives torch's outputs."""
    try:
        graph = graph_of(network.cpu().eval(), cache)
        _check(graph, network, file)
    except OSError:
        raise
    except Exception as error:  # noqa: BLE001 - the exporter, protobuf and ONNX Runtime share no narrower type.
        graph_file(file).unlink(missing_ok=True)
        name, cause = getattr(network.spec, "architecture", "A head"), str(error).strip().partition("\n")[0]
        notices.add(f"{name} can't be exported to ONNX, so the model may need torch to predict: {cause[:200]}")
    else:
        write_atomic(graph_file(file), graph)
