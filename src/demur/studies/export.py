"""`demur export`: the calibrated ensemble as one ONNX file."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from demur.arguments import command
from demur.errors import DemurError, InputError
from demur.files import atomic
from demur.io.images.crops import cut, log_aspect
from demur.io.phantoms import FIRST_SCANNER, phantom
from demur.model.card import RESEARCH_NOTICE, ModelCard
from demur.model.decide import Decider, Measured
from demur.model.folder import read_card, read_weights
from demur.model.loaded import Model
from demur.model.probe import open_scorer
from demur.model.runtime import PLAIN
from demur.options import ExportOptions
from demur.stats.familiarity import Familiarity
from demur.studies.folders import new_file
from demur.studies.output import Result
from demur.training.nets.network import Network
from demur.training.nets.onnx_graph import input_names, write_onnx

_TOLERANCE = 1e-3
_CHECKED_IMAGES = 3
_NO_FINDER = (
    "This file does not include the finder. It needs a box from a person, and its thresholds are those for given boxes."
)


def _metadata(card: ModelCard, network: Network) -> dict[str, str]:
    crops = {name: crop.model_dump() for name, crop in zip(input_names(network), network.crops, strict=False)}
    described = {
        "format": 1,
        "classes": card.classes,
        "positive": card.positive,
        "preprocessing": {
            "crops": crops,
            "pixels": "uint8, (batch, size, size, channels): one channel if grayscale, else RGB",
            "resize": "stretch is Lanczos; letterbox is bilinear, centred on black",
            "autocontrast": "1% cut off at each end, before resizing",
            "log_aspect": "float32, (batch,): ln(height / width) of the box without its margin",
        },
        "policy": card.certificate.policy.model_dump() | {"max_unfamiliarity": card.certificate.gate.limit},
        "wording": card.wording.model_dump(),
    }
    notices = {"notice": RESEARCH_NOTICE, **({"finder": _NO_FINDER} if card.finder else {})}
    return {name: json.dumps(value) for name, value in described.items()} | notices


def _largest_difference(path: Path, card: ModelCard, network: Network, familiarity: Familiarity) -> float:
    """Between ONNX Runtime and the model, over every output, on generated pictures."""
    # This stays set for as long as ONNX Runtime is loaded, so that it never calls home.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    rng = np.random.default_rng(0)
    drawn = [phantom(rng, bool(number % 2), FIRST_SCANNER) for number in range(_CHECKED_IMAGES)]
    crops = [{crop: cut(image.convert("RGB"), box, crop) for crop in network.crops} for image, box in drawn]
    aspects = [log_aspect(box) for _, box in drawn]
    logits, embeddings = network.run(crops, aspects)
    answers = Decider.of(card, card.certificate).decide(
        Measured.of(logits.astype(float), familiarity.distance(embeddings))
    )
    expected = [answers.members, answers.probability, answers.mutual_information, answers.unfamiliarity]
    inputs = [*(np.stack([view[crop] for view in crops]) for crop in network.crops), np.array(aspects, np.float32)]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = session.run(None, dict(zip(input_names(network), inputs, strict=True)))
    return float(
        np.max([np.max(np.abs(got - want) / np.maximum(want, 1)) for got, want in zip(found, expected, strict=True)])
    )


@command(ExportOptions)
def export(options: ExportOptions) -> Result:
    """Write `out`, but only if ONNX Runtime gives the model's own fp32 answers with it."""
    if not all(map(find_spec, ("onnx", "onnxscript"))):
        raise InputError('export needs ONNX. Install the extra: pip install ".[onnx]"')
    folder = options.model.path if isinstance(options.model, Model) else Path(options.model)
    card = read_card(folder)
    card = card.led_by(card.certificate_for("image", "given" if card.inputs.trained_on_boxes else "none", "fp32"))
    path = new_file(options.out, [folder], options.force)
    stored, familiarity = read_weights(folder, card)
    open_scorer(folder, card, stored, PLAIN)
    network = stored.in_torch()
    with atomic(path) as scratch:
        write_onnx(network, card, familiarity, _metadata(card, network), scratch)
        difference = _largest_difference(scratch, card, network, familiarity)
        if not difference <= _TOLERANCE:
            raise DemurError(f"The ONNX graph differs from the model by {difference:.3g}, so it was not written.")
    summary = [f"Checked against the model: the largest difference is {difference:.1e}.", f"ONNX: {path}"]
    return Result(path, [_NO_FINDER, *summary] if card.finder else summary, {"difference": difference})
