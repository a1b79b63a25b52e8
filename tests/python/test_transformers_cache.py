"""A KVattnCache that is reused, cropped or interrupted never changes an answer."""

import threading

import pytest
import tokenizers
import torch
import transformers
from sweep import build
from tiny_models import VOCABULARY, WINDOW, config_of, count_fed_tokens, randomise, tokens

from kvattn.transformers import KVattnCache

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def model_and_cache(name, formats="f32"):
    model = build(name if "/" in name else f"causal/{name}", "kvattn_exact")
    return model, KVattnCache(model.config, formats)


def lengths(cache):
    return [int(layer.get_seq_length()) for layer in cache.layers]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def assert_continues(model, cache, ids):
    """The cache holds a start of `ids`, in a state that gives a fresh run's logits."""
    held = int(cache.get_seq_length())
    assert_close(model(ids[:, held:], cache=cache).logits, model(ids).logits[:, held:])


def assert_answers_afresh(model, cache, **inputs):
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | inputs
    expected, actual = model.generate(**options), model.generate(**options, cache=cache)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


# ---- One cache, many prompts ----


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "lfm2", "qwen3_next", "minicpm3", "zaya", "deepseek_v32"]
)
def test_each_prompt_gets_its_own_answer(name):
    model, cache = model_and_cache(name)
    first = tokens(20)
    padded = {"input_ids": first, "attention_mask": (torch.arange(20) > 3).long()[None]}
    for inputs in (
        {"input_ids": first},
        {"input_ids": tokens(40, 1)},
        {"input_ids": tokens(6, 2)},
        {"input_ids": tokens(30, 3, rows=3)},
        {"input_ids": tokens(50, 4), "num_beams": 3},
        {"inputs_embeds": model.get_input_embeddings()(tokens(60, 5))},
        {"input_ids": tokens(70, 7)},
        {"input_ids": first},
        {"input_ids": first},
        padded | {"max_new_tokens": 1, "min_new_tokens": 1},
        {"input_ids": torch.cat([first, tokens(9, 6)], 1)},
    ):
        assert_answers_afresh(model, cache, **inputs)


def test_a_pipeline_keeps_its_prompts_apart():
    model, cache = model_and_cache("llama")
    words = {f"w{number}": number for number in range(VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter)
    answer = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, **GREEDY)
    for prompt in ("w9 w8 w7", " ".join(f"w{number}" for number in range(20, 40)), "w5 w6"):
        assert answer(prompt, cache=cache) == answer(prompt)


def test_threads_that_share_a_cache_take_turns():
    model, cache = model_and_cache("llama")
    prompts = [tokens(10 + 10 * seed, seed) for seed in range(4)]
    answers = {}

    def serve(number):
        answers[number] = model.generate(prompts[number], **GREEDY, cache=cache)

    threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, prompt in enumerate(prompts):
        assert torch.equal(answers[number], model.generate(prompt, **GREEDY))


def test_another_thread_cannot_empty_the_cache_during_an_answer():
    model, cache = model_and_cache("llama")
    expected = model.generate(tokens(20), **GREEDY)
    other = threading.Thread(target=cache.reset)

    def after_a_token(ids, scores):
        if ids.shape[1] == 21:
            other.start()
            other.join(0.2)
        return scores

    actual = model.generate(tokens(20), **GREEDY, logits_processor=[after_a_token], cache=cache)
    other.join()
    assert torch.equal(actual, expected)
    assert cache.get_seq_length() == 0


def test_the_same_ids_with_other_token_types_are_another_prompt():
    model, cache = model_and_cache("gpt2")
    ids = tokens(30)
    model(ids[:, :20], token_type_ids=torch.ones_like(ids[:, :20]), cache=cache)
    assert_answers_afresh(model, cache, input_ids=ids, token_type_ids=torch.zeros_like(ids))


def test_a_model_with_a_generate_of_its_own_keeps_its_prompts_apart():
    model, cache = model_and_cache("musicgen")
    options = {"num_return_sequences": 1, "num_beams": 1, "decoder_start_token_id": 1}
    for ids in (tokens(6), tokens(20, 1)):
        assert_answers_afresh(model, cache, input_ids=ids, **options)


