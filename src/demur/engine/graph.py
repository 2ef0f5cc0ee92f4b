"""Write a graph one operator at a time, and open it in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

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
        source = helper.make_tensor_value_info(self.INPUT, TensorProto.FLOAT, shape)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIBUTED, 1)]
        self._model = helper.make_model(
            helper.make_graph([], "demur", [source], []), opset_imports=opsets, ir_version=9
        )

    def _named(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        constants = self._model.graph.initializer
        typed = np.asarray(value, np.float32 if value.dtype.kind == "f" else None, order="C")
        constants.append(numpy_helper.from_array(typed, f"constant{len(constants)}"))
        return str(constants[-1].name)

    def several(self, count: int, operator: str, *inputs: Value, **attributes: Any) -> list[str]:
        nodes = self._model.graph.node
        outputs = [f"node{len(nodes)}.{number}" for number in range(count)]
        domain = _CONTRIBUTED if operator in _FUSED else ""
        nodes.append(helper.make_node(operator, list(map(self._named, inputs)), outputs, domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def linear(self, x: str, weight: Array, bias: Array) -> str:
        """`weight` is `(outputs, inputs)`, as torch stores it."""
        return self("Add", self("MatMul", x, weight.T), bias)

    def open(self, *outputs: str) -> Session:
        self._model.graph.output.extend(helper.make_tensor_value_info(own, TensorProto.FLOAT, None) for own in outputs)
        return Session(self._model.SerializeToString())
