"""kvattn's cache behind the interface that `generate` uses."""

import copy
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, Self, TypeVar, cast

import torch
from transformers import PreTrainedConfig, cache_utils

from kvattn._cache import EXACT_TOKENS, KVCache, per_layer
from kvattn._files import File
from kvattn.transformers import _saving
from kvattn.transformers._cross import CrossCache, CrossLayer
from kvattn.transformers._indexer import IndexerLayer
from kvattn.transformers._layer import Layer, Stores, refuse_batch
from kvattn.transformers._recurrent import RecurrentLayer
from kvattn.transformers._saving import Contents
from kvattn.transformers._shape import LATENT_SIZES, shape_of
from kvattn.transformers._states import CachedStates
from kvattn.transformers._tokens import TokenRecord, embedded

_Method = TypeVar("_Method", bound=Callable[..., None])


def _in_turn(method: _Method) -> _Method:
    """Waits while another thread generates with the cache, or changes it."""

    @wraps(method)
    def locked(cache: "KVattnCache", /, *args: Any, **kwargs: Any) -> None:
        with cache._turn:
            method(cache, *args, **kwargs)

    return cast(_Method, locked)


def _on_states(method: Callable[..., Any]) -> Any:
    """transformers' method, on layers in which a companion stands in for its attention layer."""

    @wraps(method)
    def routed(cache: "KVattnCache", /, *args: Any, **kwargs: Any) -> Any:
        return method(cache._state_view(), *args, **kwargs)

    return routed


def _new_layer(shape: dict[str, Any], stores: Stores, formats: str, options: dict[str, Any]) -> Any:
    if shape["kind"] == "none":
        return cache_utils.DummyLayer()
    if shape["kind"] == "recurrent":
        return RecurrentLayer(shape["states"])
    latent_sizes = [shape[name] for name in LATENT_SIZES if name in shape]
    layer = Layer(stores, shape["window"], formats, latent_sizes=latent_sizes, **options)
    if shape["kind"] == "hybrid":
        layer.companion = RecurrentLayer(shape["states"])
    elif shape["kind"] == "indexed":
        layer.companion = IndexerLayer()  # type: ignore[no-untyped-call]
    return layer