class OwnLoop(transformers.LlamaForCausalLM):
    """Like Janus when it draws, it calls none of the steps of the usual `generate`."""

    def generate(self, ids, *, cache, between_steps=lambda: None):
        self(ids[:, :-1], cache=cache)
        between_steps()
        return self(ids[:, -1:], cache=cache).logits


def test_a_generate_that_hides_its_prompt_gets_only_an_empty_cache_and_has_it_alone():
    model = OwnLoop._from_config(config_of("llama"), attn_implementation="kvattn_exact").eval()
    cache = KVattnCache(model.config, "f32")
    other = threading.Thread(target=cache.reset)
    model.generate(tokens(9), cache=cache)
    with pytest.raises(ValueError, match="does not show kvattn its prompt"):
        model.generate(tokens(20, 1), cache=cache)
    assert lengths(cache) == [9, 9]
    cache.reset()
    actual = model.generate(
        tokens(20, 1), cache=cache, between_steps=lambda: (other.start(), other.join(0.2))
    )
    other.join()
    assert_close(actual, model(tokens(20, 1)).logits[:, -1:])


@pytest.mark.parametrize("filled_by", ["generate", "keywords", "position"])
def test_an_image_reaches_only_a_prompt_that_asks_to_continue_it(filled_by):
    config = config_of("llava")
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="kvattn_exact"
    ).eval()
    randomise(model)
    cache = KVattnCache(config, "f32")
    side = config.vision_config.image_size
    image, other_image = torch.randn(2, 1, 3, side, side, generator=torch.Generator())
    places = torch.full((1, (side // config.vision_config.patch_size) ** 2), config.image_token_id)
    ids = torch.cat([places, tokens(9)], 1)

    def show_image():
        cache.reset()
        if filled_by == "generate":
            model.generate(ids[:, :-4], pixel_values=image, max_new_tokens=1, cache=cache)
        elif filled_by == "keywords":
            model(ids[:, :-4], pixel_values=image, cache=cache)
        else:
            model(ids[:, :-4], image, cache=cache)

    show_image()
    with pytest.raises(ValueError, match="more than token ids, such as an image"):
        model.generate(ids, **GREEDY, cache=cache)
    answer = model.generate(ids[:, -4:], attention_mask=torch.ones_like(ids), **GREEDY, cache=cache)
    assert torch.equal(answer, model.generate(ids, pixel_values=image, **GREEDY)[:, -8:])
    show_image()
    assert_answers_afresh(model, cache, input_ids=ids, pixel_values=other_image)
    assert_answers_afresh(model, cache, input_ids=tokens(100, 1))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_beams_share_a_cached_start(name):
    model, cache = model_and_cache(name)
    ids = tokens(30, rows=2)
    model(ids[:, :20], cache=cache)
    with count_fed_tokens(model) as fed:
        assert_answers_afresh(model, cache, input_ids=ids, num_beams=3)
    assert fed[-4] == 10


def test_what_begins_the_prompt_is_not_computed_again():
    model, cache = model_and_cache("llama")
    ids = tokens(30)
    model(ids[:, :25], torch.ones(1, 25), labels=ids[:, :25], cache=cache)
    with count_fed_tokens(model) as fed:
        ids = torch.cat([model.generate(ids, **GREEDY, cache=cache), tokens(6, 1)], 1)
        assert_answers_afresh(model, cache, input_ids=ids)
    assert (fed[0], fed[-4]) == (5, 7)


def test_new_tokens_alone_continue_it_when_the_mask_covers_all():
    model, cache = model_and_cache("llama")
    ids = tokens(30)
    model(inputs_embeds=model.get_input_embeddings()(ids[:, :25]), cache=cache)
    with pytest.raises(ValueError, match="more than token ids"):
        model.generate(ids, **GREEDY, cache=cache)
    with pytest.raises(ValueError, match="covers 20 tokens, but the cache holds 25"):
        model.generate(ids[:, 25:], attention_mask=torch.ones(1, 20), **GREEDY, cache=cache)
    answer = model.generate(ids[:, 25:], attention_mask=torch.ones_like(ids), **GREEDY, cache=cache)
    assert torch.equal(answer, model.generate(ids, **GREEDY)[:, 25:])


def test_assisted_decoding_may_follow_a_cached_start():
    model, cache = model_and_cache("gemma3_text")
    ids = tokens(200).repeat(1, 2)
    model(ids[:, :300], cache=cache)
    assert_answers_afresh(model, cache, input_ids=ids, prompt_lookup_num_tokens=3)
    assert not any(layer.record_past for layer in cache.layers)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["bart", "t5", "t5gemma"])
def test_an_encoder_decoder_keeps_nothing_of_an_earlier_input(name, beams):
    model, cache = model_and_cache(f"seq2seq/{name}")
    options = {"num_beams": beams, "decoder_start_token_id": 4}
    for ids in (tokens(20, rows=2), tokens(20, 1, rows=2), tokens(9, 2)):
        assert_answers_afresh(model, cache, input_ids=ids, **options)
    assert cache.used_bytes > 0


def test_a_decoder_may_be_given_an_encoders_states():
    model, cache = model_and_cache("bart")
    ids, states = tokens(9), torch.randn(1, 7, model.config.d_model)
    model(ids[:, :5], encoder_hidden_states=states, cache=cache)
    actual = model(ids[:, 5:], encoder_hidden_states=states, cache=cache)
    assert_close(actual.logits, model(ids, encoder_hidden_states=states).logits[:, 5:])


# ---- Rings ----


@pytest.mark.parametrize("name", ["moshi", "llama4_text"])
def test_a_long_second_call_sees_what_it_would_in_the_models_own_cache(name):
    model, cache = model_and_cache(name)
    eager, own = build(f"causal/{name}", "eager"), transformers.DynamicCache(config=model.config)
    for count in (300, 1, 270, 1, 2):
        ids = tokens(count, count)
        assert_close(model(ids, cache=cache).logits, eager(ids, cache=own).logits)
    if name == "moshi":
        assert cache.used_bytes <= 2 * 128 * cache.token_bytes


def fill(model, cache, ids):
    for part in ids.split(150, 1):
        model(part, cache=cache)


def test_with_past_recording_a_sliding_layer_goes_back_any_distance():
    model, cache = model_and_cache("gemma3_text")
    cache.activate_past_recording()
    ids = tokens(600)
    fill(model, cache, ids)
    for length in (400, 100):
        cache.crop(length - cache.get_seq_length())
        assert_continues(model, cache, torch.cat([ids[:, :length], tokens(200, length)], 1))


def test_recording_that_starts_late_reaches_back_to_its_start():
    model, cache = model_and_cache("gemma3_text")
    ids = tokens(1000)
    fill(model, cache, ids[:, :500])
    cache.activate_past_recording()
    fill(model, cache, ids[:, 500:])
    cache.crop(500)
    assert_continues(model, cache, ids[:, :510])


# ---- Sealed pages ----


def predict(model, cache, ids, first=50, mask=None):
    """In short calls after the first, so that they read sealed pages."""
    held, logits = int(cache.get_seq_length()), []
    mask = torch.ones_like(ids) if mask is None else mask
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for stop in [*range(held + first, ids.shape[1], 50), ids.shape[1]]:
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, held:stop]}
        logits.append(model(ids[:, held:stop], **inputs, cache=cache).logits)
        held = stop
    return torch.cat(logits, 1)


