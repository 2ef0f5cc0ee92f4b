"""The finder's head as a graph. `nets.finder` has the same network, to train."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from demur.model.engine.graph import Array, Graph
from demur.model.specs import FINDER_DILATIONS, FINDER_LOG_SIZE, FinderSpec


class Proposer:
    def __init__(self, spec: FinderSpec, file: Path) -> None:
        weights = safetensors.numpy.load_file(file)

        def layer(name: str) -> tuple[Array, Array]:
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        graph = Graph((1, spec.grid, spec.grid, spec.channels))
        planes = graph("Transpose", graph("Gelu", graph.linear(graph.INPUT, *layer("reduce"))), perm=[0, 3, 1, 2])
        for number, step in enumerate(FINDER_DILATIONS):
            mixed = graph("Conv", planes, *layer(f"mix.{number}"), pads=[step] * 4, dilations=[step] * 2)
            planes = graph("Add", planes, graph("Gelu", mixed))
        tokens = graph("Transpose", graph("Reshape", planes, np.array([spec.width, -1])))
        mean = graph("ReduceMean", tokens, np.array([0]))
        self._session = graph.open(graph.linear(tokens, *layer("propose")), graph.linear(mean, *layer("nothing")))
        self._centres = (np.indices((spec.grid, spec.grid))[::-1].reshape(2, -1).T + 0.5) / spec.grid

    def run(self, features: Array) -> tuple[Array, Array]:
        """For one frame's stored features: each token's belief, and its box in shares of the frame."""
        proposals, nothing = (own.astype(float) for own in self._session(features))
        score, offset, log_size = np.split(proposals, [1, 3], axis=1)
        centre, half = self._centres + offset / 8, np.exp(np.minimum(log_size + FINDER_LOG_SIZE, 0.5)) / 2
        return softmax(np.append(score, nothing))[:-1], np.clip(np.hstack([centre - half, centre + half]), 0, 1)
