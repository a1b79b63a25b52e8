"""A cache that is written and read a few tokens at a time, however many a model's call has.

Queries see their own append exact, so only short appends show a format's error. Calling the model
for each would leave its matrix products too small to be fast. A causal model gives the same results
if each layer in turn takes all the steps of a long call, and that is what happens here.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kvattn._advise.text import STEP_TOKENS
from kvattn.transformers import KVattnCache
from kvattn.transformers._layer import Layer
from kvattn.transformers._masks import Pattern
from kvattn.transformers._states import CachedStates


class SteppedLayer(Layer):
    """Holds back a long append until attention reads it, which must happen exactly once."""

    reads = 0
    _waiting: tuple[torch.Tensor, ...] = ()

    def update(  # type: ignore[override]
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[CachedStates, CachedStates]:
        if key_states.shape[2] <= STEP_TOKENS:
            self.append(key_states, value_states)
        else:
            if not self.is_initialized:
                self.lazy_initialization(key_states, value_states)
            self._waiting = key_states, value_states
        return self._states(True), self._states(False)

    def get_seq_length(self) -> int:
        return super().get_seq_length() + (self._waiting[0].shape[2] if self._waiting else 0)

    def steps(self, pattern: Pattern, queries: int) -> Iterator[tuple[slice, Pattern]]:
        self.reads += 1
        if not self._waiting:
            yield from super().steps(pattern, queries)
            return
        length = self.get_seq_length()
        (keys, values), self._waiting = self._waiting, ()
        for first in range(0, queries, STEP_TOKENS):
            rows = slice(first, min(first + STEP_TOKENS, queries))
            self.append(keys[:, :, rows], values[:, :, rows])
            held, seen = self.get_seq_length(), pattern
            if (bias := pattern.bias) is not None:
                bias = bias.expand(*bias.shape[:-2], queries, length)
                seen = replace(pattern, bias=bias[..., rows, :held])
            # A step is less than a page, so the layer does not divide it further.
            ((_, seen),) = super().steps(seen, rows.stop - first)
            yield rows, seen


class SteppedCache(KVattnCache):
    def _hold(self, contents: Any) -> None:
        """Both a new cache and a copy get their layers here."""
        super()._hold(contents)
        for layer in self.layers:
            # f16 reads the same after an append of any length.
            if isinstance(layer, Layer) and layer._options["formats"] != "f16/f16":
                layer.__class__ = SteppedLayer

    @property
    def was_read_once(self) -> bool:
        """After one call. It is false if a model's layers share K and V, which rules this out."""
        return all(layer.reads == 1 for layer in self.layers if isinstance(layer, SteppedLayer))
