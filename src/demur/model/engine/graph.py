"""Write a graph one operator at a time, and open it in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.model.engine import wire

Array = NDArray[Any]
Weights = Mapping[str, Array]
Value = str | Array
"""The name of a node's output, or a constant."""

_CONTRIBUTED = "com.microsoft"
_FUSED = {"DynamicQuantizeMatMul", "Gelu", "MultiHeadAttention"}
"""Operators that ONNX Runtime documents under its own domain."""


class Session:
    """It runs on the thread that calls it, and any number of threads may."""

    def __init__(self, model: bytes) -> None:
        # This stays set for as long as ONNX Runtime is loaded, so that it never calls home.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, values: Array) -> list[Array]:
        return list(self._session.run(None, {Graph.INPUT: np.ascontiguousarray(values, np.float32)}))


class Graph:
    """One input and any outputs, all in fp32."""

    INPUT = "input"

    def __init__(self, shape: Sequence[int]) -> None:
        self._source = wire.float_value(self.INPUT, shape)
        self._nodes: list[bytes] = []
        self._constants: list[bytes] = []

    def _named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"constant{len(self._constants)}"
        self._constants.append(wire.tensor(name, np.asarray(value, np.float32 if value.dtype.kind == "f" else None)))
        return name

    def several(self, count: int, operator: str, *inputs: Value, **attributes: wire.Attribute) -> list[str]:
        outputs = [f"node{len(self._nodes)}.{number}" for number in range(count)]
        domain = _CONTRIBUTED if operator in _FUSED else ""
        self._nodes.append(wire.node(operator, domain, map(self._named, inputs), outputs, attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Value, **attributes: wire.Attribute) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def linear(self, x: str, weight: Array, bias: Array) -> str:
        """`weight` is `(outputs, inputs)`, as torch stores it."""
        return self("Add", self("MatMul", x, weight.T), bias)

    def written(self, *outputs: str) -> bytes:
        opsets = {"": 18, _CONTRIBUTED: 1}
        return wire.model(self._nodes, self._constants, self._source, map(wire.float_value, outputs), opsets)

    def open(self, *outputs: str) -> Session:
        return Session(self.written(*outputs))
