"""The members' token heads as graphs. `nets.heads` has the same network, to train and to explain."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from demur.model.engine.graph import Array, Graph, Weights
from demur.model.specs import ASPECT_GAIN, ASPECT_LIMIT, HeadSpec, Member


def _output_weights(spec: HeadSpec, head: Weights) -> Array:
    """`(features, passes * classes)`, with each pass's dropout mask folded in, and features in the order of planes."""
    kept = head["drop.masks"] / (1 - spec.dropout[1]) if spec.passes else np.ones((1, 1))
    weights = (kept[:, None] * head["output.weight"]).reshape(len(kept) * spec.classes, -1, spec.hidden)
    return np.asarray(weights.transpose(2, 1, 0).reshape(-1, len(weights)))


class _Stack:
    """The heads of one trunk, side by side in three products."""

    def __init__(self, spec: HeadSpec, heads: Sequence[Weights]) -> None:
        def joined(name: str) -> Array:
            return np.concatenate([head[name] for head in heads])

        graph, count = Graph((spec.grid, spec.grid, spec.channels)), len(heads)
        local = graph("Gelu", graph.linear(graph.INPUT, joined("reduce.weight"), joined("reduce.bias")))
        planes = graph("Unsqueeze", graph("Transpose", local, perm=[2, 0, 1]), np.array([0]))
        mixed = graph(
            "Conv", planes, joined("mix.weight"), joined("mix.bias"), strides=[2, 2], pads=[1] * 4, group=count
        )
        flat = graph("Reshape", graph("Gelu", mixed), np.array([count, 1, -1]))
        logits = graph("MatMul", flat, np.stack([_output_weights(spec, head) for head in heads]))
        logits = graph("Reshape", logits, np.array([count, -1, spec.classes]))
        self._session = graph.open(logits, graph("ReduceMean", graph.INPUT, np.array([0, 1]), keepdims=0))
        self._bias = joined("output.bias").reshape(count, 1, -1)
        self._by_aspect = joined("aspect").reshape(count, 1, -1) * (ASPECT_GAIN if spec.aspect else 0)

    def __call__(self, views: Array, aspect: float) -> tuple[Array, Array]:
        """`(heads, passes, classes)` logits and the mean token, each averaged over the views."""
        logits, mean = (np.mean(own, axis=0) for own in zip(*map(self._session, views), strict=True))
        return logits + self._bias + min(max(float(aspect), -ASPECT_LIMIT), ASPECT_LIMIT) * self._by_aspect, mean


class TokenHeads:
    def __init__(self, members: Sequence[Member], files: Sequence[Path]) -> None:
        self.members = members
        trunks = range(max(member.trunk for member in members) + 1)
        by_trunk = [[at for at, member in enumerate(members) if member.trunk == trunk] for trunk in trunks]
        self._stacks = [
            _Stack(members[own[0]].head, [safetensors.numpy.load_file(files[at]) for at in own]) for own in by_trunk
        ]
        self._order = np.argsort(np.concatenate(by_trunk))

    def run(self, features: Sequence[Sequence[Array]], aspects: Sequence[float]) -> tuple[Array, Array]:
        """`(images, members, classes)` logits, and the first trunk's embeddings. `features` go by trunk."""
        logits, embeddings = [], []
        for image, aspect in enumerate(aspects):
            outputs = [stack(own[image], aspect) for stack, own in zip(self._stacks, features, strict=True)]
            logits.append(np.concatenate(np.concatenate([own for own, _ in outputs])[self._order]))
            embeddings.append(outputs[0][1])
        return np.stack(logits), np.stack(embeddings)