def error_of(actual, expected):
    """Over the last 100 tokens."""
    actual, expected = actual[..., -100:, :], expected[..., -100:, :]
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("formats", ["q4_0", "kv4/kv3"])
# Moshi's mask is wider than its ring, so a long call is attended to in steps.
@pytest.mark.parametrize(
    ("name", "fields"), [("llama", {}), ("moshi", {"sliding_window": 380}), ("minicpm3", {})]
)
def test_neither_padding_nor_a_neighbour_changes_a_row(name, fields, formats):
    model, ids, padding = build(f"causal/{name}", "kvattn_exact", **fields), tokens(360), 150

    def beside(seed):
        batch = tokens(padding + 360, seed, rows=2)
        batch[1, padding:] = ids
        mask = torch.ones_like(batch)
        mask[1, :padding] = mask[0, : seed * 20] = 0
        cache = KVattnCache(model.config, formats)
        return predict(model, cache, batch, 400, mask)[1:, padding:]

    padded, expected = beside(1), model(ids).logits
    assert torch.equal(padded, beside(2))
    alone = predict(model, KVattnCache(model.config, formats), ids, 400 - padding)
    assert 1e-3 < error_of(padded, expected) < 1.5 * error_of(alone, expected)


def test_tokens_are_read_back_and_the_first_after_the_padding_are_exact():
    model, ids = build("causal/lfm2", "kvattn_exact"), tokens(360, rows=2)
    mask = torch.ones_like(ids)
    mask[1, :20] = 0
    cache, own = KVattnCache(model.config, "kv4"), transformers.DynamicCache(config=model.config)
    with pytest.raises(ValueError, match="no K and V in layer 1"):
        cache.read(1)
    for one in (cache, own):
        predict(model, one, ids, 355, mask)
    for actual, expected in zip(
        cache.read(1), (own.layers[1].keys, own.layers[1].values), strict=True
    ):
        errors = (actual - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3))
        for row, first in enumerate((0, 20)):
            exact = (errors[row, first:] < 1e-3).nonzero()[:, 0] + first
            assert exact.tolist() == [*range(first, first + 4), *range(256, 360)]
            assert errors[row, first:].max() < 0.25
    assert torch.equal(cache.read(1, 100, 300)[1], actual[:, :, 100:300])
    for arguments, cause in (([0], "no K and V"), ([2], "2 layers"), ([1, 0, 361], "360 tokens")):
        with pytest.raises(ValueError, match=cause):
            cache.read(*arguments)


