"""Write and read a model folder, and check its networks on the probe: a picture whose answers it stores."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from pydantic import ValidationError

from demur.data.boxes import Box
from demur.data.case import ViewCheck
from demur.errors import ModelError, option
from demur.files import file_digest
from demur.io.images.crops import cut, log_aspect
from demur.model.card import FORMAT, ModelCard, arithmetic_of
from demur.model.engine import dinov2
from demur.model.engine.graph import graph_file
from demur.model.migrations import from_format_1_or_2
from demur.model.networks import StoredNetwork, torch_trunk
from demur.model.runtime import INT8, PLAIN, Runtime
from demur.model.scoring import CroppedView, Scorer
from demur.stats.arrays import Floats
from demur.stats.familiarity import Familiarity

CARD_FILE = "model.json"
GATE_FILE = "gate.safetensors"
FINDER_FILES = "finder-trunk.safetensors", "finder-head.safetensors"

_BF16_TOLERANCE = 0.25
_BF16_LEAST_SCALE = 3.0
_INT8_TOLERANCE = 0.1


def trunk_file(index: int) -> str:
    return f"trunk-{index + 1}.safetensors"


def head_file(index: int) -> str:
    return f"head-{index + 1}.safetensors"


def _files(folder: Path, card: ModelCard) -> list[str]:
    networks = [*map(trunk_file, range(len(card.trunks))), *map(head_file, range(len(card.members)))]
    networks += FINDER_FILES if card.finder else ()
    graphs = [graph_file(folder / name) for name in networks]
    return [GATE_FILE, *networks, *(own.name for own in graphs if own.exists() or own.name in card.checksums)]


def write_folder(folder: Path, card: ModelCard, weights: Mapping[str, Path], familiarity: Familiarity) -> None:
    """Fill a new `folder`. The caller moves it into place, which is what makes the write atomic."""
    folder.mkdir(parents=True)
    for name, source in weights.items():
        shutil.copyfile(source, folder / name)
        if graph_file(source).exists():
            shutil.copyfile(graph_file(source), graph_file(folder / name))
    gate = safetensors.numpy.save({"mean": familiarity.mean, "whitening": familiarity.whitening})
    (folder / GATE_FILE).write_bytes(gate)
    checksums = {name: file_digest(folder / name) for name in _files(folder, card)}
    (folder / CARD_FILE).write_text(
        card.model_copy(update={"format": FORMAT, "checksums": checksums}).model_dump_json(indent=1), "utf-8"
    )


def read_card(folder: Path) -> ModelCard:
    if not (folder / CARD_FILE).is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model" / CARD_FILE).is_file() else ""
        raise ModelError(f"{folder} is not a model folder: it has no {CARD_FILE}.{hint}")
    try:
        values = json.loads((folder / CARD_FILE).read_bytes())
        if values["format"] > FORMAT:
            raise ModelError(
                f"{folder} has model format {values['format']}; this demur reads up to {FORMAT}. Upgrade it."
            )
        return ModelCard.model_validate(values) if values["format"] == FORMAT else from_format_1_or_2(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{folder / CARD_FILE} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / CARD_FILE} is damaged: {error!r}.") from None


def read_weights(folder: Path, card: ModelCard) -> tuple[StoredNetwork, Familiarity]:
    """The networks and the gate, once every file's checksum has been checked."""
    for name in _files(folder, card):
        if not (folder / name).is_file() or file_digest(folder / name) != card.checksums.get(name):
            raise ModelError(f"{folder / name} is missing or fails its checksum. Copy the whole model folder again.")
    trunk_files = [folder / trunk_file(index) for index in range(len(card.trunks))]
    head_files = [folder / head_file(index) for index in range(len(card.members))]
    network = StoredNetwork(card.trunks, trunk_files, card.members, head_files)
    return network, Familiarity(**safetensors.numpy.load_file(folder / GATE_FILE))


