"""Matrix products in 8-bit integers."""

import os
from functools import cache

import numpy as np

from demur.engine.graph import Array, Graph

SWITCH = "DEMUR_NO_INT8"
"""The environment variable that keeps every trunk in floating point, when it is 1."""
_LARGEST = 127
_GELU_FLOOR = 0.17


def product(graph: Graph, x: str, weight: Array, bias: Array | None = None) -> str:
    """Each output's weights have a scale of their own. The input has one, found anew for each image."""
    scale = np.abs(weight).max(axis=1) / _LARGEST + np.float32(1e-20)
    steps = np.rint(weight / scale[:, None]).astype(np.int8)
    return graph("DynamicQuantizeMatMul", x, steps.T, scale, "", "" if bias is None else bias)


def product_by_token(graph: Graph, x: str, weight: Array, bias: Array) -> str:
    """For the output of a GELU, where a few tokens are so large that one scale would round the rest away."""
    reach = graph("Add", graph("ReduceMax", x, np.array([-1])), np.array([2 * _GELU_FLOOR]))
    return graph("Add", graph("Mul", product(graph, graph("Div", x, reach), weight), reach), bias)


@cache
def _sums_are_exact() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, and the largest overflow."""
    ones = np.ones((64, 64), np.float32)
    graph = Graph(ones.shape)
    (sums,) = graph.open(product(graph, graph.INPUT, ones))(ones)
    return bool(np.allclose(sums, len(ones), rtol=1e-4))


def available() -> bool:
    return os.environ.get(SWITCH) != "1" and _sums_are_exact()
