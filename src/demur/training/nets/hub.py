"""Files on the model hub, and what a timm repository's `config.json` says of its network."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from demur.data.recipe import ChannelMeans, ChannelSpreads
from demur.errors import InputError, WeightsError

_NOT_TAKEN = ("num_classes", "global_pool", "drop_rate", "img_size")
"""The first three shape only the classifier, which is left off. The crop sets the size."""


class HubConfig(BaseModel):
    """The defaults are those that timm gives a repository that leaves a key out."""

    model_config = ConfigDict(protected_namespaces=())

    architecture: str
    model_args: dict[str, Any] | None = None
    mean: ChannelMeans = Field(default=list(IMAGENET_DEFAULT_MEAN), min_length=3)
    std: ChannelSpreads = Field(default=list(IMAGENET_DEFAULT_STD), min_length=3)


def _download(repository: str, revision: str | None, files: Sequence[str]) -> Path:
    for file in files[:-1]:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except LocalEntryNotFoundError:  # The hub did not answer, so it won't for the next file either.
            raise
        except EntryNotFoundError:
            continue
    return Path(hf_hub_download(repository, files[-1], revision=revision))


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
        "network's timm name as the backbone and add --set weights=FILE."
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
                "that as the backbone and add --set weights=FILE."
            )
    return arguments
