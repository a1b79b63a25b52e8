"""Attention over arrays that the caller owns."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from kvattn import _native
from kvattn._arrays import Array, ArrayT, Indices, empty, indices, operators_for, shape_of
from kvattn._formats import Quantized
from kvattn._masks import Alignment, aligned_positions, bias_alignment, dense_mask, is_causal_bias
from kvattn._results import allocate, present

Stored: TypeAlias = Array | Quantized[Any]
Window: TypeAlias = tuple[int | None, int | None]
Precision: TypeAlias = Literal["default", "exact"]


class Options(TypedDict, total=False):
    """What `attention` and `KVCache.attend` share."""

    alignment: Alignment | None
    scale: float | None
    window: Window | None
    softcap: float
    alibi_max_bias: float
    sinks: Array | None
    query_positions: Indices | None
    precision: Precision


class _ArrayOptions(Options, total=False):
    enable_gqa: bool
    key_lengths: Indices | None
    key_positions: Indices | None
    block_table: Array | Sequence[Sequence[int]] | None
    key_rows: Array | Sequence[Sequence[int]] | None
    query_starts: Indices | None
    max_queries: int


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p!r}, but kvattn is for inference; it must be 0")


def count_tokens(name: str, array: Any) -> int:
    return (1, *shape_of(name, array))[-2]


def count_sequences(query: Array, starts: Any) -> int:
    if starts is None:
        shape = query.shape
        return shape[0] if len(shape) > 3 else 1
    return max(math.prod(np.shape(starts)) - 1, 0)


def _count_keys(key: Stored, table: Array | None, lists: Array | None) -> tuple[int, str]:
    """The most that a sequence can have, and words for where they are."""
    if lists is not None:
        return (1, *lists.shape)[-1], "that a row of key_rows lists"
    if table is not None:
        return (1, *table.shape)[-1] * count_tokens("key", key), "that a row of block_table spans"
    return count_tokens("key", key), "that key holds"


def _check_rows(name: str, table: Array, sequences: int) -> None:
    """The library sees only the table's entries, and would share them out evenly."""
    rows = math.prod(table.shape[:-1])
    if rows != sequences:
        raise ValueError(f"{name} has {rows} rows, but there are {sequences} sequences")


