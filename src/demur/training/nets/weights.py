"""Tensors on disk. Everything that demur writes is safetensors."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from demur.files import write_atomic


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    write_atomic(path, serialise(tensors))


def load_tensors(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)
