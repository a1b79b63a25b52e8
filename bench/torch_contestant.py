"""PyTorch's CPU scaled_dot_product_attention as a contestant; contestant.cpp has the protocol.

Its one argument is kvattn's introduction for the same cell, with `format` and `threads`.
"""

import json
import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention


def main() -> None:
    facts = json.loads(sys.argv[1])
    torch.set_num_threads(facts["threads"])
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[facts["format"]]
    queries, keys = facts["queries"], facts["keys"]

    def token_major(tokens: int, heads: int, size: int) -> torch.Tensor:
        return torch.randn(1, tokens, heads, size).to(dtype).transpose(1, 2)

    q = token_major(queries, facts["heads"], facts["key_size"])
    k = token_major(keys, facts["kv_heads"], facts["key_size"])
    v = token_major(keys, facts["kv_heads"], facts["value_size"])
    caches = [(k.clone(), v.clone()) for _ in range(facts["caches"])]

    # Its own causal mask is quicker, but lines the first query up with the first key.
    is_causal = facts["causal"] and queries == keys
    mask = None
    if facts["causal"] and not is_causal and queries > 1:
        mask = torch.full((queries, keys), -torch.inf, dtype=dtype).triu(keys - queries + 1)

    def attend(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    # The last query sees every key.
    logits = k[0, 0].double() @ q[0, 0, -1].double() / facts["key_size"] ** 0.5
    expected = logits.softmax(0) @ v[0, 0].double()
    error = (attend(k, v)[0, 0, -1] - expected).square().sum() / expected.square().sum()
    print(json.dumps(facts | {"error": error.item(), "workspace_bytes": None}), flush=True)

    for _ in sys.stdin:
        start = time.perf_counter()
        for cache in caches:
            attend(*cache)
        print(json.dumps({"seconds": (time.perf_counter() - start) / len(caches)}), flush=True)


if __name__ == "__main__":
    main()
