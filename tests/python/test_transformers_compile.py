"""A model on kvattn compiles into one graph, which serves its cache at any length."""

import pytest
import torch
from sweep import build
from tiny_models import tokens
from torch._dynamo.testing import CompileCounterWithBackend

from kvattn.transformers import KVattnCache, enable
from kvattn.transformers._attending import layer_attention
from kvattn.transformers._layer import layer_append


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def padded(count):
    mask = torch.ones(2, count, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": tokens(count, rows=2), "attention_mask": mask}


def logits_of(model, new_tokens):
    options = {"do_sample": False, "pad_token_id": 0, "decoder_start_token_id": 4}
    options |= {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    output = model.generate(
        **padded(20), **options, return_dict_in_generate=True, output_logits=True
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize(
    ("name", "backend", "graphs"),
    [
        ("causal/llama", "inductor", 2),
        ("causal/gemma3_text", "aot_eager", 2),  # a ring
        ("causal/minicpm3", "aot_eager", 2),  # a latent
        ("causal/lfm2", "eager", 2),  # a convolution's state
        ("causal/deepseek_v32", "eager", 3),  # an indexer, whose keys vary only from the third call
        ("seq2seq/t5", "aot_eager", 2),
    ],
)
def test_one_graph_serves_every_step_of_generate(name, backend, graphs):
    model = enable(build(name, "sdpa"), "q8_0", precision="exact", exact_tokens=2)
    expected = logits_of(model, 125)  # so that a page is sealed
    counter = CompileCounterWithBackend(backend)
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    logits_of(model, 3)
    assert counter.frame_count == graphs
    torch.testing.assert_close(logits_of(model, 125), expected, atol=5e-3, rtol=0)
    assert counter.frame_count == graphs


def test_a_compiled_model_fills_a_cache_that_generate_can_continue():
    model, ids = build("causal/llama", "kvattn_exact"), tokens(40)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    cache = KVattnCache(model.config, "f32")
    parts = [
        part.clone(memory_format=torch.contiguous_format) for part in ids.split([20] + [1] * 20, 1)
    ]
    actual = torch.cat([compiled(part, cache=cache).logits for part in parts[:-1]], 1)
    torch.testing.assert_close(actual, model(ids).logits[:, :-1], atol=2e-4, rtol=0)
    assert counter.frame_count == 2
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(
        model.generate(ids, max_new_tokens=3, do_sample=False, cache=cache), expected
    )


@pytest.mark.parametrize("is_whole_call", [False, True])
def test_a_failed_compiled_step_is_undone_or_must_be(is_whole_call):
    model, ids = build("causal/llama", "kvattn_exact"), tokens(21)
    expected, cache = model(ids).logits[:, 20:], KVattnCache(model.config, "f32")
    model(ids[:, :20], cache=cache)
    if is_whole_call:
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        model.compile(fullgraph=True, backend="aot_eager")
    weight = model.model.layers[1].self_attn.k_proj.weight
    sound = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"(?i)nan"):
        model(ids[:, 20:], cache=cache)
    weight.copy_(sound)
    if is_whole_call:
        with pytest.raises(Exception, match="a compiled call failed"):
            model(ids[:, 20:], cache=cache)
        cache.crop(20)
    torch.testing.assert_close(model(ids[:, 20:], cache=cache).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["causal/gemma3_text", "encoder/bert"])
def test_a_forward_pass_compiles_whole_and_builds_no_square_mask(name):
    model, inputs, sizes = build(name, "kvattn_exact"), padded(37), []

    def note_shapes(graph, _):
        graph.graph.eliminate_dead_code()
        values = (node.meta.get("val") for node in graph.graph.nodes)
        sizes.extend(tuple(one.shape[-2:]) for one in values if isinstance(one, torch.Tensor))
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=note_shapes)
    actual = torch.compile(model, fullgraph=True, backend=backend)(**inputs)[0]
    torch.testing.assert_close(actual, model(**inputs)[0])
    assert (37, 64) in sizes
    assert (37, 37) not in sizes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_a_compiled_model_changes_in_place_is_honoured(mode):
    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"][..., 2] = -torch.inf

    model, ids = build("causal/llama", "kvattn_exact"), tokens(10)
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        actual = torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits
        torch.testing.assert_close(actual, model(ids).logits)


def test_opcheck():
    cache = KVattnCache(build("causal/llama", "kvattn").config)
    handle, query = cache.layers[0].handle, torch.randn(1, 4, 3, 16)
    key, value = torch.randn(2, 1, 2, 9, 16)
    options = (True, 4, 0, torch.randn(1, 1, 3, 9), None, None, None, 0.0, None, "default")
    cache.update(key, value, 0)
    for operator, arguments in (
        (layer_attention, (query, 16, handle, None, None, *options)),
        (layer_attention, (query, 16, None, key, value, *options)),
        (layer_append, (handle, key, value)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
