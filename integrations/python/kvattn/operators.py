"""kvattn's functions as the operators `torch.ops.kvattn.*`, which `torch.compile` can hold.

The functions import this when they are traced. Import it yourself to load an exported program.
"""

from typing import Any, cast

import torch
from torch import Tensor

import kvattn
from kvattn._formats import FORMATS, Quantized

_INDEX_ARRAYS = (
    "key_lengths",
    "query_positions",
    "key_positions",
    "block_table",
    "key_rows",
    "query_starts",
)


def _stored(data: Tensor, format: str | None) -> Any:
    return data if format is None else Quantized(data, format)


def _window(left: int | None, right: int | None) -> Any:
    return None if left is None and right is None else (left, right)


def _results(like: Tensor, size: int) -> tuple[Tensor, Tensor]:
    rows = like.shape[:-1]
    return like.new_empty((*rows, size)), like.new_empty(rows, dtype=torch.float32)


@torch.library.custom_op("kvattn::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_format: str | None = None,
    value_format: str | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    alignment: str | None = None,
    scale: float | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    softcap: float = 0.0,
    alibi_max_bias: float = 0.0,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_positions: Tensor | None = None,
    key_positions: Tensor | None = None,
    block_table: Tensor | None = None,
    key_rows: Tensor | None = None,
    query_starts: Tensor | None = None,
    max_queries: int = 0,
    precision: str = "default",
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. With a format, K or V is the bytes of a `Quantized`."""
    return kvattn.attention(
        query,
        _stored(key, key_format),
        _stored(value, value_format),
        attn_mask,
        is_causal=is_causal,
        alignment=cast(Any, alignment),
        scale=scale,
        window=_window(window_left, window_right),
        softcap=softcap,
        alibi_max_bias=alibi_max_bias,
        sinks=sinks,
        key_lengths=key_lengths,
        query_positions=query_positions,
        key_positions=key_positions,
        block_table=block_table,
        key_rows=key_rows,
        query_starts=query_starts,
        max_queries=max_queries,
        precision=cast(Any, precision),
        return_lse=True,
    )


@attention.register_fake
def _(
    query: Tensor, key: Tensor, value: Tensor, key_format: Any = None, format: Any = None, *_: Any
) -> tuple[Tensor, Tensor]:
    return _results(query, _stored(value, format).shape[-1])


@torch.library.custom_op("kvattn::merge", mutates_args=())
def merge(
    outputs: list[Tensor], lses: list[Tensor], sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return kvattn.merge(outputs, lses, sinks=sinks, return_lse=True)


@merge.register_fake
def _(outputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return _results(outputs[0], outputs[0].shape[-1])


@torch.library.custom_op("kvattn::quantize", mutates_args=())
def quantize(values: Tensor, format: str) -> Tensor:
    return kvattn.quantize(values, format).data


@quantize.register_fake
def _(values: Tensor, format: str) -> Tensor:
    known = FORMATS[Quantized(values, format).format]
    row_bytes = values.shape[-1] // known.block_values * known.block_bytes
    return values.new_empty((*values.shape[:-1], row_bytes), dtype=torch.uint8)


@torch.library.custom_op("kvattn::dequantize", mutates_args=())
def dequantize(data: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return kvattn.dequantize(Quantized(data, format), dtype)


@dequantize.register_fake
def _(data: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return data.new_empty(Quantized(data, format).shape, dtype=dtype)


# ---- The functions' arguments and results, while they are traced ----


def into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def widened(operand: Tensor, out: Tensor | None) -> Tensor:
    """An operator's result has this operand's dtype, which must not round it ahead of `out`."""
    return operand if out is None or out.dtype == operand.dtype else operand.float()


def traced_attention(
    query: Tensor, key: Any, value: Any, window: Any, out: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    for name, stored in (("key", key), ("value", value)):
        if isinstance(stored, Quantized):
            options[name], options[f"{name}_format"] = stored.data, stored.format
        else:
            options[name] = stored
    for name in _INDEX_ARRAYS:
        if options[name] is not None:
            options[name] = torch.as_tensor(options[name], device=query.device)
    left, right = window or (None, None)
    output, lse = attention(widened(query, out), window_left=left, window_right=right, **options)
    if out is not None and (starts := options["query_starts"]) is not None:
        tokens = torch.arange(out.shape[-2], device=out.device)[:, None]
        output = output.where((starts[0] <= tokens) & (tokens < starts[-1]), out)
    return into(out, output), lse
