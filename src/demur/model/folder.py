"""Write and read a model folder."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy
from pydantic import ValidationError

from demur.errors import ModelError
from demur.files import file_digest
from demur.model.card import FORMAT, ModelCard
from demur.model.engine.graph import graph_file
from demur.model.migrations import from_format_1_or_2
from demur.model.networks import StoredNetwork
from demur.stats.familiarity import Familiarity

CARD_FILE = "model.json"
GATE_FILE = "gate.safetensors"
FINDER_FILES = "finder-trunk.safetensors", "finder-head.safetensors"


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
