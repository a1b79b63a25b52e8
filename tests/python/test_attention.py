"""attention, merge, quantize and dequantize."""

import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from oracle import attend, error, normal
from torch.nn.functional import scaled_dot_product_attention

import kvattn

Q, K, V = normal(2, 4, 9, 128), normal(2, 2, 70, 128), normal(2, 2, 70, 128, seed=1)
EXACT = {"precision": "exact"}


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_the_result_is_of_the_querys_library(wrap):
    output = kvattn.attention(wrap(Q), K, wrap(V), **EXACT)
    assert type(output) is type(wrap(Q))
    assert error(output, attend(Q, K, V)[0]) < 1e-10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(9, 70), (2, 1, 1, 70), (4, 9, 70), (2, 4, 9, 70)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks_and_dtypes_agree_with_pytorch(dtype, shape, is_boolean):
    q, k, v, mask = (torch.from_numpy(x).to(dtype) for x in (Q, K, V, normal(*shape)))
    mask = (mask > 0).expand(2, 4, 9, 70) if is_boolean else mask
    options = {"scale": 0.05, "enable_gqa": True}
    output = kvattn.attention(q, k, v, mask, 0.0, False, **options)
    wide = mask if is_boolean else mask.double()
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), wide, **options)
    assert output.dtype == dtype
    assert error(output.double(), expected) < 1e-5


@pytest.mark.parametrize("name", kvattn.FORMATS)
def test_every_format_is_read_as_it_decodes(name):
    k, v = kvattn.quantize(K, name), kvattn.quantize(V, name.upper())
    assert k.shape == K.shape
    assert k.data.nbytes * 8 == K.size * kvattn.FORMATS[name].bits_per_value
    keys, values = kvattn.dequantize(k), kvattn.dequantize(v)
    assert error(keys, K) < 2 ** (-1.1 * kvattn.FORMATS[name].bits_per_value)
    output = kvattn.attention(Q, k[:, :, :50], v[:, :, :50], is_causal=True, **EXACT)
    assert error(output, attend(Q, keys[:, :, :50], values[:, :, :50], causal=True)[0]) < 1e-10


def test_window_cap_and_sinks():
    sinks = normal(4)
    distance = np.arange(70) - np.arange(61, 70)[:, None]
    bias = np.where((distance >= -5) & (distance <= 2), 0, -np.inf)
    options = {"softcap": 2.0, "sinks": sinks}
    output, lse = kvattn.attention(Q, K, V, window=(5, 2), return_lse=True, **options, **EXACT)
    expected, expected_lse = attend(Q, K, V, bias, **options)
    assert error(output, expected) < 1e-10
    assert error(lse, expected_lse) < 1e-10


def test_pages_and_a_ragged_batch():
    pools = [normal(5, 2, 16, 128, seed=seed) for seed in (1, 2)]
    table, lengths, starts = [[3, 0], [1, 4]], [20, 32], [0, 1, 7]
    layout = {"block_table": table, "key_lengths": lengths, "query_starts": starts}
    output = kvattn.attention(Q[:1], *pools, is_causal=True, **layout, **EXACT)
    for i, pages in enumerate(table):
        k, v = (np.concatenate(pool[pages], -2)[:, : lengths[i]] for pool in pools)
        own = np.s_[0, :, starts[i] : starts[i + 1]]
        assert error(output[own], attend(Q[own], k, v, causal=True)[0]) < 1e-10
    assert not output[:, :, 7:].any()


def test_row_lists_pick_each_sequences_keys_from_one_pool():
    lists = np.array([[69, 3, 3, 40, *range(10, 20)], [*range(30, 41), -1, -1, -1]])
    pool = kvattn.quantize(K[:1], "q8_0")
    output = kvattn.attention(Q, pool, V[:1], is_causal=True, key_rows=lists, **EXACT)
    for i, rows in enumerate(lists):
        k, v = (x[0][:, rows[rows >= 0]] for x in (kvattn.dequantize(pool), V))
        assert error(output[i], attend(Q[i], k, v, causal=True)[0]) < 1e-10
    with pytest.raises(ValueError, match="key_rows names token 70 for key 0 of sequence 1"):
        kvattn.attention(Q, K, V, key_rows=[[0], [70]])
    with pytest.raises(ValueError, match="key_rows has 1 rows, but there are 2 sequences"):
        kvattn.attention(Q, K, V, key_rows=[[0, 1]])


def test_pytorchs_float8_is_f8_e4m3():
    k, v = (torch.from_numpy(x).to(torch.float8_e4m3fn) for x in (K, V))
    assert np.array_equal(kvattn.quantize(K, "f8_e4m3").data, k.view(torch.uint8).numpy())
    output = kvattn.attention(Q, k, v, **EXACT)
    assert error(output, attend(Q, k.float().numpy(), v.float().numpy())[0]) < 1e-10


