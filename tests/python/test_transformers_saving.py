"""A KVattnCache that is copied, pickled or saved continues as the original does."""

import copy
import io
import json
import pickle
import struct
import zlib
from functools import cache as once
from pathlib import Path

import pytest
import torch
import transformers
from sweep import build, reloaded
from tiny_models import count_fed_tokens, tokens

import kvattn
from kvattn.transformers import KVattnCache
from kvattn.transformers._encoder_decoder import WithCrossAttention

SAMPLE = Path(__file__).parents[1] / "saved" / "transformers-1.kvattn"
HEADER = struct.Struct("<8sIIQQII")
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
WAYS = {
    "copy": lambda cache, _: copy.copy(cache),
    "deepcopy": lambda cache, _: copy.deepcopy(cache),
    "pickle": lambda cache, _: pickle.loads(pickle.dumps(cache)),
    "file": reloaded,
}
in_each_way = pytest.mark.parametrize("duplicate", WAYS.values(), ids=WAYS)
in_both_ways = pytest.mark.parametrize("duplicate", [WAYS["deepcopy"], reloaded])


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@once
def model_of(name, dtype=torch.float32, **fields):
    return build(name if "/" in name else f"causal/{name}", "kvattn", **fields).to(dtype)


def filled(model, ids, formats="kv4/kv3", **options):
    cache = KVattnCache(model.config, formats, **options)
    for part in ids.split(150, 1):
        model(part, cache=cache)
    return cache


def saved(cache):
    stream = io.BytesIO()
    cache.save(stream)
    return stream.getvalue()


def assert_same_calls(model, cache, other, ids, **inputs):
    """One after the other, so that anything which they share shows."""
    expected, actual = (
        [model(part, cache=one, **inputs).logits for part in (ids[:, :-1], ids[:, -1:])]
        for one in (cache, other)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def assert_same_answers(model, cache, other, ids, **options):
    """Returns how many tokens of the prompt the other had to compute."""
    options |= GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options, cache=cache)
    with count_fed_tokens(model) as fed:
        actual = model.generate(ids, **options, cache=other)
    torch.testing.assert_close(actual.logits, expected.logits, atol=0, rtol=0)
    return fed[0]


# ---- Continuing ----


@in_each_way
def test_it_continues_with_the_same_bits_while_further_pages_are_sealed(duplicate):
    model, ids = model_of("llama"), tokens(520, rows=2)
    cache = filled(model, ids[:, :300], ["kv4/kv2", "q4_0"])
    other = duplicate(cache, model.config)
    assert_same_calls(model, cache, other, ids[:, 300:500])
    assert assert_same_answers(model, cache, other, ids) == 20


@in_both_ways
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {"sliding_window": 200}),
        ("gemma3n_text", {}),  # its last layers read the first ones' K and V
        ("dory", {}),  # it adds layers to its cache
        ("lfm2", {}),
        ("qwen3_next", {}),
        ("minicpm3", {}),  # a latent
        ("falcon_h1", {}),  # recurrent states and attention in one layer
        ("deepseek_v32", {}),  # an indexer
        ("qwen4_exp_text", {}),  # one that joins tokens into groups
        ("lfm2", {"dtype": torch.bfloat16}),
    ],
)
def test_each_kind_of_layer_continues(name, options, duplicate):
    model, ids = model_of(name, **options), tokens(510)
    cache = filled(model, ids[:, :500])
    other = duplicate(cache, model.config)
    assert_same_calls(model, cache, other, ids[:, 500:505])
    assert assert_same_answers(model, cache, other, ids, num_beams=2) == 5


@in_both_ways
def test_it_knows_its_prompt_and_its_padding(duplicate):
    model, ids = model_of("llama"), tokens(330, rows=2)
    mask = torch.ones_like(ids)
    mask[1, :140] = 0
    cache = KVattnCache(model.config, "kv4")
    model.generate(ids[:, :300], attention_mask=mask[:, :300], max_new_tokens=1, cache=cache)
    first, second, third = (duplicate(cache, model.config) for _ in range(3))
    assert assert_same_answers(model, cache, first, ids, attention_mask=mask) == 30
    fresh = KVattnCache(model.config, "kv4")
    assert assert_same_answers(model, fresh, second, ids.flip(0), attention_mask=mask) == 330
    fresh.reset()
    assert assert_same_answers(model, fresh, third, ids) == 330


@in_both_ways
def test_beams_keep_their_order_and_share_their_pages(duplicate):
    model = model_of("llama")
    cache = KVattnCache(model.config, "kv4")
    model.generate(tokens(330), **GREEDY, num_beams=3, cache=cache)
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    other = duplicate(cache, model.config)
    assert other.used_bytes == cache.used_bytes
    assert_same_calls(model, cache, other, tokens(3, rows=3))


@in_each_way
def test_cross_attention_continues(duplicate):
    model, ids = model_of("bart"), tokens(310)
    states = torch.randn(1, 300, model.config.d_model)
    cache = KVattnCache(model.config, "kv4")
    returned = model(ids[:, :300], encoder_hidden_states=states, cache=cache).cache
    other = duplicate(returned, model.config)
    # The K and V that it has of the first states are what counts.
    assert_same_calls(model, cache, other, ids[:, 300:], encoder_hidden_states=0 * states)


