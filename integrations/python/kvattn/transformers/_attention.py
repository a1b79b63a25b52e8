"""The function that a model's layers call."""

from functools import partial
from typing import Any

import torch

from kvattn._arrays import packed
from kvattn._attention import Options, Precision, attention
from kvattn.transformers import _arguments
from kvattn.transformers._layer import CachedStates
from kvattn.transformers._masks import Pattern, pattern_of

IMPLEMENTATIONS: dict[str, Precision] = {"kvattn": "default", "kvattn_exact": "exact"}


def attention_forward(
    precision: Precision,
    /,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """`s_aux` has a sink for each head, and `sinks` one for each row of the output."""
    if dropout:
        raise ValueError(f"dropout is {dropout}, but kvattn is for inference; call model.eval()")
    _arguments.refuse_unknown(module, others, attention_mask is not None)
    batches, heads, tokens, _ = query.shape
    keys = key.shape[2]
    if sinks is not None and sinks.shape != (batches, heads, tokens, 1):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; it must be {(batches, heads, tokens, 1)}"
        )

    if attention_mask is not None:
        pattern = pattern_of(attention_mask, tokens, keys)
    elif block_indices is not None:
        pattern = Pattern()
    else:
        pattern = Pattern(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if position_bias is not None:
        pattern = pattern.plus(position_bias)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        pattern = pattern.plus(
            _arguments.packed_sequences(query, keys, cu_seq_lens_q, cu_seq_lens_k)
        )
    if block_indices is not None and attention_mask is None:
        positions = others.get("cache_position")
        pattern = pattern.plus(
            _arguments.chosen_blocks(module, query, keys, block_indices, positions)
        )

    if isinstance(key, CachedStates) or isinstance(value, CachedStates):
        layer = CachedStates.layer_of(key, value)
        attend: Any = layer.attend
        steps = layer.steps(pattern, tokens, keys)
    else:
        attend = partial(attention, key=packed(key), value=packed(value))
        steps = iter([(slice(None), pattern)])
    options: Options = {
        "scale": scaling,
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "precision": precision,
    }
    output = query.new_empty((batches, tokens, heads, value.shape[-1]))
    whole = packed(query), output.transpose(1, 2)
    for rows, seen in steps:
        queries, out = whole if rows == slice(None) else (one[:, :, rows] for one in whole)
        result = attend(
            queries,
            attn_mask=seen.bias,
            is_causal=seen.is_causal,
            window=seen.window,
            query_positions=None if seen.position is None else [seen.position] * batches,
            return_lse=sinks is not None,
            out=out,
            **options,
        )
        if sinks is not None:
            out *= torch.sigmoid(result[1][..., None] - sinks[:, :, rows])
    return output, None
