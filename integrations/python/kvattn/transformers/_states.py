"""What a model gets back from a `KVattnCache` in place of K and V."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

if TYPE_CHECKING:
    from kvattn.transformers._layer import Layer


def _refuse(operation: str) -> NoReturn:
    raise ValueError(
        f"the model applies {operation} to K or V from a KVattnCache, which only kvattn can read. "
        'Without attn_implementation="kvattn", set that. With it, this model cannot use the cache: '
        'leave it out, or after enable, pass cache_implementation="dynamic".'
    )


def _refusing(operation: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: _refuse(operation)


@dataclass(frozen=True, eq=False, repr=False)
class CachedStates:
    """It has their shape, but no values. It is not a tensor, so `torch.compile` can follow it."""

    layer: "Layer"
    is_key: bool
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    repeats: int = 1
    """How many times the model has repeated all the heads."""
    whole: torch.Tensor | None = None
    """The latent as the model gave it, if the layer holds no earlier tokens."""
    expander: Any = None
    """The module that has expanded a latent into this."""

    ndim = 4

    @staticmethod
    def layer_of(key: Any, value: Any) -> "Layer":
        if not (
            isinstance(key, CachedStates)
            and isinstance(value, CachedStates)
            and key.is_key
            and not value.is_key
            and key.layer is value.layer
            and key.repeats == value.repeats
            and key.shape[2] == value.shape[2] == key.layer.get_seq_length()
            and key.layer.is_latent == (key.expander is not None) == (value.expander is not None)
        ):
            raise ValueError(
                "the model attends to other K and V than one layer of its KVattnCache holds, so "
                "it cannot use that cache"
            )
        return key.layer

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self) -> Self:
        return self

    def to(self, target: Any = None, *, device: Any = None, non_blocking: bool = False) -> Self:
        """A layer that shares another's K and V asks for them on its own device."""
        target = device if target is None else target
        if isinstance(target, torch.dtype):
            return replace(self, dtype=target)
        if torch.empty(0, device=target).device != self.device:
            _refuse(f"to({target})")
        return self

    def repeat(self, *counts: int) -> Self:
        if len(counts) != 4 or (counts[0], *counts[2:]) != (1, 1, 1):
            _refuse(f"repeat{counts}")
        batches, heads, tokens, size = self.shape
        shape = torch.Size((batches, heads * counts[1], tokens, size))
        return replace(self, shape=shape, repeats=self.repeats * counts[1])

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(function.__name__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        _refuse(name)

    __getitem__ = __setitem__ = _refusing("an index")
    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = _refusing("arithmetic")
    __mul__ = __rmul__ = __truediv__ = __matmul__ = __pow__ = _refusing("arithmetic")

    def __repr__(self) -> str:
        return f"CachedStates(shape={tuple(self.shape)})"
