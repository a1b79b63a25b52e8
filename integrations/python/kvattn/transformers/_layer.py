"""One attention layer of a `KVattnCache`."""

import copy
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import torch
from transformers import cache_utils

from kvattn._arrays import packed
from kvattn._cache import KVCache
from kvattn._formats import split_pair
from kvattn.transformers._masks import Pattern

Stores: TypeAlias = dict[tuple[torch.device, int], KVCache]
"""Layers join their device's store 0. It has more only if several were loaded onto it."""

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def refuse_batch(given: int, held: int) -> NoReturn:
    raise ValueError(
        f"the batch has {given} sequences, but the cache holds {held}; "
        "call its reset or batch_repeat_interleave first"
    )


class CachedStates(torch.Tensor):
    """What a layer gets back in place of its K or V. It has their shape, but no values."""

    layer: "Layer"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @staticmethod
    def layer_of(key: torch.Tensor, value: torch.Tensor) -> "Layer":
        if not (
            isinstance(key, _Keys)
            and isinstance(value, _Values)
            and key.layer is value.layer
            and key.shape[2] == value.shape[2] == key.layer.get_seq_length()
        ):
            raise ValueError(
                "the model attends to other K and V than one layer of its KVattnCache holds, so "
                "it cannot use that cache"
            )
        return key.layer

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            f"the model applies {function} to K or V from a KVattnCache, which only kvattn can "
            'read. Load it with attn_implementation="kvattn"; if you have, this model cannot use '
            "the cache."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CachedStates(shape={tuple(self.shape)})"


class _Keys(CachedStates):
    pass


class _Values(CachedStates):
    pass


