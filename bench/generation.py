"""Speed and memory of `generate` in transformers, and the cost of a call from Python.

python -m bench.generation [MODEL ...] [--tokens 128,8192] [--peers fp8,hqq]

Each peer is a backend of transformers' quantized cache. All but fp8 need a package of their own.
"""

import argparse
import ctypes
import gc
import json
import math
import re
import statistics
import subprocess
import time
import timeit
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, StoppingCriteria

import kvattn
from kvattn.transformers import KVattnCache, disable, enable

MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"]
DEFAULT = "default"
OURS = ("q8_0", "kv4")
HEADINGS = (
    "Depth",
    "Cache",
    "Prompt, tokens/s",
    "Times the best peer",
    "Generation, tokens/s",
    "Times the best peer",
    "Stated MiB",
    "Resident MiB",
)
SHORT_TOKENS, NEW_TOKENS = 128, 32
MOST_ROUNDS = 15
MIB = 2**20


def resident_bytes(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


class Watcher(StoppingCriteria):
    """Times each token. The peak of memory starts afresh at the second, which seals the prompt."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = time.perf_counter()

    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        self.seconds.append(time.perf_counter() - self._start)
        if len(self.seconds) == 2:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self._start = time.perf_counter()
        return torch.zeros(len(input_ids), dtype=torch.bool)


@dataclass(frozen=True)
class Run:
    prompt_seconds: float
    token_seconds: float
    stated_bytes: float
    """NaN for transformers' quantized cache, which states none."""
    resident_bytes: int
    """How far the process's peak rose, once the prompt was sealed."""


def generate(model: Any, contestant: str, tokens: int) -> Run:
    options: dict[str, Any] = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    disable(model)
    if contestant in OURS:
        enable(model, contestant)
    elif contestant != DEFAULT:
        options |= {"cache_implementation": "quantized", "cache_config": {"backend": contestant}}
    ids = torch.randint(100, 1000, (1, tokens - NEW_TOKENS))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes("VmRSS")
    watcher = Watcher()
    cache = model.generate(
        ids, do_sample=False, stopping_criteria=[watcher], return_dict_in_generate=True, **options
    ).cache
    rise = resident_bytes("VmHWM") - before
    stated = math.nan
    if isinstance(cache, KVattnCache):
        stated = cache.allocated_bytes
    elif contestant == DEFAULT:
        stated = sum(keys.nbytes + values.nbytes for keys, values, _ in cache)
    prompt, *steps = watcher.seconds
    return Run(prompt, statistics.median(steps), stated, rise)


def compare_caches(model: Any, contestants: list[str], tokens: int, rounds: int) -> list[list[Any]]:
    """The contestants take turns, and each figure is the median of their rounds."""
    for contestant in contestants:
        generate(model, contestant, SHORT_TOKENS)
    runs = [[generate(model, one, tokens) for one in contestants] for _ in range(rounds)]
    medians = [
        Run(*map(statistics.median, zip(*map(astuple, own), strict=True)))
        for own in zip(*runs, strict=True)
    ]
    peers = [run for one, run in zip(contestants, medians, strict=True) if one not in OURS]
    rows = []
    for contestant, run in zip(contestants, medians, strict=True):
        row: list[Any] = [tokens, contestant]
        for count, name in ((tokens - NEW_TOKENS, "prompt_seconds"), (1, "token_seconds")):
            seconds = getattr(run, name)
            row += [count / seconds, min(getattr(peer, name) for peer in peers) / seconds]
        rows.append([*row, run.stated_bytes / MIB, run.resident_bytes / MIB])
    return rows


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
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", default=f"{SHORT_TOKENS},8192", help="depths, with commas")
    parser.add_argument("--peers", default="fp8")
    parser.add_argument("--dtype", default="auto", help="of the weights (default: the file's)")
    parser.add_argument("--rounds", type=int, default=1, help="at 8,192 tokens; more at fewer")
    options = parser.parse_args()
    contestants = [DEFAULT, *options.peers.split(","), *OURS]
    print(compare_calls(), flush=True)
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype)
        rows = []
        for tokens in map(int, options.tokens.split(",")):
            rounds = options.rounds * min(max(8192 // tokens, 1), MOST_ROUNDS)
            rows += compare_caches(model, contestants, tokens, rounds)
        formats = ("", "", ".0f", ".2f", ".1f", ".2f", ".1f", ".1f")
        table = tabulate(rows, HEADINGS, "github", floatfmt=formats)
        print(f"\n{name}, {model.dtype}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
