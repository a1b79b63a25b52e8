"""scaled_dot_product_attention, against PyTorch's."""

import tracemalloc

import numpy as np
import pytest
import torch
from oracle import error, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import kvattn
from kvattn import scaled_dot_product_attention as ours


def tensors(*shapes):
    return [torch.from_numpy(np.asarray(normal(*s, seed=seed))) for seed, s in enumerate(shapes)]


Q, K, V = tensors((2, 4, 3, 32), (2, 4, 8, 32), (2, 4, 8, 16))


def assert_agrees(*arrays, **options):
    # PyTorch's fused kernel gives NaN for a causal call whose scale is not positive.
    with sdpa_kernel(SDPBackend.MATH):
        expected = theirs(*arrays, **options)
    torch.testing.assert_close(ours(*arrays, **options), expected, atol=2e-5, rtol=1e-5)
    if all(type(array) is torch.Tensor for array in arrays):
        output = ours(*(array.numpy(force=True) for array in arrays), **options)
        np.testing.assert_allclose(output, expected, atol=2e-5, rtol=1e-5, strict=True)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 4), (2, 1), (1, 4), False),
        ((1, 1), (2, 4), (2, 4), False),
        ((), (), (2, 3), False),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), False),
        ((2, 3, 4), (2, 1, 4), (3, 1), False),
        ((2, 1, 3, 2, 2), (2, 1, 2, 2), (2, 1, 1, 1, 1), False),
        ((6,), (2,), (2,), True),
        ((2, 6), (2, 2), (1, 3), True),
        ((3, 1, 4), (2, 2), (2, 2), True),
    ],
)
def test_leading_axes_broadcast(q, k, v, enable_gqa, is_causal):
    arrays = tensors((*q, 3, 8), (*k, 5, 8), (*v, 5, 4))
    assert_agrees(*arrays, is_causal=is_causal, enable_gqa=enable_gqa)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (3, 8), (8, 8), (5, 2), (70, 200), (90, 33)])
def test_causal_masks(queries, keys):
    arrays = tensors((2, queries, 8), (2, keys, 8), (2, keys, 8))
    assert_agrees(*arrays, is_causal=True)
    for bias in (causal_upper_left, causal_lower_right):
        assert_agrees(*arrays, bias(queries, keys))


@pytest.mark.parametrize("is_boolean", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (5,), (3, 1), (1, 5), (4, 3, 5), (3, 1, 1, 5), (2, 1, 1, 3, 5), (2, 3, 4, 3, 5)]
)
def test_masks_broadcast(shape, is_boolean):
    *arrays, mask = tensors((2, 3, 4, 3, 8), (2, 3, 2, 5, 8), (2, 3, 2, 5, 8), shape)
    assert_agrees(*arrays, mask > 0 if is_boolean else mask, enable_gqa=True)


def test_fully_masked_rows():
    mask = torch.zeros(3, 8)
    mask[0], mask[1] = -torch.inf, torch.finfo().min
    assert_agrees(Q, K, V, mask)
    assert_agrees(Q, K, V, mask == 0)


@pytest.mark.parametrize("scale", [0, 0.0, -0.3, 1e-30, 2])
@pytest.mark.parametrize("queries", [3, 40])
def test_any_scale(scale, queries):
    arrays = tensors((2, queries, 32), (2, 70, 32), (2, 70, 32))
    assert_agrees(*arrays, scale=scale, is_causal=True)
    halves = [array.half() for array in arrays]
    expected = theirs(*(half.double() for half in halves), scale=scale)
    assert error(ours(*halves, scale=scale), expected) < 1e-5


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x[..., :1].expand(x.shape),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.complex(x, x).conj().imag,
    ],
)
def test_any_strides(view):
    arrays = tensors((2, 3, 2, 3, 8), (2, 3, 2, 5, 8), (2, 3, 2, 5, 4), (3, 5))
    for index, array in enumerate(arrays):
        assert_agrees(*arrays[:index], view(array), *arrays[index + 1 :])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("axis", range(6))
