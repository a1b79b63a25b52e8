"""What llama.cpp does to K and V, so that its flags can be measured in transformers.

This follows `llama-kv-cache.cpp` as of b9222 and f5e6915c2. llama.cpp fills its own cache, so
nothing that kvattn's cache does applies: it has another rotation, and no key mean or padding. The
plug-in's exact tokens are left out, as they are on a GPU.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from kvattn import FORMATS, dequantize, quantize
from kvattn._advise import sizes
from kvattn._advise.sizes import LayerShape
from kvattn._advise.stepping import SteppedCache
from kvattn._advise.subject import Subject
from kvattn._formats import split_pair

NAMES = ("f16", "q8_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0")

_LEAST_ROTATION = 64
# Converting these to GGUF puts the two channels that a rotary position turns side by side, which
# changes the keys that share a block's scale.
_INTERLEAVED = ("arcee", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmo", "smollm3")


def names_for(subject: Subject, side: int) -> list[str]:
    """The formats that it accepts for K (0) or V (1): those whose blocks divide every head.

    What it does to a latent is not imitated.
    """
    if any(layer.is_latent for layer in subject.layers.values()):
        return []
    return [
        name
        for name in NAMES
        if all(one.sizes[side] % FORMATS[name].block_values == 0 for one in subject.layers.values())
    ]


def tokens_held(layers: Mapping[int, LayerShape], context: int) -> dict[int, int]:
    """By layer, in llama-server with its default slots and batch."""
    # It ignores the window of some models that have one in every layer, such as Mistral and Phi-3.
    has_rings = not all(layer.window for layer in layers.values())
    return {
        number: sizes.server_cells(layer.window if has_rings else None, context)
        for number, layer in layers.items()
    }


class Sizes(sizes.Sizes):
    """Of llama-server's cache."""

    def token_bytes(self, layer: int, pair: str) -> int:
        shape = self._layers[layer]
        sides = zip(shape.sizes, (FORMATS[name] for name in split_pair(pair)), strict=True)
        return shape.heads * sum(size // one.block_values * one.block_bytes for size, one in sides)

    def of_layer(self, layer: int, pair: str) -> int:
        return tokens_held(self._layers, self._context)[layer] * self.token_bytes(layer, pair)


def _rotation_width(side: int, head_size: int) -> int:
    """K takes the greatest power of two that divides a head, and V takes 64. 1 is no rotation."""
    if head_size % _LEAST_ROTATION:
        return 1
    return _LEAST_ROTATION if side else head_size & -head_size


@functools.cache
def _hadamard(width: int) -> torch.Tensor:
    """Sylvester's, with no random signs. It is its own inverse."""
    if width == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(width // 2))


def _as_stored(states: torch.Tensor, side: int, name: str, interleaved: bool) -> torch.Tensor:
    """The values with the error that storing them adds."""
    if name == "f16":
        return states
    size = states.shape[-1]
    order = torch.arange(size).view(2, -1).T.flatten() if interleaved else torch.arange(size)
    rotation = _hadamard(_rotation_width(side, size))

    def rotate(rows: torch.Tensor) -> torch.Tensor:
        return (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)

    stored = quantize(rotate(states.float().cpu()[..., order]), name)
    return rotate(dequantize(stored))[..., order.argsort()].to(states.device)


class Cache(SteppedCache):
    """An f16 cache whose contents have been through llama.cpp's rotation and formats."""

    def __init__(self, config: Any, pair: str) -> None:
        super().__init__(config, "f16")
        self._key_name, self._value_name = split_pair(pair)
        self._is_interleaved = config.get_text_config(decoder=True).model_type in _INTERLEAVED

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        keys = _as_stored(key_states, 0, self._key_name, self._is_interleaved)
        values = _as_stored(value_states, 1, self._value_name, interleaved=False)
        return super().update(keys, values, layer_idx)
