"""A small ggml host with a KV cache like llama.cpp's, which judges each answer in float64.

Arguments: libggml's path, a scenario, and `dense` or `listed` (for row lists). A scenario says
which cells must be read exact. At precision `exact`, a single cell read the other way shows.
"""

import ctypes
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

FIRST, LATEST = 4, 8  # as KVATTN_EXACT_TOKENS must say
HEADS, KV_HEADS, SIZE, CELLS = 4, 2, 64, 512
SCALE, CAP = 0.125, 4.0

ggml = ctypes.CDLL(sys.argv[1])
IS_LISTED = sys.argv[3] == "listed"
random = np.random.default_rng(0)


class InitParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("headers_only", c_bool))


def call(name, *arguments, result=c_void_p):
    function = getattr(ggml, f"ggml_{name}")
    function.restype = result
    value = function(*(c_int64(one) if isinstance(one, int) else one for one in arguments))
    return c_void_p(value) if result is c_void_p else value


def bytes_of(tensor):
    size = call("nbytes", tensor, result=c_size_t)
    return np.ctypeslib.as_array(
        (ctypes.c_uint8 * size).from_address(call("get_data", tensor).value)
    )


def tensor_of(arena, values, dtype):
    values = np.ascontiguousarray(values, dtype)
    kind = {"f4": Type.F32, "f2": Type.F16, "i4": Type.I32, "i8": Type.I64}[dtype]
    tensor = call("new_tensor_4d", arena, kind, *(*values.shape[::-1], 1, 1, 1)[:4])
    bytes_of(tensor)[:] = values.view(np.uint8).ravel()
    return tensor


