"""A KV cache that encodes what it is given, and attends to it in place."""

import io
import math
from collections.abc import Sequence
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from kvattn import _files, _native
from kvattn._arrays import Array, ArrayT, Indices, dlpack_device, indices, shape_of
from kvattn._attention import Options, Precision, Window, count_sequences, count_tokens
from kvattn._formats import split_pair
from kvattn._masks import Alignment, aligned_positions, bias_alignment, dense_mask, is_causal_bias
from kvattn._results import allocate, present

EXACT_TOKENS = 96


def per_layer(name: str, given: object, layers: int) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * layers
    if len(given) != layers:
        raise ValueError(
            f"{name} has {len(given)} entries, but there are {layers} layers; "
            "give one for each, or a single one for all"
        )
    return list(given)


def _limit(name: str, given: int | None) -> int:
    """The library's way to say None is 0."""
    if given == 0:
        raise ValueError(f"{name} is 0; it must be at least 1, or None")
    return 0 if given is None else given


def _refuse_with_lists(**options: object) -> None:
    for name, given in options.items():
        if given is not None:
            raise ValueError(
                f"{name} is {given}, but with key_rows a cache's keys have no positions; "
                "pass is_causal=False, and list only what the queries see or give a mask"
            )


def _mask_of_lists(mask: Any, lists: Array, sequences: int) -> Any:
    """Also checks their shape, since the library sees only their entries."""
    *rows, entries = shape_of("key_rows", lists)
    if math.prod(rows) != sequences:
        raise ValueError(
            f"key_rows has {math.prod(rows)} rows, but there are {sequences} sequences"
        )
    if mask is None:
        return None
    return dense_mask(mask, sequences, entries, "that a row of key_rows lists")


