"""Wrappers around methods of transformers, for what its interfaces never tell kvattn.

They change nothing for a model that uses neither kvattn's attention nor its cache.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from transformers import Cache, EncoderDecoderCache, GenerationMixin, PreTrainedModel

from kvattn.transformers import _latent, _sparse
from kvattn.transformers._attention import IMPLEMENTATIONS
from kvattn.transformers._cache import KVattnCache
from kvattn.transformers._enabling import settings_of
from kvattn.transformers._encoder_decoder import WithCrossAttention
from kvattn.transformers._support import choose_attention, transformers_classes
from kvattn.transformers._tokens import fingerprints, has_data

_CACHE_NAMES = ("cache", "past_key_values")
_wrapped: WeakSet[type] = WeakSet([GenerationMixin])
# In the call's config, its own `cache_implementation` looks the same as the checkpoint's.
_names_a_cache = ContextVar("names_a_cache", default=False)


def _find_cache(arguments: dict[str, Any]) -> tuple[str, KVattnCache] | None:
    for name in _CACHE_NAMES:
        cache = arguments.get(name)
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if isinstance(cache, KVattnCache):
            return name, cache
    return None


def _call(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (found := _find_cache(kwargs)) is None:
        return original(model, *args, **kwargs)
    name, cache = found
    is_crossed = model.config.is_encoder_decoder or kwargs.get("encoder_hidden_states") is not None
    ids = args[0] if args else kwargs.get("input_ids")
    names = list(inspect.signature(model.forward).parameters) if len(args) > 1 else []
    arguments = dict(zip(names, args, strict=False)) | kwargs
    with cache._step(None if is_crossed else fingerprints(ids, arguments)):
        if is_crossed:
            kwargs[name] = WithCrossAttention(cache)
        return original(model, *args, **kwargs)


def _in_form_for(model: Any, cache: KVattnCache) -> Cache:
    return WithCrossAttention(cache) if model.config.is_encoder_decoder else cache


def _prepare_cache(
    original: Callable[..., Any],
    model: Any,
    /,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """After `enable`, a call gets a fresh cache of ours, unless it passes or names another."""
    settings = settings_of(model)
    if (
        settings is None
        or _names_a_cache.get()
        or model_kwargs.get("cache") is not None
        or generation_config.use_cache is False
        or generation_config.cache_implementation
        not in (None, model.generation_config.cache_implementation)
    ):
        return original(model, generation_config, model_kwargs, *args, **kwargs)
    cache = settings.new_cache(model)
    model_kwargs["cache"] = _in_form_for(model, cache)
    if generation_config.is_assistant:
        cache.activate_past_recording(
            recurrent_states_to_keep=generation_config.num_assistant_tokens
        )
    return None


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (found := _find_cache(kwargs)) is None:
        output = original(model, *args, **kwargs)
    else:
        name, cache = found
        kwargs[name] = _in_form_for(model, cache)
        with cache._generating():
            if kwargs.get("custom_generate") is not None:  # it need not show us its prompt
                cache.reset()
            output = original(model, *args, **kwargs)
    # Whisper goes on to copy the K and V that it finds in the output, and ours cannot be read.
    is_whisper = model.config.model_type == "whisper" and model.config.is_encoder_decoder
    if is_whisper and isinstance(output, dict) and _find_cache(output):
        output = type(output)(**{**output, "cache": None})
    return output


def _generate_usual_way(
    original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    token = _names_a_cache.set(kwargs.get("cache_implementation") is not None)
    try:
        return _generate(original, model, *args, **kwargs)
    finally:
        _names_a_cache.reset(token)


def _sample(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Some models' own `generate` prepares no cache, and comes straight here."""
    settings = settings_of(model)
    if settings is not None and kwargs.get("use_cache") and kwargs.get("cache") is None:
        kwargs["cache"] = settings.new_cache(model)
    return _generate(original, model, *args, **kwargs)


def _generate_own_way(
    original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    found, attention = _find_cache(kwargs), model.config._attn_implementation
    try:
        with nullcontext() if found is None else found[1]._generating():
            return original(model, *args, **kwargs)
    finally:
        # Whisper switches to eager attention for its token timestamps, and never switches back.
        if attention in IMPLEMENTATIONS and model.config._attn_implementation != attention:
            model.config._attn_implementation = attention


def _decode_assisted(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It feeds the model the whole prompt, whatever is cached."""
    if (found := _find_cache(kwargs)) is None:
        return original(model, *args, **kwargs)
    with found[1]._generating():
        found[1].reset()
        return original(model, *args, **kwargs)


def _prefill(
    original: Callable[..., Any],
    model: Any,
    /,
    input_ids: torch.Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """It takes the cached tokens for the prompt's first ones, without looking."""
    if (found := _find_cache(model_kwargs)) is None:
        return original(model, input_ids, generation_config, model_kwargs, *args, **kwargs)
    _, cache = found
    with cache._generating():
        _keep_only_if_continued(cache, model.config, generation_config, input_ids, model_kwargs)
        cache._has_unchecked_prompt = False
        return original(model, input_ids, generation_config, model_kwargs, *args, **kwargs)


def _keep_only_if_continued(
    cache: KVattnCache, config: Any, settings: Any, ids: torch.Tensor, arguments: dict[str, Any]
) -> None:
    if not (held := cache._length()):
        return
    mask = arguments.get(("decoder_" if config.is_encoder_decoder else "") + "attention_mask")
    embeddings = arguments.get("inputs_embeds")
    given = (ids if embeddings is None else embeddings).shape[1]
    # `generate` leaves only the length of a mask that hides nothing.
    covered = getattr(settings, "_mask_length", given) if mask is None else mask.shape[-1]
    # A mask that also covers the cached tokens is transformers' way to pass only new ones.
    if covered > given:
        if embeddings is not None or covered != held + given:
            raise ValueError(
                f"the attention mask covers {covered} tokens, but the cache holds {held} "
                f"and the prompt has {given}; pass the whole prompt, or the ids of only the new "
                "tokens with a mask for all"
            )
        return
    cache._start_prompt(None if has_data(arguments) else fingerprints(ids, arguments))


def _set_up_model(original: Callable[..., str], model: Any, /, *args: Any, **kwargs: Any) -> str:
    """A model's own classes may be defined at any time, so they are wrapped here."""
    name = choose_attention(original, model, *args, **kwargs)
    if name in IMPLEMENTATIONS:
        known = transformers_classes(type(model))
        hooks: list[tuple[type, str, Callable[..., Any]]] = [
            *((owner, "generate", _generate_own_way) for owner in type(model).__mro__),
            *((owner, "expand_kv", _latent.expand) for owner in known),
            *(
                (owner, "forward", _sparse.choose_tokens)
                for owner in known
                if owner.__name__ == "MiniMaxM3VLIndexer"
            ),
        ]
        for owner, method, hook in hooks:
            if method in vars(owner) and owner not in _wrapped:
                _wrapped.add(owner)
                _wrap(owner, method, hook)
    return name


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook(original, self, *args, **kwargs)

    setattr(owner, name, method)


def install() -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _set_up_model)
    _wrap(PreTrainedModel, "__call__", _call)
    _wrap(GenerationMixin, "generate", _generate_usual_way)
    _wrap(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)
    _wrap(GenerationMixin, "_sample", _sample)
    _wrap(GenerationMixin, "_assisted_decoding", _decode_assisted)
    _wrap(GenerationMixin, "_prefill", _prefill)
