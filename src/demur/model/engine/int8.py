"""Matrix products in 8-bit integers."""

import os
from functools import cache

import numpy as np

from demur.model.engine.graph import Array, Graph

SWITCH = "DEMUR_NO_INT8"
"""The environment variable that keeps every trunk in floating point, when it is 1."""
_LARGEST, _UNSIGNED_ZERO = 127, 128
_GELU_FLOOR = 0.17


def _product(graph: Graph, x: str, weight: Array, bias: Array | None, signed: bool) -> str:
    scale = np.abs(weight).max(axis=1) / _LARGEST + np.float32(1e-20)
    steps = np.rint(weight / scale[:, None]).T
    stored = steps.astype(np.int8) if signed else (steps + _UNSIGNED_ZERO).astype(np.uint8)
    zero = "" if signed else np.array(_UNSIGNED_ZERO, np.uint8)
    return graph("DynamicQuantizeMatMul", x, stored, scale, zero, "" if bias is None else bias)


def product(graph: Graph, x: str, weight: Array, bias: Array | None = None) -> str:
    """Each output's weights have a scale of their own. The input has one, found anew for each image."""
    return _product(graph, x, weight, bias, signed=not graph.portable and _signed_sums_are_exact())


def product_by_token(graph: Graph, x: str, weight: Array, bias: Array) -> str:
    """For the output of a GELU, where a few tokens are so large that one scale would round the rest away."""
    reach = graph("Add", graph("ReduceMax", x, np.array([-1])), np.array([2 * _GELU_FLOOR]))
    return graph("Add", graph("Mul", product(graph, graph("Div", x, reach), weight), reach), bias)


@cache
def _signed_sums_are_exact() -> bool:
    """Without VNNI, x86 adds pairs of products with signed weights in 16 bits, and the largest overflow.

    Unsigned weights take a slower kernel that does not, so every CPU gets the same integers.
    """
    ones = np.ones((64, 64), np.float32)
    graph = Graph(ones.shape)
    (sums,) = graph.open(_product(graph, graph.INPUT, ones, None, signed=True))(ones)
    return bool(np.allclose(sums, len(ones), rtol=1e-4))


def available() -> bool:
    return os.environ.get(SWITCH) != "1"
