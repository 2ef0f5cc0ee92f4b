"""DINOv2's blocks on oneDNN's packed matrix products, for bf16 on a CPU.

Models of format 1 were certified on this rounding, and would give other answers without it.
Weights are laid out once, LayerScale is folded into them, and GELU and the residual sum are fused
into the products. `Trunk.freeze` holds this to timm's own forward pass before it is used.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

SWITCH = "DEMUR_PLAIN_KERNELS"
"""The environment variable that turns all of this off, when it is 1."""
_ONEDNN = torch.ops.mkldnn
_USUAL_ROWS = 164


def available(dtype: torch.dtype) -> bool:
    """oneDNN can't even emulate bf16 on plain AVX2, so there it is left to torch's own kernels."""
    if os.environ.get(SWITCH) == "1":
        return False
    has_operators = hasattr(_ONEDNN, "_linear_pointwise") and hasattr(_ONEDNN, "_reorder_linear_weight")
    if not has_operators or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return dtype != torch.bfloat16 or bool(_ONEDNN._is_mkldnn_bf16_supported())


class PackedLinear:
    """A layer, with each output times its `scale`."""

    def __init__(self, layer: Any, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        weight, bias = layer.weight.movedim(1, -1).flatten(1), layer.bias
        scale = torch.ones_like(bias) if scale is None else scale
        self._weight = _ONEDNN._reorder_linear_weight((weight * scale[:, None]).to(dtype), _USUAL_ROWS)
        self._bias = (bias * scale).to(dtype)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        result: Tensor = _ONEDNN._linear_pointwise(x, self._weight, self._bias, activation, [], "none")
        return result

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        result: Tensor = _ONEDNN._linear_pointwise.binary(x, residual, self._weight, self._bias, "add")
        return result


class _Block:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention = block.attn
        self._norms, self._heads = (block.norm1, block.norm2), attention.num_heads
        query_scale = torch.ones(3, attention.qkv.in_features)
        query_scale[0] = attention.scale
        self._qkv = PackedLinear(attention.qkv, dtype, query_scale.flatten())
        self._project = PackedLinear(attention.proj, dtype, block.ls1.gamma)
        self._expand = PackedLinear(block.mlp.fc1, dtype)
        self._contract = PackedLinear(block.mlp.fc2, dtype, block.ls2.gamma)

    def __call__(self, x: Tensor) -> Tensor:
        query, key, value = self._qkv(self._norms[0](x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        # At under a hundred tokens, two plain products beat the fused attention kernel.
        mixed = (query @ key.transpose(2, 3)).softmax(3) @ value
        x = self._project.added_to(x, mixed.transpose(1, 2).flatten(2))
        return self._contract.added_to(x, self._expand(self._norms[1](x), "gelu"))


class PackedTransformer:
    """Gives the channels-last patch tokens after each of `layers`."""

    def __init__(self, backbone: Any, layers: Sequence[int], dtype: torch.dtype) -> None:
        self._backbone, self._layers = backbone, layers
        self._embed = PackedLinear(backbone.patch_embed.proj, dtype)
        self._blocks = [_Block(block, dtype) for block in backbone.blocks[: max(layers)]]

    def __call__(self, images: Tensor) -> list[Tensor]:
        backbone = self._backbone
        side = backbone.patch_embed.patch_size[0]
        squares = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        patches = self._embed(squares.flatten(3).flatten(1, 2))
        x = torch.cat([backbone.cls_token.expand(len(images), -1, -1), patches], dim=1) + backbone.pos_embed
        maps = []
        for layer, block in enumerate(self._blocks, 1):
            x = block(x)
            if layer in self._layers:
                maps.append(x[:, 1:].unflatten(1, (math.isqrt(patches.shape[1]), -1)))
        return maps
