"""kvattn's cache behind the interface that `generate` uses."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from transformers import PreTrainedConfig, cache_utils

from kvattn._cache import KVCache, per_layer
from kvattn._formats import split_pair

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_LAYERS_WITHOUT_KEYS = ("dummy", "conv", "linear_attention")


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class CachedStates(torch.Tensor):
    """What a layer gets back in place of its K or V. It has their shape, but no values."""

    cache: KVCache
    layer: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, length: int) -> Self:
        shape = (*like.shape[:2], length, like.shape[3])
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            f"the model applies {function} to K or V from a KVattnCache, which only kvattn can "
            'read. Load it with attn_implementation="kvattn"; if you have, this model cannot use '
            "the cache."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CachedStates(layer={self.layer}, shape={tuple(self.shape)})"


class _Layer(cache_utils.CacheLayerMixin):
    """One layer of a `KVCache`, which is added once its shape and its device are known."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, stores: dict[torch.device, KVCache], **options: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding = options["window"] is not None
        self._stores = stores
        self._options = options

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batches, heads, _, size = key_states.shape
        device = key_states.device
        if device not in self._stores:
            self._stores[device] = KVCache(sequences=batches, device=device)
        self._store = self._stores[device]
        value_size = value_states.shape[-1]
        self._number = self._store.add_layer(heads, size, value_size=value_size, **self._options)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        store = self._store
        if (batches := key_states.shape[0]) != store.sequences:
            if store.used_bytes:
                raise ValueError(
                    f"the batch has {batches} sequences, but the cache holds {store.sequences}; "
                    "call its reset or batch_repeat_interleave first"
                )
            store.reorder([-1] * batches)
        store.append(self._number, packed(key_states), packed(value_states))
        length = store.length(self._number)
        keys, values = CachedStates(key_states, length), CachedStates(value_states, length)
        keys.cache = values.cache = store
        keys.layer = values.layer = self._number
        return keys, values

    def get_seq_length(self) -> int:
        return self._store.length(self._number) if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Even a ring counts a mask's columns from the first token."""
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1


class KVattnCache(cache_utils.Cache):
    """A quantized cache that is never expanded, for a model with `attn_implementation="kvattn"`.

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
        kinds, settings = cache_utils.get_layer_types_and_kwargs(
            config.get_text_config(decoder=True)
        )
        self._stores: dict[torch.device, KVCache] = {}
        layers: list[Any] = []
        pairs = per_layer("formats", formats, len(kinds))
        for kind, setting, pair in zip(kinds, settings, pairs, strict=True):
            split_pair(pair)  # so that a misspelt one is refused now
            if kind in _ATTENTION_LAYERS:
                window = setting.get("sliding_window")
                options = {"formats": pair, "window": window, "rotate": rotate}
                layers.append(_Layer(self._stores, key_mean=key_mean, **options))
            elif kind in _LAYERS_WITHOUT_KEYS:
                layers.append(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](**setting))
            else:
                raise ValueError(f"the model has layers of type {kind!r}, which kvattn cannot hold")
        super().__init__(layers=layers)
        # transformers changes layers one by one, but a KVCache changes all of its own at once.
        self._others = cache_utils.Cache([one for one in layers if not isinstance(one, _Layer)])

    @property
    def token_bytes(self) -> int:
        """For one token of one sequence. Like the other counts, it is 0 until the model has run."""
        return sum(store.token_bytes for store in self._stores.values())

    @property
    def used_bytes(self) -> int:
        return sum(store.used_bytes for store in self._stores.values())

    @property
    def allocated_bytes(self) -> int:
        return sum(store.allocated_bytes for store in self._stores.values())

    def reset(self) -> None:
        for store in self._stores.values():
            store.truncate(0)
        self._others.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many tokens to drop, and a positive one how many to keep."""
        for store in self._stores.values():
            end = store.length() if tokens_to_remove <= 0 else 0
            store.truncate(max(end + int(tokens_to_remove), 0))
        self._others.crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        for store in self._stores.values():
            store.reorder(beam_idx)
        self._others.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        for store in self._stores.values():
            store.reorder(torch.arange(store.sequences).repeat_interleave(repeats))
        self._others.batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        for store in self._stores.values():
            store.reorder(torch.arange(store.sequences)[torch.as_tensor(indices).cpu()])
        self._others.batch_select_indices(indices)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a KVattnCache cannot be copied or pickled; to use a prompt again, crop it back to that"
        )
