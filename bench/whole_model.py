"""A whole model in the current llama-cpp-python, with kvattn and with each of the host's settings.

python -m bench.whole_model [MODEL.gguf] [--depth 8192]
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tabulate import tabulate

import kvattn
from scripts import llama_cpp_python, models, texts

PROMPT_TOKENS, NEW_TOKENS, EXACT_TOKENS = 512, 32, 128
# In the unified cache, a second sequence takes so many cells after each of the first one's batches.
OTHER_TOKENS = 64
FLASH_OFF, FLASH_ON = 0, 1
OUR_FORMATS = ("f16", "q8_0", "q4_0")
# Without flash attention, the host cannot quantize V.
HOST_SETTINGS = (("q8_0", FLASH_ON), ("q8_0/f16", FLASH_OFF), ("f16", FLASH_ON), ("f16", FLASH_OFF))


@dataclass
class Contestant:
    context: Any
    formats: str
    flash: int
    is_ours: bool = False
    prompt_seconds: float = math.inf
    generation_seconds: float = math.inf

    def take_turn(self, tokens: list[int]) -> None:
        depth = self.context.length(0)
        start = time.perf_counter()
        self.context.decode({0: tokens[:PROMPT_TOKENS]})
        self.prompt_seconds = min(self.prompt_seconds, time.perf_counter() - start)
        self.context.truncate(0, depth)
        # The prompt has pushed out the exact tokens, which generation would otherwise not pay for.
        if self.is_ours and depth >= EXACT_TOKENS:
            self.context.truncate(0, depth - EXACT_TOKENS)
            self.context.decode({0: tokens[:EXACT_TOKENS]})
        start = time.perf_counter()
        for token in tokens[:NEW_TOKENS]:
            self.context.decode({0: [token]})
        self.generation_seconds = min(self.generation_seconds, time.perf_counter() - start)
        self.context.truncate(0, depth)


def fill(context: Any, tokens: list[int], is_unified: bool) -> None:
    for first in range(0, len(tokens), PROMPT_TOKENS):
        context.decode({0: tokens[first : first + PROMPT_TOKENS]})
        if is_unified:
            context.decode({1: tokens[:OTHER_TOKENS]})


def report(title: str, contestants: list[Contestant]) -> None:
    hosts = [one for one in contestants if not one.is_ours]
    best_prompt = min(one.prompt_seconds for one in hosts)
    best_generation = min(one.generation_seconds for one in hosts)
    rows = [
        (
            "kvattn" if one.is_ours else "host, flash attention " + ("off", "on")[one.flash],
            one.formats,
            PROMPT_TOKENS / one.prompt_seconds,
            best_prompt / one.prompt_seconds,
            NEW_TOKENS / one.generation_seconds,
            best_generation / one.generation_seconds,
        )
        for one in contestants
    ]
    headers = (title, "Cache", "Prompt, t/s", "of host's best", "Generation, t/s", "of host's best")
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n", flush=True)


def load(path: Path) -> tuple[Any, Any]:
    """Gives scripts.llama_context, and the model."""
    sys.path.insert(0, str(llama_cpp_python.install()))
    bindings = import_module("scripts.llama_context")
    import_module("llama_cpp._logger").set_verbose(False)
    return bindings, bindings.Model(path)


def contests(
    path: Path, depths: Sequence[int], unified_or_not: Sequence[bool], rounds: int
) -> Iterator[tuple[str, list[Contestant]]]:
    """A title and the timed contestants, for each kind of cache at depth 0, one other, or both."""
    bindings, model = load(path)
    text = itertools.cycle(model.tokenize(texts.licence("GPL-3")))
    tokens = list(itertools.islice(text, max(*depths, PROMPT_TOKENS)))

    def create(is_unified: bool, formats: str, flash: int, is_ours: bool = False) -> Contestant:
        room = max(depths) * (PROMPT_TOKENS + OTHER_TOKENS) // PROMPT_TOKENS + 2 * PROMPT_TOKENS
        sharing = {"n_seq_max": 4, "kv_unified": True} if is_unified else {}
        context = bindings.Context(model, formats, room, flash_attn_type=flash, **sharing)
        return Contestant(context, formats, flash, is_ours)

    # Contexts from before this call keep the host's attention, so one process serves all.
    hosts = {
        unified: [create(unified, *one) for one in HOST_SETTINGS] for unified in unified_or_not
    }
    kvattn.enable_llama_cpp()
    for is_unified, theirs in hosts.items():
        ours = {name: create(is_unified, name, FLASH_ON, is_ours=True) for name in OUR_FORMATS}
        contestants = [*ours.values(), *theirs]
        for depth in depths:
            for one in contestants:
                one.prompt_seconds = one.generation_seconds = math.inf
                if depth > 0 and one.flash == FLASH_ON and not one.is_ours:
                    one.context.copy_cache_of(ours[one.formats].context)  # which saves minutes
                else:
                    fill(one.context, tokens[:depth], is_unified)
            # Short turns are noisier, and get more rounds.
            for _ in range(rounds * (3 if depth == 0 else 1)):
                for one in contestants:
                    one.take_turn(tokens)
            yield f"{depth} deep, {'unified cache' if is_unified else 'one sequence'}", contestants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    path = options.model or models.smollm2()
    for title, contestants in contests(path, (0, options.depth), (False, True), options.rounds):
        report(title, contestants)


if __name__ == "__main__":
    main()
