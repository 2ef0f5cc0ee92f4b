"""The whole calibrated ensemble as one ONNX graph."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from demur.errors import LimitError
from demur.model.card import ModelCard
from demur.stats.familiarity import Familiarity
from demur.training.nets.network import Network
from demur.training.nets.weights import quiet_exporter

OUTPUTS = ("member_probabilities", "probability", "mutual_information", "unfamiliarity")
_TINY = 1e-15
_TRACED_BATCH = 2**16
"""torch 2.7 can't trace a convolutional network for an unbounded batch. The file itself sets no limit."""
_MAX_WEIGHT_BYTES = 2**31 - 2**26
"""An ONNX file is one protobuf message, which holds under 2 GiB. The rest is left for the graph."""


def input_names(network: Network) -> list[str]:
    return ["crop", *(f"crop_{number + 1}" for number in range(1, len(network.crops))), "log_aspect"]


def _entropy(probability: Tensor) -> Tensor:
    return -sum(p * p.clamp(min=_TINY).log() for p in (probability, 1 - probability))  # type: ignore[return-value]


class _Calibrated(nn.Module):
    """`demur.stats` in tensor form. `export` checks the two against each other."""

    def __init__(self, network: Network, card: ModelCard, familiarity: Familiarity) -> None:
        super().__init__()
        self.network, self.site = network, card.certificate.site_map
        passes = [max(member.head.passes, 1) for member in card.members]
        constants = {
            "scale": np.repeat([own.scale for own in card.certificate.calibrations], passes, axis=0),
            "bias": np.repeat([own.bias for own in card.certificate.calibrations], passes, axis=0),
            "positive": np.isin(card.classes, card.positive),
            "centre": familiarity.mean,  # Older exporters confuse a buffer called mean with the operation.
            "whitening": familiarity.whitening,
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        constant = self.get_buffer
        logits, embedding = self.network([crop.float() for crop in inputs[:-1]], inputs[-1])
        classes = (logits * constant("scale") + constant("bias")).softmax(dim=2)
        members = (classes * constant("positive")).sum(dim=2).clamp(max=1)
        probability = members.mean(dim=1)
        information = (_entropy(probability) - _entropy(members).mean(dim=1)).clamp(min=0)
        if self.site:
            # The negatives' own sum keeps the digits that 1 - probability loses in float32.
            negative = (classes * (1 - constant("positive"))).sum(dim=2).mean(dim=1)
            odds = probability.clamp(min=_TINY).log() - negative.clamp(min=_TINY).log()
            probability = torch.sigmoid(self.site.slope * odds + self.site.intercept)
        unfamiliarity = ((embedding - constant("centre")) @ constant("whitening")).square().sum(dim=1).sqrt()
        return members, probability, information, unfamiliarity


def _check_size(graph: nn.Module) -> None:
    size = sum(tensor.nbytes for tensor in (*graph.parameters(), *graph.buffers()))
    if size > _MAX_WEIGHT_BYTES:
        raise LimitError(
            f"This model has {size / 2**30:.2f} GiB of weights, and one ONNX file has room for "
            f"{_MAX_WEIGHT_BYTES / 2**30:.2f} GiB. Use the model folder as it is, or train fewer members or a "
            "smaller backbone."
        )


def write_onnx(
    network: Network, card: ModelCard, familiarity: Familiarity, metadata: Mapping[str, str], path: Path
) -> None:
    """`network` must still be plain fp32. The batch size is free."""
    import onnx

    graph = _Calibrated(network, card, familiarity).eval()
    _check_size(graph)
    example = (*(torch.zeros(2, *crop.shape, dtype=torch.uint8) for crop in network.crops), torch.zeros(2))
    batch = torch.export.Dim("batch", max=_TRACED_BATCH)
    with quiet_exporter():
        program = torch.onnx.export(
            graph,
            example,
            dynamo=True,
            verbose=False,
            input_names=input_names(network),
            output_names=list(OUTPUTS),
            dynamic_shapes=(tuple({0: batch} for _ in example),),
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths in them.
    onnx.helper.set_model_props(model, dict(metadata))
    path.write_bytes(model.SerializeToString())
