"""Attention over a layer of the cache or over tensors, in the layout that models expect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from kvattn._arrays import packed
from kvattn._attention import Options, Precision, attention
from kvattn.transformers._layer import Layer, layer_with
from kvattn.transformers._masks import Pattern

# Queries that each have a list share no tile of K, which makes a listed key this much dearer.
_COST_OF_UNSHARED_LISTS = 4


class Tensors:
    """K and V that the model holds, with the methods of a `Layer`."""

    listed_key_cost = 2

    def __init__(self, key: torch.Tensor, value: torch.Tensor) -> None:
        self.key, self.value = packed(key), packed(value)

    def get_seq_length(self) -> int:
        return self.key.shape[2]  # type: ignore[no-any-return]

    def steps(self, pattern: Pattern, _: int) -> Iterator[tuple[slice, Pattern]]:
        yield slice(None), pattern

    def attend(
        self, query: torch.Tensor, sequences: list[int] | None = None, **options: Any
    ) -> Any:
        """All of `sequences` are the same."""
        rows = slice(None) if sequences is None else slice(sequences[0], sequences[0] + 1)
        return attention(query, self.key[rows], self.value[rows], **options)


@dataclass(frozen=True)
class Call:
    """What a model asks of attention, beyond Q, K and V."""

    pattern: Pattern
    choices: torch.Tensor | None
    """For each query, keys among which are all that the pattern's bias shows it."""
    row_sinks: torch.Tensor | None
    """A sink for each row of the output."""
    options: Options

    def uses_lists(self, source: Layer | Tensors) -> bool:
        if self.choices is None or self.pattern.bias is None or not self.choices.is_cpu:
            return False
        _, queries, listed = self.choices.shape
        cost = source.listed_key_cost * (1 if queries == 1 else _COST_OF_UNSHARED_LISTS)
        return source.get_seq_length() > cost * listed

    def of_heads(self, heads: slice | torch.Tensor) -> "Call":
        pattern, bias = self.pattern, self.pattern.bias
        if bias is not None and bias.ndim >= 3 and bias.shape[-3] > 1:
            pattern = replace(pattern, bias=bias[..., heads, :, :])
        sinks: Any = self.options["sinks"]
        options = self.options | {"sinks": None if sinks is None else sinks[heads].contiguous()}
        row_sinks = None if self.row_sinks is None else self.row_sinks[:, heads]
        return Call(pattern, self.choices, row_sinks, options)


def _listed_calls(
    choices: Any, bias: Any, arrays: list[torch.Tensor]
) -> Iterator[tuple[list[torch.Tensor], dict[str, Any]]]:
    """For each row of the batch, whose queries become sequences with a list of keys each."""
    batches, queries, _ = choices.shape
    bias = bias.expand(batches, -1, queries, -1)
    for row in range(batches):
        lists = choices[row].long().sort().values
        is_repeat = lists.diff(prepend=lists[:, :1] - 1) == 0
        lists = lists.masked_fill(is_repeat | (lists >= bias.shape[3]), -1)
        columns = lists.clamp(min=0).expand(bias.shape[1], -1, -1)
        mask, *views = (
            array.transpose(0, 1)[:, :, None]
            for array in (bias[row].gather(-1, columns), *(array[row] for array in arrays))
        )
        own = {"sequences": [row] * queries, "key_rows": lists, "is_causal": False}
        yield views, own | {"attn_mask": mask}


def _calls(
    source: Layer | Tensors, call: Call, arrays: list[torch.Tensor]
) -> Iterator[tuple[list[torch.Tensor], dict[str, Any]]]:
    """Views of the arrays, which are (batch, head, token, size), and what those queries see."""
    batches, _, queries, _ = arrays[0].shape
    if call.uses_lists(source):
        if isinstance(source, Layer) and queries > 1:
            # A cache finds padding only in a dense mask. The lists overwrite this call's output.
            yield arrays, {"attn_mask": call.pattern.bias, "is_causal": False, "window": (0, 0)}
        yield from _listed_calls(call.choices, call.pattern.bias, arrays)
        return
    for rows, seen in source.steps(call.pattern, queries):
        own = {
            "attn_mask": seen.bias,
            "is_causal": seen.is_causal,
            "window": seen.window,
            "query_positions": None if seen.position is None else [seen.position] * batches,
        }
        yield arrays if rows == slice(None) else [array[:, :, rows] for array in arrays], own


def _attend_now(
    source: Layer | Tensors, query: torch.Tensor, value_size: int, call: Call
) -> torch.Tensor:
    output = _new_output(query, value_size)
    arrays = [packed(query), output.transpose(1, 2)]
    if call.row_sinks is not None:
        arrays.append(call.row_sinks)
    for (queries, out, *sinks), seen in _calls(source, call, arrays):
        result = source.attend(queries, return_lse=bool(sinks), out=out, **seen, **call.options)
        if sinks:
            out *= torch.sigmoid(result[1][..., None] - sinks[0])
    return output


def _new_output(query: torch.Tensor, value_size: int, *_: Any) -> torch.Tensor:
    batches, heads, tokens = query.shape[:3]
    return query.new_empty((batches, tokens, heads, value_size))


@torch.library.custom_op(
    "kvattn::layer_attention", mutates_args=["layer"], tags=[torch.Tag.cudagraph_unsafe]
)
def layer_attention(
    query: torch.Tensor,
    value_size: int,
    layer: torch.Tensor | None,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    is_causal: bool,
    left: int | None,
    right: int | None,
    bias: torch.Tensor | None,
    choices: torch.Tensor | None,
    row_sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float,
    sinks: torch.Tensor | None,
    precision: str,
) -> torch.Tensor:
    """Over a layer of the cache, or else over `key` and `value`."""
    source = Tensors(cast(Any, key), cast(Any, value)) if layer is None else layer_with(layer)
    if bias is not None and bias.is_cpu and bias.shape[-2] == 1 and not bias.any():
        bias = choices = None  # a padding mask that hides nothing, which tracing could not tell
    window = None if left is None and right is None else (left, right)
    options = Options(
        scale=scale, softcap=softcap, sinks=sinks, precision=cast(Precision, precision)
    )
    call = Call(Pattern(is_causal, window, bias), choices, row_sinks, options)
    return _attend_now(source, query, value_size, call)


layer_attention.register_fake(_new_output)


def attend(
    source: Layer | Tensors, query: torch.Tensor, value_size: int, call: Call
) -> torch.Tensor:
    """Gives (batch, token, head, size)."""
    if not torch.compiler.is_compiling():
        return _attend_now(source, query, value_size, call)
    operands: tuple[torch.Tensor | None, ...] = (
        (source.handle, None, None)
        if isinstance(source, Layer)
        else (None, source.key, source.value)
    )
    pattern = call.pattern
    seen = (pattern.is_causal, *(pattern.window or (None, None)), pattern.bias, call.choices)
    return layer_attention(query, value_size, *operands, *seen, call.row_sinks, **call.options)  # type: ignore[no-any-return]
