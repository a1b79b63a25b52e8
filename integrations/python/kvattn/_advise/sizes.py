"""The bytes that a model's cache takes."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvattn import KVCache
from kvattn._formats import split_pair

Formats = str | Sequence[str]

_CELL_MULTIPLE = 256
_SERVER_SLOTS = 4
_BATCH_TOKENS = 512


def server_cells(window: int | None, context: int) -> int:
    """In a layer of llama-server's cache, with its default slots and batch."""
    tokens = min(context, window * _SERVER_SLOTS + _BATCH_TOKENS) if window else context
    return math.ceil(tokens / _CELL_MULTIPLE) * _CELL_MULTIPLE


@dataclass(frozen=True)
class LayerShape:
    heads: int
    sizes: tuple[int, int]
    """Of K and V."""
    window: int | None
    is_latent: bool = False
    """The sizes are then those of a latent and of its rotary key, which K's format holds."""

    def new_cache(self, heads: int, pair: str, **options: Any) -> KVCache:
        size, value_size = self.sizes
        if self.is_latent:
            size, value_size, pair = size + value_size, size, split_pair(pair)[0]
        own: dict[str, Any] = {
            "value_size": value_size,
            "window": self.window,
            "latent": self.is_latent,
        }
        return KVCache(1, heads, size, pair, **own | options)


@functools.cache
def _ask_cache(shape: LayerShape, pair: str, context: int) -> tuple[int, int]:
    """A layer's bytes for one sealed token, and in all."""
    one, two = (shape.new_cache(heads, pair) for heads in (1, 2))
    one.reserve(context)
    two.reserve(context)
    # The difference is one head, without the tables in host memory.
    return shape.heads * one.token_bytes, shape.heads * (two.allocated_bytes - one.allocated_bytes)


class Sizes:
    """What kvattn's cache reserves for a context: pages, exact tokens, means and statistics."""

    def __init__(self, layers: Mapping[int, LayerShape], context: int) -> None:
        self._layers, self._context = layers, context

    def token_bytes(self, layer: int, pair: str) -> int:
        return _ask_cache(self._layers[layer], pair, self._context)[0]

    def of_layer(self, layer: int, pair: str) -> int:
        return _ask_cache(self._layers[layer], pair, self._context)[1]

    def _pairs(self, formats: Formats) -> Iterator[tuple[int, str]]:
        return ((at, formats if isinstance(formats, str) else formats[at]) for at in self._layers)

    def in_all(self, formats: Formats) -> int:
        return sum(self.of_layer(*one) for one in self._pairs(formats))

    def per_token(self, formats: Formats) -> int:
        """What each further token adds."""
        return sum(self.token_bytes(*one) for one in self._pairs(formats))
