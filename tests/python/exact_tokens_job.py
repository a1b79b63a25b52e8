"""What llama.cpp does to its cache, with the plug-in's exact tokens on and off.

Arguments: a scenario and a model's path. It prints each run's divergence from an f16 cache, for
the tokens that follow the event. Every scenario leaves the copies of one text over cells that then
hold another, or the same at other positions, so a stale copy would cost far more than q4_0 does.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import kvattn
from scripts import texts
from scripts.llama_context import Context, Model

PATH = Path(sys.argv[2])
UNIFIED = {"n_seq_max": 2, "kv_unified": True}

kvattn.enable_llama_cpp()
model = Model(PATH)
ONE, TWO = (model.tokenize(texts.licence(name))[200:] for name in ("GPL-3", "MPL-2.0"))


def context_shift(create):
    context = create()
    context.decode({0: ONE[:150]})
    context.shift(0, 4, 60)
    return context.decode({0: ONE[150:182]}, every=True)


def rejected_draft(create):
    context = create()
    context.decode({0: ONE[:60]})
    context.decode({0: TWO[:40]})
    context.truncate(0, 60)
    return np.concatenate(
        [context.decode({0: ONE[i : i + 8]}, every=True) for i in range(60, 92, 8)]
    )


def restored_slot(create):
    context = create(**UNIFIED)
    context.decode({0: ONE[:100]})
    saved = context.save(0)
    context.truncate(0, 0)
    context.decode({1: TWO[:100]})
    context.truncate(1, 0)
    context.restore(0, saved)
    return context.decode({0: ONE[100:132]}, every=True)


def copied_prefix(create):
    """Between two streams, where llama.cpp copies the bytes."""
    context = create(n_seq_max=2)
    context.decode({0: ONE[:80], 1: TWO[:80]})
    context.truncate(1, 0)
    context.share(0, 1)
    return context.decode({1: ONE[80:112]}, every=True)


def two_contexts(create):
    contexts = create(), create()
    for first in (0, 40):
        for context, text in zip(contexts, (ONE, TWO), strict=True):
            context.decode({0: text[first : first + 40]})
    contexts[1].copy_cache_of(contexts[0])
    return contexts[1].decode({0: ONE[80:112]}, every=True)


def reloaded_model(create):
    global model
    context = create()
    context.decode({0: ONE[:80]})
    saved = context.save(0)
    context.truncate(0, 0)
    context.decode({0: TWO[:80]})
    context.close()
    model.close()
    model = Model(PATH)
    context = create()
    context.restore(0, saved)
    return context.decode({0: ONE[80:112]}, every=True)


def long_prompt_in_another_slot(create):
    context = create(**UNIFIED)
    context.decode({0: ONE[:100]})
    for first in (0, 150):
        context.decode({1: TWO[first : first + 150]})
    return context.decode({0: ONE[100:132]}, every=True)


def sliding_window(create):
    """Far more tokens than the ring has cells."""
    context = create(swa_full=False, n_ubatch=16)
    context.decode({0: ONE[:500]})
    return context.decode({0: ONE[500:700]}, every=True)


def log_probabilities(formats, exact_tokens):
    os.environ["KVATTN_EXACT_TOKENS"] = exact_tokens
    scenario = globals()[sys.argv[1]]
    logits = scenario(lambda **options: Context(model, formats, 1024, flash_attn_type=1, **options))
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)


expected = log_probabilities("f16", "0")
runs = (log_probabilities("q4_0", setting) for setting in ("", "0"))
print(json.dumps([(np.exp(expected) * (expected - run)).sum(axis=1).mean() for run in runs]))
