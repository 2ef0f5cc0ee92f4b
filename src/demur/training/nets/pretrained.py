"""Put a file's weights into a timm network, whole or not at all.

timm converts many publishers' files, but once the classifier is left off it lets any tensor be
missing or left over. So timm does the loading, and what torch reports of it is checked here.
"""

import pickle
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from demur.errors import WeightsError

DISCARDED = ("head", "pre_logits")
"""Parts that a trunk throws away, so that a file need not have them."""
_BESIDE_THE_CLASSIFIER = ("fc_norm", "head_dist", "AuxLogits")
_PATCH_WEIGHT = "patch_embed.proj.weight"
_NAMES_SHOWN = 3
_RENAMES = (
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)
_UNREADABLE = (RuntimeError, LookupError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError)
_WRONG_CONTENT = (AttributeError, AssertionError, TypeError)
"""What timm's converters raise on meeting something other than the tensor that they expect."""


@dataclass
class _Leftovers:
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reported: bool = False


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


def _read(file: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = timm.models.load_state_dict(str(file), weights_only=True)
    if not tensors:  # timm would take that for no file at all, and download its own.
        raise ValueError("it has no tensors")
    return _from_transformers(tensors) if "embeddings.cls_token" in tensors else tensors


@contextmanager
def _leftovers_of_loading() -> Iterator[_Leftovers]:
    """What `load_state_dict` finds in a network that this thread builds inside the block.

    timm builds and loads in one call and keeps the result to itself, so each module is given a hook
    as it is built. The outermost module reports last, and for all of them.
    """
    leftovers, own_thread = _Leftovers(), threading.get_ident()

    def record(_module: nn.Module, keys: Any) -> None:
        leftovers.missing, leftovers.unexpected, leftovers.reported = keys.missing_keys, keys.unexpected_keys, True

    with ExitStack() as hooks:

        def watch(module: nn.Module, _name: str, _child: nn.Module) -> None:
            if threading.get_ident() == own_thread:
                hooks.enter_context(module.register_load_state_dict_post_hook(record))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield leftovers


def _outside_the_classifier(names: Sequence[str], network: Any) -> list[str]:
    classifier = network.pretrained_cfg.get("classifier") or ()
    layers = [classifier] if isinstance(classifier, str) else classifier
    prefixes = tuple(f"{part}." for part in (*layers, *DISCARDED, *_BESIDE_THE_CLASSIFIER))
    return [name for name in names if not name.startswith(prefixes)]


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def _likely_cause(missing: Sequence[str], unexpected: Sequence[str], tensors: Mapping[str, Any]) -> str:
    if nested := [name for name, value in tensors.items() if isinstance(value, Mapping)]:
        return f"The file is a checkpoint of several parts ({_some(nested)}). Save the network's own part alone."
    if missing and (prefixed := [name for name in unexpected if name.endswith(f".{missing[0]}")]):
        prefix = prefixed[0].removesuffix(missing[0])
        return f"Its names begin with {prefix!r}. Save those tensors alone, without that prefix."
    if not missing and all(name.endswith(".gamma") for name in unexpected):
        return "It was trained with LayerScale. Name a backbone that has it, or its repository as hf-hub:org/name."
    return "Is it for another backbone?"


def _fault(network: Any, tensors: Mapping[str, Any], leftovers: _Leftovers) -> str:
    """Why `network` is not the one that `tensors` came from, or nothing if it is."""
    loaded = network.state_dict()
    missing = _outside_the_classifier(leftovers.missing if leftovers.reported else list(loaded), network)
    unexpected = _outside_the_classifier(leftovers.unexpected, network)
    if missing or unexpected:
        groups = {"Missing": missing, "Unexpected": unexpected}
        listed = " ".join(f"{title}: {_some(names)}." for title, names in groups.items() if names)
        return f"{listed} {_likely_cause(missing, unexpected, tensors)}"
    # timm resamples a patch embedding to any size, though the blocks were trained on one.
    theirs, ours = tensors.get(_PATCH_WEIGHT), loaded.get(_PATCH_WEIGHT)
    if theirs is not None and ours is not None and theirs.ndim == 4 and theirs.shape[-1] != ours.shape[-1]:
        return f"Its patches are {theirs.shape[-1]} px, and the backbone's are {ours.shape[-1]} px."
    if damaged := [name for name, tensor in loaded.items() if tensor.isnan().any()]:
        return f"There are NaNs in {_some(damaged)}."
    return ""


def load_pretrained(name: str, arguments: Mapping[str, int], file: Path) -> Any:
    """The timm network `name` with no classifier, and every tensor that a trunk uses taken from `file`."""
    refusal = f"{file.name} does not hold weights for {name}"
    try:
        tensors = _read(file)
        overlay = {"state_dict": dict(tensors), "custom_load": False}
        with _leftovers_of_loading() as leftovers:
            network = timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **arguments
            )
    except (*_UNREADABLE, *_WRONG_CONTENT) as error:
        raise WeightsError(f"{refusal}: {' '.join(str(error).split())[:200]}") from None
    if fault := _fault(network, tensors, leftovers):
        raise WeightsError(f"{refusal}. {fault}")
    network.pretrained_cfg.pop("state_dict", None)  # A second copy of the weights.
    return network