def probe_picture() -> tuple[Image.Image, Box]:
    """Made by integer arithmetic. It is part of the format, and must never change."""
    y, x = np.mgrid[:203, :277]
    rings = ((x - 131) ** 2 + 2 * (y - 97) ** 2) // 61 % 128
    planes = [40 + rings + (x * (3 + band) + y * y // (7 + band)) % 64 for band in range(3)]
    return Image.fromarray(np.dstack(planes).astype(np.uint8)), Box(52, 41, 214, 163)


def probe_logits(scorer: Scorer) -> Floats:
    image, box = probe_picture()
    view = CroppedView(
        0, ViewCheck(aspect=log_aspect(box)), {crop: cut(image, box, crop) for crop in scorer.crops}, None
    )
    return next(scorer.cases([view], lambda own: own, on_workers=False)).instances[0].logits.astype(float)


def agrees_in_int8(card: ModelCard, scorer: Scorer) -> bool:
    stored = card.probe.int8_logits
    return stored is not None and bool(np.abs(probe_logits(scorer) - stored).max() <= _INT8_TOLERANCE)


def check_probe(folder: Path, card: ModelCard, scorer: Scorer) -> None:
    """The stored logits are fp32, so in bf16 only a gross fault shows here."""
    tolerance, runtime = card.probe.tolerance, scorer.runtime
    if runtime.precision == "bf16":
        tolerance = _BF16_TOLERANCE * max(float(np.abs(card.probe.logits).max()), _BF16_LEAST_SCALE)
    drift = float(np.abs(probe_logits(scorer) - card.probe.logits).max())
    if not drift <= tolerance:
        raise ModelError(
            f"{folder} no longer gives the answers it was saved with: a probe image's logits moved by {drift:.3g} "
            f"({runtime.device}, {runtime.precision}). Either model.json was edited or a library "
            f"changed. The safest way to run it is {option('device', 'cpu')} with {option('precision', 'fp32')}. "
            f"It was made with {card.provenance.libraries}."
        )


def check_in_torch(folder: Path, card: ModelCard, network: StoredNetwork) -> None:
    """Torch builds a trunk from `model.json` and timm, so a graph that passes the probe does not vouch for it."""
    check_probe(folder, card, Scorer.of(network, [""] * len(network.trunks), PLAIN, torch_trunk))


def runtime_for(card: ModelCard, device: str, precision: str) -> Runtime:
    """`auto` is the quickest arithmetic that the model has a certificate for."""
    certified = {own.scope.arithmetic for own in card.certificates if own.in_force}
    chosen = Runtime.choose(card.device if device == "auto" else device, precision)
    if precision != "auto":
        return chosen
    if "int8" in certified and chosen.on_cpu:
        return INT8
    in_bf16 = Runtime(chosen.device, "bf16")
    return in_bf16 if arithmetic_of(in_bf16) in certified and "fp32" not in certified else chosen


def open_scorer(folder: Path, card: ModelCard, network: StoredNetwork, runtime: Runtime) -> tuple[Scorer, list[str]]:
    """The members, once they have given the probe's answers, and what the user must know of how they run."""

    def scorer_in(own: Runtime) -> Scorer:
        try:
            return Scorer.of(network, [card.checksums[file.name] for file in network.trunk_files], own)
        except (RuntimeError, KeyError, ValueError) as error:
            raise ModelError(
                f"{folder} does not fit its model.json or the installed timm ({str(error)[:200]}). "
                f"It was made with {card.provenance.libraries}."
            ) from None

    if not network.trunks:
        return scorer_in(PLAIN), []
    if runtime == INT8 and dinov2.int8_available() and agrees_in_int8(card, scorer := scorer_in(INT8)):
        return scorer, []
    check_probe(folder, card, scorer := scorer_in(PLAIN))
    if runtime == INT8:
        return scorer, ["This model can't give its int8 answers here, so it runs in fp32."]
    if runtime != PLAIN:
        check_probe(folder, card, scorer := scorer_in(runtime))
    return scorer, []
