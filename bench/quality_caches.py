"""The caches whose quality is compared, by name: kvattn's, llama.cpp's and transformers'."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves

from kvattn._advise import llama_cpp, study
from kvattn._advise.judging import Judge
from kvattn._advise.report import Quality
from kvattn._advise.sizes import LayerShape
from kvattn._advise.subject import Subject
from kvattn._advise.text import STEP_TOKENS

LLAMA_CPP, TRANSFORMERS, KVATTN = "llama.cpp", "transformers", "kvattn"


@dataclass(frozen=True)
class Name:
    """[OWNER:]FORMAT[,OPTION=INTEGER...]. For transformers, the format is its cache's backend."""

    owner: str
    format: str
    options: dict[str, int]

    @classmethod
    def parse(cls, name: str) -> "Name":
        owner, _, rest = name.rpartition(":")
        if owner not in ("", KVATTN, LLAMA_CPP, TRANSFORMERS):
            raise ValueError(f"{name} must start with {LLAMA_CPP}:, {TRANSFORMERS}: or neither")
        format_, *settings = rest.split(",")
        options = {key: int(value) for key, _, value in (one.partition("=") for one in settings)}
        if owner == LLAMA_CPP and options:
            raise ValueError(f"{name} has options, but llama.cpp's cache takes none")
        return cls(owner or KVATTN, format_, options)


@dataclass(frozen=True)
class Result:
    bytes_per_token: float
    """All that a passage's cache uses at its largest, over the passage's tokens."""
    quality: Quality


@contextmanager
def _own_attention(subject: Subject) -> Iterator[None]:
    subject.model.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        subject.model.set_attn_implementation("kvattn")


def judge_against_f32(subject: Subject, passages: torch.Tensor) -> Judge:
    """The reference is transformers' own attention and cache."""
    config = subject.model.config
    with _own_attention(subject):
        return Judge(subject, passages, reference=lambda: transformers.DynamicCache(config=config))


def _peak_bytes(shape: LayerShape, name: Name, tokens: int) -> int:
    """The most that a layer of kvattn's uses on the way to this length, without spare pages."""
    cache = shape.new_cache(shape.heads, name.format, **name.options)
    own = cache.describe_layer(0)
    key, value = (
        torch.ones(1, shape.heads, STEP_TOKENS, own[size]) for size in ("head_size", "value_size")
    )
    peak = 0
    for first in range(0, tokens, STEP_TOKENS):
        rows = slice(tokens - first)
        cache.append(0, key[:, :, rows], None if shape.is_latent else value[:, :, rows])
        cache.attend(0, key[:, :, rows])
        peak = max(peak, cache.used_bytes)
    return peak


def _held_bytes(layer: Any) -> int:
    """Codes, scales, zeros and residual. Floats count as 16 bits, as they would in most uses."""
    total = 0
    for leaf in tree_leaves(vars(layer)):
        if isinstance(leaf, torch.Tensor):
            if type(leaf) is not torch.Tensor:
                raise ValueError(f"cannot count the bytes of a {type(leaf).__name__}; use hqq")
            total += leaf.numel() * (
                min(leaf.itemsize, 2) if leaf.is_floating_point() else leaf.itemsize
            )
    return total


def _measure_in_transformers(subject: Subject, judge: Judge, name: Name) -> tuple[int, Quality]:
    peaks: dict[int, int] = {}

    class Counted(transformers.QuantizedCache):
        def update(self, keys: Any, values: Any, layer: int, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            states = super().update(keys, values, layer, *args, **kwargs)
            peaks[layer] = max(peaks.get(layer, 0), _held_bytes(self.layers[layer]))
            return states

    config = subject.model.config
    with _own_attention(subject):
        quality = judge.measure_cache(lambda: Counted(name.format, config, **name.options))
    return sum(peaks.values()), quality


def measure(subject: Subject, judge: Judge, name: Name, tokens: int) -> Result:
    if name.owner == TRANSFORMERS:
        size, quality = _measure_in_transformers(subject, judge, name)
    elif name.owner == LLAMA_CPP:
        size = llama_cpp.Sizes(subject.layers, tokens).in_all(name.format)
        quality = study.measure_in_llama_cpp(subject, judge, name.format)
    else:
        shapes = Counter(subject.layers.values())
        size = sum(count * _peak_bytes(shape, name, tokens) for shape, count in shapes.items())
        quality = judge.measure(name.format, **name.options)
    return Result(size / tokens, quality)
