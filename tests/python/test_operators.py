"""The functions on tensors are operators, which PyTorch can check, compile and export."""

import pytest
import torch
from torch.nn.attention.bias import causal_upper_left

import kvattn
from kvattn import operators

GENERATOR = torch.Generator().manual_seed(0)
Q = torch.randn(2, 4, 5, 128, generator=GENERATOR)
K, V = torch.randn(2, 2, 2, 40, 128, generator=GENERATOR)
MASK = torch.rand(2, 1, 5, 40, generator=GENERATOR) > 0.3
KEYS, VALUES = kvattn.quantize(K, "q8_0"), kvattn.quantize(V, "turbo4")
BIAS = causal_upper_left(5, 40)
LSE = torch.randn(2, 4, 5, generator=GENERATOR)


@pytest.mark.parametrize(
    ("operator", "arguments", "options"),
    [
        (operators.attention, (Q, K, V[..., :64]), {}),
        (operators.attention, (Q.bfloat16(), K, V), {"attn_mask": MASK, "window_left": 9}),
        (operators.attention, (Q, KEYS.data, VALUES.data, "q8_0", "turbo4"), {"is_causal": True}),
        (operators.attention, (Q[0], K, V), {"query_starts": torch.tensor([0, 1, 4])}),
        (operators.merge, ([Q, 2 * Q], [LSE, -LSE]), {}),
        (operators.quantize, (K, "q4_0"), {}),
        (operators.quantize, (K.transpose(1, 2).half(), "turbo3"), {}),
        (operators.dequantize, (KEYS.data, "q8_0"), {}),
        (operators.dequantize, (VALUES.data, "turbo4", torch.float16), {}),
    ],
)
def test_opcheck(operator, arguments, options):
    assert set(torch.library.opcheck(operator, arguments, options).values()) == {"SUCCESS"}


def in_halves(q, k, v):
    keys = kvattn.quantize(k, "q4_0")
    halves = [
        kvattn.attention(q, keys[:, :, part], v[:, :, part], return_lse=True)
        for part in (slice(16), slice(16, None))
    ]
    return kvattn.merge(*zip(*halves, strict=True)), kvattn.dequantize(keys, "float16")


def ragged(q, k, v):
    return kvattn.attention(q[:1], k, v, query_starts=[1, 2, 4], out=torch.ones_like(q[:1]))


FUNCTIONS = {
    "halves": in_halves,
    "ragged": ragged,
    "options": lambda q, k, v: kvattn.attention(
        q, k, VALUES, MASK, is_causal=True, window=(9, 0), softcap=2.0, key_lengths=[40, 30]
    ),
    "wider output": lambda q, k, v: kvattn.attention(q.half(), k, v, out=torch.empty_like(q)),
    "causal bias": lambda q, k, v: kvattn.attention(q, k, v, BIAS),
    "sdpa": lambda q, k, v: kvattn.scaled_dot_product_attention(
        q, KEYS, v, is_causal=True, enable_gqa=True
    ),
    "sdpa with a mask": lambda q, k, v: kvattn.scaled_dot_product_attention(
        q[:, :2], k, v[:1], MASK
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_compiles_whole_and_gives_the_same_bits(function):
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(Q, K, V), function(Q, K, V), atol=0, rtol=0)


def test_an_exported_program_takes_any_number_of_keys():
    class Halves(torch.nn.Module):
        def forward(self, q, k, v):
            return in_halves(q, k, v)

    keys = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Halves(), (Q, K, V), dynamic_shapes=(None, keys, keys))
    shorter = Q, K[:, :, :30].contiguous(), V[:, :, :30].contiguous()
    torch.testing.assert_close(program.module()(*shorter), in_halves(*shorter), atol=0, rtol=0)


def test_a_compiled_call_still_names_a_mistake():
    compiled = torch.compile(kvattn.attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="attn_mask has 39 columns"):
        compiled(Q, K, V, MASK[..., 1:])
