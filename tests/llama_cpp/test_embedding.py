"""Encoders, which attend in both directions with no cache, at their full 512 tokens."""

import json

import numpy as np
import pytest
from kernel_log import assert_plugin_ran

from scripts import models, plugin, texts

MIN_COSINE = 0.9999
WORDS_IN_512_TOKENS = 424  # of this text, in the BERT vocabulary that both models use


@pytest.mark.parametrize("fetch", [models.minilm, models.e5_small])
def test_embedding_is_unchanged(run_llama, kvattn_run, fetch):
    model = fetch()
    text = " ".join(texts.licence("GPL-3").split()[:WORDS_IN_512_TOKENS])

    def embed(launcher):
        task = ("-m", model, "-p", text, "--embd-output-format", "array")
        result = run_llama(launcher, "llama-embedding", *task)
        assert "n_tokens = 512," in result.stderr
        (embedding,) = json.loads(result.stdout)
        return np.array(embedding) / np.linalg.norm(embedding), result.stderr

    stock, _ = embed(plugin.STOCK)
    ours, log = embed(kvattn_run)
    cosine = ours @ stock
    print(f"\ncosine to the embedding without the plug-in {cosine:.8f}")

    assert_plugin_ran(log, "f32", "f32")
    assert cosine >= MIN_COSINE
