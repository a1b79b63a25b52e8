"""Exact tokens in the current llama-cpp-python, against the same run without them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from scripts import llama_cpp_python, models

pytestmark = pytest.mark.current_host

ROOT = Path(__file__).parents[2]


def divergences(scenario, model):
    """With exact tokens and without, and the log."""
    path = os.pathsep.join(map(str, (llama_cpp_python.install(), ROOT)))
    result = subprocess.run(
        (sys.executable, Path(__file__).with_name("exact_tokens_job.py"), scenario, model),
        env=os.environ | {"PYTHONPATH": path, "KVATTN_LOG": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "tokens stay exact" in result.stderr
    print(f"\n{scenario}: {result.stdout}")
    return *json.loads(result.stdout), result.stderr


# What is restored or shifted has no copies, so only the new batch is exact.
@pytest.mark.parametrize(
    ("scenario", "most"),
    [
        ("context_shift", 1),
        ("restored_slot", 1),
        ("copied_prefix", 1),
        ("two_contexts", 1),
        ("reloaded_model", 1),
        ("rejected_draft", 0.01),
        ("long_prompt_in_another_slot", 0.01),
    ],
)
def test_no_stale_copy_is_read(scenario, most):
    exact, plain, _ = divergences(scenario, models.smollm2())
    assert exact < most * plain


def write_windowed_model(path):
    """A random Gemma 2 with SmolLM2's tokenizer. Its first layer has a window of 48 tokens."""
    width, random = 128, np.random.default_rng(0)
    fields = gguf.GGUFReader(models.smollm2()).fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    writer = gguf.GGUFWriter(path, "gemma2")
    writer.add_block_count(2)
    writer.add_context_length(1024)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(48)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)

    def add(name, rows=None):
        values = random.normal(size=(rows, width)) / width**0.5 if rows else np.ones(width)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))

    add("token_embd", len(tokens))
    add("output_norm")
    for layer in range(2):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            add(f"blk.{layer}.{name}", width)
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            add(f"blk.{layer}.{name}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_sliding_windows_cells_are_used_again(tmp_path):
    write_windowed_model(tmp_path / "windowed.gguf")
    exact, plain, log = divergences("sliding_window", tmp_path / "windowed.gguf")
    assert "SWA KV cache, size = 256 cells" in log
    assert exact < plain / 2
