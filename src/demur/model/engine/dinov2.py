"""The int8 quantiser of a frozen DINOv2: it builds a graph from the stored weights.

A few channels of its tokens are far larger than the rest, and 8 bits can't hold both. So in int8 the tokens are
centred and turned by an orthogonal matrix, which spreads those channels over all the others. The turn is folded
into the weights, and in exact arithmetic it changes nothing (Ashkboos et al., 2024, arXiv:2404.00456).

Rounding to 8 bits magnifies the least change in that arithmetic, so stored models rely on every bit of it.
Formats 1 and 2 have no exported graph, and take their fp32 one from here too.
"""

import os
import re
from collections.abc import Sequence
from functools import cache, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from demur.model.engine.graph import Array, Graph, Weights
from demur.model.specs import TOKEN_LIMIT, TrunkSpec

_HEAD_WIDTH, _TURNED_TOGETHER = 64, 128
_BLOCK_EPSILON, _OUTPUT_EPSILON = 1e-6, 1e-5

SWITCH = "DEMUR_NO_INT8"
"""The environment variable that keeps every trunk in floating point, when it is 1."""
_LARGEST, _UNSIGNED_ZERO = 127, 128
_GELU_FLOOR = 0.17
_EXACT_STEPS = 2**24 // _TURNED_TOGETHER
"""fp32 holds every sum of `_TURNED_TOGETHER` whole numbers up to this."""


def suits(spec: TrunkSpec) -> bool:
    """Only a frozen DINOv2 as timm builds it, with a token for each patch: other arguments add registers and norms."""
    is_dinov2 = re.fullmatch(r"vit_(small|base|large)_patch14_dinov2", spec.architecture) is not None
    is_plain = spec.arguments == {"img_size": spec.crop.size} and spec.crop.size == 14 * spec.grid
    return is_dinov2 and is_plain and bool(spec.layers)


@cache
def _hadamard(size: int) -> Array:
    """Orthogonal, and its own inverse."""
    doubling = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
    return np.asarray(reduce(np.kron, [doubling] * (size.bit_length() - 1)), np.float32)


def _turned(rows: Array, together: int, exact: bool) -> Array:
    """Each run of `together` values along the last axis, times a Hadamard matrix.

    An `exact` turn sums whole numbers, so it does not depend on the CPU or on the number of BLAS threads.
    """
    runs, matrix = rows.reshape(-1, together), _hadamard(together)
    if not exact:
        return (runs @ matrix).reshape(rows.shape)
    step = np.abs(runs).max(axis=1, keepdims=True) / _EXACT_STEPS + np.float32(1e-30)
    turned: Array = np.rint(runs / step) @ np.sign(matrix) * (step * matrix[0, 0])
    return turned.reshape(rows.shape)


class _Layer(NamedTuple):
    weight: Array
    bias: Array


def _product(graph: Graph, x: str, weight: Array, bias: Array | None, signed: bool) -> str:
    scale = np.abs(weight).max(axis=1) / _LARGEST + np.float32(1e-20)
    steps = np.rint(weight / scale[:, None]).T
    stored = steps.astype(np.int8) if signed else (steps + _UNSIGNED_ZERO).astype(np.uint8)
    zero = "" if signed else np.array(_UNSIGNED_ZERO, np.uint8)
    return graph("DynamicQuantizeMatMul", x, stored, scale, zero, "" if bias is None else bias)


@cache
def _signed_sums_are_exact() -> bool:
    """Without VNNI, x86 adds pairs of products with signed weights in 16 bits, and the largest overflow.

    Unsigned weights take a slower kernel that does not, so every CPU gets the same integers.
    """
    ones = np.ones((64, 64), np.float32)
    graph = Graph(ones.shape)
    (sums,) = graph.open(_product(graph, graph.INPUT, ones, None, signed=True))(ones)
    return bool(np.allclose(sums, len(ones), rtol=1e-4))


def int8_product(graph: Graph, x: str, weight: Array, bias: Array | None = None) -> str:
    """Each output's weights have a scale of their own. The input has one, found anew for each image."""
    return _product(graph, x, weight, bias, signed=not graph.portable and _signed_sums_are_exact())


def int8_product_by_token(graph: Graph, x: str, weight: Array, bias: Array) -> str:
    """For the output of a GELU, where a few tokens are so large that one scale would round the rest away."""
    reach = graph("Add", graph("ReduceMax", x, np.array([-1])), np.array([2 * _GELU_FLOOR]))
    return graph("Add", graph("Mul", int8_product(graph, graph("Div", x, reach), weight), reach), bias)


