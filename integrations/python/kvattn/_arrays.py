"""The little that differs between NumPy and PyTorch. The latter is used only if a caller has."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np


class Array(Protocol):
    """An array that DLPack can share."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
Indices: TypeAlias = Array | Sequence[int] | int

CPU = (1, 0)  # as DLPack numbers it


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] | None = getattr(array, "shape", None)
    if shape is None:
        raise TypeError(f"{name} has type {type(array).__name__}; it must be an array")
    if not shape:
        raise ValueError(f"{name} is a scalar; it must have at least one axis")
    return shape


def empty(like: Any, shape: tuple[int, ...], dtype: Any = None) -> Any:
    """An array of the same library and device. `dtype` may be a name."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, like.dtype if dtype is None else dtype)
    torch = _torch_of(like)
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    return like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=dtype)


def is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def operators_for(array: Any) -> Any:
    """`kvattn.operators` if PyTorch is tracing the array, which then has no values, or None."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    if not torch.compiler.is_dynamo_compiling() and not (
        type(array) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(array)
    ):
        return None
    from kvattn import operators

    return operators


def _torch_of(array: Any) -> Any:
    if not is_tensor(array):
        raise TypeError(
            f"kvattn cannot create an array of type {type(array).__name__}; "
            "use NumPy or PyTorch, or pass the result's array as out"
        )
    return sys.modules["torch"]


def indices(name: str, given: Any, like: Any) -> Any:
    """Plain integers as an array on the device of `like`. Arrays pass as they are."""
    if given is None or hasattr(given, "__dlpack__"):
        return given
    try:
        entries = [operator.index(entry) for entry in np.array(given, dtype=object).flat]
        packed = np.array(entries, np.int64).reshape(np.shape(given))
    except TypeError as error:
        raise TypeError(f"{name} must hold integers, in rows of one length: {error}") from None
    except OverflowError:
        raise ValueError(f"an entry of {name} does not fit 64 bits") from None
    if like.__dlpack_device__() == CPU:
        return packed
    return _torch_of(like).as_tensor(packed, device=like.device)


def strides_of(array: Any) -> tuple[int, ...]:
    """In bytes for NumPy, and in elements for PyTorch."""
    return tuple(array.strides if isinstance(array, np.ndarray) else array.stride())


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape == shape:
        return array
    return (
        np.broadcast_to(array, shape, subok=True)
        if isinstance(array, np.ndarray)
        else array.expand(shape)
    )


def _distinct_rows(array: Any) -> Any:
    """What was only broadcast gets an extent of 1, so that a copy stays small."""
    return array[tuple(slice(None if stride else 1) for stride in strides_of(array)[:-1])]


def packed(array: Any) -> Any:
    """With no gaps along the last axis: the array itself, or else a copy."""
    if isinstance(array, np.ndarray):
        if array.strides[-1] != array.itemsize:
            return broadcast(_distinct_rows(array).copy(), array.shape)
    elif is_tensor(array) and array.stride()[-1] != 1:
        return broadcast(_distinct_rows(array).contiguous(), array.shape)
    return array


def additive(mask: Any) -> Any:
    """A boolean mask as 0 and -inf. Others pass as they are."""
    if str(getattr(mask, "dtype", "")) not in ("bool", "torch.bool"):
        return mask
    if not isinstance(mask, np.ndarray) and not is_tensor(mask):
        kind = type(mask).__name__
        raise TypeError(f"attn_mask is a boolean {kind}; use NumPy or PyTorch, or pass 0 and -inf")
    mask = _distinct_rows(mask)
    if isinstance(mask, np.ndarray):
        return np.ascontiguousarray(np.where(mask, np.float16(0), np.float16(-np.inf)))
    return empty(mask, mask.shape, "float16").fill_(-np.inf).masked_fill_(mask, 0)


def dlpack_device(device: Any) -> tuple[int, int]:
    """From anything that `torch.device` takes, or from an array."""
    if not hasattr(device, "__dlpack_device__"):
        if device is None or str(device) == "cpu":
            return CPU
        import torch

        device = torch.empty(0, device=device)
    kind, number = device.__dlpack_device__()
    return int(kind), number
