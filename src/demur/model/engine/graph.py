"""Open a graph in ONNX Runtime: one that was exported from torch, or one written an operator at a time."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

Array = NDArray[Any]
Weights = Mapping[str, Array]
Forward = Callable[..., Sequence[Array]]
"""A network in the engine: the inputs and outputs of its torch `forward`, as arrays, for a batch of one."""
Value = str | Array
"""The name of a node's output, or a constant."""
Attribute = int | float | list[int]

IR_VERSION = 9
_CONTRIBUTED = "com.microsoft"
OPSETS = {"": 18, _CONTRIBUTED: 1}
_FUSED = {"DynamicQuantizeMatMul", "Gelu", "MultiHeadAttention"}
"""Operators that ONNX Runtime documents under its own domain."""


def onnx_runtime() -> ModuleType:
    """The library, imported so that it never calls home. The variable must stay set while it is loaded."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


@cache
def _onnx() -> ModuleType:
    """onnx's protobuf classes alone. `import onnx` would add a second to every start, for types that we never use."""
    package = find_spec("onnx")
    file = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = spec_from_file_location("onnx.onnx_ml_pb2", file) if file and file.is_file() else None
    if spec is None or spec.loader is None:
        import onnx

        return onnx
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_constant(graph: Any, name: str, values: Array) -> None:
    kind = "FLOAT" if values.dtype == np.float32 else values.dtype.name.upper()
    content = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    graph.initializer.add(name=name, dims=values.shape, data_type=getattr(_onnx().TensorProto, kind), raw_data=content)


class Session:
    """It runs on the thread that calls it, and any number of threads may. Its inputs are fp32."""

    def __init__(self, model: bytes) -> None:
        library = onnx_runtime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._names = [own.name for own in self._session.get_inputs()]

    def __call__(self, *inputs: Array) -> list[Array]:
        values = (np.ascontiguousarray(own, np.float32) for own in inputs)
        return list(self._session.run(None, dict(zip(self._names, values, strict=True))))


def graph_file(weights: Path) -> Path:
    """Where the graph for a file of weights lies, if there is one."""
    return weights.with_suffix(".onnx")


def with_weights(graph: bytes, file: Path) -> bytes:
    """An exported graph as a whole model: each input that is named after a tensor of `file` becomes that tensor."""
    model = _onnx().ModelProto.FromString(graph)
    with safe_open(file, "numpy") as weights:
        names = set(weights.keys())
        for place, name in reversed(list(enumerate(own.name for own in model.graph.input))):
            if name in names:
                _add_constant(model.graph, name, weights.get_tensor(name))
                del model.graph.input[place]
    return bytes(model.SerializeToString())


class Graph:
    """One input and any outputs, all in fp32. A `portable` graph may be run on another CPU than this one."""

    INPUT = "input"

    def __init__(self, shape: Sequence[int], portable: bool = False) -> None:
        self.portable = portable
        opsets = [{"domain": domain, "version": version} for domain, version in OPSETS.items()]
        self._model = _onnx().ModelProto(ir_version=IR_VERSION, opset_import=opsets, graph={"name": "demur"})
        self._graph = self._model.graph
        source = self._graph.input.add(name=self.INPUT).type.tensor_type
        source.elem_type = _onnx().TensorProto.FLOAT
        for side in shape:
            source.shape.dim.add(dim_value=side)

    def _named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"constant{len(self._graph.initializer)}"
        _add_constant(self._graph, name, np.asarray(value, np.float32 if value.dtype.kind == "f" else None))
        return name

    def several(self, count: int, operator: str, *inputs: Value, **attributes: Attribute) -> list[str]:
        """Add a node, and return the names of its `count` outputs."""
        outputs = [f"node{len(self._graph.node)}.{number}" for number in range(count)]
        domain = _CONTRIBUTED if operator in _FUSED else ""
        node = self._graph.node.add(op_type=operator, domain=domain, input=map(self._named, inputs), output=outputs)
        for name, value in attributes.items():
            kind, field = {int: ("INT", "i"), float: ("FLOAT", "f"), list: ("INTS", "ints")}[type(value)]
            node.attribute.add(name=name, type=kind, **{field: value})
        return outputs

    def __call__(self, operator: str, *inputs: Value, **attributes: Attribute) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def linear(self, x: str, weight: Array, bias: Array) -> str:
        """`weight` is `(outputs, inputs)`, as torch stores it."""
        return self("Add", self("MatMul", x, weight.T), bias)

    def written(self, *outputs: str) -> bytes:
        """The finished model. Nothing may be added after."""
        for name in outputs:
            self._graph.output.add(name=name).type.tensor_type.elem_type = _onnx().TensorProto.FLOAT
        return bytes(self._model.SerializeToString())

    def open(self, *outputs: str) -> Session:
        return Session(self.written(*outputs))
