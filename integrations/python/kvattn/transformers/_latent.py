"""Multi-head latent attention (MLA), read straight from the cached latent.

A model caches a latent and a rotary key for each token, and its `expand_kv` projects all of them to
K and V on every call. The projection is linear. So its K half moves onto the queries, its V half
onto the output, and all heads attend to the latent itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kvattn.transformers._states import CachedStates


def expand(original: Callable[..., Any], module: Any, /, latent: Any, rotary: Any) -> Any:
    """In place of `expand_kv`."""
    if not isinstance(latent, CachedStates) or not latent.layer.is_latent:
        return original(module, latent, rotary)
    batches, _, tokens, _ = latent.shape
    heads = module.kv_b_proj.out_features // (module.qk_nope_head_dim + module.v_head_dim)
    sizes = (module.qk_nope_head_dim + rotary.shape[3], module.v_head_dim)
    return tuple(
        replace(states, shape=torch.Size((batches, heads, tokens, size)), expander=module)
        for states, size in zip((latent, rotary), sizes, strict=True)
    )


def _matrix_of(projection: Any, like: torch.Tensor) -> torch.Tensor:
    if getattr(projection, "bias", None) is not None:
        raise ValueError("the model's kv_b_proj has a bias, so it cannot use a KVattnCache")
    is_plain = (
        type(projection) is torch.nn.Linear
        and type(projection.weight) is torch.nn.Parameter
        and not (projection._forward_hooks or projection._forward_pre_hooks)
        and "forward" not in projection.__dict__
    )
    if is_plain:
        return projection.weight  # type: ignore[no-any-return]
    # Quantized, offloaded or with an adapter: only the module can tell what it multiplies by.
    identity = torch.eye(projection.in_features, dtype=like.dtype, device=like.device)
    return projection(identity[None])[0].T  # type: ignore[no-any-return]


class Projection:
    """The two halves of a module's projection, each of shape (head, size, latent)."""

    def __init__(self, module: Any, query: torch.Tensor) -> None:
        sizes = [module.qk_nope_head_dim, module.v_head_dim]
        matrix = torch.unflatten(_matrix_of(module.kv_b_proj, query), 0, (-1, sum(sizes)))
        self._keys, self._values = torch.split(matrix, sizes, 1)

    def of_query(self, query: torch.Tensor) -> torch.Tensor:
        size = self._keys.shape[1]
        latent = torch.einsum("bhts,hsl->bhtl", query[..., :size], self._keys)
        return torch.cat([latent, query[..., size:]], -1)

    def of_output(self, output: torch.Tensor) -> torch.Tensor:
        return torch.einsum("bthl,hsl->bths", output, self._values).contiguous()