def test_empty_axes(axis, is_causal):
    batch, heads, queries, keys, size, value_size = (0 if i == axis else 3 for i in range(6))
    shapes = ((queries, size), (keys, size), (keys, value_size))
    arrays = tensors(*((batch, heads, *shape) for shape in shapes))
    assert_agrees(*arrays, is_causal=is_causal, enable_gqa=is_causal)


@pytest.mark.parametrize("name", ["q8_0", "turbo4"])
def test_quantized_keys_and_values_are_read_in_place(name):
    q = normal(2, 3, 4, 3, 128)
    k, v = (kvattn.quantize(normal(2, 2, 1000, 128, seed=seed), name) for seed in (0, 1))
    decoded = [torch.from_numpy(q), *(torch.tensor(kvattn.dequantize(x))[:, None] for x in (k, v))]
    k, v = k[:, None], v[:, None]
    for is_causal in (False, True):
        options = {"is_causal": is_causal, "enable_gqa": True}
        tracemalloc.start()
        output = ours(q, k, v, precision="exact", **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < k.data.nbytes / 2
        assert error(output, theirs(*decoded, **options)) < 1e-10


def test_the_dtype_is_pytorchs():
    halves = [array.bfloat16() for array in (Q, K, V)]
    torch.testing.assert_close(ours(*halves), theirs(*halves), atol=0.02, rtol=0)
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(Q, K, V), theirs(Q, K, V), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": K[:, :2], "value": V[:, :2]}, "pass enable_gqa=True"),
        ({"key": K[:, :3], "value": V[:, :3], "enable_gqa": True}, "key has 3 heads"),
        ({"query": Q[:, :1], "enable_gqa": True}, "must divide the query's 1"),
        ({"query": Q[0, 0], "enable_gqa": True}, "3 with enable_gqa"),
        ({"query": Q[0, 0, 0]}, "at least 2 axes"),
        ({"key": K[..., :16]}, "key has head size 16"),
        ({"value": V[:, :, :5], "is_causal": True}, "value has 5 tokens"),
        ({"attn_mask": torch.zeros(3, 9)}, r"\(3, 9\), which must broadcast"),
        ({"attn_mask": torch.zeros(1, 2, 4, 3, 8)}, "must broadcast"),
        ({"attn_mask": torch.zeros(3, 8, dtype=int)}, "attn_mask has dtype torch.int64"),
        ({"attn_mask": torch.zeros(3, 8), "is_causal": True}, "give only one"),
        ({"attn_mask": causal_lower_right(3, 8), "is_causal": True}, "give only one"),
        ({"attn_mask": causal_lower_right(3, 9)}, "3 queries and 9 keys"),
    ],
)
def test_it_refuses_what_pytorch_refuses(changes, message):
    arguments = {"query": Q, "key": K, "value": V} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        ours(**arguments)
    operands = [arguments.pop(name) for name in ("query", "key", "value")]
    with sdpa_kernel(SDPBackend.MATH), pytest.raises((RuntimeError, ValueError, IndexError)):
        theirs(*operands, **arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p is 0.1"),
        ({"scale": torch.inf}, "scale is inf"),
        ({"query": Q.double()}, "query has dtype torch.float64"),
        ({"key": K.mT.contiguous().mT.requires_grad_()}, "key needs gradients"),
        ({"attn_mask": torch.zeros(3, 1, requires_grad=True)}, "attn_mask needs gradients"),
        ({"value": V.to_sparse()}, "value is a torch.sparse_coo tensor"),
        ({"value": V.tolist()}, "value has type list"),
    ],
)
def test_it_refuses_what_it_cannot_do(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ours(**{"query": Q, "key": K, "value": V} | changes)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_derivatives_are_refused():
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(ValueError, match="query has a tangent"):
        ours(forward.make_dual(Q, Q), K, V)