def test_a_short_first_prompt_costs_nothing():
    model, ids = build("causal/gpt2", "kvattn_exact"), tokens(400)
    for block in model.transformer.h:
        block.attn.c_attn.bias[64:128] += 10  # of K
    expected = model(ids).logits

    def error(first, **options):
        cache = KVattnCache(model.config, "q4_0", **options)
        return error_of(predict(model, cache, ids, first), expected)

    assert error(1) < 1.2 * error(101) < 0.5 * error(101, key_mean=False)


@pytest.mark.parametrize("formats", ["q4_0", "kv4"])
def test_a_cache_is_cropped_into_a_sealed_page_and_used_again(formats):
    model, cache = model_and_cache("llama", formats)
    ids = torch.cat([tokens(400)[:, :200], tokens(200, 1)], 1)
    predict(model, cache, tokens(400))
    before = cache.read(1, 0, 200)
    cache.crop(200)
    torch.testing.assert_close(cache.read(1), before, atol=5e-3, rtol=0)
    fresh, expected = predict(model, KVattnCache(model.config, formats), ids), model(ids).logits
    assert 1e-3 < error_of(predict(model, cache, ids), expected) < 1.5 * error_of(fresh, expected)
    cache.reset()
    assert torch.equal(predict(model, cache, ids), fresh)


def test_each_beam_seals_its_own_tokens():
    model, prompt = build("causal/llama", "kvattn_exact"), tokens(375)
    cache, alone = (KVattnCache(model.config, "kv3", exact_tokens=2) for _ in range(2))
    options = GREEDY | {"max_new_tokens": 16, "min_new_tokens": 16}
    options |= {"num_beams": 3, "num_return_sequences": 3}
    output = model.generate(
        prompt, **options, return_dict_in_generate=True, output_logits=True, cache=cache
    )
    ids, beams = output.sequences[2:], output.beam_indices[2]
    assert len(beams.unique()) > 1
    actual = torch.stack([step[beam] for step, beam in zip(output.logits, beams, strict=True)])
    parts = ids[:, :-1].split([375] + [1] * 15, 1)
    expected = torch.cat([model(part, cache=alone).logits[:, -1] for part in parts])
    assert error_of(actual, expected) < 0.1 * error_of(expected, model(ids).logits[0, 374:-1])


