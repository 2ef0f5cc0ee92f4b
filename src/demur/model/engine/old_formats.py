"""Graphs for the token heads and the finder of model formats 1 and 2, which stored only weights.

These describe the networks as they were then, and never change. Later models bring their own graphs.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from demur.model.engine.graph import Array, Forward, Graph, Weights
from demur.model.specs import ASPECT_GAIN, ASPECT_LIMIT, FINDER_DILATIONS, FINDER_LOG_SIZE, FinderSpec, HeadSpec


def _layer(weights: Weights, name: str) -> tuple[Array, Array]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _reduced(spec: HeadSpec | FinderSpec, weights: Weights) -> tuple[Graph, str]:
    """A new graph with the layer that both networks begin with, and that layer's planes."""
    graph = Graph((1, spec.grid, spec.grid, spec.channels))
    local = graph("Gelu", graph.linear(graph.INPUT, *_layer(weights, "reduce")))
    return graph, graph("Transpose", local, perm=[0, 3, 1, 2])


def token_head(spec: HeadSpec, file: Path) -> Forward:
    """From tokens and the box's log aspect to `(1, passes, classes)` logits."""
    weights = safetensors.numpy.load_file(file)
    graph, planes = _reduced(spec, weights)
    mixed = graph("Gelu", graph("Conv", planes, *_layer(weights, "mix"), strides=[2, 2], pads=[1] * 4))
    flat = graph("Reshape", graph("Transpose", mixed, perm=[0, 2, 3, 1]), np.array([1, 1, -1]))
    if spec.passes:
        flat = graph("Mul", flat, weights["drop.masks"] / (1 - spec.dropout[1]))
    session = graph.open(graph.linear(flat, *_layer(weights, "output")))
    by_aspect = weights["aspect"] * (ASPECT_GAIN if spec.aspect else 0)
    return lambda tokens, aspect: [session(tokens)[0] + aspect.clip(-ASPECT_LIMIT, ASPECT_LIMIT) * by_aspect]


def finder_head(spec: FinderSpec, file: Path) -> Forward:
    """From a frame's tokens to each token's belief and box."""
    weights = safetensors.numpy.load_file(file)
    graph, planes = _reduced(spec, weights)
    for number, step in enumerate(FINDER_DILATIONS):
        mixed = graph("Conv", planes, *_layer(weights, f"mix.{number}"), pads=[step] * 4, dilations=[step] * 2)
        planes = graph("Add", planes, graph("Gelu", mixed))
    rows = graph("Transpose", graph("Reshape", planes, np.array([spec.width, -1])))
    of_frame = graph.linear(graph("ReduceMean", rows, np.array([0])), *_layer(weights, "nothing"))
    session = graph.open(graph.linear(rows, *_layer(weights, "propose")), of_frame)
    centres = (np.indices((spec.grid, spec.grid))[::-1].reshape(2, -1).T + 0.5) / spec.grid

    def forward(tokens: Array) -> list[Array]:
        proposals, nothing = (own.astype(float) for own in session(tokens))
        score, offset, log_size = np.split(proposals, [1, 3], axis=1)
        centre, half = centres + offset / 8, np.exp(np.minimum(log_size + FINDER_LOG_SIZE, 0.5)) / 2
        belief, boxes = softmax(np.append(score, nothing))[:-1], np.hstack([centre - half, centre + half])
        return [belief[None], boxes.clip(0, 1)[None]]

    return forward
