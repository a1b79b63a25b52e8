"""Turning kvattn on and off in a model that is already loaded."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from kvattn._attention import Precision
from kvattn._cache import EXACT_TOKENS
from kvattn._formats import split_pair
from kvattn.transformers._attention import IMPLEMENTATIONS
from kvattn.transformers._cache import KVattnCache

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Implementations = list[tuple[PreTrainedConfig, str | None]]

_SETTINGS = "_kvattn_settings"
_MOST_ADVICE_BYTES = 1 << 26
# They compute with cached K or V, which the cache could refuse only once they run.
_READ_THEIR_CACHE = ("diffllama", "doge", "t5gemma2")


@dataclass(frozen=True)
class Settings:
    """A model holds them, so that its copies have them too."""

    formats: str | Sequence[str]
    options: dict[str, Any]
    earlier: _Implementations

    def new_cache(self, model: Any) -> KVattnCache:
        return KVattnCache(model.config, self.formats, **self.options)


def settings_of(model: Any) -> Settings | None:
    """None also once the model has been given another attention."""
    settings: Settings | None = vars(model).get(_SETTINGS)
    return settings if settings is not None and _decoder_uses_kvattn(model) else None


def _decoder_uses_kvattn(model: Any) -> bool:
    """A config with both an encoder and a decoder gives a copy, with the same attention."""
    return model.config.get_text_config(decoder=True)._attn_implementation in IMPLEMENTATIONS


def _advised_formats(path: Path) -> Any:
    with path.open("rb") as stream:
        text = stream.read(_MOST_ADVICE_BYTES)
    try:
        return json.loads(text)["recommended"]["formats"]
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not the JSON that kvattn advise writes: {error!r}") from None


def _unwrapped(model: Any) -> Any:
    """Out of a wrapper such as `torch.compile`'s or PEFT's."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    for part in parts:
        if isinstance(part, PreTrainedModel):
            return part
    raise TypeError(
        f"model has type {type(model).__name__}; it must be a model of transformers, such as a "
        "pipeline's .model"
    )


def _with_sub_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for name in config.sub_configs:
        if (own := getattr(config, name, None)) is not None:
            yield from _with_sub_configs(own)


def _implementations(model: Any) -> _Implementations:
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    configs = [config for part in parts for config in _with_sub_configs(part.config)]
    return [(config, config._attn_implementation) for config in configs]


def _restore(implementations: _Implementations) -> None:
    for config, name in implementations:
        config._attn_implementation_internal = name


def _generators(model: Any) -> list[Any]:
    """The model, and any part to which its `generate` may hand the text."""
    text = model.config.get_text_config(decoder=True)
    parts: list[Any] = [part for part in model.modules() if isinstance(part, GenerationMixin)]
    return [model, *(part for part in parts if part is not model and part.config is text)]


def enable(
    model: _Model,
    formats: str | Sequence[str] | os.PathLike[str] = "q8_0",
    *,
    precision: Precision = "default",
    rotate: bool = True,
    key_mean: bool = True,
    exact_tokens: int = EXACT_TOKENS,
) -> _Model:
    """Gives the model kvattn's attention, and each call of `generate` a fresh `KVattnCache`.

    A call that passes a cache, or names one in `cache_implementation`, gets that instead. The model
    is changed in place and returned; after an error, it is as it was.

    Args:
        formats: As for `KVattnCache`, or the path of the JSON file that `kvattn advise` wrote.
        precision: "exact" computes in float32 throughout.
        rotate, key_mean, exact_tokens: As for `kvattn.KVCache`.
    """
    own = _unwrapped(model)
    names = {known: name for name, known in IMPLEMENTATIONS.items()}
    if precision not in names:
        raise ValueError(f"precision is {precision!r}; it must be 'default' or 'exact'")
    if isinstance(formats, os.PathLike) or (
        isinstance(formats, str) and formats.lower().endswith(".json")
    ):
        formats = _advised_formats(Path(formats))
    if isinstance(formats, Sequence) and not isinstance(formats, str):
        formats = list(formats)
    before = _implementations(own)
    former = settings_of(own)
    options = {"rotate": rotate, "key_mean": key_mean, "exact_tokens": exact_tokens}
    settings = Settings(formats, options, before if former is None else former.earlier)
    if own.can_generate():
        settings.new_cache(own)  # so that it is refused now
    else:
        for pair in formats if isinstance(formats, list) else [formats]:
            split_pair(pair)
    try:
        own.set_attn_implementation(names[precision])
        # Only GIT's vision part can take another attention.
        if not _decoder_uses_kvattn(own) or own.config.model_type == "git":
            raise ValueError(
                f"{type(own).__name__} has attention of its own, which kvattn cannot replace"
            )
        if own.can_generate() and (
            own.config.model_type in _READ_THEIR_CACHE or not own._supports_default_dynamic_cache()
        ):
            raise ValueError(
                f"{type(own).__name__} needs a cache of its own, so it cannot use a KVattnCache; "
                'load it with attn_implementation="kvattn" instead'
            )
    except BaseException:
        _restore(before)
        raise
    for part in _generators(own):
        setattr(part, _SETTINGS, settings)
    return model


def disable(model: _Model) -> _Model:
    """Undoes `enable`, if it was called, and returns the model."""
    own = _unwrapped(model)
    if (settings := vars(own).get(_SETTINGS)) is not None:
        _restore(settings.earlier)
        for part in _generators(own):
            vars(part).pop(_SETTINGS, None)
    return model