@in_both_ways
@pytest.mark.parametrize("was_used", [False, True])
def test_an_empty_cache_keeps_its_options(was_used, duplicate):
    model = model_of("lfm2")
    cache = KVattnCache(model.config, "q4_0/kv2", rotate=False, key_mean=False, exact_tokens=5)
    if was_used:
        model(tokens(9, rows=3), cache=cache)
        cache.reset()
    other = duplicate(cache, model.config)
    assert other.get_seq_length() == 0
    assert_same_calls(model, cache, other, tokens(140))


@in_both_ways
@pytest.mark.parametrize(
    ("name", "back"), [("gemma3_text", 400), ("qwen3_next", 3), ("qwen4_exp_text", 3)]
)
def test_it_goes_on_recording_its_past(name, back, duplicate):
    model, ids = model_of(name), tokens(450)
    cache = KVattnCache(model.config, "kv4")
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(ids, cache=cache)
    other = duplicate(cache, model.config)
    for _ in range(2):
        for one in (cache, other):
            one.crop(-back)
        assert_same_calls(model, cache, other, ids[:, -back:])


@in_both_ways
def test_the_stores_of_two_devices_can_come_to_one(duplicate):
    model, ids = model_of("llama"), tokens(305)
    cache = KVattnCache(model.config, "kv4")
    states = torch.zeros(1, 2, 0, 16)
    cache.layers[1].update(states, states)
    cache._stores[states.device, 1] = cache._stores.pop((states.device, 0))
    model(ids[:, :300], cache=cache)
    other = duplicate(cache, model.config)
    for one in (cache, other):
        one.crop(-2)
    assert_same_calls(model, cache, other, ids[:, 298:])


class Labelled(KVattnCache):
    pass


@pytest.mark.parametrize("way", ["copy", "deepcopy", "pickle"])
def test_a_subclass_keeps_its_attributes(way):
    cache = Labelled(model_of("llama").config)
    cache.labels = ["system prompt"]
    other = WAYS[way](cache, None)
    assert (type(other), other.labels) == (Labelled, cache.labels)
    assert (other.labels is cache.labels) == (way == "copy")


@in_both_ways
def test_a_cache_whose_layers_disagree_is_not_copied(duplicate):
    model = model_of("lfm2")
    cache = filled(model, tokens(9))

    def copy_it(*_):
        duplicate(cache, model.config)

    hook = model.model.layers[-1].register_forward_pre_hook(copy_it)
    with hook, pytest.raises(ValueError, match="during the model's call"):
        model(tokens(3), cache=cache)
    with pytest.raises(ValueError, match="an earlier call failed"):
        copy_it()


# ---- Files ----


def sample_config(**fields):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    kinds = ["linear_attention", "sliding_attention", "hybrid", "indexed_attention"]
    defaults = {"num_hidden_layers": 4, "layer_types": kinds, "sliding_window": 50}
    defaults |= {"use_sliding_window": True, "kv_lora_rank": 32}
    return transformers.Qwen3Config(**sizes | defaults | fields)


def wave(*shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) ** 2).sin().float().view(shape)


def make_sample():
    """The committed file is this, as the format's first version saved it. Never write it again."""
    cache = KVattnCache(sample_config(), ["f16", "kv2", "kv4/kv3", "q8_0"], exact_tokens=1)
    with cache._step(torch.arange(130)[None]):
        for layer in (0, 2):
            cache.update_conv_state(wave(1, 2, 130).bfloat16(), layer, conv_kernel_size=4)
            cache.update_recurrent_state(wave(1, 2, 3), layer)
        for layer in (1, 2):
            cache.update(*wave(2, 1, 1, 130, 16), layer)
        cache.update(*wave(1, 1, 130, 64).split(32, -1), 3)
        cache.update_compressed_states(wave(1, 130, 2), 3, torch.arange(131)[None], 130)
    WithCrossAttention(cache).cross_attention_cache.update(*wave(2, 1, 1, 2, 4), 1)
    for store in cache._stores.values():
        store.seal()
    return cache


def test_the_first_versions_file_still_opens():
    cache = KVattnCache.load(SAMPLE, sample_config())
    assert [int(layer.get_seq_length()) for layer in cache.layers] == [130] * 4
    for layer in (0, 2):
        assert torch.equal(cache.get_conv_state(layer), wave(1, 2, 130).bfloat16()[..., -4:])
        assert torch.equal(cache.get_recurrent_state(layer), wave(1, 2, 3))
    latent = wave(1, 1, 130, 64)
    torch.testing.assert_close(cache.read(3), (latent, latent[..., :32]), atol=0.03, rtol=0)
    assert torch.equal(cache.layers[3].companion.compressed_states["indexer"], wave(1, 130, 2))
    expected = wave(2, 1, 1, 130, 16)
    for layer, bound in ((1, 0.5), (2, 0.2)):
        error = torch.stack(cache.read(layer)) - expected
        assert bound / 10 < error.norm() / expected.norm() < bound
        assert error[..., [0, 1, 2, 3, 128, 129], :].abs().max() < 1e-3
    cross = WithCrossAttention(cache).cross_attention_cache.layers[1]
    assert torch.equal(torch.stack(cross.read(None, None)), wave(2, 1, 1, 2, 4).half().float())
    assert cache._tokens.begins(torch.arange(131)[None], 1, 130)


