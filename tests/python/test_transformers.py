"""Models on kvattn's attention and cache, against transformers' own."""

import copy

import pytest
import torch
import transformers
from sweep import build
from tiny_models import config_of
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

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


@pytest.mark.parametrize("exact_tokens", [0, 64])
def test_a_ring_stays_small(exact_tokens):
    model = small_model("sliding")
    model.set_attn_implementation("kvattn")
    cache = KVattnCache(model.config, "q4_0", exact_tokens=exact_tokens)
    model.generate(torch.randint(1, 100, (1, 2000)), max_new_tokens=3, cache=cache)
    assert cache.get_seq_length() == 2002
    token_bytes = 2 * 2 * 2 * 32 * 2 if exact_tokens else cache.token_bytes  # at most f16's
    assert cache.used_bytes <= 3 * 128 * token_bytes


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
    own = AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), **options).eval()
    model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="kvattn_exact")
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
    with pytest.raises(ValueError, match="exact_tokens is -1"):
        KVattnCache(model.config, exact_tokens=-1)
    model.set_attn_implementation("kvattn")
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        model(ids)


def test_an_argument_that_is_not_known_to_be_harmless_is_refused_by_name():
    model = build("causal/llama", "kvattn")
    ids = torch.ones(1, 4, dtype=torch.long)
    model(ids, token_type_ids=ids, output_attentions=False, head_mask=None)
    for name in ("head_mask", "output_attentions"):
        with pytest.raises(ValueError, match=f"LlamaAttention passes {name} to attention"):
            model(ids, **{name: True})


def test_packed_sequences_stay_apart():
    model = build("causal/llama", "kvattn_exact")
    ids = torch.randint(1, 100, (1, 12))
    starts = torch.tensor([0, 5, 12], dtype=torch.int32)
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    expected = torch.cat([model(part).logits for part in ids.split([5, 7], 1)], 1)
    torch.testing.assert_close(model(ids, **packing).logits, expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="it has 1 rows of 11 queries"):
        model(ids[:, :11], **packing)


def test_a_mask_that_the_model_changes_in_place_is_honoured():
    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"][..., 2] = -torch.inf

    logits = []
    for implementation in ("eager", "kvattn_exact"):
        model = build("causal/llama", implementation)
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        logits.append(model(torch.arange(5, 15)[None]).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_a_part_that_cannot_use_kvattn_is_named_and_the_rest_uses_it():
    parts = {"encoder": config_of("mpnet"), "decoder": config_of("bert")}
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts.values())
    with pytest.warns(UserWarning, match="MPNetModel has attention of its own"):
        model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="kvattn")
    assert model.encoder.config._attn_implementation == "eager"
    assert model.decoder.config._attn_implementation == "kvattn"


def test_a_users_subclass_is_not_taken_for_a_model_with_its_own_attention():
    class Mine(transformers.LlamaForCausalLM):
        pass

    assert Mine._from_config(config_of("llama"), attn_implementation="kvattn")


def test_other_models_still_compile_whole():
    model = build("causal/llama", "sdpa")
    ids = torch.arange(5, 15)[None]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits)


@pytest.fixture(scope="module")
def smollm2():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")


def test_a_real_model_gives_the_same_greedy_tokens(smollm2):
    model, tokenizer = smollm2
    prompts = [texts.licence("Apache-2.0")[:900], "The capital of France is"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    assert_generates_the_same(model, inputs, KVattnCache(model.config, "f32"), tokens=24)


def test_kv4_keeps_a_real_models_perplexity(smollm2):
    model, tokenizer = smollm2
    ids = tokenizer(texts.licence("GPL-3"), return_tensors="pt").input_ids[:, :1024]
    model.set_attn_implementation("sdpa")
    expected = model(ids, labels=ids).loss.exp().item()
    model.set_attn_implementation("kvattn")
    cache = KVattnCache(model.config, "kv4")
    # In short calls, since each sees its own tokens exact.
    logits = torch.cat([model(part, cache=cache).logits for part in ids.split(128, 1)], 1)
    actual = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).exp().item()
    assert actual == pytest.approx(expected, rel=0.01)
    assert cache.used_bytes < 0.6 * 1024 * 30 * 3 * 2 * 64 * 2  # of f16's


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
