"""`enable` makes `generate` and `pipeline` use kvattn, and `disable` undoes it."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from sweep import build
from tiny_models import config_of, randomise, tokens

from kvattn.transformers import KVattnCache, disable, enable

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generated(model, ids=None, **options):
    ids = tokens(9) if ids is None else ids
    return model.generate(ids, **GREEDY, **options, return_dict_in_generate=True)


def implementations(model):
    parts = [one for one in model.modules() if isinstance(one, transformers.PreTrainedModel)]
    return [part.config._attn_implementation for part in parts]


def test_each_call_gets_a_fresh_cache_with_the_formats():
    model = enable(build("causal/llama", "sdpa"), ["f16", "f32"])
    first, second = generated(model).cache, generated(model, tokens(20)).cache
    assert (first.get_seq_length(), second.get_seq_length()) == (12, 23)
    assert first.token_bytes == 2 * 2 * 16 * (2 + 4)


def test_the_caches_options_reach_it():
    model = enable(
        build("causal/llama", "sdpa"), "q4_0", rotate=False, key_mean=False, exact_tokens=7
    )
    own = generated(model).cache.layers[0].describe()
    assert (own["rotate"], own["key_mean"], own["exact_tokens"]) == (False, False, 7)


def test_a_call_may_still_choose_its_cache():
    model = enable(build("causal/llama", "sdpa"))
    for own in (KVattnCache(model.config, "f16"), transformers.DynamicCache()):
        assert generated(model, cache=own).cache is own
    static = generated(model, cache_implementation="static", disable_compile=True).cache
    assert isinstance(static, transformers.StaticCache)
    assert generated(model, use_cache=False).cache is None


def test_it_overrides_the_cache_that_a_checkpoint_prefers():
    model = build("causal/llama", "sdpa")
    model.generation_config.cache_implementation = "static"
    assert isinstance(generated(enable(model)).cache, KVattnCache)
    named = generated(model, cache_implementation="static", disable_compile=True).cache
    assert isinstance(named, transformers.StaticCache)


@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1", "minicpm3", "deepseek_v32"])
@pytest.mark.parametrize("way", ["beams", "lookup", "assistant", "chunks"])
def test_each_way_of_decoding_gives_the_models_own_tokens(name, way):
    model, ids = build(f"causal/{name}", "eager"), tokens(20).repeat(1, 2)
    assistant = build("causal/mistral", "eager")
    options = {
        "beams": {"num_beams": 3},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": assistant},
        "chunks": {"prefill_chunk_size": 16},
    }[way]
    expected = generated(model, ids, **options)
    for one in (model, assistant):
        enable(one, "f32", precision="exact")
    actual = generated(model, ids, **options)
    assert isinstance(actual.cache, KVattnCache)
    assert torch.equal(actual.sequences, expected.sequences)


def test_disable_puts_back_each_parts_attention():
    config = config_of("llava")
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation={"vision_config": "eager", "text_config": "sdpa"}
    ).eval()
    before = implementations(model)
    assert len(set(before)) == 2
    enable(enable(model), "f16", precision="exact")
    assert set(implementations(model)) == {"kvattn_exact"}
    assert isinstance(generated(model).cache, KVattnCache)
    assert implementations(disable(disable(model))) == before
    assert type(generated(model).cache) is transformers.DynamicCache


def test_another_attention_gets_transformers_cache_again():
    model = enable(build("causal/llama", "sdpa"))
    model.set_attn_implementation("eager")
    assert type(generated(model).cache) is transformers.DynamicCache
    assert implementations(disable(enable(model)))[0] == "eager"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_the_model_is_enabled_and_disabled_apart(duplicate):
    model = enable(build("causal/llama", "sdpa"))
    other = duplicate(model)
    assert isinstance(generated(other).cache, KVattnCache)
    disable(other)
    assert (implementations(model)[0], implementations(other)[0]) == ("kvattn", "sdpa")


def test_a_saved_model_knows_nothing_of_it(tmp_path):
    enable(build("causal/llama", "sdpa")).save_pretrained(tmp_path)
    assert not any("kvattn" in path.read_text() for path in tmp_path.glob("*.json"))


def test_it_reaches_through_a_wrapper():
    model = build("causal/llama", "sdpa")
    wrapper = torch.compile(model, backend="eager")
    assert enable(wrapper) is wrapper
    assert isinstance(generated(model).cache, KVattnCache)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_advice_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "my advice.JSON"
    advice = {"model": "é", "recommended": {"formats": ["f16", "f32"]}}
    path.write_text(json.dumps(advice, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    model = enable(build("causal/llama", "sdpa"), str(path))
    assert generated(model).cache.token_bytes == 2 * 2 * 16 * (2 + 4)


def test_mistakes_are_named_and_change_nothing(tmp_path):
    model = build("causal/llama", "sdpa")
    page = tmp_path / "kvattn-advice.html"
    page.write_text("<html>")
    for arguments, error, cause in (
        ({"formats": "q9"}, ValueError, "q9"),
        ({"formats": ["f16"] * 3}, ValueError, "3 entries, but there are 2 layers"),
        ({"formats": page}, ValueError, "not the JSON that kvattn advise writes"),
        ({"formats": "absent.json"}, FileNotFoundError, "absent.json"),
        ({"precision": "high"}, ValueError, "precision is 'high'"),
        ({"exact_tokens": -1}, ValueError, "exact_tokens is -1"),
    ):
        with pytest.raises(error, match=cause):
            enable(model, **arguments)
    assert type(generated(model).cache) is transformers.DynamicCache
    with pytest.raises(TypeError, match=r"pipeline's \.model"):
        enable(model.config)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("causal/bloom", "attention of its own"),
        ("encoder/deberta", "attention of its own"),
        ("causal/git", "attention of its own"),
        ("causal/minimax", "cache of its own"),
        ("causal/diffllama", "cache of its own"),
        ("causal/doge", "cache of its own"),
        ("seq2seq/t5gemma2", "cache of its own"),
    ],
)
def test_a_model_that_cannot_use_it_is_refused_at_once(name, cause):
    model = build(name, "eager")
    with pytest.raises(ValueError, match=cause):
        enable(model)
    assert set(implementations(model)) == {"eager"}


def test_a_generate_that_prepares_no_cache_gets_one_too():
    config = transformers.MusicgenConfig(
        text_encoder=config_of("t5"),
        audio_encoder=transformers.EncodecConfig(hidden_size=16, num_filters=2, codebook_size=128),
        decoder=config_of("musicgen").decoder,
    )
    config.decoder.num_codebooks = 2
    model = transformers.MusicgenForConditionalGeneration._from_config(config).eval()
    randomise(model)
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True}
    options |= {"decoder_start_token_id": 128, "pad_token_id": 128, "bos_token_id": 128}
    expected = model.generate(tokens(9), **options)
    actual = enable(model, "f32", precision="exact").generate(tokens(9), **options)
    assert isinstance(actual.cache.self_attention_cache, KVattnCache)
    assert torch.equal(actual.sequences, expected.sequences)


def test_a_pipeline_uses_it():
    answer = transformers.pipeline("text-generation", SMOLLM2, dtype=torch.float32)
    caches = []
    answer.model.register_forward_pre_hook(
        lambda _, args, kwargs: caches.append(kwargs["cache"]), with_kwargs=True
    )
    prompts = ["The capital of France is", "Water boils at"]
    expected = answer(prompts, max_new_tokens=6, do_sample=False)
    caches.clear()
    enable(answer.model)
    assert answer(prompts, max_new_tokens=6, do_sample=False) == expected
    assert [type(cache) for cache in dict.fromkeys(caches)] == [KVattnCache] * 2
