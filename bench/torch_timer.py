"""Times PyTorch's scaled_dot_product_attention on a GPU, as `kvattn bench` times kvattn.

Its arguments are a device, such as cuda:0, and a JSON list of shapes. It prints a line of JSON for
each shape and way of calling. Which kernel PyTorch picks depends on how the problem is put, so
there are several ways, and the caller takes the fastest.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

try:
    import torch
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import scaled_dot_product_attention

    from bench.torch_contestant import Attend, Problem
except (ImportError, OSError) as import_error:
    print(json.dumps({"unavailable": f"it cannot be imported: {import_error}"}))
    sys.exit()

LEAST_VERSION = "2.5"  # for enable_gqa
ERROR_BOUND = 1e-4
REPEATS = 5
# The queue is kept full for this long, so that waiting for the device adds little.
ROUND_SECONDS = 0.02


def lower_right_call(problem: Problem) -> Attend:
    """The flash kernels take no mask array, but know this causal mask."""
    mask = causal_lower_right(problem.queries, problem.keys)
    return lambda k, v: scaled_dot_product_attention(problem.q, k, v, mask, enable_gqa=True)


def folded_call(problem: Problem) -> Attend:
    """The heads that share a KV head become further queries, for kernels that know no groups."""
    batches, heads, _, size = problem.q.shape
    kv_heads = problem.caches[0][0].shape[1]
    q = problem.q.reshape(batches, kv_heads, -1, size)
    mask = problem.mask()
    mask = None if mask is None else mask.repeat(heads // kv_heads, 1)
    return lambda k, v: scaled_dot_product_attention(q, k, v, mask)


def methods(facts: dict[str, Any]) -> dict[str, Callable[[Problem], Attend]]:
    found: dict[str, Callable[[Problem], Attend]] = {"plain": Problem.plain_call}
    if facts["causal"] and 1 < facts["queries"] < facts["keys"]:
        found["causal_lower_right"] = lower_right_call
    if facts["heads"] != facts["kv_heads"]:
        found["folded heads"] = folded_call
    return found


def measure(problem: Problem, attend: Attend) -> dict[str, Any]:
    error = problem.error(attend)  # this also warms up
    pass_seconds = problem.seconds_per_call(attend) * len(problem.caches)
    rounds = max(int(ROUND_SECONDS / pass_seconds), 1)
    repeats = REPEATS if pass_seconds < 10 * ROUND_SECONDS else 1
    seconds = min(problem.seconds_per_call(attend, rounds) for _ in range(repeats))
    return {"seconds": seconds, "error": error, "right": error <= ERROR_BOUND}


def obstacle(device: torch.device) -> str | None:
    if torch.__version__ < LEAST_VERSION:  # it compares as a version, not as text
        return f"it is version {torch.__version__}, and {LEAST_VERSION} is needed"
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        return f"version {torch.__version__} has no device {device}"
    return None


def main() -> None:
    device = torch.device(sys.argv[1])
    if reason := obstacle(device):
        print(json.dumps({"unavailable": reason}))
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the processor"
    print(f"PyTorch {torch.__version__} on {name}", flush=True)
    for facts in json.loads(sys.argv[2]):
        for method, prepare in methods(facts).items():
            try:
                problem = Problem(facts, device)
                result = measure(problem, prepare(problem))
            except torch.OutOfMemoryError:  # its fallback holds every score at once
                print(f"{facts['name']}, {method}: out of memory", flush=True)
            except RuntimeError as error:
                failure = f"{facts['name']}, by {method}: {error}"
                print(json.dumps({"failure": failure}), flush=True)
            else:
                print(json.dumps({"name": facts["name"], "method": method} | result), flush=True)


if __name__ == "__main__":
    main()
