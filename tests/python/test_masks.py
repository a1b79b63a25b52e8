"""Masks, causal biases and alignment, in attention and in KVCache.attend."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from oracle import attend, error, normal
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import kvattn

Q, K, V = normal(2, 4, 3, 32), normal(2, 2, 8, 32), normal(2, 2, 8, 32, seed=1)


def filled(**options):
    cache = kvattn.KVCache(1, 2, 32, "f32", sequences=2, **options)
    cache.append(0, K, V)
    return cache


@pytest.fixture(params=["arrays", "cache"])
def call(request):
    """Takes attn_mask and options."""
    on = (kvattn.attention, Q, K, V) if request.param == "arrays" else (filled().attend, 0, Q)
    return partial(*on, is_causal=False, precision="exact")


def hiding(seen):
    return np.where(seen, 0, -np.inf)


@pytest.mark.parametrize(
    ("alignment", "bias", "diagonal"),
    [("lower_right", causal_lower_right, 5), ("upper_left", causal_upper_left, 0)],
)
def test_the_alignment_is_a_named_choice(call, alignment, bias, diagonal):
    causal = np.tri(3, 8, diagonal, bool)
    expected = attend(Q, K, V, hiding(causal))[0]
    assert error(call(is_causal=True, alignment=alignment), expected) < 1e-10
    assert error(call(bias(3, 8)), expected) < 1e-10
    assert error(call(bias(3, 8), is_causal=True), expected) < 1e-10
    band = hiding(causal & ~np.tri(3, 8, diagonal - 2, bool))
    assert error(call(window=(1, 0), alignment=alignment), attend(Q, K, V, band)[0]) < 1e-10


def test_each_ragged_sequence_is_aligned_by_itself():
    layout = {"query_starts": [0, 1, 3], "key_lengths": [8, 5], "alignment": "upper_left"}
    output = kvattn.attention(Q[:1], K, V, is_causal=True, precision="exact", **layout)
    for i, own in enumerate((np.s_[0, :, :1], np.s_[0, :, 1:])):
        seen = np.tri(Q[own].shape[-2], 8, dtype=bool)
        assert error(output[own], attend(Q[own], K[i], V[i], hiding(seen))[0]) < 1e-10


@pytest.mark.parametrize("is_boolean", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_strided_mask_is_as_its_plain_copy(call, wrap, is_boolean):
    base = wrap(normal(2, 4, 16, 16) > 0 if is_boolean else normal(2, 4, 16, 16))
    expand = np.broadcast_to if wrap is np.asarray else torch.broadcast_to
    for mask in (
        base.swapaxes(-1, -2)[..., :3, :8],
        base[..., :3, ::2],
        expand(base[0, 0, :3, :1], (2, 4, 3, 8)),
        expand(base[0, 0, :8, :3].T, (2, 4, 3, 8)),
    ):
        assert np.array_equal(call(mask), call(np.asarray(mask).copy()))


def test_the_copy_of_an_expanded_mask_stays_small():
    q, k = normal(16, 16, 64, 1), normal(1, 1, 256, 1)
    mask = np.broadcast_to(normal(256, 64).T, (16, 16, 64, 256))
    tracemalloc.start()
    kvattn.attention(q, k, k, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mask.nbytes / 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": normal(3, 9)}, "attn_mask has 9 columns.* 8 keys"),
        ({"attn_mask": normal(3, 9) > 0}, "attn_mask has 9 columns"),
        ({"attn_mask": normal(3, 1)}, "attn_mask has 1 columns"),
        ({"attn_mask": normal(4, 1, 3, 8)}, "attn_mask has 4 batches"),
        ({"attn_mask": np.broadcast_to(True, (2, 3, 8))}, "attn_mask has 2 heads"),
        ({"attn_mask": causal_upper_left(3, 9)}, "9 keys, but a sequence has 3 and 8"),
        ({"attn_mask": causal_upper_left(3, 8)[0]}, "holds no values"),
        ({"attn_mask": causal_upper_left(3, 8), "alignment": "lower_right"}, "with alignment"),
        ({"attn_mask": causal_upper_left(3, 8), "query_positions": [1, 1]}, "query_positions"),
        ({"alignment": "top"}, "alignment is 'top'"),
        ({"alignment": "upper_left", "query_positions": [1, 1]}, "give only one"),
    ],
)
def test_mistakes_are_named(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(**options)


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ({"key_lengths": [5, 3]}, 8),
        ({"block_table": [[0, 1], [1, 0]], "key_lengths": [9, 3]}, 16),
        ({"key_rows": [[0, 7, 2], [1, -1, -1]]}, 3),
    ],
)
def test_a_mask_spans_the_keys_that_a_sequence_can_have(layout, keys):
    plain = kvattn.attention(Q, K, V, **layout)
    assert error(kvattn.attention(Q, K, V, np.ones(keys, bool), **layout), plain) < 1e-10
    with pytest.raises(ValueError, match=f"each of the {keys} keys"):
        kvattn.attention(Q, K, V, np.ones(keys + 1, bool), **layout)
    with pytest.raises(ValueError, match="causal bias, which cannot go with"):
        kvattn.attention(Q, K, V, causal_lower_right(3, 8), **layout)


def test_a_ragged_batch_does_not_repeat_a_masks_batches():
    with pytest.raises(ValueError, match=r"attn_mask has 2 batches.* 4 sequences"):
        filled().attend(
            0, Q[:1], normal(2, 1, 3, 8), sequences=[0, 1, 0, 1], starts=[0, 1, 2, 3, 3]
        )


def test_a_caches_mask_spans_the_longest_sequence_in_the_call():
    cache, mask = filled(), normal(3, 8)
    cache.truncate(5, 1)
    expected = attend(Q[1:], K[1:, :, :5], V[1:, :, :5], mask[:, :5], causal=True)[0]
    assert error(cache.attend(0, Q, mask)[1:], expected) < 1e-5
    assert error(cache.attend(0, Q[1:], mask[:, :5], sequences=1), expected) < 1e-5
    with pytest.raises(ValueError, match=r"8 columns.* 5 keys"):
        cache.attend(0, Q[1:], mask, sequences=1)
    with pytest.raises(ValueError, match="a sequence has 3 and 5"):
        cache.attend(0, Q, causal_lower_right(3, 8))


def test_a_rings_mask_counts_the_dropped_tokens():
    cache, mask = filled(window=4), normal(1, 408)
    for _ in range(50):
        cache.append(0, K, V)
    expected = attend(Q[:, :, :1], K[:, :, 4:], V[:, :, 4:], mask[:, -4:])[0]
    assert error(cache.attend(0, Q[:, :, :1], mask), expected) < 1e-5
