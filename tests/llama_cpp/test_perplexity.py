"""SmolLM2's perplexity on real text, with no exact tokens, against the host's own."""

import functools

import pytest

from scripts import plugin

TOLERANCE = 0.005


@pytest.fixture(scope="module")
def stock_perplexity(perplexity_of):
    return functools.cache(functools.partial(perplexity_of, plugin.STOCK))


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
    perplexity_of, stock_perplexity, build, k_format, v_format, precision
):
    variables = {} if precision == "default" else {"KVATTN_PRECISION": precision}
    ours, _ = perplexity_of(
        plugin.kvattn_run(build, KVATTN_EXACT_TOKENS="0", **variables), k_format, v_format
    )
    stock, _ = stock_perplexity(k_format, v_format)
    print(f"\nperplexity {ours:.4f}, without the plug-in {stock:.4f} ({ours / stock - 1:+.3%})")

    assert stock < 25, "the model was converted wrongly, so agreement would show nothing"
    assert ours == pytest.approx(stock, rel=TOLERANCE)
