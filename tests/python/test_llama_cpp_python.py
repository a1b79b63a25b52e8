"""The installed wheel in the current llama-cpp-python, as pip builds it."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from scripts import llama_cpp_python, models, plugin

ROOT = Path(__file__).parents[2]
KVATTN_RUN = (Path(sys.executable).parent / "kvattn", "run", "--")
LAYERS = 30
BOTH_WAYS = pytest.mark.parametrize("way_in", ["run", "enable"])

pytestmark = pytest.mark.current_host


def job(way_in, name, *arguments, model=models.smollm2, log="1", **variables):
    """Returns the job's result, and its log. `way_in` is host, run, enable, or run+enable."""
    launcher = plugin.Launcher(KVATTN_RUN if "run" in way_in else ())
    script = (Path(__file__).with_name("llama_job.py"), "enable" if "enable" in way_in else "plain")
    path = os.pathsep.join(map(str, (llama_cpp_python.install(), ROOT)))
    result = subprocess.run(
        launcher.command(Path(sys.executable), *script, name, model(), *arguments),
        env=launcher.environment() | {"PYTHONPATH": path, "KVATTN_LOG": log} | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert way_in != "host" or "kvattn: " not in result.stderr
    return json.loads(result.stdout), result.stderr


@pytest.fixture(scope="module")
def logits_of(tmp_path_factory):
    @functools.cache
    def logits_of(way_in, name, *arguments):
        """With no exact tokens, so that the cache is the host's own."""
        output = tmp_path_factory.mktemp("logits") / "logits.npy"
        result, log = job(way_in, name, *arguments, output, KVATTN_EXACT_TOKENS="0")
        return np.load(output).astype(np.float64), result, log

    return logits_of


def divergence(logits, expected):
    """The Kullback-Leibler divergence of each row."""
    ours, theirs = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (logits, expected))
    return (np.exp(theirs) * (theirs - ours)).sum(axis=1)


def assert_all_computed(log, formats, engines=("prefill", "decode")):
    """Returns the number of nodes."""
    k_format, _, v_format = formats.partition("/")
    kernels = {(k.engine, k.k_format, k.v_format) for k in plugin.kernels_in(log)}
    assert kernels == {(engine, k_format, v_format or k_format) for engine in engines}, log
    assert plugin.complaints_in(log) == []
    ((computed, seen),) = plugin.node_counts_in(log)
    assert computed == seen
    return computed


def compute_buffer(log):
    return float(re.findall(r"CPU compute buffer size = +([\d.]+) MiB", log)[-1])


@BOTH_WAYS
def test_a_long_prompt_is_answered_with_every_node_in_kvattn(way_in):
    reply, log = job(way_in, "answer")
    assert reply["prompt_tokens"] > 2000
    assert "pineapple" in reply["text"]
    batches = -(-reply["prompt_tokens"] // 512)
    assert assert_all_computed(log, "q8_0/q4_0") >= LAYERS * (batches + 1)


# The host rounds Q to suit K, and a last-bit difference flips roundings in a quantized cache.
@pytest.mark.parametrize(
    ("formats", "bound"), [("q8_0/q5_1", 5e-3), ("f8_e4m3", 5e-3), ("f32", 1e-5)]
)
def test_logits_agree_with_the_hosts(logits_of, formats, bound):
    expected, _, _ = logits_of("host", "one_sequence", formats)
    logits, steps, log = logits_of("enable", "one_sequence", formats)
    assert assert_all_computed(log, formats) == LAYERS * steps
    print(f"\nmean divergence from the host {divergence(logits, expected).mean():.1e}")
    assert divergence(logits, expected).mean() < bound


@BOTH_WAYS
def test_an_f32_cache_is_not_cast(logits_of, way_in):
    _, _, alone = logits_of("host", "one_sequence", "f32")
    _, _, log = logits_of(way_in, "one_sequence", "f32")
    assert_all_computed(log, "f32")
    print(f"\ncompute buffer {compute_buffer(log)} MiB, alone {compute_buffer(alone)}")
    copy_of_k = 8192 * 3 * 64 * 2 / 2**20
    assert compute_buffer(alone) - compute_buffer(log) > copy_of_k / 2


@BOTH_WAYS
def test_an_encoders_keys_and_values_are_not_cast(way_in):
    expected, _ = job("host", "embed", model=models.minilm)
    embedding, log = job(way_in, "embed", model=models.minilm)
    assert_all_computed(log, "f32", engines=["prefill"])
    assert np.dot(embedding, expected) > 0.9999


@pytest.mark.parametrize("way_in", ["run", "enable", "run+enable"])
def test_sequences_that_share_a_unified_cache_agree_with_the_host(logits_of, way_in):
    expected, _, alone = logits_of("host", "many_sequences")
    logits, _, log = logits_of(way_in, "many_sequences")
    assert_all_computed(log, "f16")
    assert divergence(logits, expected).max() < 1e-4

    # Flash attention was left at `auto`, and the host chose as it does alone.
    choices, usual = (re.findall(r"resolve_fused_ops: .*", text) for text in (log, alone))
    assert choices == usual
    assert any(re.search(r"(?i)rows.* enabled", line) for line in choices), choices


@pytest.mark.parametrize(("setting", "lines"), [("", 1), ("0", 0)])
def test_it_says_once_that_it_is_working(setting, lines):
    _, log = job("enable", "embed", model=models.minilm, log=setting)
    said = re.findall(r"kvattn: (.*)", log)
    assert len(said) == lines, said
    assert all(re.fullmatch(r"attention runs on cpu \w+, in ggml 1\.[\d.]+", line) for line in said)


@BOTH_WAYS
def test_flash_attention_left_off_is_explained_once(way_in):
    _, log = job(way_in, "without_flash_attention")
    assert log.count("kvattn: ") == 1
    assert "flash_attn=True" in plugin.unused_reason(log)
