"""Masks that take no memory: the usual patterns become kvattn's options."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from kvattn._arrays import additive
from kvattn._attention import Window


@dataclass(frozen=True)
class Pattern:
    is_causal: bool = False
    window: Window | None = None
    bias: torch.Tensor | None = None
    position: int | None = None
    """Of the first query, unless the last query lines up with the last key."""

    def plus(self, bias: torch.Tensor) -> Self:
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def as_bias(self, rows: slice, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        """All of it for some of the queries, in a new array."""
        columns = torch.arange(keys, device=device)
        ahead = columns - columns[keys - queries :][rows, None]
        left, right = (keys if side is None else side for side in self.window or (None, None))
        seen = (-left <= ahead) & (ahead <= (0 if self.is_causal else right))
        bias: torch.Tensor = additive(seen[None, None])
        if self.bias is None:
            return bias
        return bias + self.bias.expand(*self.bias.shape[:-2], queries, -1)[..., rows, :]


class ImplicitMask(torch.Tensor):
    """Stands for an additive mask, which is built only if a model computes with it."""

    pattern: Pattern
    build: Callable[[], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @cached_property
    def dense(self) -> torch.Tensor:
        return self.build()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _changes(mask: torch.Tensor) -> torch.Tensor:
    """Its length counts the mask's changes in place. Tracing can branch only on a shape."""
    return mask.new_empty(0 if mask.is_inference() else mask._version)


def pattern_of(mask: torch.Tensor, queries: int, keys: int) -> Pattern:
    if torch.compiler.is_compiling() and hasattr(mask, "traced"):
        pattern, changes = mask.traced
        if len(_changes(mask)) == changes and mask.shape[2:] == (queries, keys):
            return pattern  # type: ignore[no-any-return]
    elif isinstance(mask, ImplicitMask):
        # Once it has been built, the model may have changed it in place.
        if "dense" not in vars(mask) and mask.shape[2:] == (queries, keys):
            return mask.pattern
        mask = mask.dense
    if mask.shape[-1] not in (1, keys):
        raise ValueError(
            f"the attention mask has {mask.shape[-1]} columns, but there are {keys} keys; with a "
            "KVattnCache, even a sliding layer's mask covers all tokens so far"
        )
    return Pattern(bias=additive(mask.expand(*mask.shape[:-1], keys)))


def _is_same(one: Any, other: Any) -> bool:
    """Whether two closures have the same code and the same captured values."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        captured = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other)]
        return one.__code__ is other.__code__ and _is_same(*captured)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, int) and one == other


def _recognise(function: Any, size: int | None) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(is_causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if size is None:
        return None
    if _is_same(function, masking_utils.sliding_window_causal_mask_function(size)):
        return Pattern(is_causal=True, window=(size - 1, 0))
    if _is_same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return Pattern(window=(size, size))
    return None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor | None:
    """Takes what `masking_utils.eager_mask` takes, and means the same."""
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    extents = (batch_size, q_length, kv_length, q_offset, kv_offset)
    dense: Any = partial(
        masking_utils.eager_mask, *extents, mask_function, attention_mask, **options
    )
    pattern = _recognise(mask_function, options.get("local_size"))
    # kvattn lines up the last query with the last key, which a static cache does not.
    if pattern is None or (pattern != Pattern() and q_offset + q_length != kv_offset + kv_length):
        return dense()  # type: ignore[no-any-return]

    is_traced = torch.compiler.is_compiling()
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        seen = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
        pattern = pattern if not is_traced and seen.all() else pattern.plus(additive(seen))
    if is_traced:
        # The compiler leaves out the dense mask, unless the model computes with it.
        built = dense()
        built.traced = pattern, len(_changes(built))
        return built  # type: ignore[no-any-return]
    shape = (batch_size, 1, q_length, kv_length)
    mask = ImplicitMask(shape, options.get("dtype", torch.float32), options.get("device", "cpu"))
    mask.pattern, mask.build = pattern, dense
    return mask
