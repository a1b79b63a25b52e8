"""Runs one job in llama-cpp-python, and prints its result as JSON.

Arguments: `enable` or `plain`, the job's name, the model's path, and the job's own.
"""

import json
import sys
from pathlib import Path

import llama_cpp
import numpy as np

from scripts import texts
from scripts.llama_context import TYPES, Context, Model


def answer(path):
    """The fact comes first, so the answer needs attention over all the text after it."""
    types = {"type_k": TYPES["q8_0"], "type_v": TYPES["q4_0"]}
    model = llama_cpp.Llama(str(path), n_ctx=4096, n_threads=2, flash_attn=True, **types)
    text = " ".join(texts.licence("GPL-3").split()[:2000])
    fact = "secret word is yellow"
    prompt = f"The {fact} pineapple.\n\n{text}\n\nAs I said at first, the {fact}"
    reply = model(prompt, max_tokens=4, temperature=0)
    model.close()
    return {"text": reply["choices"][0]["text"], "prompt_tokens": reply["usage"]["prompt_tokens"]}


def without_flash_attention(path):
    return llama_cpp.Llama(str(path))("Hello", max_tokens=1)["usage"]


def embed(path):
    model = llama_cpp.Llama(str(path), embedding=True, flash_attn=True, n_threads=2)
    return model.embed(" ".join(texts.licence("GPL-3").split()[:400]), normalize=True)


def one_sequence(path, formats, output):
    """Small batches in a large cache, so that a copy of it would show in the compute buffer."""
    model = Model(path)
    tokens = model.tokenize(texts.licence("GPL-3"))
    context = Context(model, formats, 8192, n_ubatch=16)
    steps = [tokens[first : first + 16] for first in range(0, 288, 16)]
    steps += [[token] for token in tokens[288:304]]
    np.save(output, np.concatenate([context.decode({0: step}) for step in steps]))
    context.close()
    return len(steps)


def many_sequences(path, output):
    model = Model(path)
    texts_of = [model.tokenize(texts.licence(name)) for name in ("GPL-3", "MPL-2.0", "Apache-2.0")]
    streams = [iter(tokens) for tokens in (*texts_of, texts_of[0][2000:])]
    context = Context(model, "f16", 2048, n_seq_max=4, kv_unified=True)
    logits = []

    def step(**counts):
        sequences = {"abcd".index(name): count for name, count in counts.items()}
        tokens = {i: [next(streams[i]) for _ in range(count)] for i, count in sequences.items()}
        logits.append(context.decode(tokens))

    step(a=150)
    context.share(0, 1)
    context.share(0, 2)
    step(a=40, b=40, c=40)
    step(a=3, b=130, c=17)
    for _ in range(6):
        step(a=1, b=1, c=1)
    context.truncate(1, 0)
    step(d=60)  # into the cells that this has freed
    step(a=20, c=20, d=20)
    for _ in range(6):
        step(a=1, c=1, d=1)
    np.save(output, np.concatenate(logits))
    context.close()


way_in, job, model_path, *arguments = sys.argv[1:]
if way_in == "enable":
    import kvattn

    kvattn.enable_llama_cpp()
print(json.dumps(globals()[job](Path(model_path), *arguments)))