class Layer(cache_utils.CacheLayerMixin):
    """It joins a `KVCache` once its shape and its device are known.

    As in transformers, a sliding layer offers attention the latest append and the `window - 1`
    tokens before it, and the mask chooses among those. So the ring's own window is in force only
    for dropping tokens, and is lifted for attention.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(
        self,
        stores: Stores,
        window: int | None,
        formats: str,
        rotate: bool,
        key_mean: bool,
        exact_tokens: int,
    ) -> None:
        if operator.index(exact_tokens) < 0:
            raise ValueError(f"exact_tokens is {exact_tokens}, which is negative")
        self.is_initialized = False
        self.is_sliding = window is not None
        self.record_past = False
        self._window = window
        self._stores = stores
        self._options: dict[str, Any] = {
            "formats": "/".join(split_pair(formats)),
            "rotate": bool(rotate),
            "key_mean": bool(key_mean),
            "exact_tokens": int(exact_tokens),
        }

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batches, heads, _, size = key_states.shape
        device = key_states.device
        if key_states.dtype not in _DTYPES.values():
            raise ValueError(f"K has dtype {key_states.dtype}; it must be f32, f16 or bf16")
        if (device, 0) not in self._stores:
            self._stores[device, 0] = KVCache(sequences=batches, device=device)
        store = self._stores[device, 0]
        number = store.add_layer(heads, size, value_size=value_states.shape[-1], **self._options)
        self._join(store, number, key_states.dtype, device)

    def _join(self, store: KVCache, number: int, dtype: torch.dtype, device: torch.device) -> None:
        own = store.describe_layer(number)
        self._store, self._number = store, number
        self._heads, self._sizes = own["heads"], (own["head_size"], own["value_size"])
        self._append_start = store.length(number)
        self.dtype, self.device = dtype, device
        self.is_initialized = True

    def describe(self) -> dict[str, Any]:
        """For a saved cache."""
        held = None
        if self.is_initialized:
            dtype = next(name for name, known in _DTYPES.items() if known == self.dtype)
            store = list(self._stores.values()).index(self._store)
            held = {"store": store, "layer": self._number, "dtype": dtype}
        return {"window": self._window, "records": self.record_past, "held": held} | self._options

    @classmethod
    def restored(cls, record: dict[str, Any], stores: Stores) -> Self:
        """The inverse of `describe`."""
        names = ("window", "formats", "rotate", "key_mean", "exact_tokens")
        layer = cls(stores, **{name: record[name] for name in names})
        layer.record_past = record["records"]
        if (held := record["held"]) is not None:
            (device, _), store = list(stores.items())[held["store"]]
            layer._join(store, held["layer"], _DTYPES[held["dtype"]], device)
        return layer

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        store = self._store
        if (batches := key_states.shape[0]) != store.sequences:
            if any(store.length(number) for number in range(store.layers)):
                refuse_batch(batches, store.sequences)
            store.reorder([-1] * batches)
        if self.is_sliding:
            store.set_window(self._number, None if self.record_past else self._window)
        start = self.get_seq_length()
        store.append(self._number, packed(key_states), packed(value_states))
        self._append_start = start
        length = start + key_states.shape[2]
        return self._states(_Keys, batches, length), self._states(_Values, batches, length)

    def _states(self, kind: type[CachedStates], batches: int, length: int) -> CachedStates:
        shape = (batches, self._heads, length, self._sizes[kind is _Values])
        states = kind(shape, self.dtype, self.device)
        states.layer = self
        return states

    def _held(self, kind: type[CachedStates]) -> CachedStates | None:
        if not self.is_initialized:
            return None
        return self._states(kind, self._store.sequences, self.get_seq_length())

    @property
    def keys(self) -> CachedStates | None:  # type: ignore[override]
        return self._held(_Keys)

    @property
    def values(self) -> CachedStates | None:  # type: ignore[override]
        return self._held(_Values)

    def steps(self, pattern: Pattern, queries: int, length: int) -> Iterator[tuple[slice, Pattern]]:
        """Runs of queries, each with a pattern that also hides what the layer does not offer."""
        left, right = pattern.window or (None, None)
        if self._window is None or (length - 1 if left is None else left) < self._window:
            yield slice(None), pattern
        elif self._append_start == length - 1 and queries == 1:
            yield slice(None), replace(pattern, window=(self._window - 1, right))
        else:
            # All queries may see back to the same key, but a window moves with the query. The
            # ring keeps a spare page, so a wider window can cover that many queries.
            step = self._store.page_tokens
            earliest = self._append_start - self._window + 1
            for first in range(0, queries, step):
                rows = slice(first, min(first + step, queries))
                bias = pattern.as_bias(rows, queries, length, self.device)
                bias[..., : max(earliest, 0)] = -math.inf
                # It must be the true one: the store finds padding by each query's own key.
                position = length - queries + first
                window = (max(position - earliest, 0) + step, None)
                yield rows, Pattern(False, window, bias, position)

    def attend(self, query: torch.Tensor, **options: Any) -> Any:
        if self.is_sliding:
            self._store.set_window(self._number, None)
        return self._store.attend(self._number, query, **options)

    def read(self, start: int | None, stop: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        sequences = range(self._store.sequences)
        rows = [self._store.read(self._number, one, start, stop) for one in sequences]
        keys, values = (torch.from_numpy(np.concatenate(side)) for side in zip(*rows, strict=True))
        return keys, values

    def prepare_to_crop(self, length: int) -> None:
        """Raises unless its store can go back to this length."""
        if self._window is None or not self.is_initialized:
            return
        if dropped := self._store.dropped(self._number):
            if length < (earliest := dropped + self._window - 1):
                raise ValueError(
                    f"the cache cannot go back to {length} tokens, only to {earliest} or to 0, "
                    f"since a layer with a window of {self._window} has dropped earlier ones; "
                    "call activate_past_recording before filling it"
                )
            self._store.set_window(self._number, self._window)

    def get_seq_length(self) -> int:
        return self._store.length(self._number) if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Even a ring counts a mask's columns from the first token."""
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def __deepcopy__(self, _: Any) -> Self:
        """A model that loops over its layers adds copies of the empty ones to its cache."""
        if self.get_seq_length():
            raise ValueError(
                "the model copies a layer of its cache, so it cannot use a KVattnCache"
            )
        other = copy.copy(self)
        other.is_initialized = False
        return other

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("a KVattnCache changes all its layers or none; call the cache's method")

    reset = crop = reorder_cache = offload = prefetch = _refuse
