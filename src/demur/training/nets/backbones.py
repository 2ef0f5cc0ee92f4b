"""Pretrained backbones, from the model hub or from a file. Random weights only when asked for by name.

A file's weights load whole or not at all. timm converts many publishers' files, but once the classifier is left
off it lets any tensor be missing or left over. So timm does the loading, and what torch reports of it is checked here.
"""

import difflib
import json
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
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from demur.data.recipe import ChannelMeans, ChannelSpreads
from demur.errors import InputError, WeightsError, option

_NOT_TAKEN = ("num_classes", "global_pool", "drop_rate", "img_size")
"""The first three shape only the classifier, which is left off. The crop sets the size."""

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

_DINOV2 = {f"dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_HUB_NAME = re.compile(r"hf[-_]hub:(.*)")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def _weights_option() -> str:
    return option("overrides", {"weights": "FILE"})


class HubConfig(BaseModel):
    """The defaults are those that timm gives a repository that leaves a key out."""

    model_config = ConfigDict(protected_namespaces=())

    architecture: str
    model_args: dict[str, Any] | None = None
    mean: ChannelMeans = Field(default=list(IMAGENET_DEFAULT_MEAN), min_length=3)
    std: ChannelSpreads = Field(default=list(IMAGENET_DEFAULT_STD), min_length=3)


def _download(repository: str, revision: str | None, files: Sequence[str]) -> Path:
    try:
        return Path(hf_hub_download(repository, files[0], revision=revision))
    except EntryNotFoundError as error:
        if len(files) == 1 or isinstance(error, LocalEntryNotFoundError):  # The latter: the hub did not answer.
            raise
    return _download(repository, revision, files[1:])


def fetch(address: str, files: Sequence[str], advice: str) -> Path:
    """The first of `files` that `org/name` or `org/name@revision` has. One that is already here needs no network."""
    repository, _, named_revision = address.partition("@")
    revision = named_revision or None
    try:
        for file in files:
            if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(cached)
        return _download(repository, revision, files)
    except Exception as error:  # The hub's error types change with its HTTP client.
        link = f"https://huggingface.co/{repository}/resolve/{revision or 'main'}/{files[0]}"
        raise WeightsError(f"{link} could not be downloaded ({type(error).__name__}). {advice}") from error


def read_config(address: str) -> HubConfig:
    advice = (
        "Check the name, and log in to the hub if the repository is gated. On a closed network, give the "
        f"network's timm name as the backbone and add {_weights_option()}."
    )
    path = fetch(address, ["config.json"], advice)
    try:
        values = json.loads(path.read_bytes())
        # Older repositories keep the preprocessing beside the architecture, and newer ones under pretrained_cfg.
        return HubConfig.model_validate(values | values.get("pretrained_cfg", {}))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{first['loc'][0]}: {first['msg']}"
    except (ValueError, TypeError, AttributeError):
        cause = "it is not a JSON table"
    raise InputError(f"The config.json of {address} does not describe a timm network ({cause}).")


def storable_arguments(address: str, config: HubConfig) -> dict[str, int]:
    """`model_args` as the whole numbers that a model folder stores, so that it loads with no network."""
    arguments = {}
    for name, value in (config.model_args or {}).items():
        if value is None or name in _NOT_TAKEN:
            continue
        if name == "in_chans" and value != 3:
            raise InputError(f"{address} takes {value} channels, and demur gives a backbone three.")
        if name == "init_values":
            arguments[name] = int(bool(value))  # It turns LayerScale on. The weights replace its value.
        elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            arguments[name] = int(value)
        else:
            raise InputError(
                f"{address} is built with {name}={value!r}, but a model folder can store only whole numbers and "
                "true or false as a network's arguments. If timm has this network under a name of its own, give "
                f"that as the backbone and add {_weights_option()}."
            )
    return arguments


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
    config = read_config(repository)
    if not timm.is_model(config.architecture):
        raise InputError(f"{repository} is a {config.architecture}, which timm {timm.__version__} does not have.")
    arguments = storable_arguments(repository, config)
    fixed_size = "img_size" in (config.model_args or {}) or _timm_config(config.architecture).fixed_input_size
    return Backbone(config.architecture, arguments, fixed_size, config.mean, config.std, repository)


def find_backbone(backbone: str) -> Backbone:
    """By a timm name, `dinov2-small` and its kin, or `hf-hub:org/name`."""
    on_hub = _HUB_NAME.fullmatch(backbone)
    return _from_hub(on_hub[1]) if on_hub else _from_registry(backbone)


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
        raise WeightsError(f"timm lists no pretrained weights for {backbone}. Give a file with {_weights_option()}.")
    advice = (
        f"It holds the weights of {backbone}. On a closed network, fetch it elsewhere, copy it here and add "
        f"{_weights_option()}. For several backbones, give a folder that holds {in_folder} and the like."
    )
    return fetch(repository, _HUB_FILES, advice), repository


def create_backbone(name: str, arguments: dict[str, int], file: Path | None = None) -> Any:
    """A timm network without its classifier. With no `file`, its weights are random and seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if file is None:
            return timm.create_model(name, num_classes=0, **arguments)
        return load_pretrained(name, arguments, file)