@pytest.mark.parametrize(
    ("name", "field"), [("mistral", "sliding_window"), ("llama4_text", "attention_chunk_size")]
)
def test_a_ring_of_sealed_pages_gives_what_all_of_them_would(name, field):
    model, ids = build(f"causal/{name}", "kvattn_exact", **{field: 250}), tokens(750)
    ring, whole = (KVattnCache(model.config, "kv4") for _ in range(2))
    whole.activate_past_recording()
    actual, expected = (predict(model, cache, ids, 300) for cache in (ring, whole))
    assert ring.read(0)[0].shape[2] < whole.read(0)[0].shape[2] == 750
    error = error_of(expected, model(ids).logits)
    assert 1e-3 < error < 0.2
    assert error_of(actual, expected) < 0.1 * error


# ---- All layers or none ----


@pytest.mark.parametrize(
    "name", ["gemma3_text", "lfm2", "qwen3_next", "falcon_h1", "qwen4_exp_text"]
)
def test_a_refused_operation_changes_no_layer(name):
    model, cache = model_and_cache(name)
    ids = tokens(605)
    fill(model, cache, ids[:, :600])
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-500)
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="one or more sequences"):
        cache.batch_select_indices(torch.tensor([False]))
    with pytest.raises(ValueError, match="2 sequences, but the cache holds 1"):
        model(tokens(3, rows=2), cache=cache)
    assert set(lengths(cache)) == {600}
    assert_continues(model, cache, ids)


def test_layers_on_two_devices_are_cropped_together():
    model, cache = model_and_cache("gemma3_text")
    assert [layer.is_sliding for layer in cache.layers] == [True, False]
    # The full layer gets a store of its own, as if it were on another device, and comes first.
    states = torch.zeros(1, 2, 0, 16)
    cache.layers[1].update(states, states)
    cache._stores[states.device, 1] = cache._stores.pop((states.device, 0))
    fill(model, cache, tokens(600))
    with pytest.raises(ValueError, match=f"only to {256 + WINDOW - 1} or to 0"):
        cache.crop(100)
    assert lengths(cache) == [600, 600]


@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "falcon_h1", "qwen4_exp_text"])
def test_a_hybrid_models_batch_can_be_repeated_and_selected(name):
    model, cache = model_and_cache(name)
    ids = tokens(20, rows=2)
    model(ids[:, :15], cache=cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert_continues(model, cache, ids[[1, 0, 0]])


@pytest.mark.parametrize(("name", "most"), [("lfm2", 19), ("qwen3_next", 3), ("falcon_h1", 3)])
def test_a_recurrent_layer_goes_back_as_far_as_it_has_recorded(name, most):
    model, cache = model_and_cache(name)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    ids = tokens(20)
    model(ids, cache=cache)
    if most < 19:
        with pytest.raises(ValueError, match=f"can undo only {most}"):
            cache.crop(-most - 1)
    cache.crop(-most)
    assert_continues(model, cache, ids)


def interrupt_in_last_layer(model, cache, ids):
    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[-1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(ids, cache=cache)


def test_an_interrupted_call_is_undone():
    model, cache = model_and_cache("gemma3_text")
    ids = tokens(700)
    interrupt_in_last_layer(model, cache, ids)
    assert lengths(cache) == [0, 0]
    fill(model, cache, ids[:, :400])
    interrupt_in_last_layer(model, cache, ids[:, 400:])
    assert lengths(cache) == [400, 400]
    assert_continues(model, cache, ids)


def test_recurrent_states_that_cannot_be_put_back_are_not_used():
    model, cache = model_and_cache("lfm2")
    ids = tokens(20)
    model(ids[:, :10], cache=cache)
    interrupt_in_last_layer(model, cache, ids[:, 10:15])
    with pytest.raises(ValueError, match="an earlier call failed"):
        model(ids[:, 10:], cache=cache)
    assert_answers_afresh(model, cache, input_ids=ids)
