"""PyTorch's CPU scaled_dot_product_attention as a contestant; contestant.cpp has the protocol.

Its one argument is kvattn's introduction for the same cell, with `format` and `threads`.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

Attend = Callable[[Tensor, Tensor], Tensor]  # takes K and V


class Problem:
    """Unit-normal operands, laid out as kvattn's benchmark has them."""

    def __init__(self, facts: dict[str, Any], device: torch.device) -> None:
        self.device, self.dtype = device, DTYPES[facts["format"]]
        self.queries, self.keys, self.causal = facts["queries"], facts["keys"], facts["causal"]

        def token_major(tokens: int, heads: int, size: int) -> Tensor:
            shape = (facts.get("batches", 1), tokens, heads, size)
            return torch.randn(shape, device=device).to(self.dtype).transpose(1, 2)

        self.q = token_major(self.queries, facts["heads"], facts["key_size"])
        k = token_major(self.keys, facts["kv_heads"], facts["key_size"])
        v = token_major(self.keys, facts["kv_heads"], facts["value_size"])
        self.caches = [
            (copy, copy[..., : facts["value_size"]] if facts.get("v_inside_k") else v.clone())
            for copy in (k.clone() for _ in range(facts["caches"]))
        ]

    def mask(self) -> Tensor | None:
        if not self.causal or self.queries == 1:
            return None
        shape = (self.queries, self.keys)
        hidden = torch.full(shape, -torch.inf, dtype=self.dtype, device=self.device)
        return hidden.triu(self.keys - self.queries + 1)

    def plain_call(self) -> Attend:
        # Its own causal mask is quicker, but lines the first query up with the first key.
        is_causal = self.causal and self.queries == self.keys
        mask = None if is_causal else self.mask()
        return lambda k, v: scaled_dot_product_attention(
            self.q, k, v, mask, is_causal=is_causal, enable_gqa=True
        )

    def error(self, attend: Attend) -> float:
        """The worse of two rows: the first query of the first head, and the last of the last."""
        k, v = self.caches[0]
        output = attend(k, v).reshape(*self.q.shape[:3], -1)
        errors = []
        for row, hidden in ((0, self.queries - 1 if self.causal else 0), (-1, 0)):
            keys, values = (each[0, row, : self.keys - hidden].cpu().double() for each in (k, v))
            logits = keys @ self.q[0, row, row].cpu().double() / keys.shape[-1] ** 0.5
            expected = logits.softmax(0) @ values
            difference = output[0, row, row].cpu() - expected
            errors.append(difference.square().sum() / expected.square().sum())
        return torch.stack(errors).max().item()

    def seconds_per_call(self, attend: Attend, rounds: int = 1) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(rounds):
            for cache in self.caches:
                attend(*cache)
        self._synchronize()
        return (time.perf_counter() - start) / (rounds * len(self.caches))

    def _synchronize(self) -> None:
        if self.device.type == "cuda":  # ROCm's devices too
            torch.cuda.synchronize(self.device)


def main() -> None:
    facts = json.loads(sys.argv[1])
    torch.set_num_threads(facts["threads"])
    problem = Problem(facts, torch.device("cpu"))
    attend = problem.plain_call()
    print(json.dumps(facts | {"error": problem.error(attend), "workspace_bytes": None}), flush=True)
    for _ in sys.stdin:
        print(json.dumps({"seconds": problem.seconds_per_call(attend)}), flush=True)


if __name__ == "__main__":
    main()
