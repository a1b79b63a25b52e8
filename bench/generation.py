"""Speed and memory of `generate` in transformers, and the cost of a call from Python.

python -m bench.generation [MODEL] [--tokens 8192]
"""

import argparse
import ctypes
import json
import re
import statistics
import subprocess
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, DynamicCache, StoppingCriteria

import kvattn
from kvattn.transformers import KVattnCache

NEW_TOKENS = 32
MIB = 2**20


def resident_bytes(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


class Watcher(StoppingCriteria):
    """Notes when each token comes, and starts the peak of memory afresh after the prompt."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        if len(self.times) == 1:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def generate(model: Any, formats: str | None, tokens: int) -> tuple[float, float, int, int]:
    """The rates for the prompt and for new tokens; the cache's bytes, and the peak's rise."""
    model.set_attn_implementation("kvattn" if formats else "sdpa")
    ids = torch.randint(100, 1000, (1, tokens - NEW_TOKENS))
    cache = KVattnCache(model.config, formats) if formats else DynamicCache(config=model.config)
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes("VmRSS")
    watcher = Watcher()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(ids, cache=cache, do_sample=False, stopping_criteria=[watcher], **lengths)
    start, first, *_, last = watcher.times
    if isinstance(cache, KVattnCache):
        stated = cache.allocated_bytes
    else:
        stated = sum(keys.nbytes + values.nbytes for keys, values, _ in cache)
    rise = resident_bytes("VmHWM") - before
    return ids.numel() / (first - start), (NEW_TOKENS - 1) / (last - first), stated, rise


def compare_caches(name: str, tokens: int, rounds: int) -> str:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    contestants = (None, "f16", "q8_0", "q4_0")
    for formats in contestants:
        generate(model, formats, 2 * NEW_TOKENS)
    runs = [[generate(model, formats, tokens) for formats in contestants] for _ in range(rounds)]
    rows = []
    for formats, own in zip(contestants, zip(*runs, strict=True), strict=True):
        prompt, new, stated, rise = map(statistics.median, zip(*own, strict=True))
        rows.append((formats or "transformers", prompt, new, stated / MIB, rise / MIB))
    headings = ("Cache", "Prompt, tokens/s", "Generation, tokens/s", "Stated MiB", "Peak MiB")
    return tabulate(rows, headings, "github", floatfmt=".1f")


def compare_calls() -> str:
    command = [str(kvattn.plugin_path().parents[1] / "bin" / "kvattn"), "bench", "--json"]
    shape = "--heads 4 --kv-heads 1 --head-size 64 --queries 1 --keys 4 --mask none"
    flags = f"{shape} --formats f32 --threads 1 --repeats 200".split()
    native = json.loads(subprocess.check_output(command + flags, stderr=subprocess.DEVNULL))
    q, k = torch.randn(1, 4, 1, 64), torch.randn(1, 1, 4, 64)
    cache = kvattn.KVCache(1, 1, 64, "f32")
    cache.append(0, k, k)
    calls: dict[str, Callable[[], object]] = {
        "attention, NumPy": partial(kvattn.attention, q.numpy(), k.numpy(), k.numpy()),
        "attention, PyTorch": partial(kvattn.attention, q, k, k),
        "KVCache.attend, PyTorch": partial(cache.attend, 0, q),
    }
    kvattn.set_num_threads(1)
    rows = [("C", native["shapes"][0]["results"][0]["milliseconds"] * 1e3)]
    rows += [
        (name, min(timeit.repeat(call, number=1000, repeat=50)) * 1e3)
        for name, call in calls.items()
    ]
    kvattn.set_num_threads(0)
    return tabulate(rows, ("A small call", "µs"), "github", floatfmt=".1f")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(compare_calls(), end="\n\n", flush=True)
    print(compare_caches(options.model, options.tokens, options.rounds))


if __name__ == "__main__":
    main()
