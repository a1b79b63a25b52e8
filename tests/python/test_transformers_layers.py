"""Latents, sparse attention and cross-attention: what the cache holds, and how it is read."""

import subprocess
import wave
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from sweep import build, reloaded
from tiny_models import config_of, randomise, tokens

import kvattn
from kvattn.transformers import KVattnCache, _attending, disable, enable
from kvattn.transformers._encoder_decoder import WithCrossAttention
from scripts import texts


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def in_calls(model, cache, ids, sizes):
    return torch.cat([model(part, cache=cache).logits for part in ids.split(sizes, 1)], 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def spy_on_attend():
    return mock.patch.object(
        kvattn.KVCache, "attend", autospec=True, side_effect=kvattn.KVCache.attend
    )


# ---- Latents ----


def test_a_latent_is_held_once_and_only_a_first_call_expands_it():
    model, ids = build("causal/deepseek_v3", "kvattn_exact"), tokens(60)
    cache = KVattnCache(model.config, "f32/q4_0")
    expected = build("causal/deepseek_v3", "eager")(ids).logits
    attention = model.model.layers[0].self_attn
    with mock.patch.object(attention, "expand_kv", wraps=attention.expand_kv) as expand:
        assert_close(in_calls(model, cache, ids, [40, 1, 19]), expected)
    expanded = [call.args[0] for call in expand.call_args_list]
    assert [one.shape[2] for one in expanded if isinstance(one, torch.Tensor)] == [40]
    assert cache.token_bytes == len(cache.layers) * (32 + 16) * 4


@pytest.mark.parametrize(("formats", "bound"), [("q8_0", 0.01), ("q4_0", 0.15), ("kv4", 0.15)])
def test_a_latent_is_quantized(formats, bound):
    model, ids = build("causal/minicpm3", "kvattn"), tokens(600)
    expected = model(ids).logits[:, -100:]
    actual = in_calls(model, KVattnCache(model.config, formats), ids, 50)[:, -100:]
    assert bound / 100 < (actual - expected).norm() / expected.norm() < bound


def test_an_adapter_on_the_latents_projection_counts():
    model, ids = build("causal/minicpm3", "kvattn_exact"), tokens(20)
    plain = model(ids).logits
    projection = model.model.layers[0].self_attn.kv_b_proj
    change = 0.2 * torch.randn_like(projection.weight).T
    projection.register_forward_hook(lambda _, args, output: output + args[0] @ change)
    expected = model(ids).logits
    assert (expected - plain).abs().max() > 0.01
    assert_close(in_calls(model, KVattnCache(model.config, "f32"), ids, [15, 1, 4]), expected)


# ---- Sparse attention ----


@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_exp_text"])
def test_sparse_attention_reads_only_the_keys_that_it_picks(name):
    model, ids, sizes = build(f"causal/{name}", "kvattn_exact"), tokens(503, rows=2), [500, 2, 1]
    own = transformers.DynamicCache(config=model.config)
    expected = in_calls(build(f"causal/{name}", "eager"), own, ids, sizes)
    own = transformers.DynamicCache(config=model.config)
    for cache, spy in (
        (KVattnCache(model.config, "f32"), spy_on_attend()),
        (own, mock.patch.object(_attending, "attention", wraps=kvattn.attention)),
    ):
        with spy as calls:
            assert_close(in_calls(model, cache, ids, sizes), expected)
        reading = [
            call.kwargs for call in calls.call_args_list if call.kwargs.get("window") != (0, 0)
        ]
        widths = {options["key_rows"].shape[1] for options in reading}
        assert 0 < max(widths) < 20


def test_a_sparse_models_padding_is_not_among_its_exact_first_tokens():
    model, ids = build("causal/deepseek_v32", "kvattn_exact"), tokens(400)
    mask = (torch.arange(400) >= 20).long()[None]
    cache, whole = KVattnCache(model.config, "kv2"), KVattnCache(model.config, "f32")
    for one in (cache, whole):
        model(ids, attention_mask=mask, cache=one)
    errors = (cache.read(0)[0] - whole.read(0)[0]).norm(dim=-1)[0, 0, :256]
    assert (errors[:20] > 0.1).all()
    assert 1 <= (errors < 0.01).sum() <= 4


@pytest.mark.parametrize("name", ["minimax_m3_vl_text", "deepseek_v32", "qwen4_exp_text"])
def test_padding_stays_hidden_among_the_chosen_keys(name):
    model, ids = build(f"causal/{name}", "eager"), tokens(14, rows=2)
    mask = (torch.arange(14) >= torch.tensor([[0], [5]])).long()
    expected = model(ids, attention_mask=mask).logits[mask.bool()]
    enable(model, precision="exact")
    assert_close(model(ids, attention_mask=mask).logits[mask.bool()], expected)


def test_a_sparse_model_is_cropped_with_its_indexer():
    model, ids = build("causal/deepseek_v32", "kvattn_exact"), tokens(60)
    cache = KVattnCache(model.config, "f32")
    model(torch.cat([ids[:, :40], tokens(30, 1)], 1), cache=cache)
    cache.crop(40)
    assert_close(model(ids[:, 40:], cache=cache).logits, model(ids).logits[:, 40:])


# ---- Cross-attention ----


def cross_bytes(cache):
    return sum(store.used_bytes for store in cache._cross.stores.values())


def test_cross_attention_is_quantized_written_once_and_shared_by_beams():
    model, ids = build("seq2seq/t5", "kvattn", d_kv=32), tokens(1100, rows=2)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "decoder_start_token_id": 4}
    sizes = {}
    for formats, beams in (("f16", 1), ("q8_0", 1), ("q8_0", 3)):
        cache = KVattnCache(model.config, formats)
        append = mock.patch.object(
            kvattn.KVCache, "append", autospec=True, side_effect=kvattn.KVCache.append
        )
        with append as appends, spy_on_attend() as attends:
            model.generate(ids, **options, num_beams=beams, cache=cache)
        sizes[formats, beams] = cross_bytes(cache)
        (store,) = cache._cross.stores.values()
        written = [call.args[2].shape for call in appends.call_args_list if call.args[0] is store]
        assert written == [(1, 4, 1100, 32)] * 2 * len(cache.layers)
        read = {call.args[2].shape for call in attends.call_args_list if call.args[0] is store}
        assert read == {(2, 4, beams, 32)}
    assert sizes["q8_0", 3] == sizes["q8_0", 1] < 0.62 * sizes["f16", 1]


