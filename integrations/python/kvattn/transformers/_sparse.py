"""The masks of sparse attention."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def skippable(mask: torch.Tensor) -> torch.Tensor:
    """With -inf in place of the lowest number, so that kernels pass over hidden tiles."""
    if not mask.is_floating_point():
        return mask
    return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf)


class _AsIfEager:
    config = SimpleNamespace(_attn_implementation="eager")

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def choose_tokens(original: Callable[..., Any], indexer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of MiniMax-M3's indexer.

    For an attention that it does not know, it names only blocks, and the padding in them is lost.
    """
    is_ours = indexer.config._attn_implementation.startswith("kvattn")
    return original(_AsIfEager(indexer) if is_ours else indexer, *args, **kwargs)