class KVCache:
    """Layers of K and V for some sequences. It takes plain arrays, and pads, rotates and encodes.

    It grows a page at a time. A refused call changes nothing, and an interrupted `append` adds
    all of its tokens or none. It can be saved, pickled and copied with `copy.deepcopy`.

    Args:
        layers: How many to start with; `add_layer` adds others.
        heads, head_size, value_size: Of K and V. Sizes need not be whole blocks.
        formats: A name such as "q8_0", K's and V's as in "q8_0/q4_0", or one entry for each layer.
        latent: For MLA: store only K, in one format, and read the first `value_size` values of
            each row as V. Such a layer has no key mean.
        sequences: How many it holds side by side.
        capacity: The greatest length of a sequence; beyond it, `append` raises `CacheFullError`.
        window: Makes all layers, or each, a ring: a query sees this many keys up to its own.
        rotate: Apply a Hadamard rotation ahead of encoding, which spreads outliers.
        key_mean: Subtract from each page's keys their mean.
        exact_tokens: In a block format, so many of the latest tokens and up to a page more stay in
            f16, as do the first four. With 0, tokens are encoded as they come, with no key mean.
        device: As for `torch.device`, or an array that is on it.
    """

    def __init__(
        self,
        layers: int = 0,
        heads: int | None = None,
        head_size: int | None = None,
        formats: str | Sequence[str] = "q8_0",
        *,
        value_size: int | None = None,
        latent: bool = False,
        sequences: int = 1,
        capacity: int | None = None,
        window: int | Sequence[int | None] | None = None,
        rotate: bool = True,
        key_mean: bool = True,
        exact_tokens: int = EXACT_TOKENS,
        device: object = None,
    ) -> None:
        if layers < 0:
            raise ValueError(f"layers is {layers}, which is negative")
        if sequences == 0:
            raise ValueError("sequences is 0; it must be at least 1")
        self._device = dlpack_device(device)
        self._native = _native.Cache(self._device, sequences, _limit("capacity", capacity))
        self._value_sizes: dict[int, int] = {}
        if layers == 0:
            options = (
                heads,
                head_size,
                value_size,
                window,
                formats,
                latent,
                rotate,
                key_mean,
                exact_tokens,
            )
            if options != (None, None, None, None, "q8_0", False, True, True, EXACT_TOKENS):
                raise TypeError("layers is 0, so the options of layers belong in add_layer")
            return
        if heads is None or head_size is None:
            raise TypeError(f"a cache with {layers} layers needs heads and head_size")
        windows = per_layer("window", window, layers)
        for pair, ring in zip(per_layer("formats", formats, layers), windows, strict=True):
            self.add_layer(
                heads,
                head_size,
                pair,
                value_size=value_size,
                latent=latent,
                window=ring,
                rotate=rotate,
                key_mean=key_mean,
                exact_tokens=exact_tokens,
            )

    def add_layer(
        self,
        heads: int,
        head_size: int,
        formats: str = "q8_0",
        *,
        value_size: int | None = None,
        latent: bool = False,
        window: int | None = None,
        rotate: bool = True,
        key_mean: bool = True,
        exact_tokens: int = EXACT_TOKENS,
    ) -> int:
        """Returns its number."""
        value_size = head_size if value_size is None else value_size
        ring = _limit("window", window)
        options = (ring, bool(rotate), bool(key_mean), exact_tokens, bool(latent))
        key_format, value_format = split_pair(formats)
        layer = self._native.add_layer(
            heads, head_size, value_size, key_format, value_format, *options
        )
        self._value_sizes[layer] = value_size
        return layer

    def append(
        self,
        layer: int,
        key: Array,
        value: Array | None = None,
        *,
        sequences: Indices | None = None,
        starts: Indices | None = None,
    ) -> None:
        """Adds (batch, head, token, size) to the sequences 0, 1, 2 ..., or to those named.

        With `starts`, the batch is ragged: one row holds all its tokens, and `starts` has each
        sequence's first, and then the end of the last. NaN, infinity and overflow are refused.
        A latent layer takes no `value`.
        """
        self._native.append(layer, sequences, starts, key, value)

    @overload
    def attend(
        self,
        layer: int,
        query: ArrayT,
        attn_mask: Array | None = None,
        *,
        is_causal: bool = True,
        sequences: Indices | None = None,
        starts: Indices | None = None,
        key_rows: Array | Sequence[Sequence[int]] | None = None,
        return_lse: Literal[False] = False,
        out: ArrayT | None = None,
        **options: Unpack[Options],
    ) -> ArrayT: ...
    @overload
    def attend(
        self,
        layer: int,
        query: ArrayT,
        attn_mask: Array | None = None,
        *,
        is_causal: bool = True,
        sequences: Indices | None = None,
        starts: Indices | None = None,
        key_rows: Array | Sequence[Sequence[int]] | None = None,
        return_lse: Literal[True],
        out: ArrayT | None = None,
        **options: Unpack[Options],
    ) -> tuple[ArrayT, ArrayT]: ...
    def attend(
        self,
        layer: int,
        query: Any,
        attn_mask: Any = None,
        *,
        is_causal: bool = True,
        sequences: Any = None,
        starts: Any = None,
        key_rows: Any = None,
        alignment: Alignment | None = None,
        scale: float | None = None,
        window: Window | None = None,
        softcap: float = 0.0,
        alibi_max_bias: float = 0.0,
        sinks: Any = None,
        query_positions: Any = None,
        precision: Precision = "default",
        return_lse: bool = False,
        out: Any = None,
    ) -> Any:
        """As `kvattn.attention`, but causal by default, since the queries are the latest tokens.

        `sequences` and `starts` are as in `append`. A mask has a column for each token of the
        longest sequence in the call, counting those that a ring has dropped.

        `key_rows`, of shape (batch, entries), lists the tokens that all of a sequence's queries
        see, in any order. A negative entry is padding, and a mask has a column for each entry. It
        needs `is_causal=False` and the CPU, and takes no window, ALiBi or positions.
        """
        value_size = self._value_sizes.get(layer, 1)  # the library refuses an unknown layer
        out, lse = allocate(query, value_size, out, return_lse, starts is not None)
        mask = None
        if key_rows is not None:
            _refuse_with_lists(
                is_causal=is_causal or None,
                window=window,
                alignment=alignment,
                attn_mask="a causal bias" if is_causal_bias(attn_mask) else None,
            )
            key_rows = indices("key_rows", key_rows, query)
            mask = _mask_of_lists(attn_mask, key_rows, count_sequences(query, starts))
        elif attn_mask is not None:
            lengths = self._native.lengths(layer, sequences, count_sequences(query, starts))
            if is_causal_bias(attn_mask):
                is_causal = True
                alignment = bias_alignment(
                    attn_mask,
                    count_tokens("query", query),
                    lengths,
                    alignment=alignment,
                    query_positions=query_positions,
                    starts=starts,
                )
            else:
                keys = max(lengths) if lengths else shape_of("attn_mask", attn_mask)[-1]
                mask = dense_mask(attn_mask, len(lengths), keys, "of the longest sequence")
        if alignment is not None:
            query_positions = aligned_positions(
                alignment, count_sequences(query, starts), query_positions=query_positions
            )
        logits = (mask, is_causal, scale, window, softcap, alibi_max_bias, sinks)
        fields = (query, out, lse, *logits, precision)
        self._native.attend(layer, sequences, starts, fields, query_positions, key_rows)
        return present(out, lse)

    def length(self, layer: int = 0, sequence: int = 0) -> int:
        """Counts the tokens that a ring has dropped, too."""
        return self._native.length(layer, sequence)

    def dropped(self, layer: int = 0, sequence: int = 0) -> int:
        """How many of the first tokens a ring has dropped."""
        return self._native.dropped(layer, sequence)

    def set_window(self, layer: int, window: int | None) -> None:
        """With None, the layer drops nothing more. What it has dropped stays lost."""
        self._native.set_window(layer, _limit("window", window))

    def reserve(self, length: int) -> None:
        """Allocates now what every sequence needs to reach this length."""
        self._native.reserve(length)

    def truncate(self, length: int, sequence: int | None = None) -> None:
        """Drops the tokens from `length` on, in one sequence or in all."""
        self._native.truncate(length, sequence)

    def copy_sequence(self, source: int, target: int) -> None:
        """The two share their pages until one of them changes."""
        self._native.copy(source, target)

    def reorder(self, sources: Indices) -> None:
        """Sequence i becomes what `sources[i]` was, or empty for -1. Their number may change."""
        self._native.reorder(sources)

    def seal(self, sequence: int | None = None) -> None:
        """Encodes now the pages that the next append would, in one sequence or in all."""
        self._native.seal(sequence)

    def describe_layer(self, layer: int) -> dict[str, Any]:
        """The arguments of `add_layer` that make a layer like it."""
        return self._native.describe_layer(layer)

    def read(
        self, layer: int, sequence: int = 0, start: int | None = None, stop: int | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """K and V as attention sees them, shaped (1, head, token, size). By default, all it has."""
        own = self.describe_layer(layer)
        length = self.length(layer, sequence)
        start = self.dropped(layer, sequence) if start is None else start
        stop = length if stop is None else stop
        if not 0 <= start <= stop <= length:
            raise ValueError(f"start is {start} and stop is {stop}, but there are {length} tokens")
        key, value = (
            np.empty((1, own["heads"], stop - start, own[size]), np.float32)
            for size in ("head_size", "value_size")
        )
        self._native.read(layer, sequence, start, key, value)
        return key, value

    def save(self, file: _files.File, sequence: int | None = None) -> None:
        """Writes one sequence or all. A path gets the whole file, or stays as it was."""
        with _files.writing(file) as stream:
            self._native.save(sequence, stream.write)

    @classmethod
    def load(cls, file: _files.File, *, device: object = None) -> Self:
        """From what `save` wrote, on any device. A damaged file raises `ValueError`."""
        return cls._load(file, dlpack_device(device))

    @classmethod
    def _load(cls, file: _files.File, device: tuple[int, int]) -> Self:
        cache = cls.__new__(cls)
        cache._device = device
        with _files.reading(file) as (stream, size):
            cache._native = _native.Cache(device, stream.readinto, size, True)
        cache._value_sizes = {
            layer: cache.describe_layer(layer)["value_size"] for layer in range(cache.layers)
        }
        return cache

    def restore(self, file: _files.File, sequence: int | None = None) -> None:
        """Replaces one sequence by the one in the file, or all by all. Layers must be alike."""
        with _files.reading(file) as (stream, size):
            self._native.restore(sequence, stream.readinto, size)

    def __getstate__(self) -> tuple[bytes, tuple[int, int]]:
        stream = io.BytesIO()
        self.save(stream)
        return stream.getvalue(), self._device

    def __setstate__(self, state: tuple[bytes, tuple[int, int]]) -> None:
        saved, device = state
        vars(self).update(vars(self._load(io.BytesIO(saved), device)))

    @property
    def layers(self) -> int:
        return self._native.describe()["layers"]

    @property
    def sequences(self) -> int:
        return self._native.describe()["sequences"]

    @property
    def page_tokens(self) -> int:
        return self._native.describe()["page_tokens"]

    @property
    def token_bytes(self) -> int:
        """For one sealed token of one sequence, in all layers."""
        return self._native.describe()["token_bytes"]

    @property
    def used_bytes(self) -> int:
        """In pages, exact tokens and statistics. What is shared counts once."""
        return self._native.describe()["used_bytes"]

    @property
    def allocated_bytes(self) -> int:
        """Those, spare pages, scratch and tables."""
        return self._native.describe()["allocated_bytes"]

    def __repr__(self) -> str:
        fields = " ".join(f"{name}={count}" for name, count in self._native.describe().items())
        return f"<kvattn.KVCache {fields}>"