def test_cross_attention_follows_any_selection_of_rows():
    model, ids = build("causal/bart", "kvattn_exact"), tokens(20, rows=3)
    # Fewer states than queries, and two rows that share theirs.
    states = torch.randn(2, 7, model.config.d_model)[[0, 0, 1]]
    mask = (torch.arange(7) < torch.tensor([[7], [5], [4]])).long()
    expected = model(ids, encoder_hidden_states=states, encoder_attention_mask=mask).logits
    cache = KVattnCache(model.config, "f32")
    model(ids[:, :17], encoder_hidden_states=states, encoder_attention_mask=mask, cache=cache)
    rows = torch.arange(3)
    for position, choice in zip((17, 18, 19), ([2, 0, 1], [0, 0, 1, 2], [3]), strict=True):
        WithCrossAttention(cache).batch_select_indices(torch.tensor(choice))
        rows = rows[choice]
        inputs = {"encoder_hidden_states": states[rows], "encoder_attention_mask": mask[rows]}
        actual = model(ids[rows, position, None], **inputs, cache=cache).logits
        assert_close(actual, expected[rows, position, None])


def test_cross_attention_may_lie_among_the_other_layers():
    config = config_of("mllama")
    model = transformers.MllamaTextModel._from_config(
        config.text_config, attn_implementation="eager"
    ).eval()
    randomise(model)
    ids, image = tokens(12, rows=2), torch.randn(2, 30, config.text_config.hidden_size)
    expected = model(ids, cross_attention_states=image)[0][[1, 0], 10:]
    cache = KVattnCache(enable(model, precision="exact").config, "f32")
    model(ids[:, :11], cross_attention_states=image, cache=cache)
    cache.crop(-1)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert_close(model(ids[[1, 0], 10:], cache=reloaded(cache, model.config))[0], expected)


def assert_same_text(model, decode, inputs, **options):
    """In q8_0, against the model's own attention. Returns the texts."""
    expected = decode(disable(model).generate(**inputs, **options), skip_special_tokens=True)
    with spy_on_attend() as calls:
        actual = decode(enable(model).generate(**inputs, **options), skip_special_tokens=True)
    assert actual == expected
    # Some of cross-attention's pages were sealed.
    store, layer = next(
        call.args[:2] for call in calls.call_args_list if "sequences" in call.kwargs
    )
    assert store.describe_layer(layer)["formats"] == "q8_0/q8_0"
    assert store.length(layer) > 256
    return expected


@pytest.mark.parametrize("beams", [1, 3])
def test_t5_gives_the_same_text(beams):
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    words = texts.licence("GPL-3").split()
    prompts = [f"summarize: {' '.join(words[start : start + 250])}" for start in (50, 1500, 3000)]
    prompts += [f"translate English to {one}: The house is small." for one in ("German", "French")]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    found = assert_same_text(
        model, tokenizer.batch_decode, inputs, max_new_tokens=24, num_beams=beams
    )
    assert found[3] == "Das Haus ist klein."


SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please call me tomorrow morning at nine.",
    "Water boils at one hundred degrees.",
    "We walked along the river until it was dark.",
    "This library makes attention fast.",
]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """At 16 kHz."""
    path, clips = tmp_path_factory.mktemp("speech") / "clip.wav", []
    for sentence in SENTENCES:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            times = np.arange(0, len(samples), file.getframerate() / 16000)
        clips.append(np.interp(times, np.arange(len(samples)), samples))
    return clips


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_gives_the_same_text(speech, beams):
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    inputs = processor(speech, sampling_rate=16000, return_tensors="pt")
    found = assert_same_text(model, processor.batch_decode, inputs, language="en", num_beams=beams)
    assert "tomorrow morning" in found[1]


def test_whispers_token_timestamps_leave_it_on_kvattn(speech):
    name = "openai/whisper-tiny"
    model = enable(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name))
    inputs = transformers.AutoProcessor.from_pretrained(name)(
        speech[1], sampling_rate=16000, return_tensors="pt"
    )
    output = model.generate(**inputs, language="en", return_token_timestamps=True)
    assert output["token_timestamps"].max() > 1
    assert model.config._attn_implementation == "kvattn"