def test_a_ragged_call_with_turbo_leaves_other_tokens_alone():
    out, v = np.full_like(Q[:1], 7), kvattn.quantize(V[:1], "turbo4")
    kvattn.attention(Q[:1], K[:1], v, query_starts=[2, 5], out=out)
    assert error(out[:, :, 2:5], kvattn.attention(Q[:1, :, 2:5], K[:1], v)) < 1e-5
    assert (out[:, :, :2] == 7).all()
    assert (out[:, :, 5:] == 7).all()


@pytest.mark.parametrize(
    "index",
    [np.s_[..., :5, :], np.s_[:, :, :5], np.s_[:, :, :5, :], np.s_[0, ...], np.s_[:], np.s_[0, :]],
)
def test_quantized_rows_are_indexed_as_arrays_are(index):
    k = kvattn.quantize(K, "q8_0")
    assert np.array_equal(kvattn.dequantize(k[index]), kvattn.dequantize(k)[index])


def test_merged_shards_are_the_whole():
    shards = [
        kvattn.attention(
            Q,
            K[:, :, start:end],
            V[:, :, start:end],
            is_causal=True,
            query_positions=[61, 61],
            key_positions=[start, start],
            return_lse=True,
            **EXACT,
        )
        for start, end in ((0, 65), (65, 70))
    ]
    output, lse = kvattn.merge(*zip(*shards, strict=True), sinks=normal(4), return_lse=True)
    expected, expected_lse = attend(Q, K, V, causal=True, sinks=normal(4))
    assert error(output, expected) < 1e-10
    assert error(lse, expected_lse) < 1e-10


def test_strided_and_read_only_arrays_are_used_where_they_lie():
    cache = normal(1, 40_000, 2, 2, 128)
    cache.flags.writeable = False
    k, v = cache.transpose(2, 0, 3, 1, 4)[:, :, :, ::-1]
    out = np.zeros((2, 9, 4, 128), np.float32).transpose(0, 2, 1, 3)
    tracemalloc.start()
    returned = kvattn.attention(Q, k, v, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert returned is out
    assert peak < 20_000
    assert error(out, attend(Q, k, v)[0]) < 1e-5


def test_other_threads_run_during_a_call():
    """With no forced switches, only a free GIL lets this thread see a half-written output."""
    q, k = normal(1, 8, 2048, 64), normal(1, 8, 2048, 64, seed=1)
    out = np.full_like(q, np.nan)
    corners = out[0, :, 0, 0]
    worker = threading.Thread(target=kvattn.attention, args=(q, k, k), kwargs={"out": out})
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        written = set()
        while worker.is_alive():
            written.add(int(np.isfinite(corners).sum()))
            worker.join(0.0002)
    finally:
        sys.setswitchinterval(interval)
    assert written - {0, len(corners)}


def test_thread_count_is_a_setting_and_leaves_the_bits_alone():
    expected = kvattn.attention(Q, K, V)
    kvattn.set_num_threads(3)
    try:
        assert kvattn.get_num_threads() == 3
        assert np.array_equal(kvattn.attention(Q, K, V), expected)
    finally:
        kvattn.set_num_threads(0)


def test_gradients_are_refused_unless_they_are_off():
    q = torch.from_numpy(Q).requires_grad_()
    with pytest.raises(ValueError, match=r"query needs gradients.*no_grad"):
        kvattn.attention(q, K, V)
    with torch.no_grad():
        assert error(kvattn.attention(q, K, V), attend(Q, K, V)[0]) < 1e-5


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"query": Q.tolist()}, TypeError, "query has type list"),
        ({"key": None}, TypeError, "key has type NoneType"),
        ({"key": K.astype(np.float64)}, TypeError, "key has dtype float64"),
        ({"key": K.astype(">f4")}, TypeError, "key has type"),
        ({"key": K[..., :64]}, ValueError, "64"),
        ({"key": np.repeat(K, 2, -1)[..., ::2]}, ValueError, "key has gaps"),
        ({"key": K[None]}, ValueError, "key has 5 axes"),
        ({"key": torch.empty(K.shape, device="meta")}, ValueError, "key"),
        ({"value": V[:, :, :3]}, ValueError, "3"),
        ({"value": kvattn.Quantized(np.zeros((2, 2, 70, 35), "u1"), "q8_0")}, ValueError, "35"),
        ({"attn_mask": normal(9, 20)}, ValueError, "mask"),
        ({"attn_mask": normal(2, 9, 70)}, ValueError, "attn_mask has 2 heads"),
        ({"attn_mask": normal(12, 70)}, ValueError, "attn_mask has 12 rows"),
        ({"block_table": [[0], [1], [0], [1]]}, ValueError, "block_table has 4 rows"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"scale": "big"}, TypeError, "scale has type str"),
        ({"window": 5}, TypeError, "a pair"),
        ({"precision": "high"}, ValueError, "'default' or 'exact'"),
        ({"key_lengths": [1, 99]}, ValueError, r"key_lengths\[1\] is 99"),
        ({"key_lengths": [1.5, 2]}, TypeError, "key_lengths must hold integers"),
        ({"key_lengths": [1, 2**70]}, ValueError, "64 bits"),
        ({"out": frozen(Q)}, ValueError, "out is read-only"),
        ({"out": Q}, ValueError, "overlaps"),
    ],
)
def test_mistakes_are_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        kvattn.attention(**{"query": Q, "key": K, "value": V} | changes)


