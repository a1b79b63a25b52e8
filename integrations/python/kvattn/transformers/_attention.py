"""The function that a model's layers call."""

from dataclasses import replace
from typing import Any

import torch

from kvattn._attention import Options, Precision
from kvattn.transformers import _arguments, _sparse
from kvattn.transformers._attending import Call, Tensors, attend
from kvattn.transformers._latent import Projection
from kvattn.transformers._masks import Pattern, pattern_of
from kvattn.transformers._states import CachedStates

IMPLEMENTATIONS: dict[str, Precision] = {"kvattn": "default", "kvattn_exact": "exact"}


def attention_forward(
    precision: Precision,
    /,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """`s_aux` has a sink for each head, and `sinks` one for each row of the output.

    `indices` and `block_indices` are sparse attention's choice of keys, which the mask must repeat.
    """
    if dropout:
        raise ValueError(f"dropout is {dropout}, but kvattn is for inference; call model.eval()")
    _arguments.refuse_unknown(module, others)
    if attention_mask is None:
        _arguments.refuse_unknown(module, {"indices": indices, "block_indices": block_indices})
    elif indices is not None or block_indices is not None:
        attention_mask = _sparse.skippable(attention_mask)
    batches, heads, tokens, _ = query.shape
    keys = key.shape[2]
    if sinks is not None and sinks.shape != (batches, heads, tokens, 1):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; it must be {(batches, heads, tokens, 1)}"
        )

    if attention_mask is not None:
        pattern = pattern_of(attention_mask, tokens, keys)
    else:
        pattern = Pattern(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if position_bias is not None:
        pattern = pattern.plus(position_bias)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        pattern = pattern.plus(
            _arguments.packed_sequences(query, keys, cu_seq_lens_q, cu_seq_lens_k)
        )

    options: Options = {
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "precision": precision,
    }
    choices = indices if indices is not None and indices.shape[:-1] == (batches, tokens) else None
    call = Call(pattern, choices, sinks, options)
    if not isinstance(key, CachedStates) and not isinstance(value, CachedStates):
        return attend(Tensors(key, value), query, value.shape[3], call), None
    layer = CachedStates.layer_of(key, value)
    if layer.is_latent:
        return _attend_to_latent(query, key, value, call), None
    if key.repeats > 1:
        return _attend_to_repeated(query, key, value, call), None
    return attend(layer, query, value.shape[3], call), None


def _attend_to_repeated(
    query: torch.Tensor, key: CachedStates, value: CachedStates, call: Call
) -> torch.Tensor:
    """The library wants the query heads that share K side by side."""
    heads = torch.arange(query.shape[1], device=query.device)
    order = heads.view(key.repeats, key.shape[1] // key.repeats, -1).transpose(0, 1).flatten()
    output = attend(key.layer, query[:, order], value.shape[3], call.of_heads(order))
    return output[:, :, order.argsort()]


def _attend_to_latent(
    query: torch.Tensor, key: CachedStates, value: CachedStates, call: Call
) -> torch.Tensor:
    size = key.expander.kv_b_proj.in_features
    if key.whole is None or call.uses_lists(key.layer):
        projection = Projection(key.expander, query)
        return projection.of_output(attend(key.layer, projection.of_query(query), size, call))
    # On a first call, the expanded K and V take a third of the arithmetic. The cache finds padding
    # only in a call's mask, so one blank head still looks at its own keys.
    batches, _, tokens, _ = query.shape
    blank = query.new_zeros((batches, 1, tokens, size + value.whole.shape[3]))  # type: ignore[union-attr]
    own_keys = replace(call, pattern=replace(call.pattern, window=(0, 0)))
    attend(key.layer, blank, size, own_keys.of_heads(slice(1)))
    expanded = Tensors(*key.expander.expand_kv(key.whole, value.whole))
    return attend(expanded, query, value.shape[3], call)