def test_a_path_gets_the_whole_file_or_stays_as_it_was(tmp_path, monkeypatch):
    path, cache = tmp_path / "cache", make_sample()
    cache.save(path)
    before, save = saved(cache), kvattn.KVCache.save

    def fill_the_disk(store, file):
        save(store, file)
        if isinstance(file, io.IOBase):
            raise OSError("no space left")

    cache.reset()
    monkeypatch.setattr(kvattn.KVCache, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space left"):
        cache.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


class Trickle(io.BytesIO):
    """As a pipe may, it moves fewer bytes than it is asked to."""

    def write(self, data):
        return super().write(data[:7])

    def readinto(self, data):
        return super().readinto(memoryview(data)[:7])


def test_a_stream_may_be_slow_and_hold_more():
    cache, stream = make_sample(), Trickle()
    cache.save(stream)
    stream.write(b"more")
    stream.seek(0)
    assert saved(KVattnCache.load(stream, sample_config())) == saved(cache)
    assert stream.read() == b"more"


def load(data, **options):
    return KVattnCache.load(io.BytesIO(data), sample_config(), **options)


def places_in(data):
    """All of the header, and some of the rest."""
    return [*range(64), *range(64, len(data), 97), len(data) - 1]


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    data = SAMPLE.read_bytes()
    for length in places_in(data):
        with pytest.raises(ValueError, match="cut short"):
            load(data[:length])
    (path := tmp_path / "cache").write_bytes(data[:-1])
    with pytest.raises(ValueError, match=f"cache: it is cut short: .* of its {len(data)} bytes"):
        KVattnCache.load(path, sample_config())


def test_a_changed_bit_is_found():
    data = SAMPLE.read_bytes()
    for place in places_in(data):
        changed = bytearray(data)
        changed[place] ^= 1 << place % 8
        with pytest.raises(ValueError, match="does not begin" if place < 8 else "damaged"):
            load(changed)


def rewritten(edit=lambda _: None, version=1, tensor_bytes=None):
    """The sample with sound checksums."""
    data = SAMPLE.read_bytes()
    magic, _, text_bytes, own_bytes, store_bytes, _, checksum = HEADER.unpack_from(data)
    rest = data[HEADER.size + 4 :]
    edit(description := json.loads(rest[:text_bytes]))
    text = json.dumps(description).encode()
    sizes = (len(text), tensor_bytes or own_bytes, store_bytes)
    header = HEADER.pack(magic, version, *sizes, zlib.crc32(text), checksum)
    return header + struct.pack("<I", zlib.crc32(header)) + text + rest[text_bytes:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2 .* install a newer one"),
        ({"tensor_bytes": 1 << 60}, "cut short, in its tensors"),
        ({"edit": lambda all: all.pop("layers")}, "malformed"),
        ({"edit": lambda all: all["layers"][1]["held"].update(store=2)}, "malformed"),
        ({"edit": lambda all: all["layers"][1]["held"].update(layer=5)}, "layer is 5"),
    ],
)
def test_sound_checksums_are_not_enough(change, cause):
    with pytest.raises(ValueError, match=cause):
        load(rewritten(**change))


def test_a_cache_from_a_device_that_is_not_here_needs_another():
    data = rewritten(lambda all: all["stores"][0].update(device="cuda:99"))
    with pytest.raises(ValueError, match="saved from cuda:99, which is not here; pass device"):
        load(data)
    assert torch.equal(load(data, device="cpu").read(2)[0], load(rewritten()).read(2)[0])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"head_dim": 32}, "layer 0's head_dim is 16 there, but 32"),
        ({"sliding_window": 60}, "layer 1's window is 50 there, but 60"),
        ({"layer_types": ["full_attention"] * 4}, "layer 0's kind is recurrent"),
        ({"layer_types": ["full_attention"], "num_hidden_layers": 1}, "number of layers is 4"),
    ],
)
def test_a_model_of_another_shape_is_refused(fields, cause):
    with pytest.raises(ValueError, match=f"from another model: .*{cause}"):
        KVattnCache.load(SAMPLE, sample_config(**fields))


def test_other_kinds_of_file_and_model_are_named():
    with pytest.raises(ValueError, match="type is qwen3 there, but llama"):
        KVattnCache.load(SAMPLE, model_of("llama").config)
    with pytest.raises(ValueError, match=r"use kvattn\.KVCache\.load"):
        load(saved(kvattn.KVCache(1, 1, 16)))
    with pytest.raises(TypeError, match="a path or a binary file"):
        KVattnCache.load(io.StringIO(), sample_config())
