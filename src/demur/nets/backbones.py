"""Pretrained backbones, from the model hub or from a file. Random weights only when asked for by name."""

import difflib
import pickle
import re
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor

from demur.errors import InputError, WeightsError

_DINOV2 = {f"dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_HUB_FILE = "model.safetensors"
_RENAMES = (
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


def short_name(backbone: str) -> str:
    return backbone.removeprefix("facebook/").removeprefix("timm/")


def timm_name(backbone: str) -> str:
    """The name that timm knows a backbone by."""
    name = _DINOV2.get(short_name(backbone), short_name(backbone))
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, [*_DINOV2, *timm.list_models()], 1)
        raise InputError(f"{backbone!r} is not a timm backbone." + (f" Did you mean {close[0]}?" if close else ""))
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise InputError(f"timm has no weights called {name}. It has: {tags}.") from None
    return name


def _from_transformers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """DINOv2's tensors under timm's names. timm itself resamples the position embedding."""
    renamed = {}
    for name, tensor in tensors.items():
        if re.search(r"mask_token|\.(key|value)\.", name):
            continue
        if ".query." in name:
            tensor = torch.cat([tensors[name.replace("query", part)] for part in ("query", "key", "value")])
            name = name.replace("attention.attention.query", "attn.qkv")
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _download(backbone: str) -> tuple[Path, str]:
    """The weights' file and its repository. A file that is already here needs no network."""
    short = short_name(backbone)
    config = timm.get_pretrained_cfg(timm_name(backbone))
    repository = f"facebook/{short}" if short in _DINOV2 else config and config.hf_hub_id
    if not repository:
        raise WeightsError(f"timm lists no pretrained weights for {backbone}. Give a file with --set weights=FILE.")
    if isinstance(cached := try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached), repository
    try:
        return Path(hf_hub_download(repository, _HUB_FILE)), repository
    except Exception as error:  # The hub's error types change with its HTTP client.
        raise WeightsError(
            f"The weights of {backbone} could not be downloaded ({type(error).__name__}). On "
            "a closed network, "
            f"fetch https://huggingface.co/{repository}/resolve/main/{_HUB_FILE} elsewhere, copy it "
            "here and add "
            "--set weights=FILE. For several backbones, give a folder that holds "
            f"{short}.safetensors and the like."
        ) from error


def locate_weights(backbone: str, weights: str) -> tuple[Path | None, str]:
    """The file to load, or None for `weights="random"`, and how to describe its source."""
    timm_name(backbone)
    if weights == "random":
        return None, "random"
    if not weights:
        return _download(backbone)
    path = Path(weights).expanduser()
    path = path / f"{short_name(backbone)}.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise WeightsError(f"There is no weights file {path} for {backbone}.")
    return path, f"file {path.name}"


def create_backbone(name: str, arguments: dict[str, int], file: Path | None = None) -> Any:
    """A timm network without its classifier. With no `file`, its weights are random and seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if file is None:
            return timm.create_model(name, num_classes=0, **arguments)
        try:
            tensors = timm.models.load_state_dict(str(file))
            if "embeddings.cls_token" in tensors:
                tensors = _from_transformers(tensors)
            overlay = {"state_dict": tensors, "custom_load": False}
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **arguments)
        except (RuntimeError, LookupError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
            cause = " ".join(str(error).split())[:200]
            raise WeightsError(f"{file.name} does not hold weights for {name}: {cause}") from None
