"""PyTorch's `scaled_dot_product_attention`, translated into calls of `attention`."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvattn._arrays import Array, ArrayT, additive, broadcast, empty, is_tensor, packed, strides_of
from kvattn._attention import Precision, Stored, Window, attention, refuse_dropout
from kvattn._formats import Quantized
from kvattn._masks import bias_alignment, is_causal_bias

Shape = tuple[int, ...]


def scaled_dot_product_attention(
    query: ArrayT,
    key: Stored,
    value: Stored,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: Precision | None = None,
) -> ArrayT:
    """Means what PyTorch's function does, but takes NumPy's arrays and `Quantized` K and V too.

    So `is_causal` lines up the first query with the first key, and leading axes broadcast. An
    array whose last axis is strided is copied. Dropout, gradients, float64, nested tensors and a
    scale that is not finite are refused.

    `precision` is as in `attention`. It is "exact" by default if K and V are both float32.
    """
    refuse_dropout(dropout_p)
    if is_causal and attn_mask is not None:
        raise ValueError("attn_mask is given and is_causal is set; give only one, as in PyTorch")
    for name, operand in (("query", query), ("key", key), ("value", value)):
        _check_array(name, operand if name == "query" else _data(operand))
    shape = _output_shape(query.shape, key.shape, value.shape, enable_gqa)
    queries, keys = shape[-2], key.shape[-2]

    is_upper_left = bool(is_causal)
    if is_causal_bias(attn_mask):
        is_upper_left = bias_alignment(attn_mask, queries, [keys]) == "upper_left"
        attn_mask, is_causal = None, True
    mask = None if attn_mask is None else _mask_rows(attn_mask, (*shape[:-1], keys))

    q, k, v = _autocast(query), _data(key), _data(value)
    out: ArrayT = empty(q, shape)
    if math.prod(shape) == 0 or keys == 0:
        out[...] = 0  # type: ignore[index]
        return out
    if q.shape[-1] == 0:
        # Every dot product is 0, but the library needs a head size.
        q, k = (empty(q, (*array.shape[:-1], 1)) for array in (q, k))
        q[...] = k[...] = 0
        key = k

    # `attention` lines up the last query with the last key. This needs no array of positions,
    # for which a call on a GPU would have to wait.
    window: Window | None = (None, 0) if is_causal else None
    if is_upper_left:
        k, v = k[..., :queries, :], v[..., :queries, :]
        window = (None, max(queries - keys, 0))
    if precision is None:
        is_float32 = all(str(array.dtype).endswith("float32") for array in (k, v))
        precision = "exact" if is_float32 else "default"

    arrays = [out, broadcast(packed(q), (*shape[:-1], q.shape[-1]))]
    for array in (packed(k), packed(v)) if mask is None else (packed(k), packed(v), mask):
        # Heads stay as they are: the library reads a shared one once for all its query heads.
        own = (1, 1, *array.shape)[-min(len(shape), 3) :]
        arrays.append(broadcast(array, (*shape[:-3], *own)))
    for out_part, q, k, v, *masks in _with_one_batch_axis(arrays):
        operands = (q, _stored_like(key, k), _stored_like(value, v), masks[0] if masks else None)
        attention(*operands, scale=scale, window=window, precision=precision, out=out_part)
    return out


def _data(stored: Any) -> Any:
    return stored.data if isinstance(stored, Quantized) else stored


def _stored_like(stored: Any, data: Any) -> Any:
    return Quantized(data, stored.format) if isinstance(stored, Quantized) else data


def _check_array(name: str, array: Any) -> None:
    if isinstance(array, np.ndarray):
        return
    if not is_tensor(array):
        raise TypeError(f"{name} has type {type(array).__name__}; it must be NumPy's or PyTorch's")
    torch = sys.modules["torch"]
    if array.is_nested or array.layout != torch.strided:
        kind = "nested" if array.is_nested else array.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be a dense one")
    if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
        raise ValueError(f"{name} has a tangent, but kvattn computes no derivatives; detach it")


def _autocast(query: Any) -> Any:
    """In the dtype that PyTorch's result would have."""
    if not is_tensor(query) or not query.is_floating_point():
        return query
    torch, device = sys.modules["torch"], query.device.type
    is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    is_cast = is_on and query.dtype != torch.float64
    return query.to(torch.get_autocast_dtype(device)) if is_cast else query


def _output_shape(query: Shape, key: Shape, value: Shape, enable_gqa: bool) -> Shape:
    own_axes = 3 if enable_gqa else 2
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < own_axes:
            raise ValueError(
                f"{name} has shape {tuple(shape)}; it needs at least 2 axes, or 3 with enable_gqa"
            )
        if enable_gqa and (query[-3] % shape[-3] if shape[-3] else query[-3]):
            raise ValueError(
                f"{name} has {shape[-3]} heads, which must divide the query's {query[-3]}"
            )
    if key[-1] != query[-1]:
        raise ValueError(f"key has head size {key[-1]}, but query has {query[-1]}")
    if value[-2] != key[-2]:
        raise ValueError(f"value has {value[-2]} tokens, but key has {key[-2]}")
    leading = [tuple(shape[:-own_axes]) for shape in (query, key, value)]
    try:
        return (*np.broadcast_shapes(*leading), *query[-own_axes:-1], value[-1])
    except ValueError:
        hint = "" if enable_gqa else "; for grouped heads, pass enable_gqa=True"
        raise ValueError(
            "query, key and value have the leading axes {}, {} and {}, ".format(*leading)
            + f"which must broadcast{hint}"
        ) from None


def _mask_rows(mask: Any, logits: Shape) -> Any:
    """Additive, with a packed column for each key. Its other axes still broadcast."""
    _check_array("attn_mask", mask)
    shape = tuple(mask.shape)
    pairs = zip(reversed(shape), reversed(logits), strict=False)
    if len(shape) > len(logits) or any(given not in (1, full) for given, full in pairs):
        raise ValueError(f"attn_mask has shape {shape}, which must broadcast to {logits}")
    return packed(additive(broadcast(mask, (*shape[:-1], logits[-1]))))


def _with_one_batch_axis(arrays: list[Any]) -> Iterator[list[Any]]:
    """Views of at most 4 axes that cover the arrays, whose batch axes are alike."""
    if arrays[0].ndim <= 4:
        yield arrays
        return
    outer, inner = arrays[0].shape[:2]
    strides = [strides_of(array) for array in arrays]
    if outer == 1 or inner == 1 or all(step[0] == inner * step[1] for step in strides):
        merged = [array.reshape(outer * inner, *array.shape[2:]) for array in arrays]
        yield from _with_one_batch_axis(merged)
    else:
        for index in range(outer):
            yield from _with_one_batch_axis([array[index] for array in arrays])
