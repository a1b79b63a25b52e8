"""Speed of kvattn's own cache in each format, beside f16 in the same run.

python -m bench.cache attention    one query and a prompt, on sealed pages
python -m bench.cache prompt       what sealing adds to a model's prompt, and the cache's peak
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tabulate import tabulate

import kvattn

HEADS, KV_HEADS, SIZE = 32, 8, 128
STEP_TOKENS = 1024
PROMPT_QUERIES, PROMPT_KEYS = 512, 8192
WALKED_BYTES = 256 << 20  # so that calls miss the processor's caches, as a model's layers do
MIB = 2**20


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def filled(formats: str, tokens: int, layers: int) -> kvattn.KVCache:
    random = np.random.default_rng(0)
    cache = kvattn.KVCache(layers, KV_HEADS, SIZE, formats)
    for _ in range(tokens // STEP_TOKENS):
        rows = random.standard_normal((2, 1, KV_HEADS, STEP_TOKENS, SIZE), np.float32)
        for layer in range(layers):
            cache.append(layer, *rows)
    return cache


def decode_timer(formats: str, tokens: int) -> Callable[[], float]:
    layer_bytes = kvattn.KVCache(1, KV_HEADS, SIZE, formats).token_bytes * tokens
    cache = filled(formats, tokens, math.ceil(WALKED_BYTES / layer_bytes))
    query = np.random.default_rng(1).standard_normal((1, HEADS, 1, SIZE), np.float32)
    calls = [partial(cache.attend, layer, query) for layer in range(cache.layers)]
    return lambda: sum(map(seconds_of, calls)) / len(calls)


def prefill_timer(formats: str) -> Callable[[], float]:
    cache = filled(formats, PROMPT_KEYS, 1)
    shape = (1, HEADS, PROMPT_QUERIES, SIZE)
    query = np.random.default_rng(1).standard_normal(shape, np.float32)
    return partial(seconds_of, partial(cache.attend, 0, query))


def best_of(timers: list[Callable[[], float]], rounds: int) -> list[float]:
    runs = [[timer() for timer in timers] for _ in range(rounds)]
    return [min(own) for own in zip(*runs, strict=True)]


def compare_attention(names: list[str], tokens: int, rounds: int) -> str:
    decode = best_of([decode_timer(name, tokens) for name in names], 5 * rounds)
    prefill = best_of([prefill_timer(name) for name in names], rounds)
    rows = [
        (name, 1e3 * one, one / decode[0], 1e3 * many, many / prefill[0])
        for name, one, many in zip(names, decode, prefill, strict=True)
    ]
    headings = ("Format", "One query, ms", "Of f16's", f"{PROMPT_QUERIES} queries, ms", "Of f16's")
    return tabulate(rows, headings, "github", floatfmt=("", ".2f", ".2f", ".0f", ".2f"))


def read_prompt(model: Any, formats: str, tokens: int) -> tuple[float, float, float, float]:
    """Seconds in all and in the cache's appends, which seal; the sealed and the peak MiB."""
    import torch

    from kvattn.transformers import KVattnCache

    appending, peak = 0.0, 0

    class Watched(KVattnCache):
        def update(self, *args: Any, **kwargs: Any) -> Any:
            nonlocal appending, peak
            start = time.perf_counter()
            states = super().update(*args, **kwargs)
            appending += time.perf_counter() - start
            peak = max(peak, self.allocated_bytes)
            return states

    cache = Watched(model.config, formats)
    ids = torch.randint(100, 1000, (1, tokens - 1), generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        # One more token seals the last layer.
        calls = [partial(model, part, cache=cache, logits_to_keep=1) for part in (ids, ids[:, :1])]
        seconds = sum(map(seconds_of, calls))
    return seconds, appending, cache.allocated_bytes / MIB, peak / MIB


def compare_prompts(name: str, names: list[str], tokens: int) -> str:
    from transformers import AutoModelForCausalLM

    import kvattn.transformers  # noqa: F401  (it registers the attention)

    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="kvattn", dtype="float32"
    )
    rows = []
    for formats in names:
        seconds, appending, sealed, peak = read_prompt(model, formats, tokens)
        rows.append((formats, seconds, 100 * appending / seconds, sealed, peak))
    headings = ("Format", "Seconds", "% in appends", "MiB at the end", "Peak MiB")
    return tabulate(rows, headings, "github", floatfmt=".1f")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("attention", "prompt"))
    parser.add_argument("--formats", default="q8_0,q4_0,kv5,kv4,kv3,kv2")
    parser.add_argument("--tokens", type=int, help="default: 32768, or 8192 for a prompt")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    names = ["f16", *options.formats.split(",")]
    if options.what == "attention":
        print(compare_attention(names, options.tokens or 32768, options.rounds))
    else:
        print(compare_prompts(options.model, names, options.tokens or 8192))


if __name__ == "__main__":
    main()
