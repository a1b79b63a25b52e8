"""Wrappers around three methods of transformers, for what its interfaces never tell kvattn.

They change nothing for a model that uses neither kvattn's attention nor its cache.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import EncoderDecoderCache, GenerationMixin, PreTrainedModel

from kvattn.transformers._cache import KVattnCache, WithCrossAttention
from kvattn.transformers._support import choose_attention
from kvattn.transformers._tokens import marked

_CACHE_NAMES = ("cache", "past_key_values")
# Tensors that describe a prompt's tokens, and bring nothing of their own.
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _find_cache(arguments: dict[str, Any]) -> tuple[str, KVattnCache] | None:
    for name in _CACHE_NAMES:
        cache = arguments.get(name)
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if isinstance(cache, KVattnCache):
            return name, cache
    return None


def _token_ids(first: Any, arguments: dict[str, Any]) -> torch.Tensor | None:
    ids = arguments.get("input_ids") if first is None else first
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        return None
    return marked(ids, arguments.get("attention_mask"))


def _call(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (found := _find_cache(kwargs)) is None:
        return original(model, *args, **kwargs)
    name, cache = found
    is_crossed = model.config.is_encoder_decoder or kwargs.get("encoder_hidden_states") is not None
    with cache._step(None if is_crossed else _token_ids(args[0] if args else None, kwargs)):
        if is_crossed:
            kwargs[name] = WithCrossAttention(cache)
        return original(model, *args, **kwargs)


def _generate(
    original: Callable[..., Any], model: Any, /, inputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (found := _find_cache(kwargs)) is None:
        return original(model, inputs, *args, **kwargs)
    name, cache = found
    if model.config.is_encoder_decoder:
        kwargs[name] = WithCrossAttention(cache)
        prompt = None
        fed, mask = kwargs.get("decoder_input_ids"), kwargs.get("decoder_attention_mask")
    else:
        prompt, mask = _token_ids(inputs, kwargs), kwargs.get("attention_mask")
        fed = prompt
        if any(_is_data(one) for key, one in kwargs.items() if key not in _TOKEN_INPUTS):
            prompt = None
    # A mask that also covers the cached tokens is transformers' way to pass only new ones.
    is_continued = fed is not None and mask is not None and mask.shape[-1] > fed.shape[1]
    with cache._generating(prompt, is_continued):
        output = original(model, inputs, *args, **kwargs)
    # Whisper goes on to copy the K and V that it finds in the output, and ours cannot be read.
    if model.config.model_type == "whisper" and isinstance(output, dict):
        output = type(output)(**{**output, "cache": None})
    return output


def _is_data(argument: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(argument))


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook(original, self, *args, **kwargs)

    setattr(owner, name, method)


def install() -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", choose_attention)
    _wrap(PreTrainedModel, "__call__", _call)
    _wrap(GenerationMixin, "generate", _generate)
