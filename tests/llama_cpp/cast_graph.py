"""A tiny ggml host: schedules attention over casts of f32, and prints some results as JSON.

Arguments: the path of libggml, and what else happens to K: `plain` for nothing, `shared` if its
cast has a second use, or `overwritten` if its source changes in place ahead of attention.
"""

import ctypes
import json
import sys
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p

F32, F16, CPU_DEVICE = 0, 1, 0
SIZE, KEYS = 32, 8

ggml, use = ctypes.CDLL(sys.argv[1]), sys.argv[2]


class InitParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("headers_only", c_bool))


def call(name, *arguments):
    function = getattr(ggml, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def values_of(tensor, count):
    return (c_float * count).from_address(call("get_data", tensor).value)


arena = call("init", InitParams(1 << 22, None, True))
q, x = (call("new_tensor_2d", arena, F32, c_int64(SIZE), c_int64(rows)) for rows in (1, KEYS))
k = call("cast", arena, x, F16)
doubled = call("scale_inplace" if use == "overwritten" else "scale", arena, x, c_float(2))
v = call("cast", arena, doubled, F16)
results = [call("flash_attn_ext", arena, q, k, v, None, c_float(1), c_float(0), c_float(0))]
if use == "shared":
    results.append(call("cast", arena, k, F32))

graph = call("new_graph", arena)
for tensor in (q, x):
    call("set_input", tensor)
for tensor in results:
    call("set_output", tensor)
    call("build_forward_expand", graph, tensor)
backend = call("backend_init_by_type", CPU_DEVICE, None)
scheduler = call("backend_sched_new", ctypes.byref(backend), None, 1, c_size_t(64), False, False)
call("backend_sched_alloc_graph", scheduler, graph)
values_of(q, SIZE)[:] = [1 / SIZE] * SIZE
values_of(x, SIZE * KEYS)[:] = [1 + i // SIZE / 4 for i in range(SIZE * KEYS)]
call("backend_sched_graph_compute", scheduler, graph)
print(json.dumps([values_of(tensor, 1)[0] for tensor in results]))
