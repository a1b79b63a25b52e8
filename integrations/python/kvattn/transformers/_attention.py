"""The function that a model's layers call."""

from typing import Any

import torch

from kvattn._arrays import additive
from kvattn._attention import Options, Precision, attention
from kvattn.transformers._cache import CachedStates, packed
from kvattn.transformers._masks import ImplicitMask, Pattern


def attention_forward(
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
    precision: Precision = "default",
    **_unused: Any,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise ValueError(f"dropout is {dropout}, but kvattn is for inference; call model.eval()")
    if isinstance(attention_mask, ImplicitMask):
        pattern = attention_mask.pattern
    elif attention_mask is not None:
        pattern = Pattern(bias=additive(attention_mask))
    else:
        pattern = Pattern(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    bias = pattern.bias
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    options: Options = {
        "scale": scaling,
        "window": pattern.window,
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "precision": precision,
    }

    batches, heads, tokens, _ = query.shape
    output = query.new_empty((batches, tokens, heads, value.shape[-1]))
    out, query = output.transpose(1, 2), packed(query)
    mask = None if bias is None else packed(bias)
    if isinstance(key, CachedStates):
        key.cache.attend(key.layer, query, mask, is_causal=pattern.is_causal, out=out, **options)
    else:
        attention(query, packed(key), packed(value), mask, 0, pattern.is_causal, out=out, **options)
    return output, None
