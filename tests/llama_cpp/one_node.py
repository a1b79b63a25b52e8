"""A tiny ggml host: computes one attention node twice, and prints what happened as JSON.

Its one argument is JSON: `library`, `threads`, and optionally `device` (the plug-in's path),
`abort`, `k_type`, `parameter` (its number and value), `rows` (a row list), `api_version` (for the
host to claim) and `size`. K is zero and V is 3, so every output is 3.

With `shim` (the path of the Vulkan tests' loader) the tensors lie in a ggml buffer, and the report
has the live Vulkan allocations after each run and after that buffer is freed. `spare_bytes`
enlarges the buffer, and `loses_device` makes submissions fail from the second run on.
"""

import ctypes
import json
import sys
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

KEYS, HEADS = 4096, 8
F32, F16, I32, CPU_DEVICE = 0, 1, 26, 0
PARAMETERS_OFFSET = 84
LIVE_ALLOCATIONS, SUBMISSION_RESULT, DEVICE_LOST = 2, 8, -4

options = json.loads(sys.argv[1])
SIZE = options.get("size", 256)
shim = "shim" in options and (c_int * 9).in_dll(ctypes.CDLL(options["shim"]), "kvattn_shim")
ggml = ctypes.CDLL(options["library"])


class InitParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("headers_only", c_bool))


def call(name, *arguments, result=c_void_p):
    function = getattr(ggml, name)
    function.restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


def tensor(arena, type_id, tokens, heads):
    return call("ggml_new_tensor_3d", arena, type_id, *map(c_int64, (SIZE, tokens, heads)))


def setter(registry, name, *argument_types):
    address = call("ggml_backend_reg_get_proc_address", registry, name)
    return ctypes.CFUNCTYPE(None, c_void_p, *argument_types)(address.value)


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


if "api_version" in options:
    c_int.from_address(call("ggml_backend_cpu_reg").value).value = options["api_version"]
if "device" in options:
    # libggml would bring in ggml's own Vulkan, which needs the real loader, and knows its version.
    if shim or "api_version" in options:
        entry = ctypes.CDLL(options["device"]).ggml_backend_init
        entry.restype = c_void_p
        loaded = c_void_p(entry())
    else:
        loaded = call("ggml_backend_load", c_char_p(options["device"].encode()))
    device = call("ggml_backend_reg_dev_get", loaded, c_size_t(0))
    backend = call("ggml_backend_dev_init", device, None)
else:
    backend = call("ggml_backend_init_by_type", CPU_DEVICE, None)
    device = call("ggml_backend_get_device", backend)
registry = call("ggml_backend_dev_backend_reg", device)

AbortCallback = ctypes.CFUNCTYPE(c_bool, c_void_p)
should_abort = AbortCallback(lambda _: options.get("abort", False))
setter(registry, b"ggml_backend_set_n_threads", c_int)(backend, options["threads"])
setter(registry, b"ggml_backend_set_abort_callback", AbortCallback, c_void_p)(
    backend, should_abort, None
)

arena = call("ggml_init", InitParams(64 << 20, None, bool(shim)))
q = tensor(arena, F32, 1, HEADS)
k = tensor(arena, options.get("k_type", F32), KEYS, 1)
v = tensor(arena, F32, KEYS, 1)
floats = (c_float(1), c_float(0), c_float(0))
if entries := options.get("rows"):
    mask, rows = (call("ggml_new_tensor_1d", arena, t, c_int64(len(entries))) for t in (F16, I32))
    call("ggml_set_f32", mask, c_float(0))
    (c_int * len(entries)).from_address(call("ggml_get_data", rows).value)[:] = entries
    node = call("ggml_flash_attn_ext_rows", arena, q, k, v, mask, rows, *floats)
else:
    node = call("ggml_flash_attn_ext", arena, q, k, v, None, *floats)
if shim:
    call("ggml_new_tensor_1d", arena, F32, c_int64(options.get("spare_bytes", 4) // 4))
    buffer = call("ggml_backend_alloc_ctx_tensors", arena, backend)
for zeroed in (q, k):
    ctypes.memset(call("ggml_get_data", zeroed), 0, call("ggml_nbytes", zeroed, result=c_size_t))
call("ggml_set_f32", v, c_float(3))
if "parameter" in options:
    number, setting = options["parameter"]
    c_int.from_address(node.value + PARAMETERS_OFFSET + 4 * number).value = setting
graph = call("ggml_new_graph", arena)
call("ggml_build_forward_expand", graph, node)

threads_before = thread_count()
statuses, allocations = [], []
for _ in range(2):
    call("ggml_set_f32", node, c_float(-1))
    if call("ggml_backend_dev_supports_op", device, node, result=c_bool):
        statuses.append(call("ggml_backend_graph_compute", backend, graph, result=c_int))
    if shim:
        allocations.append(shim[LIVE_ALLOCATIONS])
        shim[SUBMISSION_RESULT] = DEVICE_LOST if options.get("loses_device") else 0
output = (c_float * (SIZE * HEADS)).from_address(call("ggml_get_data", node).value)
report = {
    "statuses": statuses,
    "new_threads": thread_count() - threads_before,
    "output": sorted({round(value, 3) for value in output}),
}
if "api_version" in options:
    report["api_version"] = c_int.from_address(registry.value).value
if shim:
    call("ggml_backend_buffer_free", buffer)
    report["allocations"] = [*allocations, shim[LIVE_ALLOCATIONS]]
print(json.dumps(report))
