"""Join whole ONNX models, and operators on their outputs, into one model."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from demur.errors import LimitError
from demur.model.engine.graph import IR_VERSION, OPSETS

Operand = Any
"""The name of a value, or a constant. As in NumPy, a Python float is a double."""
Shape = Sequence[int | str]

_MAX_WEIGHT_BYTES = 2**31 - 2**26
"""An ONNX file is one protobuf message, which holds under 2 GiB. The rest is left for the graph."""


def _typed(name: str, kind: type, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)


class Composer:
    """A graph under construction. One with an `outer` graph is the body of a `Scan` there."""

    def __init__(self, outer: "Composer | None" = None) -> None:
        self.graph = onnx.GraphProto(name="demur")
        self._root: Composer = outer._root if outer else self
        self._numbers, self._domains, self._weight_bytes = count(), {""}, 0

    def _new_name(self) -> str:
        return f"value{next(self._root._numbers)}"

    def _named(self, operand: Operand, name: str = "") -> str:
        if isinstance(operand, str):
            return operand
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name or self._new_name()))
        return str(self.graph.initializer[-1].name)

    def input(self, kind: type, shape: Shape, name: str = "", default: Operand = None) -> str:
        """With a `default`, a caller may leave it out."""
        self.graph.input.append(_typed(name or self._new_name(), kind, shape))
        return str(self.graph.input[-1].name) if default is None else self._named(default, name)

    def output(self, value: str, kind: type, shape: Shape, name: str = "") -> None:
        self.graph.output.append(_typed(name or self._new_name(), kind, shape))
        typed = value if kind is str else self.cast(value, kind)
        self.graph.node.append(helper.make_node("Identity", [typed], [self.graph.output[-1].name]))

    def several(self, outputs: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its outputs."""
        names = [self._new_name() for _ in range(outputs)]
        self.graph.node.append(helper.make_node(operator, list(map(self._named, operands)), names, **attributes))
        return names

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def cast(self, value: str, kind: type) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def reduce(self, how: str, value: str, *axes: int) -> str:
        return self(f"Reduce{how}", value, axes, keepdims=0)

    def include(self, model: bytes, *inputs: str) -> list[str]:
        """Add a whole model that reads `inputs`, and return the names of its outputs."""
        self._root._weight_bytes += len(model)
        if self._root._weight_bytes > _MAX_WEIGHT_BYTES:
            raise LimitError(
                f"This model has more than the {_MAX_WEIGHT_BYTES / 2**30:.2f} GiB of weights that one ONNX file has "
                "room for. Use the model folder as it is, or train fewer members or a smaller backbone."
            )
        part = onnx.compose.add_prefix_graph(onnx.load_from_string(model).graph, f"{self._new_name()}/", inplace=True)
        for source, own in zip(inputs, part.input, strict=True):
            self.graph.node.append(helper.make_node("Identity", [source], [own.name]))
        self.graph.node.extend(part.node)
        used = {name for node in part.node for name in node.input}
        self.graph.initializer.extend(own for own in part.initializer if own.name in used)
        self._root._domains |= {node.domain for node in part.node}
        return [own.name for own in part.output]

    def written(self, metadata: dict[str, str]) -> bytes:
        opsets = [helper.make_opsetid(domain, OPSETS[domain]) for domain in sorted(self._domains)]
        model = helper.make_model(self.graph, ir_version=IR_VERSION, opset_imports=opsets)
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())