def test_quantize_refuses_what_a_format_cannot_hold():
    with pytest.raises(ValueError, match="q8_0"):
        kvattn.quantize(K, "q8")
    with pytest.raises(ValueError, match="blocks of 32"):
        kvattn.quantize(K[..., :80], "q4_0")
    with pytest.raises(ValueError, match="nan"):
        kvattn.quantize(np.full(32, np.nan, np.float32), "q4_0")
    for index in (np.s_[:, :, :, :32], np.s_[..., :18]):
        with pytest.raises(IndexError):
            kvattn.quantize(K, "q4_0")[index]


@pytest.mark.parametrize(
    ("name", "greatest", "beyond"),
    [
        ("f16", 65519, 65520),
        ("bf16", 3.39e38, 3.4e38),
        ("f8_e4m3", 464, 465),
        ("f32", 3e38, np.inf),
    ],
)
def test_quantize_refuses_overflow_in_a_float_format_as_the_cache_does(name, greatest, beyond):
    values = np.full((1, 3, 40), -greatest, np.float32)
    out = kvattn.quantize(values, name).data
    written = out.copy()
    assert np.isfinite(kvattn.dequantize(kvattn.Quantized(out, name))).all()
    for bad in (beyond, -beyond, np.nan):
        values[0, 0, 0], values[0, 2, 39] = 1, bad
        with pytest.raises(ValueError, match=f"token 2, index 39; {name} needs finite values"):
            kvattn.quantize(values, name, out=out)
        with pytest.raises(ValueError, match=f"{name} needs finite values"):
            kvattn.KVCache(1, 1, 40, name).append(0, values, values)
    assert np.array_equal(out, written)


@pytest.mark.parametrize("name", ["f32", "bf16", "q8_0", "q4_0"])
def test_dequantize_refuses_overflow(name):
    values = np.zeros(128, np.float32)
    values[5] = 80_000
    quantized = kvattn.quantize(values, name)
    halves = kvattn.dequantize(kvattn.quantize(values / 2, name), "float16")
    assert halves[5] == pytest.approx(40_000, rel=0.1)
    assert kvattn.dequantize(quantized)[5] == pytest.approx(80_000, rel=0.1)
    with pytest.raises(ValueError, match="index 5; f16 needs finite values within its range"):
        kvattn.dequantize(quantized, "float16")


def test_dequantize_keeps_infinity_where_it_does_not_narrow():
    stored = kvattn.Quantized(np.float16([np.inf, 1]).view(np.uint8), "f16")
    for dtype in ("float16", "float32"):
        assert kvattn.dequantize(stored, dtype).tolist() == [np.inf, 1]
    with pytest.raises(ValueError, match="bf16 needs finite values"):
        kvattn.dequantize(kvattn.quantize(torch.tensor([3.4e38]), "f32"), torch.bfloat16)


@pytest.mark.parametrize(
    "negated", [lambda x: torch._neg_view(-x), lambda x: torch.complex(x, -x).conj().imag]
)
def test_a_negated_view_is_as_its_plain_copy(negated):
    q, k, v, mask, sinks = map(torch.from_numpy, (Q, K, V, normal(9, 70), normal(4)))
    part, lse = kvattn.attention(q, k, v, return_lse=True)

    def through_a_cache(q, k, v, mask):
        cache = kvattn.KVCache(1, 2, 128, sequences=2)
        cache.append(0, k, v)
        return cache.attend(0, q, mask)

    for function, arrays in (
        (lambda *a: kvattn.attention(*a[:4], sinks=a[4]), (q, k, v, mask, sinks)),
        (through_a_cache, (q, k, v, mask)),
        (lambda one, weight: kvattn.merge([one, q], [weight, lse + 1]), (part, lse)),
        (lambda values: kvattn.quantize(values, "q8_0").data, (k,)),
    ):
        expected = function(*arrays)
        for i, array in enumerate(arrays):
            assert negated(array).is_neg()
            assert torch.equal(function(*arrays[:i], negated(array), *arrays[i + 1 :]), expected)
    with pytest.raises(ValueError, match="out is a negated view"):
        kvattn.attention(q, k, v, out=negated(part))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ma.masked_less(V, 0), "value has type numpy.ma.MaskedArray"),
        (lambda: torch._efficientzerotensor((2, 2, 71, 128))[:, :, 1:], "value has no memory"),
        (lambda: torch._to_functional_tensor(torch.zeros(V.shape)), "value has no memory"),
        (lambda: torch.zeros(V.shape).to_sparse(), "value cannot be shared"),
    ],
)
def test_arrays_whose_values_are_not_their_memory_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kvattn.attention(Q, K, make())
