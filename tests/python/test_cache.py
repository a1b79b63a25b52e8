"""KVCache. The C++ tests cover its arithmetic; these cover the way to it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import attend, error, normal

import kvattn

Q, K, V = normal(2, 4, 3, 80), normal(2, 2, 200, 80), normal(2, 2, 200, 48)


def filled(formats="f32", **options):
    cache = kvattn.KVCache(1, 2, 80, formats, value_size=48, sequences=2, **options)
    cache.append(0, K, V)
    return cache


def assert_holds(cache, sequence, k, v):
    output = cache.attend(0, Q[:1], sequences=sequence, precision="exact")
    assert cache.length(0, sequence) == k.shape[-2]
    assert error(output[0], attend(Q[0], k, v, causal=True)[0]) < 1e-10


@pytest.mark.parametrize(
    ("formats", "bound"),
    [("f16", 1e-5), ("q8_0", 2e-4), ("Q8_0/q4_0", 2e-2), ("turbo4", 4e-2), ("kv5/kv4", 2e-2)],
)
def test_plain_arrays_go_in_and_come_out(formats, bound):
    output = filled(formats, exact_tokens=1).attend(0, torch.from_numpy(Q))
    assert isinstance(output, torch.Tensor)
    assert error(output, attend(Q, K, V, causal=True)[0]) < bound


def test_bytes_follow_each_layers_formats():
    cache = kvattn.KVCache(2, 2, 64, ["q8_0/q4_0", "turbo2"], exact_tokens=0, key_mean=False)
    assert cache.token_bytes == 2 * (68 + 36) + 2 * (34 + 34)
    assert (cache.layers, cache.sequences, cache.used_bytes) == (2, 1, 0)
    assert 0 < cache.allocated_bytes < 256
    cache.reserve(1000)
    assert 0 < cache.allocated_bytes - 1024 * cache.token_bytes < 2048
    cache.append(1, normal(2, 130, 64), normal(2, 130, 64))
    assert cache.used_bytes == 2 * cache.page_tokens * 2 * (34 + 34)


def test_bytes_count_means_and_exact_tokens():
    cache = kvattn.KVCache(1, 2, 64, "kv4/kv3")
    assert cache.token_bytes == 2 * (34 + 26 + 1)
    cache.append(0, normal(2, 1000, 64), normal(2, 1000, 64))
    cache.seal()
    exact, samples = 2 * 2 * 64 * 2, 2 * 64
    assert cache.used_bytes == 7 * 128 * cache.token_bytes + 128 * (exact + samples) + 4 * exact


@pytest.mark.parametrize(("formats", "bound"), [("f16", 1e-5), ("q8_0", 2e-4), ("kv4", 4e-2)])
def test_a_latent_layer_reads_its_keys_as_values(formats, bound):
    cache = kvattn.KVCache(1, 2, 80, formats, value_size=48, latent=True, exact_tokens=1)
    cache.append(0, K[:1])
    assert error(cache.attend(0, Q[:1]), attend(Q, K, K[..., :48], causal=True)[0][:1]) < bound
    key, value = cache.read(0)
    assert np.array_equal(value, key[..., :48])
    assert cache.token_bytes == {"f16": 2 * 160, "q8_0": 2 * 102, "kv4": 2 * 42 + 1}[formats]
    own = cache.describe_layer(0)
    assert (own["latent"], own["key_mean"]) == (True, False)
    assert cache.describe_layer(cache.add_layer(**own)) == own
    assert not filled().describe_layer(0)["latent"]


@pytest.mark.parametrize("kind", [np.int32, np.int64, list])
def test_key_rows_choose_the_tokens_and_a_mask_counts_them(kind):
    cache = filled("kv4/q8_0", exact_tokens=1)
    rows = np.array([[199, 2, -1, 77, 130], [5, 127, 128, 0, -7]])
    mask = normal(2, 1, 3, 5)
    lists = rows.tolist() if kind is list else rows.astype(kind)
    output = cache.attend(0, Q, mask, key_rows=lists, is_causal=False, precision="exact")
    for i, own in enumerate(rows):
        key, value = (held[0][:, own] for held in cache.read(0, i))
        bias = np.where(own < 0, -np.inf, mask[i])
        assert error(output[i], attend(Q[i], key, value, bias)[0]) < 1e-10
    assert not cache.attend(0, Q, key_rows=rows[:, :0], is_causal=False).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_causal": True}, "is_causal is True"),
        ({"window": (3, 0)}, r"window is \(3, 0\)"),
        ({"alibi_max_bias": 8.0}, "alibi_max_bias is 8"),
        ({"attn_mask": normal(3, 200)}, "200 columns"),
        ({"key_rows": [[0, 1]]}, "1 rows, but there are 2 sequences"),
        ({"key_rows": [[0], [200]]}, "token 200 in entry 0 of list 1"),
    ],
)
def test_what_cannot_go_with_key_rows_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        filled().attend(0, Q, **{"key_rows": [[0], [1]], "is_causal": False, **options})


def test_truncate_copy_and_reorder():
    cache = filled()
    cache.truncate(150, 1)
    cache.reorder(torch.tensor([1, 0, -1]))
    cache.copy_sequence(0, 2)
    cache.append(0, K[:1, :, :5], V[:1, :, :5], sequences=[2])
    assert_holds(cache, 0, K[1, :, :150], V[1, :, :150])
    assert_holds(cache, 1, K[0], V[0])
    assert_holds(cache, 2, *(np.concatenate([x[1, :, :150], x[0, :, :5]], 1) for x in (K, V)))


def test_a_ragged_append_and_a_ring():
    cache = kvattn.KVCache(1, 2, 80, "f32", value_size=48, sequences=2, window=30)
    cache.append(0, K[:1], V[:1], starts=[0, 20, 200])
    output = cache.attend(0, Q[:1, :, :2], starts=np.array([0, 1, 2]), precision="exact")
    for i, seen in enumerate((np.s_[0, :, :20], np.s_[0, :, 170:])):
        own = np.s_[0, :, i : i + 1]
        assert error(output[own], attend(Q[own], K[seen], V[seen])[0]) < 1e-10


def test_refused_appends_change_nothing():
    cache = filled(capacity=210)
    bad = K[:, :, :5].copy()
    bad[1, 0, 3, 7] = np.nan
    with pytest.raises(ValueError, match="position 203 of sequence 1"):
        cache.append(0, bad, V[:, :, :5])
    with pytest.raises(kvattn.CacheFullError, match="position 200"):
        cache.append(0, K[:, :, :11], V[:, :, :11])
    assert_holds(cache, 1, K[1], V[1])


def test_threads_may_share_it():
    cache = kvattn.KVCache(1, 2, 80, "f32", value_size=48, sequences=2)

    def generate(sequence):
        for token in range(200):
            new = np.s_[sequence, :, token : token + 1]
            cache.append(0, K[new], V[new], sequences=sequence)
            cache.attend(0, Q[0], sequences=sequence)
        assert_holds(cache, sequence, K[sequence], V[sequence])

    with ThreadPoolExecutor() as pool:
        list(pool.map(generate, range(2)))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: kvattn.KVCache(2), TypeError, "needs heads and head_size"),
        (lambda: kvattn.KVCache(3, 2, 64, ["q8_0", "q4_0"]), ValueError, "3 layers"),
        (lambda: kvattn.KVCache(1, 2, 64, "q8_0/q3"), ValueError, "q3"),
        (lambda: kvattn.KVCache(1, 2, 64.0), TypeError, "head_size has type float"),
        (lambda: kvattn.KVCache(formats="q4_0"), TypeError, "belong in add_layer"),
        (lambda: kvattn.KVCache(1, 2, 64, window=0), ValueError, "window is 0"),
        (lambda: kvattn.KVCache(latent=True), TypeError, "belong in add_layer"),
        (lambda: kvattn.KVCache(1, 2, 64, "q8_0/q4_0", latent=True), ValueError, "is q4_0, but"),
        (lambda: kvattn.KVCache(1, 2, 80, latent=True).append(0, K[0], K[0]), ValueError, "only"),
        (lambda: filled().append(0, K), ValueError, "layer 0 is not latent"),
        (lambda: filled().attend(1, Q), ValueError, "layer is 1"),
        (lambda: filled().append(0, V, V), ValueError, "keys"),
        (lambda: filled().truncate(5, -1), ValueError, "negative"),
        (lambda: filled().reorder([0, 2]), ValueError, "sequence 2"),
        (lambda: filled().reserve(2**40), MemoryError, "GiB"),
    ],
)
def test_mistakes_are_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
