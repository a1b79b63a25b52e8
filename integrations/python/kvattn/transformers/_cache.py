"""kvattn's cache behind the interface that `generate` uses."""

import copy
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Self, TypeVar, cast

import torch
from transformers import PreTrainedConfig, cache_utils

from kvattn._cache import EXACT_TOKENS, per_layer
from kvattn._files import File
from kvattn._formats import split_pair
from kvattn.transformers import _recurrent, _saving
from kvattn.transformers._layer import Layer, Stores, refuse_batch
from kvattn.transformers._saving import Contents
from kvattn.transformers._shape import shape_of
from kvattn.transformers._tokens import TokenRecord, embedded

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
    layers or none. Cross-attention's K and V are kept as the model gives them. It can be saved,
    copied and pickled.

    Args:
        config: The model's.
        formats: A name such as "q8_0", K's and V's as in "q8_0/q4_0", or one entry for each layer.
        rotate, key_mean, exact_tokens: As for `kvattn.KVCache`.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        formats: str | Sequence[str] = "q8_0",
        *,
        rotate: bool = True,
        key_mean: bool = True,
        exact_tokens: int = EXACT_TOKENS,
    ) -> None:
        shape = shape_of(config)
        stores: Stores = {}
        layers: list[Any] = []
        pairs = per_layer("formats", formats, len(shape["layers"]))
        for own, pair in zip(shape["layers"], pairs, strict=True):
            split_pair(pair)  # so that a misspelt one is refused, even where it is not used
            if own["kind"] == "attention":
                layers.append(Layer(stores, own["window"], pair, rotate, key_mean, exact_tokens))
            elif own["kind"] == "recurrent":
                layers.append(_recurrent.Layer(own["states"]))
            else:
                layers.append(cache_utils.DummyLayer())
        self._hold(Contents(shape, layers, stores, cache_utils.DynamicCache(), TokenRecord()))

    def _hold(self, contents: Contents) -> None:
        super().__init__(layers=contents.layers)
        self._shape, self._stores = contents.shape, contents.stores
        self._cross, self._tokens = contents.cross, contents.tokens
        self._recurrent = [one for one in self.layers if isinstance(one, _recurrent.Layer)]
        self._turn = threading.RLock()
        self._is_generating = False
        self._has_unchecked_prompt = False  # `generate` has begun on tokens from before it
        self._step_start: int | None = None  # its length when the model's current call began
        self._is_damaged = False

    @property
    def token_bytes(self) -> int:
        """For one sealed token of one sequence. Like the other counts, 0 until the model runs."""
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
            self._require_undamaged()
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

    def _require_undamaged(self) -> None:
        if self._is_damaged:
            raise ValueError(
                "an earlier call failed after changing this cache's recurrent states, which "
                "cannot be undone; call its reset"
            )

    def _undo_step(self, start: int) -> None:
        if start == 0:
            self.reset()
            return
        self._truncate(start)
        self._is_damaged = any(int(layer.get_seq_length()) != start for layer in self._recurrent)

    def read(
        self, layer: int, start: int | None = None, stop: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V as attention sees them: (batch, head, token, size), in f32 on the CPU.

        By default, all tokens that the layer still has.
        """
        with self._turn:
            if not 0 <= layer < len(self.layers):
                raise ValueError(f"layer is {layer}, but there are {len(self.layers)} layers")
            own = self.layers[layer]
            if not isinstance(own, Layer) or not own.is_initialized:
                raise ValueError(f"the model has stored no K and V in layer {layer}")
            return own.read(start, stop)

    @contextmanager
    def _at_rest(self) -> Iterator[Contents]:
        with self._turn:
            if self._step_start is not None:
                raise ValueError("a KVattnCache cannot be saved or copied during the model's call")
            self._require_undamaged()
            yield Contents(self._shape, self.layers, self._stores, self._cross, self._tokens)

    def save(self, file: File) -> None:
        """To a binary file, or to a path, which gets the whole file or stays as it was."""
        with self._at_rest() as contents:
            _saving.save(contents, file)

    @classmethod
    def load(
        cls, file: File, config: PreTrainedConfig, *, device: torch.device | str | int | None = None
    ) -> Self:
        """From what `save` wrote, with its formats and options.

        A file that is damaged, or is from a model of another shape, raises `ValueError`. Other
        weights go unnoticed.

        Args:
            config: The model's.
            device: Where all of it goes. By default, each layer goes where it was.
        """
        cache = cls.__new__(cls)
        cache._hold(_saving.load(file, shape_of(config), device))
        return cache

    def _attributes_of_others(self, contents: Contents) -> dict[str, Any]:
        """Those that a subclass or a caller has set."""
        plain = KVattnCache.__new__(KVattnCache)
        plain._hold(contents)
        return {name: value for name, value in vars(self).items() if name not in vars(plain)}

    def __copy__(self) -> Self:
        """Even a shallow copy has tokens of its own."""
        other = type(self).__new__(type(self))
        with self._at_rest() as contents:
            other._hold(_saving.duplicate(contents))
            vars(other).update(self._attributes_of_others(contents))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with self._at_rest() as contents:
            memo[id(self)] = other = copy.copy(self)
            vars(other).update(copy.deepcopy(self._attributes_of_others(contents), memo))
        return other

    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        stream = io.BytesIO()
        with self._at_rest() as contents:
            _saving.save(contents, stream)
            return stream.getvalue(), self._attributes_of_others(contents)

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        saved, attributes = state
        self._hold(_saving.load(io.BytesIO(saved), None, None))
        vars(self).update(attributes)


class WithCrossAttention(cache_utils.EncoderDecoderCache):
    """A `KVattnCache` in the form that a decoder with cross-attention looks for."""

    def __init__(self, cache: KVattnCache) -> None:
        super().__init__(cache, cache._cross)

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
