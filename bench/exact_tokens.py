"""What the plug-in's exact tokens gain and cost in a q4_0 cache, in the current llama-cpp-python.

python -m bench.exact_tokens quality [MODEL.gguf] [--batch 32] [--sequences 1]
python -m bench.exact_tokens speed [MODEL.gguf] [--depth 8192]
"""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

import kvattn
from bench import whole_model
from bench.whole_model import FLASH_ON, NEW_TOKENS, PROMPT_TOKENS, Contestant
from kvattn._advise import text
from kvattn._advise.gguf import hosts, study, trials
from scripts import models

FORMATS = "q4_0"
PASSAGE_TOKENS = 2048


def create_contexts(bindings: Any, model: Any, tokens: int, **options: object) -> dict[str, Any]:
    """The host's are created first, and so keep its attention."""

    def create(formats: str, exact_tokens: str = "") -> Any:
        os.environ["KVATTN_EXACT_TOKENS"] = exact_tokens
        return bindings.Context(model, formats, tokens, flash_attn_type=FLASH_ON, **options)

    contexts = {"host, f16": create("f16"), "host": create(FORMATS)}
    kvattn.enable_llama_cpp()
    ours = {"kvattn, f16": create("f16"), "kvattn, no exact tokens": create(FORMATS, "0")}
    return contexts | ours | {"kvattn": create(FORMATS)}


def predict(context: Any, passages: list[list[int]], batch: int) -> NDArray[np.float32]:
    """By sequence and token, for the second halves."""
    step, half, found = batch // len(passages), PASSAGE_TOKENS // 2, []
    for first in range(0, PASSAGE_TOKENS, step):
        tokens = {i: passage[first : first + step] for i, passage in enumerate(passages)}
        logits = context.decode(tokens, every=first >= half)
        if first >= half:
            found.append(logits.reshape(len(passages), step, -1))
    return np.concatenate(found, axis=1)[:, :-1]


def quality(bindings: Any, model: Any, options: argparse.Namespace) -> None:
    count = options.sequences
    chosen = trials.make_trials(
        text.default_text(), lambda piece: len(model.tokenize(piece)), PASSAGE_TOKENS, count
    )
    passages = [model.tokenize(trial.text)[:PASSAGE_TOKENS] for trial in chosen]
    contexts = create_contexts(
        bindings, model, count * PASSAGE_TOKENS, n_seq_max=count, kv_unified=True
    )
    expected = predict(contexts["host, f16"], passages, options.batch)
    rows = []
    for name in ("host", "kvattn"):
        actual, parts = predict(contexts[name], passages, options.batch), []
        for trial, passage, *both in zip(chosen, passages, expected, actual, strict=True):
            following = np.array(passage[PASSAGE_TOKENS // 2 + 1 :], np.int32)
            by_token = study.compare(*(hosts.Prediction(following, one, "") for one in both))
            parts.append(np.split(by_token[0], [trial.prose_rows]))
        rows.append((name, *(np.hstack(kind).mean() for kind in zip(*parts, strict=True))))
    print(tabulate(rows, (FORMATS, "KL, prose", "KL, recall"), floatfmt=".5f"))


def speed(bindings: Any, model: Any, options: argparse.Namespace) -> None:
    tokens = list(
        itertools.islice(itertools.cycle(model.tokenize(text.default_text())), options.depth)
    )
    contexts = create_contexts(bindings, model, options.depth + 2 * PROMPT_TOKENS)
    for name in ("kvattn", "kvattn, f16"):
        whole_model.fill(contexts[name], tokens, is_unified=False)
    contexts["host, f16"].copy_cache_of(contexts.pop("kvattn, f16"))
    for name in ("host", "kvattn, no exact tokens"):
        contexts[name].copy_cache_of(contexts["kvattn"])
    contestants = {
        name: Contestant(context, FORMATS, FLASH_ON, name.startswith("kvattn"))
        for name, context in contexts.items()
    }
    for number in range(options.rounds):
        for one in contestants.values():
            if one.is_ours or number == 0:  # a turn takes the host minutes
                one.take_turn(tokens)
    rows = [
        (name, PROMPT_TOKENS / one.prompt_seconds, NEW_TOKENS / one.generation_seconds)
        for name, one in contestants.items()
    ]
    print(tabulate(rows, (FORMATS, "Prompt, t/s", "Generation, t/s"), floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=("quality", "speed"))
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--batch", type=int, default=32, choices=(32, 128, 512))
    parser.add_argument("--sequences", type=int, default=1, choices=(1, 2, 4, 8))
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    measure = quality if options.measure == "quality" else speed
    measure(*whole_model.load(options.model or models.smollm2()), options)


if __name__ == "__main__":
    main()