backend = call("backend_init_by_type", 0, None)
registry = call("backend_dev_backend_reg", call("backend_get_device", backend))
address = call("backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
ctypes.CFUNCTYPE(None, c_void_p, c_int)(address.value)(backend, 3)


class Side:
    def __init__(self, kind, streams):
        self.kind = kind
        arena = call("init", InitParams(4 << 20, None, False))
        cells = CELLS * streams
        by_stream = call("new_tensor_3d", arena, kind, KV_HEADS * SIZE, CELLS, streams)
        self.tensor = call("reshape_2d", arena, by_stream, KV_HEADS * SIZE, cells)
        self.stored = bytes_of(self.tensor).reshape(cells, -1)
        self.stored[:] = 0
        self.given = np.zeros((cells, KV_HEADS * SIZE), np.float32)

    def view(self, arena, size, first_stream, streams):
        cell = self.stored.shape[1]
        extents = (size, KV_HEADS, CELLS, streams)
        strides = (cell // KV_HEADS, cell, cell * CELLS)
        view = call("view_4d", arena, self.tensor, *extents, *strides, first_stream * strides[2])
        return call("permute", arena, view, 0, 2, 1, 3)

    def rows(self, cells, exact):
        rows = dequantize(self.stored[cells], self.kind).astype(np.float64)
        is_exact = np.isin(cells, list(exact))
        rows[is_exact] = self.given[cells][is_exact].astype(np.float16)
        return rows.reshape(len(cells), KV_HEADS, SIZE).repeat(HEADS // KV_HEADS, axis=1)


class Cache:
    """One layer. With no `value` type, V is the first half of K, as in MLA."""

    def __init__(self, key=Type.Q4_0, value=Type.Q4_0, streams=1):
        self.streams = streams
        self.sides = [Side(kind, streams) for kind in (key, value) if kind is not None]
        self.value_size = SIZE if value is not None else SIZE // 2

    def step(self, *sequences, exact, window=CELLS, loud=(), readers=1):
        """Each sequence is its old cells in order, and its new ones. All have as many of those."""
        arena = call("init", InitParams(32 << 20, None, False))
        graph = call("new_graph", arena)
        written = [cell for _, new in sequences for cell in new]
        for side in self.sides:
            side.given[written] = random.normal(size=(len(written), KV_HEADS * SIZE))
            if side is self.sides[-1]:
                side.given[list(loud), 5] = 1e5
            rows = tensor_of(arena, side.given[written], "f4")
            rows = call("reshape_2d", arena, rows, KV_HEADS * SIZE, len(written))
            write = call("set_rows", arena, side.tensor, rows, tensor_of(arena, written, "i8"))
            call("build_forward_expand", graph, write)

        seen = [[*old, *new[: i + 1]][-window:] for old, new in sequences for i in range(len(new))]
        mask, lists = self._mask(sequences, seen)
        queries = random.normal(size=(*mask.shape[:1], mask.shape[2], HEADS, SIZE))
        queries, sinks = queries.astype(np.float32), np.arange(HEADS)
        q = call("permute", arena, tensor_of(arena, queries, "f4"), 0, 2, 1, 3)
        streams = (written[0] // CELLS, len(sequences) if self.streams > 1 else 1)
        k = self.sides[0].view(arena, SIZE, *streams)
        v = self.sides[-1].view(arena, self.value_size, *streams)
        masks = [tensor_of(arena, mask, "f2")]
        masks += [] if lists is None else [tensor_of(arena, lists, "i4")]
        name = "flash_attn_ext" if lists is None else "flash_attn_ext_rows"
        for _ in range(readers):
            node = call(name, arena, q, k, v, *masks, *map(c_float, (SCALE, 0, CAP)))
            call("flash_attn_ext_add_sinks", node, tensor_of(arena, sinks, "f4"))
            call("build_forward_expand", graph, node)
        assert call("backend_graph_compute", backend, graph, result=c_int) == 0

        assert bytes_of(masks[0]).tobytes() == mask.tobytes(), "the mask has changed"
        output = bytes_of(node).view(np.float32).reshape(-1, HEADS, self.value_size)
        exact = {*exact, *written} - {*loud}
        for query, cells, actual in zip(
            queries.reshape(-1, HEADS, SIZE), seen, output, strict=True
        ):
            keys, values = (self.sides[side].rows(cells, exact) for side in (0, -1))
            weights = np.exp(CAP * np.tanh(SCALE / CAP * np.einsum("hd,khd->hk", query, keys)))
            weights /= (weights.sum(axis=1) + np.exp(sinks))[:, None]
            expected = np.einsum("hk,khd->hd", weights, values)[:, : self.value_size]
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=3e-6)
        call("free", arena)

    def _mask(self, sequences, seen):
        is_listed = IS_LISTED and self.streams == 1
        batches = len(sequences) if is_listed or self.streams > 1 else 1
        mask = np.full((len(seen), CELLS), -np.inf, np.float16)
        lists = np.full((batches, CELLS), -1)
        if is_listed:
            for own, (old, new) in zip(lists, sequences, strict=True):
                own[: len(old) + len(new)] = sorted([*old, *new])
        for number, cells in enumerate(seen):
            own = lists[number * batches // len(seen)]
            mask[number, np.isin(own, cells) if is_listed else np.mod(cells, CELLS)] = 0
        return mask.reshape(batches, 1, -1, CELLS), lists if is_listed else None


def span(begin, end):
    return list(range(begin, end))


def kept(cells):
    return [*cells[:FIRST], *cells[-LATEST:]]


def extend(cache, cells, *batches, **options):
    for new in batches:
        cache.step((cells, new), exact=kept(cells), **options)
        cells = [*cells, *new]
    return cells


def formats():
    pairs = (
        (Type.Q4_0, Type.Q5_1),
        (Type.Q8_0, Type.F16),
        (Type.F16, Type.Q4_0),
        (Type.Q4_0, None),
    )
    for key, value in pairs:
        extend(
            Cache(key, value), [], [0], [1, 2], span(3, 200), [200], [201], span(202, 230), [230]
        )


def changed_cells():
    """As a shift or a restored state would change them."""
    for batch in ([40], span(40, 140)):  # one thread takes a few copies, and all take many
        cache = Cache()
        cells = extend(cache, [], span(0, 40))
        cache.sides[0].stored[[1, 35]] = cache.sides[0].stored[[10, 11]]
        cache.sides[1].stored[[2, 38], -1] ^= 1
        cache.step((cells, batch), exact={*kept(cells)} - {1, 35, 2, 38})


def rejected_draft():
    cache = Cache()
    cells = extend(cache, [], span(0, 40), span(40, 45))
    cache.step((cells[:41], [41, 42]), exact=kept(cells))
    cache.step((cells[:43], [43]), exact=[*span(0, FIRST), *span(37, 43)])


def long_prompt_beside_others():
    cache = Cache()
    one, two = extend(cache, [], span(0, 30)), extend(cache, [], span(30, 60))
    extend(cache, [], *(span(first, first + 20) for first in range(60, 460, 20)))
    for cell in range(460, 490, 2):
        cache.step((one, [cell]), (two, [cell + 1]), exact=kept(one) + kept(two))
        one, two = [*one, cell], [*two, cell + 1]


def shared_prefix():
    cache = Cache()
    prefix = extend(cache, [], span(0, 30))
    cache.step((prefix, [30]), (prefix, [31]), exact=kept(prefix))
    one, two = extend(cache, [*prefix, 30], span(32, 100)), [*prefix, 31]
    cache.step((one, [100]), exact=kept(one) + kept(two))
    extend(cache, two, [101])


def streams():
    cache = Cache(streams=2)
    one, two = [], []
    for count in (30, 1, 1, 5):
        new = span(len(one), len(one) + count)
        other = [CELLS + cell for cell in new]
        cache.step((one, new), (two, other), exact=kept(one) + kept(two))
        one, two = one + new, two + other


def sliding_window():
    """The cells are a ring, so each comes to hold several tokens."""
    cache, cells = Cache(), []
    for count in (25, 1, 10, 10, 1, 10, 10, 1):
        new = [token % 32 for token in range(len(cells), len(cells) + count)]
        cache.step((cells[-19:], new), exact=cells[-LATEST:], window=20)
        cells += new


def abandoned_sequences():
    """Only the latest eight keep more than their first tokens."""
    cache = Cache()
    old = [extend(cache, [], span(first, first + 20)) for first in range(0, 220, 20)]
    extend(cache, old[2], [300])
    cache.step((old[1], [301]), exact=old[1][:FIRST])


def layers_that_share_a_cache():
    extend(Cache(), [], span(0, 40), span(40, 80), [80], readers=3)


def streams_that_take_turns():
    cache = Cache(streams=12)
    for first, count in ((0, 20), (20, 1)):
        for stream in range(12):
            cells = span(stream * CELLS, stream * CELLS + first + count)
            cache.step((cells[:first], cells[first:]), exact=kept(cells[:first]))


def row_beyond_f16():
    cache = Cache(value=Type.Q8_0)
    cache.step(([], span(0, 6)), exact=[], loud=[5])
    cache.step((span(0, 6), [6]), exact=span(0, 5))


globals()[sys.argv[2]]()
