"""SmolLM2's perplexity on real text, against the same run without the plug-in."""

import functools
import re

import pytest
from kernel_log import assert_plugin_ran

from scripts import plugin, texts

TOLERANCE = 0.005
CHUNK_TOKENS = 512  # llama.cpp scores the second half of each chunk
# In a quantized cache a last-bit difference flips roundings, so llama.cpp's own result moves with
# its BLAS code path: by 0.4% over 511 scored tokens. More chunks average that out.
CHUNKS_BY_K_FORMAT = {"f16": 2, "q8_0": 4}


@pytest.fixture(scope="module")
def perplexity(run_llama, smollm2, tmp_path_factory):
    text = tmp_path_factory.mktemp("perplexity") / "text.txt"
    text.write_text(texts.licence("GPL-3"))

    def measure(launcher, k_format, v_format):
        chunks = CHUNKS_BY_K_FORMAT[k_format]
        task = ("-m", smollm2, "-f", text, "-c", CHUNK_TOKENS, "--chunks", chunks)
        flags = ("-fa", "on", "-ctk", k_format, "-ctv", v_format)
        result = run_llama(launcher, "llama-perplexity", *task, *flags)
        if launcher is not plugin.STOCK:
            assert_plugin_ran(result.stderr, k_format, v_format)
        return float(re.search(r"Final estimate: PPL = (\S+)", result.stderr)[1])

    return measure


@pytest.fixture(scope="module")
def stock_perplexity(perplexity):
    return functools.cache(functools.partial(perplexity, plugin.STOCK))


@pytest.mark.parametrize(
    ("k_format", "v_format", "precision"),
    [
        ("f16", "f16", "default"),
        ("q8_0", "q8_0", "default"),
        ("q8_0", "q4_0", "default"),
        ("q8_0", "q8_0", "exact"),
    ],
)
def test_perplexity_is_unchanged(
    perplexity, stock_perplexity, build, k_format, v_format, precision
):
    variables = {} if precision == "default" else {"KVATTN_PRECISION": precision}
    ours = perplexity(plugin.kvattn_run(build, **variables), k_format, v_format)
    stock = stock_perplexity(k_format, v_format)
    print(f"\nperplexity {ours:.4f}, without the plug-in {stock:.4f} ({ours / stock - 1:+.3%})")

    assert stock < 25, "the model was converted wrongly, so agreement would show nothing"
    assert ours == pytest.approx(stock, rel=TOLERANCE)
