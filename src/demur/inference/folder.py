"""Write and read a model folder."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from pydantic import ValidationError

from demur.errors import ModelError
from demur.files import file_digest
from demur.images.boxes import Box
from demur.images.crops import cut, log_aspect
from demur.nets.finder import FinderHead
from demur.nets.network import Network, Readout, extract
from demur.nets.runtime import Runtime
from demur.nets.trunk import Trunk
from demur.schema.model import FORMAT, Member, ModelCard, TrunkSpec
from demur.stats.arrays import Floats
from demur.stats.familiarity import Familiarity

CARD_FILE = "model.json"
GATE_FILE = "gate.safetensors"
FINDER_FILES = "finder-trunk.safetensors", "finder-head.safetensors"
_BOX_TOLERANCE = 0.005
_BF16_TOLERANCE = 0.25
_BF16_LEAST_SCALE = 3.0


def trunk_file(index: int) -> str:
    return f"trunk-{index + 1}.safetensors"


def head_file(index: int) -> str:
    return f"head-{index + 1}.safetensors"


def _files(card: ModelCard) -> list[str]:
    networks = [*map(trunk_file, range(len(card.trunks))), *map(head_file, range(len(card.members)))]
    return [GATE_FILE, *networks, *(FINDER_FILES if card.finder else ())]


def _probe_picture() -> tuple[Image.Image, Box]:
    """Made by integer arithmetic. It is part of the format, and must never change."""
    y, x = np.mgrid[:203, :277]
    rings = ((x - 131) ** 2 + 2 * (y - 97) ** 2) // 61 % 128
    planes = [40 + rings + (x * (3 + band) + y * y // (7 + band)) % 64 for band in range(3)]
    return Image.fromarray(np.dstack(planes).astype(np.uint8)), Box(52, 41, 214, 163)


def probe_box(trunk: Trunk, head: FinderHead) -> Floats:
    """For a plain fp32 finder."""
    runtime = Runtime("cpu", "fp32")
    belief, boxes = head.run(extract(trunk, [cut(*_probe_picture(), trunk.spec.crop)], 1, runtime)[0], runtime)
    return np.asarray(np.average(boxes, axis=0, weights=belief + 1e-9))


def probe_logits(network: Network) -> Floats:
    image, box = _probe_picture()
    return np.asarray(network.run([{crop: cut(image, box, crop) for crop in network.crops}], [log_aspect(box)])[0][0])


def write_folder(folder: Path, card: ModelCard, weights: Mapping[str, Path], familiarity: Familiarity) -> None:
    """Fill a new `folder`. The caller moves it into place, which is what makes the write atomic."""
    folder.mkdir(parents=True)
    for name, source in weights.items():
        shutil.copyfile(source, folder / name)
    gate = safetensors.numpy.save({"mean": familiarity.mean, "whitening": familiarity.whitening})
    (folder / GATE_FILE).write_bytes(gate)
    checksums = {name: file_digest(folder / name) for name in _files(card)}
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
        return ModelCard.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{folder / CARD_FILE} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / CARD_FILE} is damaged: {error!r}.") from None


def load_network(
    trunks: Sequence[TrunkSpec], trunk_files: Sequence[Path], members: Sequence[Member], head_files: Sequence[Path]
) -> Network:
    loaded = [Trunk.load(spec, file) for spec, file in zip(trunks, trunk_files, strict=True)]
    return Network(loaded, Readout(members, head_files))


def _made_with(card: ModelCard) -> str:
    return f"It was made with {', '.join(f'{name} {version}' for name, version in card.provenance.versions.items())}."


def check_probe(folder: Path, card: ModelCard, network: Network) -> None:
    """The stored logits are fp32, so in bf16 only a gross fault shows here. The kernels have closer checks."""
    tolerance = card.probe.tolerance
    if network.runtime.precision == "bf16":
        tolerance = _BF16_TOLERANCE * max(float(np.abs(card.probe.logits).max()), _BF16_LEAST_SCALE)
    drift = float(np.abs(probe_logits(network) - card.probe.logits).max())
    if not drift <= tolerance:
        raise ModelError(
            f"{folder} no longer gives the answers it was saved with: a probe image's logits moved by {drift:.3g} "
            f"({network.runtime.device}, {network.runtime.precision}). Either {CARD_FILE} was edited or a library "
            f"changed; --device cpu --precision fp32 is the safest way to run it. {_made_with(card)}"
        )


def read_weights(folder: Path, card: ModelCard) -> tuple[Network, Familiarity]:
    """The plain fp32 network and the gate, once their checksums and the probe have been checked."""
    for name in _files(card):
        if not (folder / name).is_file() or file_digest(folder / name) != card.checksums.get(name):
            raise ModelError(f"{folder / name} is missing or fails its checksum. Copy the whole model folder again.")
    trunk_files = [folder / trunk_file(index) for index in range(len(card.trunks))]
    head_files = [folder / head_file(index) for index in range(len(card.members))]
    try:
        network = load_network(card.trunks, trunk_files, card.members, head_files)
    except RuntimeError as error:
        raise ModelError(f"{folder} does not fit the installed timm ({str(error)[:200]}). {_made_with(card)}") from None
    check_probe(folder, card, network)
    return network, Familiarity(**safetensors.numpy.load_file(folder / GATE_FILE))


def read_finder(folder: Path, card: ModelCard) -> tuple[Trunk, FinderHead] | None:
    """Once `read_weights` has checked the files."""
    if card.finder is None:
        return None
    trunk, head = (
        Trunk.load(card.finder.trunk, folder / FINDER_FILES[0]),
        FinderHead.load(card.finder.head, folder / FINDER_FILES[1]),
    )
    if not np.abs(probe_box(trunk, head) - card.finder.probe).max() <= _BOX_TOLERANCE:
        raise ModelError(
            f"{folder} no longer finds the box that it was saved with, in a probe image. {_made_with(card)}"
        )
    return trunk, head
