"""The arrays that attention writes."""

from typing import Any

from kvattn._arrays import empty, shape_of


def allocate(
    query: Any, value_size: int, out: Any, return_lse: bool, is_ragged: bool = False
) -> tuple[Any, Any]:
    """The output, and the log-sum-exp or None. The library wants the latter with a last axis."""
    rows = shape_of("query", query)[:-1]
    # The library leaves alone the tokens that belong to no sequence.
    if out is None:
        out = empty(query, (*rows, value_size))
        if is_ragged:
            out[...] = 0
    if not return_lse:
        return out, None
    lse = empty(query, (*rows, 1), "float32")
    if is_ragged:
        lse[...] = float("-inf")
    return out, lse


def present(out: Any, lse: Any) -> Any:
    return out if lse is None else (out, lse[..., 0])
