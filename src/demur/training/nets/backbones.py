"""Pretrained backbones, from the model hub or from a file. Random weights only when asked for by name."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch

from demur.errors import InputError, WeightsError
from demur.training.nets import hub
from demur.training.nets.pretrained import load_pretrained

_DINOV2 = {f"dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_HUB_NAME = re.compile(r"hf[-_]hub:(.*)")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Backbone:
    """How to build a network and what it expects. `repository` is empty if the hub has no weights for it."""

    name: str
    arguments: dict[str, int]
    fixed_size: bool
    mean: list[float]
    std: list[float]
    repository: str

    def arguments_for(self, size: int) -> dict[str, int]:
        return self.arguments | {"img_size": size} if self.fixed_size else self.arguments


def short_name(backbone: str) -> str:
    """The name without its publisher, as a folder of weights names its files."""
    if on_hub := _HUB_NAME.fullmatch(backbone):
        return on_hub[1].partition("@")[0].rpartition("/")[2]
    return backbone.removeprefix("facebook/").removeprefix("timm/")


def _timm_config(name: str) -> Any:
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise InputError(f"timm has no weights called {name}. It has: {tags}.") from None


def _from_registry(backbone: str) -> Backbone:
    short = short_name(backbone)
    name = _DINOV2.get(short, short)
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, [*_DINOV2, *timm.list_models()], 1)
        hint = f"Did you mean {close[0]}?" if close else "A repository on the model hub is named hf-hub:org/name."
        raise InputError(f"{backbone!r} is not a timm backbone. {hint}")
    config = _timm_config(name)
    repository = f"facebook/{short}" if short in _DINOV2 else config.hf_hub_id or ""
    return Backbone(name, {}, config.fixed_input_size, list(config.mean), list(config.std), repository)


def _from_hub(repository: str) -> Backbone:
    config = hub.read_config(repository)
    if not timm.is_model(config.architecture):
        raise InputError(f"{repository} is a {config.architecture}, which timm {timm.__version__} does not have.")
    arguments = hub.storable_arguments(repository, config)
    fixed_size = "img_size" in (config.model_args or {}) or _timm_config(config.architecture).fixed_input_size
    return Backbone(config.architecture, arguments, fixed_size, config.mean, config.std, repository)


def find_backbone(backbone: str) -> Backbone:
    """By a timm name, `dinov2-small` and its kin, or `hf-hub:org/name`."""
    on_hub = _HUB_NAME.fullmatch(backbone)
    return _from_hub(on_hub[1]) if on_hub else _from_registry(backbone)


def timm_name(backbone: str) -> str:
    """The name that timm knows a backbone by."""
    return find_backbone(backbone).name


def locate_weights(backbone: str, weights: str) -> tuple[Path | None, str]:
    """The file to load, or None for `weights="random"`, and how to describe its source."""
    repository, in_folder = find_backbone(backbone).repository, f"{short_name(backbone)}.safetensors"
    if weights == "random":
        return None, "random"
    if weights:
        path = Path(weights).expanduser()
        path = path / in_folder if path.is_dir() else path
        if not path.is_file():
            raise WeightsError(f"There is no weights file {path} for {backbone}.")
        return path, f"file {path.name}"
    if not repository:
        raise WeightsError(f"timm lists no pretrained weights for {backbone}. Give a file with --set weights=FILE.")
    advice = (
        f"It holds the weights of {backbone}. On a closed network, fetch it elsewhere, copy it here and add "
        f"--set weights=FILE. For several backbones, give a folder that holds {in_folder} and the like."
    )
    return hub.fetch(repository, _HUB_FILES, advice), repository


def create_backbone(name: str, arguments: dict[str, int], file: Path | None = None) -> Any:
    """A timm network without its classifier. With no `file`, its weights are random and seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if file is None:
            return timm.create_model(name, num_classes=0, **arguments)
        return load_pretrained(name, arguments, file)
