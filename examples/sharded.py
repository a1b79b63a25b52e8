"""One context across processes: each rank holds a shard of the cache.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py

All ranks see every query. Each attends to its own keys, and they merge their partial results, so
a step sends one row for each head however long the context is.
"""

import torch
import torch.distributed as dist

import kvattn

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 64
PROMPT_TOKENS, NEW_TOKENS = 4096, 16
MOST_ERROR = 1e-3  # q8_0's own is about 6e-5


def gathered(own: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return parts


def attend_to_all_shards(shard: kvattn.KVCache, query: torch.Tensor) -> torch.Tensor:
    # A new token sees every key, so the order of the keys does not matter.
    output, lse = shard.attend(0, query, is_causal=False, return_lse=True)
    return kvattn.merge(gathered(output), gathered(lse))


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Stand-ins for a model's activations, which are the same on every rank.
    torch.manual_seed(0)
    keys, values = torch.randn(2, 1, KV_HEADS, PROMPT_TOKENS + NEW_TOKENS, HEAD_SIZE)
    keys += torch.randn(HEAD_SIZE)
    queries = torch.randn(NEW_TOKENS, 1, HEADS, 1, HEAD_SIZE)

    # Token t belongs to rank t % ranks, which keeps the shards even as they grow.
    shard = kvattn.KVCache(1, KV_HEADS, HEAD_SIZE, "q8_0")
    own = slice(rank, PROMPT_TOKENS, ranks)
    shard.append(0, keys[:, :, own], values[:, :, own])

    worst = 0.0
    for position, query in enumerate(queries, PROMPT_TOKENS):
        new, seen = slice(position, position + 1), slice(position + 1)
        if position % ranks == rank:
            shard.append(0, keys[:, :, new], values[:, :, new])
        output = attend_to_all_shards(shard, query)

        expected = torch.nn.functional.scaled_dot_product_attention(
            query, keys[:, :, seen], values[:, :, seen], enable_gqa=True
        )
        worst = max(worst, ((output - expected).norm() / expected.norm()).item() ** 2)

    print(f"Rank {rank} holds {shard.length()} tokens; the merged error is {worst:.1e}\n", end="")
    dist.destroy_process_group()
    if not worst < MOST_ERROR:
        raise SystemExit("That is too much")


if __name__ == "__main__":
    main()
