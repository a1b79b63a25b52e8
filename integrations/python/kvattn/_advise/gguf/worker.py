"""One run in llama-cpp-python, apart from the command, since llama.cpp may abort.

Arguments: MODEL TEXT, to print the number of tokens; or also TOKENS PAIR RESULT, to predict.
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from kvattn import enable_llama_cpp
from kvattn._advise.text import STEP_TOKENS
from kvattn._formats import split_pair

llama_cpp = import_module("llama_cpp")


def _predict(model: str, text: bytes, tokens: int, pair: str, result: str) -> None:
    key, value = (getattr(llama_cpp, f"GGML_TYPE_{name.upper()}") for name in split_pair(pair))
    enable_llama_cpp()
    llama = llama_cpp.Llama(
        model,
        n_ctx=tokens,
        n_batch=STEP_TOKENS,
        n_gpu_layers=-1,  # as llama-server would
        flash_attn=True,
        swa_full=False,
        type_k=key,
        type_v=value,
        logits_all=True,
    )
    ids = llama.tokenize(text)[:tokens]
    llama.eval(ids)
    first = tokens // 2
    with Path(result).open("wb") as file:
        np.savez(file, following=ids[first + 1 :], logits=llama.scores[first : tokens - 1])


def main(model: str, path: str, *task: str) -> None:
    text = Path(path).read_bytes()
    if task:
        tokens, pair, result = task
        _predict(model, text, int(tokens), pair, result)
    else:
        print(len(llama_cpp.Llama(model, vocab_only=True).tokenize(text)))


if __name__ == "__main__":
    main(*sys.argv[1:])
