"""Models on kvattn's attention and cache, against transformers' own."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from kvattn.transformers import KVattnCache
from scripts import texts

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "grouped": lambda: transformers.LlamaConfig(**SMALL),
    "sliding": lambda: transformers.MistralConfig(**SMALL, sliding_window=20),
    "capped": lambda: transformers.Gemma2Config(
        **SMALL, sliding_window=20, attn_logit_softcapping=1.0, query_pre_attn_scalar=16
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **SMALL, sliding_window=20, num_local_experts=2, num_experts_per_tok=1
    ),
    "hybrid": lambda: transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def small_model(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[kind](), attn_implementation="eager").eval()


def padded_batch(tokens=300):
    ids = torch.randint(1, 100, (3, tokens), generator=torch.Generator().manual_seed(1))
    ids[1, :7] = ids[2, : tokens - 10] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_generates_the_same(model, inputs, cache, tokens=12, **options):
    options |= {"max_new_tokens": tokens, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    model.set_attn_implementation("eager")
    expected = model.generate(**inputs, **options)
    model.set_attn_implementation("kvattn_exact")
    actual = model.generate(**inputs, **options, **({} if cache is None else {"cache": cache}))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", CONFIGS)
def test_padded_batches_and_beams(kind, beams):
    model = small_model(kind)
    cache = KVattnCache(model.config, "f32")
    assert_generates_the_same(model, padded_batch(), cache, num_beams=beams)
    assert cache.used_bytes > 0


@pytest.mark.parametrize("implementation", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["grouped", "capped"])
def test_transformers_own_caches_work_too(kind, implementation):
    options = {"cache_implementation": implementation, "disable_compile": True}
    assert_generates_the_same(small_model(kind), padded_batch(40), None, **options)


@pytest.mark.parametrize("kind", ["grouped", "sliding"])
def test_rejected_drafts_are_undone(kind):
    model = small_model(kind)
    inputs = {"input_ids": torch.randint(1, 100, (1, 400))}
    cache = KVattnCache(model.config, "f32")
    assert_generates_the_same(model, inputs, cache, prompt_lookup_num_tokens=5)


def test_a_ring_stays_small():
    model = small_model("sliding")
    model.set_attn_implementation("kvattn")
    cache = KVattnCache(model.config, "q4_0")
    model.generate(torch.randint(1, 100, (1, 2000)), max_new_tokens=3, cache=cache)
    assert cache.get_seq_length() == 2002
    assert cache.used_bytes <= 3 * 128 * cache.token_bytes


def test_a_prompt_can_be_used_again_and_a_cache_reset():
    model = small_model("grouped")
    cache = KVattnCache(model.config, "f32")
    ids = torch.randint(1, 100, (1, 50))
    assert_generates_the_same(model, {"input_ids": ids}, cache)
    cache.crop(30 - cache.get_seq_length())
    assert_generates_the_same(model, {"input_ids": ids[:, :40]}, cache)
    with pytest.raises(ValueError, match="3 sequences, but the cache holds 1"):
        model(padded_batch()["input_ids"], cache=cache)
    cache.reset()
    assert_generates_the_same(model, padded_batch(), cache)


def test_an_encoder_decoder_with_a_position_bias():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=100, d_model=32, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    options = {"attn_implementation": "eager"}
    own = transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), **options).eval()
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        config, attn_implementation="kvattn_exact"
    )
    model.eval().load_state_dict(own.state_dict())
    inputs = padded_batch(30) | {"decoder_input_ids": torch.randint(1, 100, (3, 8))}
    torch.testing.assert_close(model(**inputs).logits, own(**inputs).logits, atol=1e-4, rtol=0)


def test_mistakes_are_named():
    model = small_model("grouped")
    ids = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(ValueError, match='attn_implementation="kvattn"'):
        model(ids, cache=KVattnCache(model.config))
    with pytest.raises(ValueError, match="q9"):
        KVattnCache(model.config, "q9")
    with pytest.raises(TypeError, match=r"model\.config"):
        KVattnCache(model)
    with pytest.raises(TypeError, match="crop"):
        copy.deepcopy(KVattnCache(model.config))
    model.set_attn_implementation("kvattn")
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        model(ids)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=100, hidden_size=32, n_layer=1, n_head=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="kvattn")
    with pytest.raises(ValueError, match="Bloom models have attention of their own"):
        model(torch.ones(1, 4, dtype=torch.long))


@pytest.fixture(scope="module")
def smollm2():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")


def test_a_real_model_gives_the_same_greedy_tokens(smollm2):
    model, tokenizer = smollm2
    prompts = [texts.licence("Apache-2.0")[:900], "The capital of France is"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    assert_generates_the_same(model, inputs, KVattnCache(model.config, "f32"), tokens=24)


def test_q8_0_keeps_a_real_models_perplexity(smollm2):
    model, tokenizer = smollm2
    ids = tokenizer(texts.licence("GPL-3"), return_tensors="pt").input_ids[:, :1024]
    model.set_attn_implementation("sdpa")
    expected = model(ids, labels=ids).loss.exp().item()
    model.set_attn_implementation("kvattn")
    cache = KVattnCache(model.config, "q8_0")
    actual = model(ids, labels=ids, cache=cache).loss.exp().item()
    assert actual == pytest.approx(expected, rel=0.003)
    assert cache.used_bytes == 1024 * 30 * 3 * 2 * 68


@pytest.mark.parametrize("implementation", ["kvattn", "kvattn_exact"])
def test_a_real_encoder_gives_the_same_embeddings(implementation):
    paragraphs = texts.licence("GPL-3").split("\n\n")[3:9]
    inputs = AutoTokenizer.from_pretrained(MINILM)(paragraphs, return_tensors="pt", padding=True)

    def embed(**options):
        states = AutoModel.from_pretrained(MINILM, **options)(**inputs).last_hidden_state
        return (states * inputs.attention_mask[..., None]).sum(1).double()

    assert (
        torch.cosine_similarity(embed(attn_implementation=implementation), embed()).min() >= 0.99999
    )
