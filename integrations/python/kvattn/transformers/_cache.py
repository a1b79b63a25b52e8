"""kvattn's cache behind the interface that `generate` uses."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import torch
from transformers import PreTrainedConfig, cache_utils

from kvattn._cache import KVCache, per_layer
from kvattn._formats import split_pair
from kvattn.transformers import _recurrent
from kvattn.transformers._layer import Layer, refuse_batch
from kvattn.transformers._tokens import TokenRecord, embedded

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_LAYERS_WITHOUT_KEYS = ("dummy", "conv", "linear_attention")
_Method = TypeVar("_Method", bound=Callable[..., None])


def _in_turn(method: _Method) -> _Method:
    """Waits while another thread generates with the cache, or changes it."""

    @wraps(method)
    def locked(cache: "KVattnCache", /, *args: Any, **kwargs: Any) -> None:
        with cache._turn:
            method(cache, *args, **kwargs)

    return cast(_Method, locked)


class KVattnCache(cache_utils.Cache):
    """A quantized cache that is never expanded, for a model with `attn_implementation="kvattn"`.

    `generate` keeps what it holds only if that begins the new prompt. Each operation changes all
    layers or none. Cross-attention's K and V are kept as the model gives them.

    Args:
        config: The model's.
        formats: A name such as "q8_0", K's and V's as in "q8_0/q4_0", or one entry for each layer.
        rotate, key_mean: As for `kvattn.KVCache`.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        formats: str | Sequence[str] = "q8_0",
        *,
        rotate: bool = True,
        key_mean: bool = True,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config has type {type(config).__name__}; pass model.config")
        decoder = config.get_text_config(decoder=True)
        if not hasattr(decoder, "num_hidden_layers"):
            raise ValueError(f"{type(config).__name__} describes no decoder's layers to hold")
        kinds, settings = cache_utils.get_layer_types_and_kwargs(decoder)
        self._stores: dict[torch.device, KVCache] = {}
        layers: list[Any] = []
        pairs = per_layer("formats", formats, len(kinds))
        for kind, setting, pair in zip(kinds, settings, pairs, strict=True):
            split_pair(pair)  # so that a misspelt one is refused now
            if kind in _ATTENTION_LAYERS:
                options = {"formats": pair, "rotate": rotate, "key_mean": key_mean}
                layers.append(Layer(self._stores, setting.get("sliding_window"), **options))
            elif kind in _LAYERS_WITHOUT_KEYS:
                layers.append(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](**setting))
            else:
                raise ValueError(f"the model has layers of type {kind!r}, which kvattn cannot hold")
        super().__init__(layers=layers)
        self._recurrent = [layer for layer in layers if isinstance(layer, _recurrent.Layer)]
        self._cross = cache_utils.DynamicCache()
        self._tokens = TokenRecord()
        self._turn = threading.RLock()
        self._is_generating = False
        self._has_unchecked_prompt = False  # `generate` has begun on tokens from before it
        self._step_start: int | None = None  # its length when the model's current call began
        self._is_damaged = False

    @property
    def token_bytes(self) -> int:
        """For one token of one sequence. Like the other counts, it is 0 until the model has run."""
        return sum(store.token_bytes for store in self._stores.values())

    @property
    def used_bytes(self) -> int:
        return sum(store.used_bytes for store in self._stores.values())

    @property
    def allocated_bytes(self) -> int:
        """All that it holds, with recurrent states, cross-attention and the tokens' ids."""
        tensors = [self._tokens.fingerprints]
        for layer in self._recurrent:
            tensors += _recurrent.tensors(layer)
        for cross in self._cross_layers():
            tensors += [cross.keys, cross.values]
        stored = sum(store.allocated_bytes for store in self._stores.values())
        return stored + sum(tensor.nbytes for tensor in tensors)

    @property
    def _own(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _cross_layers(self) -> list[Any]:
        layers: list[Any] = self._cross.layers
        return [layer for layer in layers if layer.is_initialized]

    def _length(self) -> int:
        return max((int(one.get_seq_length()) for one in self._own or self._recurrent), default=0)

    def _rows(self) -> int:
        for store in self._stores.values():
            return store.sequences
        return next(len(one) for layer in self._recurrent for one in _recurrent.tensors(layer))

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not isinstance(layer, Layer):
            raise ValueError(
                f"the model stores K and V in layer {layer_idx}, which its config does not list "
                "as attention, so it cannot use a KVattnCache"
            )
        if self._step_start is not None and layer.get_seq_length() != self._step_start:
            raise ValueError(
                f"layer {layer_idx} holds {layer.get_seq_length()} tokens, but the call began with "
                f"{self._step_start}; a model that does not fill each layer once in each call "
                "cannot use a KVattnCache"
            )
        return layer.update(key_states, value_states)

    @_in_turn
    def activate_past_recording(self, **options: Any) -> None:
        """From now on, `crop` can go back any distance, and sliding layers keep every token."""
        super().activate_past_recording(**options)  # type: ignore[no-untyped-call]
        # `generate` asks for this to undo a rejected draft, which a ring can do as it is.
        if not self._is_generating:
            for layer in self._own:
                layer.record_past = True

    @_in_turn
    def reset(self) -> None:
        for store in self._stores.values():
            store.truncate(0)
        for layer in self._recurrent:
            _recurrent.clear(layer)
        self._cross.layers.clear()
        self._tokens.truncate(0)
        self._is_damaged = self._has_unchecked_prompt = False

    @_in_turn
    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many tokens to drop, and a positive one how many to keep."""
        held, count = self._length(), int(tokens_to_remove)
        length = min(count, held) if count > 0 else max(held + count, 0)
        if length == 0:
            self.reset()
            return
        cropped = [_recurrent.cropped(layer, held - length) for layer in self._recurrent]
        self._truncate(length)
        _recurrent.replace(self._recurrent, cropped)

    def _truncate(self, length: int) -> None:
        for layer in self._own:
            layer.prepare_to_crop(length)
        for store in self._stores.values():
            store.truncate(length)
        self._tokens.truncate(length)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    @_in_turn
    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._length():
            self.batch_select_indices(torch.arange(self._rows()).repeat_interleave(repeats))

    @_in_turn
    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self._length():
            return
        sources = torch.arange(self._rows())[torch.as_tensor(indices).cpu()]
        if sources.ndim != 1 or not len(sources):
            raise ValueError(f"indices is {indices}; it must be a list of one or more sequences")
        reordered = [_recurrent.reordered(layer, sources) for layer in self._recurrent]
        cross = [(one, one.keys[sources], one.values[sources]) for one in self._cross_layers()]
        for store in self._stores.values():
            store.reorder(sources)
        _recurrent.replace(self._recurrent, reordered)
        for layer, keys, values in cross:
            layer.keys, layer.values = keys, values
        self._tokens.reorder(sources)

    def _start_prompt(self, prompt: torch.Tensor | None) -> None:
        """Keeps its tokens only if they begin the prompt. None is a prompt of more than tokens."""
        rows, length = self._rows(), self._length()
        # `generate` asks only the first layer, which some models never fill.
        is_usable = not self._is_damaged and self.get_seq_length() == length
        if prompt is None or not is_usable or not self._tokens.begins(prompt, rows, length):
            self.reset()
        elif len(prompt) > rows:
            self.batch_repeat_interleave(len(prompt) // rows)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        with self._turn:
            if self._is_generating:
                yield
                return
            self._is_generating, self._has_unchecked_prompt = True, self._length() > 0
            try:
                yield
            finally:
                self._is_generating = self._has_unchecked_prompt = False

    @contextmanager
    def _step(self, tokens: torch.Tensor | None) -> Iterator[None]:
        """Around a model's call. If that fails, the layers that it has reached are put back."""
        with self._turn:
            if self._step_start is not None:  # one model within another
                yield
                return
            if self._is_damaged:
                raise ValueError(
                    "an earlier call failed after changing this cache's recurrent states, which "
                    "cannot be undone; call its reset"
                )
            if self._has_unchecked_prompt:
                raise ValueError(
                    "this model's generate does not show kvattn its prompt, so it cannot use a "
                    "cache that holds an earlier one; call the cache's reset first"
                )
            start = self._length()
            # Ahead of the recurrent layers, which would change before they failed.
            if start and self._recurrent and tokens is not None and len(tokens) != self._rows():
                refuse_batch(len(tokens), self._rows())
            self._step_start = start
            histories = [_recurrent.history_lengths(layer) for layer in self._recurrent]
            try:
                yield
                added = self._length() - start
                if tokens is not None and tokens.shape[1] == added:
                    self._tokens.extend(start, tokens)
                elif added and self._is_generating:
                    self._tokens.extend(start, embedded(self._rows(), added))
                for layer, before in zip(self._recurrent, histories, strict=True):
                    _recurrent.trim_history(layer, before, added)
            except BaseException:
                self._undo_step(start)
                raise
            finally:
                self._step_start = None

    def _undo_step(self, start: int) -> None:
        if start == 0:
            self.reset()
            return
        self._truncate(start)
        self._is_damaged = any(int(layer.get_seq_length()) != start for layer in self._recurrent)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a KVattnCache cannot be copied or pickled; to use a prompt again, crop it back to that"
        )


class WithCrossAttention(cache_utils.EncoderDecoderCache):
    """A `KVattnCache` in the form that a decoder with cross-attention looks for."""

    def __init__(self, cache: KVattnCache) -> None:
        super().__init__(cache, cache._cross)

    def reset(self) -> None:
        self.self_attention_cache.reset()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.self_attention_cache.batch_select_indices(indices)