class _Builder:
    """The tokens that pass from block to block always have a mean of 0, so a norm need only scale them."""

    def __init__(self, graph: Graph, weights: Weights, in_int8: bool, exact: bool) -> None:
        self._graph, self._weights, self._in_int8, self._exact = graph, weights, in_int8, exact
        self._width = weights["cls_token"].shape[-1]

    def _turn(self, rows: Array, together: int = _TURNED_TOGETHER) -> Array:
        return _turned(rows, together, self._exact) if self._in_int8 else rows

    def _as_tokens(self, rows: Array) -> Array:
        return self._turn(rows - rows.mean(axis=-1, keepdims=True))

    def _layer(self, name: str) -> _Layer:
        return _Layer(self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _reading(self, name: str, norm: str) -> _Layer:
        """A layer that takes the tokens, with the gain and shift of the norm before it."""
        (weight, bias), (gain, shift) = self._layer(name), self._layer(norm)
        shifted = np.einsum("oi,i->o", weight, shift) if self._exact else weight @ shift
        return _Layer(self._turn(weight * gain), bias + shifted)

    def _writing(self, name: str, scale: str) -> _Layer:
        """A layer that adds to the tokens, with the LayerScale after it."""
        (weight, bias), gamma = self._layer(name), self._weights[f"{scale}.gamma"]
        return _Layer(self._as_tokens(weight.T * gamma).T, self._as_tokens(bias * gamma))

    def _apply(self, x: str, layer: _Layer) -> str:
        return int8_product(self._graph, x, *layer) if self._in_int8 else self._graph.linear(x, *layer)

    def _norm(self, x: str, epsilon: float = _BLOCK_EPSILON) -> str:
        return self._graph("SimplifiedLayerNormalization", x, np.ones(self._width), epsilon=epsilon)

    def embed(self, patches: str, spec: TrunkSpec) -> str:
        """`patches` are pixels from 0 to 255. A grey one stands for the same value in all three colours."""
        (weight, bias), positions = self._layer("patch_embed.proj"), self._weights["pos_embed"]
        weight = weight.transpose(2, 3, 1, 0) / (255 * np.array(spec.std, np.float32)[:, None])
        bias = bias - 255 * np.einsum("yxcw,c->w", weight, np.array(spec.mean, np.float32))
        weight = weight.sum(axis=2) if spec.crop.grayscale else weight
        tokens = self._graph("MatMul", patches, self._as_tokens(weight.reshape(-1, self._width)))
        tokens = self._graph("Add", tokens, self._as_tokens(positions[:, 1:] + bias))
        return self._graph("Concat", self._as_tokens(self._weights["cls_token"] + positions[:, :1]), tokens, axis=1)

    def attend(self, x: str, block: str) -> str:
        graph, values = self._graph, slice(2 * self._width, None)
        qkv, project = (
            self._reading(f"{block}.attn.qkv", f"{block}.norm1"),
            self._writing(f"{block}.attn.proj", f"{block}.ls1"),
        )
        qkv.weight[values], qkv.bias[values] = (
            self._turn(qkv.weight[values].T, _HEAD_WIDTH).T,
            self._turn(qkv.bias[values], _HEAD_WIDTH),
        )
        parts = graph.several(3, "Split", self._apply(self._norm(x), qkv), axis=2, num_outputs=3)
        mixed = graph("MultiHeadAttention", *parts, num_heads=self._width // _HEAD_WIDTH)
        return graph("Add", x, self._apply(mixed, _Layer(self._turn(project.weight, _HEAD_WIDTH), project.bias)))

    def feed_forward(self, x: str, block: str) -> str:
        graph, contract = self._graph, self._writing(f"{block}.mlp.fc2", f"{block}.ls2")
        wide = graph("Gelu", self._apply(self._norm(x), self._reading(f"{block}.mlp.fc1", f"{block}.norm2")))
        narrow = int8_product_by_token(graph, wide, *contract) if self._in_int8 else graph.linear(wide, *contract)
        return graph("Add", x, narrow)

    def output(self, tapped: Sequence[str]) -> str:
        """Normed, turned back and clamped, with a row for each token."""
        graph = self._graph
        x = graph("Concat", *(self._norm(own, _OUTPUT_EPSILON) for own in tapped), axis=2)
        if self._in_int8:
            x = graph("MatMul", graph("Reshape", x, np.array([-1, _TURNED_TOGETHER])), _hadamard(_TURNED_TOGETHER))
        x = graph("Reshape", x, np.array([-1, self._width * len(tapped)]))
        return graph("Clip", x, np.array(-TOKEN_LIMIT), np.array(TOKEN_LIMIT))


def build(spec: TrunkSpec, file: Path, in_int8: bool, exact: bool, portable: bool = False) -> bytes:
    """The trunk as an ONNX model, from one crop to its tokens. Formats 1 and 2 were certified without `exact`."""
    weights = {name.removeprefix("backbone."): own for name, own in safetensors.numpy.load_file(file).items()}
    grid, graph = spec.grid, Graph((1, *spec.crop.shape), portable)
    rows = graph("Reshape", graph.INPUT, np.array([grid, spec.crop.size // grid, grid, -1]))
    patches = graph("Reshape", graph("Transpose", rows, perm=[0, 2, 1, 3]), np.array([1, grid**2, -1]))
    builder, tapped = _Builder(graph, weights, in_int8, exact), []
    x = builder.embed(patches, spec)
    for index in range(max(spec.layers)):
        x = builder.feed_forward(builder.attend(x, f"blocks.{index}"), f"blocks.{index}")
        if index + 1 in spec.layers:
            tapped.append(x)
    tokens = graph("Slice", builder.output(tapped), np.array([1]), np.array([1 + grid**2]))
    return graph.written(graph("Reshape", tokens, np.array([1, grid, grid, -1])))


def int8_available() -> bool:
    return os.environ.get(SWITCH) != "1"