@overload
def attention(
    query: ArrayT,
    key: Stored,
    value: Stored,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
    **options: Unpack[_ArrayOptions],
) -> ArrayT: ...
@overload
def attention(
    query: ArrayT,
    key: Stored,
    value: Stored,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    out: ArrayT | None = None,
    **options: Unpack[_ArrayOptions],
) -> tuple[ArrayT, ArrayT]: ...
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    alignment: Alignment | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    window: Window | None = None,
    softcap: float = 0.0,
    alibi_max_bias: float = 0.0,
    sinks: Any = None,
    key_lengths: Any = None,
    query_positions: Any = None,
    key_positions: Any = None,
    block_table: Any = None,
    key_rows: Any = None,
    query_starts: Any = None,
    max_queries: int = 0,
    precision: Precision = "default",
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Attention of the latest tokens to a cache of K and V, which may be `Quantized`.

    For PyTorch's conventions, use `kvattn.scaled_dot_product_attention`.

    Args:
        query: (batch, head, token, size); leading axes may be left out. The output has its
            library, device and dtype.
        key, value: Their heads divide the query's, whatever `enable_gqa` says.
        attn_mask: Added to the logits, or boolean with True for the keys that are seen. It has a
            column for each token of `key`, or for each that a row of `block_table` spans or of
            `key_rows` lists, whatever `key_lengths` says. PyTorch's `causal_lower_right` and
            `causal_upper_left` stand for `is_causal` with that `alignment`.
        dropout_p: Must be 0.
        is_causal: A query sees no key after its own position.
        alignment: Gives the queries their positions, for `is_causal`, `window` and ALiBi. With
            "lower_right", the default, the last query is at a sequence's last key. With
            "upper_left", the first is at its first key, as in PyTorch's `is_causal`.
        scale: 1 / sqrt(size) by default.
        window: (left, right): how many keys before and after its own a query sees. None is all.
        softcap: If not 0, logits become `softcap * tanh(logit / softcap)` ahead of the mask.
        alibi_max_bias: If positive, switches on ALiBi.
        sinks: One float32 logit for each head, which joins the softmax's denominator.
        key_lengths: How many keys each sequence has.
        query_positions, key_positions: Of each sequence's first query and first key, in place
            of an alignment.
        block_table: A row of page numbers for each sequence. K and V are then pools of shape
            (page, head, token, size).
        key_rows: A list of token numbers for each sequence, which are its keys; a negative one is
            padding. K and V may then have one batch for all. Only on the CPU.
        query_starts: For a ragged batch in one row of `query`: each sequence's first token, and
            then the end of the last.
        max_queries: Of any one ragged sequence. A tight bound is faster on a GPU.
        precision: "exact" computes in float32 throughout.
        return_lse: Also return each row's log-sum-exp, for `merge`.
        out: Receives the output.
    """
    refuse_dropout(dropout_p)
    layout = {
        "key_lengths": key_lengths,
        "query_positions": query_positions,
        "key_positions": key_positions,
        "block_table": block_table,
        "query_starts": query_starts,
        "key_rows": key_rows,
    }
    if attn_mask is not None and is_causal_bias(attn_mask):
        counts = count_tokens("query", query), [count_tokens("key", key)]
        alignment = bias_alignment(attn_mask, *counts, alignment=alignment, **layout)
        attn_mask, is_causal = None, True
    if (operators := operators_for(query)) is not None:
        results = operators.traced_attention(
            query,
            key,
            value,
            window,
            out,
            attn_mask=attn_mask,
            is_causal=is_causal,
            alignment=alignment,
            scale=scale,
            softcap=softcap,
            alibi_max_bias=alibi_max_bias,
            sinks=sinks,
            max_queries=max_queries,
            precision=precision,
            **layout,
        )
        return results if return_lse else results[0]

    value_size = shape_of("value", value)[-1]
    out, lse = allocate(query, value_size, out, return_lse, query_starts is not None)
    table = indices("block_table", block_table, query)
    starts = indices("query_starts", query_starts, query)
    lists = indices("key_rows", key_rows, query)
    for name, rows in (("block_table", table), ("key_rows", lists)):
        if rows is not None:
            _check_rows(name, rows, count_sequences(query, starts))
    mask = None
    if attn_mask is not None:
        mask = dense_mask(
            attn_mask, count_sequences(query, starts), *_count_keys(key, table, lists)
        )
    if alignment is not None:
        query_positions = aligned_positions(
            alignment,
            count_sequences(query, starts),
            query_positions=query_positions,
            key_positions=key_positions,
        )

    result = out
    if isinstance(key, Quantized):
        if key.is_rotated:
            plain, query = query, empty(query, query.shape, "float32")
            _native.rotate(plain, query, False)
        key = (key.data, key.format)
    if isinstance(value, Quantized):
        if value.is_rotated:
            result = empty(query, shape_of("out", out), "float32")
        value = (value.data, value.format)
    logits = (mask, is_causal, scale, window, softcap, alibi_max_bias, sinks)
    index_arrays = (
        indices("key_lengths", key_lengths, query),
        indices("query_positions", query_positions, query),
        indices("key_positions", key_positions, query),
        table,
        starts,
        lists,
        max_queries,
    )
    _native.attend((query, result, lse, *logits, precision), key, value, index_arrays)
    if result is not out:
        if starts is None:
            _native.rotate(result, out, True)
        else:
            own = (..., slice(int(starts[0]), int(starts[-1])), slice(None))
            _native.rotate(result[own], out[own], True)
    return present(out, lse)


@overload
def merge(
    outputs: Sequence[ArrayT] | ArrayT,
    lses: Sequence[ArrayT] | ArrayT,
    *,
    sinks: Array | None = None,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
) -> ArrayT: ...
@overload
def merge(
    outputs: Sequence[ArrayT] | ArrayT,
    lses: Sequence[ArrayT] | ArrayT,
    *,
    sinks: Array | None = None,
    return_lse: Literal[True],
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]: ...
def merge(
    outputs: Any, lses: Any, *, sinks: Any = None, return_lse: bool = False, out: Any = None
) -> Any:
    """Joins results over disjoint sets of keys into the result over all of them.

    The parts come from `return_lse=True`, as lists or stacked along a first axis. Give `sinks`
    either here or to exactly one of the parts.
    """
    parts, weights = tuple(outputs), tuple(lses)
    if not parts or len(parts) != len(weights):
        raise ValueError(
            f"outputs has {len(parts)} entries and lses has {len(weights)}; "
            "they must have as many, and at least one"
        )
    for weight in weights:
        shape_of("an entry of lses", weight)
    if (operators := operators_for(parts[0])) is not None:
        output, lse = operators.merge(
            [operators.widened(one, out) for one in parts], weights, sinks
        )
        output = operators.into(out, output)
        return (output, lse) if return_lse else output
    out, lse = allocate(parts[0], shape_of("an entry of outputs", parts[0])[-1], out, return_lse)
    _native.merge(parts, tuple(weight[..., None] for weight in weights), sinks, out, lse)
    return present(out, lse)
