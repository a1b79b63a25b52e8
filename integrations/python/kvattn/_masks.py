"""What a caller says about the keys that each query sees: masks, causal biases and alignment."""

import sys
from typing import Any, Literal, TypeAlias

from kvattn._arrays import additive, broadcast, packed, shape_of

Alignment: TypeAlias = Literal["lower_right", "upper_left"]


def dense_mask(mask: Any, sequences: int, keys: int, source: str) -> Any:
    """As the library reads it: additive, with packed rows.

    The library would take a wider mask, as ggml pads them, and would repeat a mask's batches.
    `source` completes "... keys" in a message.
    """
    shape = shape_of("attn_mask", mask)
    if shape[-1] != keys:
        raise ValueError(
            f"attn_mask has {shape[-1]} columns; it must have one for each of the {keys} keys "
            + source
        )
    if len(shape) == 4 and shape[0] not in (1, sequences):
        raise ValueError(
            f"attn_mask has {shape[0]} batches; it must have 1, or one for each of the "
            f"{sequences} sequences"
        )
    rows = packed(additive(mask))
    return mask if rows is mask else broadcast(rows, shape)


def is_causal_bias(mask: Any) -> bool:
    """PyTorch's `CausalBias` is a tensor whose shape and contents mean nothing."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def bias_alignment(bias: Any, queries: int, lengths: list[int], **conflicting: object) -> Alignment:
    """A causal bias is one matrix, which must fit every sequence. `conflicting` must be None."""
    if not hasattr(bias, "variant"):
        raise ValueError(
            "attn_mask was computed from a causal bias, which holds no values; "
            "pass the bias itself, or a boolean mask"
        )
    for name, given in conflicting.items():
        if given is not None:
            raise ValueError(
                f"attn_mask is a causal bias, which cannot go with {name}; "
                "use is_causal in its place"
            )
    for keys in lengths:
        if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
            raise ValueError(
                f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} "
                f"keys, but a sequence has {queries} and {keys}"
            )
    return "upper_left" if bias.variant.name == "UPPER_LEFT" else "lower_right"


def aligned_positions(alignment: object, sequences: int, **conflicting: object) -> list[int] | None:
    """The `query_positions` that an alignment means. All of `conflicting` must be None."""
    if alignment not in ("lower_right", "upper_left"):
        raise ValueError(f"alignment is {alignment!r}; it must be 'lower_right' or 'upper_left'")
    for name, given in conflicting.items():
        if given is not None:
            raise ValueError(f"alignment is {alignment!r}, but {name} is given too; give only one")
    return [0] * sequences if alignment == "upper_left" else None
