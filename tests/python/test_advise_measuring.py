"""How kvattn advise and the quality benchmark read a cache, and count its bytes."""

import json

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, config_of, randomise

from bench import quality
from kvattn import KVCache
from kvattn._advise.sizes import LayerShape, Sizes
from kvattn._advise.stepping import SteppedCache
from kvattn._advise.subject import Subject
from kvattn._advise.text import QUOTE_TOKENS, STEP_TOKENS
from kvattn._advise.trials import make_trial
from kvattn.transformers import KVattnCache


def make_subject(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        randomise(model)
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return Subject(str(folder))


def test_a_latent_is_counted_once_and_in_ks_format(tmp_path):
    subject = make_subject(tmp_path, config_of("youtu"))
    assert Sizes(subject.layers, 1024).per_token("f16/f32") == 2 * (32 + 16) * 2


# Full attention, rings, masks of chunks, recurrent layers, a latent, and layers that share K and V.
@pytest.mark.parametrize(
    "model_type", ["llama", "gemma2", "llama4_text", "lfm2", "youtu", "gemma4_text"]
)
def test_it_predicts_what_calls_of_a_few_tokens_do(tmp_path, model_type):
    subject = make_subject(tmp_path, config_of(model_type))
    trial = make_trial(torch.randint(VOCABULARY, (512,)))
    cache = subject.cache("kv2")
    assert isinstance(cache, SteppedCache) == (model_type != "gemma4_text")
    found = subject.predict(trial, cache)
    exact = subject.predict(trial, subject.cache("f16"))
    for tokens, ours, with_f16 in zip(trial.continuations, found, exact, strict=True):
        plain = KVattnCache(subject.model.config, "kv2")
        calls = torch.cat([trial.prompt, tokens[:-1]])[None].split(STEP_TOKENS, dim=1)
        with torch.no_grad():
            logits = torch.cat([subject.model(ids, cache=plain).logits[0] for ids in calls])
        expected = logits[len(trial.prompt) :].log_softmax(-1)
        # The last bits of a product may differ, and then so may a few codes.
        assert (ours - expected).norm() < 0.2 * (with_f16 - expected).norm()


@pytest.mark.parametrize("tokens", [512, 700, 1024, 2048, 8192])
def test_recall_is_shuffled_quotes_of_sealed_tokens_in_the_first_third(tokens):
    trial = make_trial(torch.arange(tokens))
    assert torch.cat([trial.prompt, trial.prose]).tolist() == list(range(tokens))
    quotes = trial.recall.view(-1, QUOTE_TOKENS)
    assert (quotes.diff() == 1).all()
    starts = quotes[:, 0].tolist()
    assert len(set(starts)) == len(starts)
    assert starts != sorted(starts)
    assert trial.recall.max() < tokens / 3

    states = torch.randn(1, 1, len(trial.prompt), 64, generator=torch.Generator().manual_seed(0))
    cache = KVCache(1, 1, 64, "kv2")
    cache.append(0, states, states)
    cache.append(0, states[:, :, :1], states[:, :, :1])
    error = torch.from_numpy(cache.read(0)[1])[0, 0, trial.recall] - states[0, 0, trial.recall]
    assert error.norm(dim=-1).min() > 1


@pytest.mark.parametrize("pair", ["f16", "f8_e4m3", "q4_0", "f16/q8_0", "kv4", "kv3/kv2"])
@pytest.mark.parametrize("window", [None, 300])
def test_sizes_cover_the_most_that_generation_uses(pair, window):
    shape = LayerShape(3, (64, 128), window)
    cache = KVCache(1, 3, 64, pair, value_size=128, window=window)
    key, value = torch.ones(1, 3, 1, 64), torch.ones(1, 3, 1, 128)
    most = 0
    for _ in range(1000):
        cache.append(0, key, value)
        cache.attend(0, key)
        most = max(most, cache.used_bytes)
    sizes = Sizes({0: shape}, 1000)
    assert sizes.per_token(pair) == cache.token_bytes
    spare_page = cache.page_tokens * (cache.token_bytes + 3 * (64 + 128) * 2)  # sealed and exact
    assert most <= sizes.in_all(pair) <= most + (2 if window else 1) * spare_page


def test_the_benchmark_plots_each_cache_and_keeps_its_results(tmp_path, capsys):
    config = config_of("llama")
    config.vocab_size, config.head_dim = len(transformers.ByT5Tokenizer()), 64
    make_subject(tmp_path, config)
    results, plot = tmp_path / "results.json", tmp_path / "plot.svg"
    command = ["plot", tmp_path, "--results", results, "--output", plot, "--tokens", 512]
    quality.main([*map(str, command), "--caches", "f32", "q4_0"])
    others = ("q4_0,exact_tokens=0", "llama.cpp:q4_0")
    quality.main([*map(str, command), "--caches", "q4_0", *others])

    saved = json.loads(results.read_text())["results"]
    divergence = {name: one["quality"]["kl_divergence"] for name, one in saved.items()}
    assert divergence["f32"] < divergence["q4_0"] / 100
    for name in others:
        assert divergence["q4_0"] < divergence[name]
        assert saved["q4_0"]["bytes_per_token"] > saved[name]["bytes_per_token"]
    assert "| llama.cpp:q4_0 " in capsys.readouterr().out
    assert "q4_0,exact_tokens=0" in plot.read_text()
    with pytest.raises(SystemExit, match="other passages"):
        quality.main([*map(str, command), "--passages", "1"])
