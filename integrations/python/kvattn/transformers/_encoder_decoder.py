"""A `KVattnCache` in the form that a decoder with cross-attention looks for."""

import copy
from typing import Any, Self, cast

import torch
from transformers import cache_utils

from kvattn._files import File
from kvattn.transformers._cache import KVattnCache


class WithCrossAttention(cache_utils.EncoderDecoderCache):
    """The cache holds both kinds of attention, so each operation goes to it alone."""

    def __init__(self, cache: KVattnCache) -> None:
        cross: Any = cache_utils.DynamicCache()  # T5Gemma makes another of the same type
        cross.layers, cross.layer_class_to_replicate = cache._cross.layers, None
        super().__init__(cache, cross)
        # Tracing cannot branch on the base class's comparisons with a length that varies.
        self.is_updated = dict.fromkeys(self.is_updated, False)
        self.is_updated |= {at: True for at, layer in enumerate(cross.layers) if layer.length > 0}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.self_attention_cache,)

    def __copy__(self) -> Self:
        return type(self)(cast(KVattnCache, copy.copy(self.self_attention_cache)))

    def save(self, file: File) -> None:
        cast(KVattnCache, self.self_attention_cache).save(file)

    def reset(self) -> None:
        self.self_attention_cache.reset()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.self_attention_cache.batch_select_indices(indices)