class KVattnCache(cache_utils.Cache):
    """A quantized cache that is never expanded, for a model with `attn_implementation="kvattn"`.

    `generate` keeps what it holds only if that begins the new prompt. Each operation changes all
    layers or none. It can be saved, copied and pickled.

    Args:
        config: The model's.
        formats: A name such as "q8_0", K's and V's as in "q8_0/q4_0", or one entry for each layer.
            Cross-attention takes its layer's, and a latent takes K's.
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
        pairs = per_layer("formats", formats, len(shape["layers"]))
        options: dict[str, Any] = {
            "rotate": rotate,
            "key_mean": key_mean,
            "exact_tokens": exact_tokens,
        }
        stores: Stores = {}
        cross = CrossCache([], {})
        cross.layers += [CrossLayer.create(cross.stores, pair, **options) for pair in pairs]
        # Mllama keeps its cross-attention among the other layers.
        layers = [
            crossed if own["kind"] == "cross" else _new_layer(own, stores, pair, options)
            for own, pair, crossed in zip(shape["layers"], pairs, cross.layers, strict=True)
        ]
        self._hold(Contents(shape, layers, stores, cross, TokenRecord()))

    def _hold(self, contents: Contents) -> None:
        super().__init__(layers=contents.layers)
        self._shape, self._stores = contents.shape, contents.stores
        self._cross, self._tokens = contents.cross, contents.tokens
        self._view = cache_utils.Cache(layers=[])
        self._state_view()
        self._turn = threading.RLock()
        self._is_generating = False
        self._has_unchecked_prompt = False  # `generate` has begun on tokens from before it
        self._is_in_step = False  # the model is being called
        self._step_start = 0  # its length when that call began
        self._is_damaged = False

    def _state_view(self) -> cache_utils.Cache:
        # A model that loops over its layers adds some.
        for layer in self.layers[len(self._view.layers) :]:
            companion = getattr(layer, "companion", None)
            self._view.layers.append(layer if companion is None else companion)
        return self._view

    get_conv_state = _on_states(cache_utils.Cache.get_conv_state)
    update_conv_state = _on_states(cache_utils.Cache.update_conv_state)
    get_recurrent_state = _on_states(cache_utils.Cache.get_recurrent_state)
    update_recurrent_state = _on_states(cache_utils.Cache.update_recurrent_state)
    has_previous_state = _on_states(cache_utils.Cache.has_previous_state)
    increase_count = _on_states(cache_utils.Cache.increase_count)
    is_recording_past = _on_states(cache_utils.Cache.is_recording_past)
    get_recurrent_states_to_keep = _on_states(cache_utils.Cache.get_recurrent_states_to_keep)
    get_compression_tail = _on_states(cache_utils.Cache.get_compression_tail)
    update_compressed_states = _on_states(cache_utils.Cache.update_compressed_states)

    @property
    def token_bytes(self) -> int:
        """For one sealed token of one sequence. Like the other counts, 0 until the model runs."""
        return sum(store.token_bytes for store in self._stores.values())

    @property
    def used_bytes(self) -> int:
        """With cross-attention."""
        return sum(store.used_bytes for store in self._contents().all_stores)

    @property
    def allocated_bytes(self) -> int:
        """All that it holds, with recurrent states, an indexer's keys and the tokens' ids."""
        tensors = [one for layer in self._state_layers for one in layer.tensors()]
        stored = sum(store.allocated_bytes for store in self._contents().all_stores)
        return stored + sum(tensor.nbytes for tensor in [self._tokens.fingerprints, *tensors])

    def _contents(self) -> Contents:
        return Contents(self._shape, self.layers, self._stores, self._cross, self._tokens)

    @property
    def _own(self) -> list[Layer]:
        """Those of self-attention."""
        return [one for one in self.layers if isinstance(one, Layer) and not one.is_cross]

    @property
    def _state_layers(self) -> list[RecurrentLayer | IndexerLayer]:
        """Those that hold tensors of the model's."""
        layers = self._state_view().layers
        return [layer for layer in layers if isinstance(layer, (RecurrentLayer, IndexerLayer))]

    def _replace_states(self, others: Sequence[RecurrentLayer | IndexerLayer]) -> None:
        for layer, other in zip(self._state_layers, others, strict=True):
            layer.__dict__ = other.__dict__

    def _length(self) -> int:
        lengths = [layer.get_seq_length() for layer in self._own]
        return max(lengths or [int(layer.get_seq_length()) for layer in self._state_layers] or [0])

    def _rows(self) -> int:
        """Of a cache that holds tokens."""
        rows = [layer.batches for layer in self._own if layer.length]
        return (rows or [len(one) for layer in self._state_layers for one in layer.tensors()])[0]

    def _change_stores(self, change: Callable[[KVCache], None]) -> None:
        for store in self._stores.values():
            change(store)
        for layer in self._own:
            layer.follow_store()

    def update(  # type: ignore[override]
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[CachedStates, CachedStates]:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not isinstance(layer, Layer):
            raise ValueError(
                f"the model stores K and V in layer {layer_idx}, which its config does not list "
                "as attention, so it cannot use a KVattnCache"
            )
        if self._is_in_step and not layer.is_cross and layer.get_seq_length() != self._step_start:
            raise ValueError(
                f"layer {layer_idx} holds {layer.get_seq_length()} tokens, but the call began with "
                f"{self._step_start}; a model that does not fill each layer once in each call "
                "cannot use a KVattnCache"
            )
        return layer.update(key_states, value_states)

    @_in_turn
    def activate_past_recording(self, **options: Any) -> None:
        """From now on, `crop` can go back any distance, and sliding layers keep every token."""
        self._state_view().activate_past_recording(**options)
        # `generate` asks for this to undo a rejected draft, which a ring can do as it is.
        if not self._is_generating:
            for layer in self._own:
                layer.record_past = True

    @_in_turn
    def reset(self) -> None:
        self._truncate_stores(0)
        self._replace_states([layer.cleared() for layer in self._state_layers])
        self._cross.reset()
        self._is_damaged = self._has_unchecked_prompt = False

    @_in_turn
    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many tokens to drop, and a positive one how many to keep."""
        held, count = self._length(), int(tokens_to_remove)
        length = min(count, held) if count > 0 else max(held + count, 0)
        if length == 0:
            self.reset()
            return
        cropped = [layer.cropped(held - length) for layer in self._state_layers]
        self._truncate(length)
        self._replace_states(cropped)

    def _truncate(self, length: int) -> None:
        for layer in self._own:
            layer.prepare_to_crop(length)
        self._truncate_stores(length)

    def _truncate_stores(self, length: int) -> None:
        self._change_stores(lambda store: store.truncate(length))
        self._tokens.truncate(length)
        for layer in self._own:
            layer.is_in_graph = False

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
        reordered = [layer.reordered(sources) for layer in self._state_layers]
        self._change_stores(lambda store: store.reorder(sources))
        self._replace_states(reordered)
        self._cross.select(sources.tolist())
        self._tokens.reorder(sources)

    def _start_prompt(self, prompt: torch.Tensor | None) -> None:
        """Keeps its tokens only if they begin the prompt. None is a prompt of more than tokens."""
        rows, length = self._rows(), self._length()
        # `generate` asks only the first layer, which some models never fill.
        is_sound = not self._is_damaged and not any(layer.is_in_graph for layer in self._own)
        is_usable = is_sound and self.get_seq_length() == length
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
        is_traced = torch.compiler.is_dynamo_compiling()  # a graph can neither lock nor undo
        with nullcontext() if is_traced else self._turn:
            if self._is_in_step:  # one model within another
                yield
                return
            self._require_undamaged()
            if self._has_unchecked_prompt:
                raise ValueError(
                    "this model's generate does not show kvattn its prompt, so it cannot use a "
                    "cache that holds an earlier one; call the cache's reset first"
                )
            start = self._length()
            recurrent = [one for one in self._state_layers if isinstance(one, RecurrentLayer)]
            # Ahead of the recurrent layers, which would change before they failed.
            if recurrent and start and tokens is not None and len(tokens) != self._rows():
                refuse_batch(len(tokens), self._rows())
            histories = [layer.history_lengths() for layer in recurrent]
            self._is_in_step, self._step_start = True, start
            try:
                yield
                added = self._length() - start
                if tokens is not None and tokens.shape[1] == added:
                    self._tokens.extend(start, tokens)
                elif added and self._is_generating:
                    self._tokens.extend(start, embedded(self._rows(), added))
                for layer, before in zip(recurrent, histories, strict=True):
                    layer.trim_history(before, added)
            except BaseException:
                if not is_traced:
                    self._undo_step(start)
                raise
            finally:
                self._is_in_step = False

    def _require_undamaged(self) -> None:
        if any(layer.is_in_graph for layer in self._own):
            raise ValueError(
                "a compiled call failed after adding to this cache; crop it to its length before "
                "that call, or call its reset"
            )
        if self._is_damaged:
            raise ValueError(
                "an earlier call failed after changing this cache's recurrent states or its "
                "indexer, which cannot be undone; call its reset"
            )

    def _undo_step(self, start: int) -> None:
        if start == 0:
            self.reset()
            return
        self._truncate(start)
        self._is_damaged = any(int(layer.get_seq_length()) != start for layer in self._state_layers)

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
            if self._is_in_step:
                raise ValueError("a KVattnCache cannot be saved or copied during the model's call")
            self._require_undamaged()
            yield self._contents()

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
