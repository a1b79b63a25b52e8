"""One attention layer of a `KVattnCache`."""

import copy
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import torch
from transformers import cache_utils

from kvattn._arrays import packed
from kvattn._cache import KVCache
from kvattn._formats import split_pair
from kvattn.transformers._masks import Pattern
from kvattn.transformers._states import CachedStates

Stores: TypeAlias = dict[tuple[torch.device, int], KVCache]
"""Layers join their device's store 0. It has more only if several were loaded onto it."""

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_serial_numbers = itertools.count()
_layers: WeakValueDictionary[int, "Layer"] = WeakValueDictionary()


def refuse_batch(given: int, held: int) -> NoReturn:
    raise ValueError(
        f"the batch has {given} sequences, but the cache holds {held}; "
        "call its reset or batch_repeat_interleave first"
    )


def layer_with(handle: torch.Tensor) -> "Layer":
    return _layers[int(handle)]


@torch.library.custom_op(
    "kvattn::layer_append", mutates_args=["layer"], tags=[torch.Tag.cudagraph_unsafe]
)
def layer_append(layer: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    own = layer_with(layer)
    own.is_in_graph = True
    own.append(key, value)


class Layer(cache_utils.CacheLayerMixin):
    """It joins a `KVCache` once its shape and its device are known.

    As in transformers, a sliding layer offers attention the latest append and the `window - 1`
    tokens before it, and the mask chooses among those. So the ring's own window is in force only
    for dropping tokens, and is lifted for attention.

    `torch.compile` follows `update`, the states and the lengths, which never touch the store.
    Operators do the rest. They find the layer by `handle`, and claim to write to that, which keeps
    them in order.
    """

    is_croppable = True
    supports_early_init = False
    is_cross = False

    def __init__(
        self,
        stores: Stores,
        window: int | None,
        formats: str,
        rotate: bool,
        key_mean: bool,
        exact_tokens: int,
        latent_sizes: Sequence[int] = (),
    ) -> None:
        """A single head of K with one of `latent_sizes` is a latent, and V its rotary key."""
        if operator.index(exact_tokens) < 0:
            raise ValueError(f"exact_tokens is {exact_tokens}, which is negative")
        self.is_initialized = self.is_latent = False
        self.is_sliding = window is not None
        self.record_past = False
        self.batches = self.length = 0
        self.is_in_graph = False
        """A compiled graph has appended and not finished. If none is running, it has failed."""
        self.companion: Any = None
        """What else the model keeps in this layer: recurrent states, or an indexer's keys."""
        self._window = window
        self._stores = stores
        self._latent_sizes = list(latent_sizes)
        self._options: dict[str, Any] = {
            "formats": "/".join(split_pair(formats)),
            "rotate": bool(rotate),
            "key_mean": bool(key_mean),
            "exact_tokens": int(exact_tokens),
        }
        self._take_handle()

    def _take_handle(self) -> None:
        _layers[number := next(_serial_numbers)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")

    def _note_states(self, key: torch.Tensor, value: torch.Tensor) -> None:
        _, heads, _, size = key.shape
        self._heads, self._sizes = heads, (size, value.shape[3])
        self.is_latent = heads == 1 and size in self._latent_sizes
        self.dtype, self.device = key.dtype, key.device

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.dtype not in _DTYPES.values():
            raise ValueError(f"K has dtype {key_states.dtype}; it must be f32, f16 or bf16")
        self._note_states(key_states, value_states)
        if (self.device, 0) not in self._stores:
            self._stores[self.device, 0] = KVCache(sequences=len(key_states), device=self.device)
        store, options = self._stores[self.device, 0], self._options
        size, value_size = self._sizes
        if self.is_latent:
            size, value_size = size + value_size, size
            options = options | {"formats": split_pair(options["formats"])[0], "latent": True}
        self._join(store, store.add_layer(self._heads, size, value_size=value_size, **options))

    def _join(self, store: KVCache, number: int) -> None:
        self._store, self._number = store, number
        self.is_initialized = True
        self.follow_store()
        self._append_start = self.length

    def follow_store(self) -> None:
        """After a change to all the store's layers."""
        if self.is_initialized:
            self.batches, self.length = self._store.sequences, self._store.length(self._number)

    def describe(self) -> dict[str, Any]:
        """For a saved cache."""
        held = None
        if self.is_initialized:
            dtype = next(name for name, known in _DTYPES.items() if known == self.dtype)
            store = list(self._stores.values()).index(self._store)
            held = {"store": store, "layer": self._number, "dtype": dtype}
        own = {"window": self._window, "latent_sizes": self._latent_sizes}
        return own | {"records": self.record_past, "held": held} | self._options

    @classmethod
    def restored(cls, record: dict[str, Any], stores: Stores) -> Self:
        """The inverse of `describe`."""
        names = ("window", "formats", "rotate", "key_mean", "exact_tokens", "latent_sizes")
        layer = cls(stores, **{name: record[name] for name in names})
        layer.record_past = record["records"]
        if (held := record["held"]) is not None:
            (device, _), store = list(stores.items())[held["store"]]
            own = store.describe_layer(held["layer"])
            sizes = (own["head_size"], own["value_size"])
            if own["latent"]:
                sizes = (sizes[1], sizes[0] - sizes[1])
            like = torch.empty(0, dtype=_DTYPES[held["dtype"]], device=device)
            layer._note_states(*(like.view(0, own["heads"], 0, size) for size in sizes))
            layer._join(store, held["layer"])
        return layer

    def update(  # type: ignore[override]
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[CachedStates, CachedStates]:
        start = self.length
        if torch.compiler.is_dynamo_compiling():
            layer_append(self.handle, key_states, value_states)
            # These assignments take effect once the whole graph has run.
            self.is_in_graph = False
            self._note_states(key_states, value_states)
            self.batches, self.length = key_states.shape[0], start + key_states.shape[2]
        else:
            self.append(key_states, value_states)
        if self.is_latent and start == 0:
            return self._states(True, key_states), self._states(False, value_states)
        return self._states(True), self._states(False)

    def append(self, key: torch.Tensor, value: torch.Tensor) -> None:
        if not self.is_initialized:
            self.lazy_initialization(key, value)
        store = self._store
        batches, _, tokens, _ = key.shape
        if batches != self.batches and batches != store.sequences:
            if any(store.length(number) for number in range(store.layers)):
                refuse_batch(batches, store.sequences)
            store.reorder([-1] * batches)
        if self.is_sliding:
            store.set_window(self._number, None if self.record_past else self._window)
        self._write(key, value)
        self._append_start = self.length
        self.batches, self.length = batches, self.length + tokens

    def _write(self, key: torch.Tensor, value: torch.Tensor) -> None:
        if self.is_latent:
            self._store.append(self._number, torch.cat([key, value], -1))
        else:
            self._store.append(self._number, packed(key), packed(value))

    def _states(self, is_key: bool, whole: torch.Tensor | None = None) -> CachedStates:
        shape = (self.batches, self._heads, self.get_seq_length(), self._sizes[0 if is_key else 1])
        return CachedStates(self, is_key, torch.Size(shape), self.dtype, self.device, 1, whole)

    @property
    def keys(self) -> CachedStates | None:  # type: ignore[override]
        return self._states(True) if self.length else None

    @property
    def values(self) -> CachedStates | None:  # type: ignore[override]
        return self._states(False) if self.length else None

    def steps(self, pattern: Pattern, queries: int) -> Iterator[tuple[slice, Pattern]]:
        """Runs of queries, each with a pattern that also hides what the layer does not offer."""
        left, right = pattern.window or (None, None)
        length = self.length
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

    @property
    def listed_key_cost(self) -> int:
        """About how many keys of a dense call take as long as one in a row list."""
        if self.is_latent:
            return 1
        return 50 if "kv" in self._options["formats"] else 6  # those lie by the page, not the row

    def attend(self, query: torch.Tensor, **options: Any) -> Any:
        if self.is_sliding:
            self._store.set_window(self._number, None)
        return self._store.attend(self._number, query, **options)

    def _sequences(self) -> Sequence[int]:
        """The store's, for each row of the batch."""
        return range(self.batches)

    def read(self, start: int | None, stop: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [self._store.read(self._number, one, start, stop) for one in self._sequences()]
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
        return self.length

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
        other.is_initialized, other.batches = False, 0
        other.companion = copy.deepcopy(self.companion)
        other._take_handle()
        return other

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("a KVattnCache changes all its layers or none; call the cache's method")

    reset = crop = reorder_cache = offload = prefetch = _refuse
