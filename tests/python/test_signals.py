"""Signals during a call, and the interpreter's exit."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from oracle import normal

import kvattn

ROW = normal(128)
Q, K = normal(1, 2, 3, 128), normal(1, 1, 4096, 128)


@pytest.fixture(autouse=True)
def two_threads():
    """So that a long call is long on any machine."""
    kvattn.set_num_threads(2)
    yield
    kvattn.set_num_threads(0)


def repeated(*shape):
    """Takes no memory. A call on it takes long, so it must be interrupted."""
    return np.broadcast_to(ROW, (*shape, 128))


@contextmanager
def within_a_call(action):
    """Runs `action` once, as a signal handler, and only while the library is at work.

    Python handles a signal twice at one instruction only if that instruction lets it.
    """
    places, has_run = Counter(), []

    def handler(_number, frame):
        if has_run or Path(kvattn.__file__).parent not in Path(frame.f_code.co_filename).parents:
            return
        places[frame, frame.f_lasti] += 1
        if places[frame, frame.f_lasti] == 2:
            has_run.append(True)
            action()

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield has_run
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def press_ctrl_c():
    signal.default_int_handler(signal.SIGINT, None)


def filled(**options):
    cache = kvattn.KVCache(1, 1, 128, "turbo2", **options)
    cache.append(0, K, K)
    return cache


def attend_at_length(cache, out=None):
    return cache.attend(0, repeated(1, 32, 2**16), is_causal=False, out=out)


def long_merge():
    parts = [repeated(1, 1, 2**16)] * 2000
    return kvattn.merge(parts, [part[..., 0] for part in parts])


def long_dequantize():
    row = kvattn.quantize(ROW, "q4_0").data
    return kvattn.dequantize(kvattn.Quantized(np.broadcast_to(row, (2**23, 72)), "q4_0"), "float16")


@pytest.mark.parametrize(
    "call",
    [
        lambda: kvattn.attention(repeated(1, 4, 512), repeated(1, 1, 2**22), repeated(1, 1, 2**22)),
        lambda: kvattn.attention(Q, repeated(1, 1, 2**29), repeated(1, 1, 2**29)),
        lambda: kvattn.quantize(repeated(2**25), "turbo2"),
        long_dequantize,
        long_merge,
    ],
    ids=["prefill", "decode", "quantize", "dequantize", "merge"],
)
def test_ctrl_c_ends_a_long_call(call):
    expected = kvattn.attention(Q, K, K)
    with within_a_call(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        call()
    assert np.array_equal(kvattn.attention(Q, K, K), expected)


def test_ctrl_c_leaves_a_cache_whole():
    cache, out = filled(), np.zeros((1, 32, 2**16, 128), np.float16)
    expected, used = cache.attend(0, Q), cache.used_bytes
    with within_a_call(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        attend_at_length(cache, out)
    assert not out[0, :, -1].any()
    with within_a_call(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        cache.append(0, repeated(1, 1, 2**23), repeated(1, 1, 2**23))
    assert (cache.length(), cache.used_bytes) == (4096, used)
    assert np.array_equal(cache.attend(0, Q), expected)


def test_an_interrupted_first_append_leaves_no_key_mean():
    cache, fresh = (kvattn.KVCache(1, 1, 128, "q4_0") for _ in range(2))
    with within_a_call(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        cache.append(0, repeated(1, 1, 2**24), repeated(1, 1, 2**24))
    for each in (cache, fresh):
        each.append(0, K, K)
    assert np.array_equal(cache.attend(0, Q), fresh.attend(0, Q))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_handler_may_use_kvattn_and_the_call_goes_on(is_cached):
    cache, other, seen = filled(), filled(), []
    tiny = sys.float_info.min

    def use_kvattn():
        results = (kvattn.attention(Q, K, K), other.attend(0, Q))
        seen.extend([*results, cache.length(), cache.used_bytes, tiny / 2])

    def call(queries):
        q = np.broadcast_to(Q[:, :, :1], (1, 2, queries, 128))
        return cache.attend(0, q, is_causal=False) if is_cached else kvattn.attention(q, K, K)

    queries = 2048
    with within_a_call(use_kvattn) as has_run:
        while not has_run and queries < 2**20:
            queries *= 2
            output = call(queries)
    assert has_run
    assert np.array_equal(output, call(queries))
    use_kvattn()
    assert all(map(np.array_equal, seen[:5], seen[5:]))


def test_a_handler_cannot_change_the_cache_that_is_busy():
    cache = filled()
    refusal = pytest.raises(ValueError, match="already within a call on this cache")
    with within_a_call(lambda: cache.truncate(0)), refusal:
        attend_at_length(cache)
    assert cache.length() == 4096


def run(program):
    """The limit is only for a program that hangs."""
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


# A daemon thread in a call that would take hours.
BUSY_CACHE = """
import threading, time, numpy as np, kvattn
cache, k = kvattn.KVCache(1, 1, 32, "f16"), np.ones((1, 1, 2**18, 32), np.float32)
cache.append(0, k, k)
q, out = np.broadcast_to(k[:, :, :1], (1, 1, 2**24, 32)), np.zeros((1, 1, 2**24, 32), np.float16)
options = {"is_causal": False, "out": out}
threading.Thread(target=cache.attend, args=(0, q), kwargs=options, daemon=True).start()
while out[0, 0, -1, 0] == 0:
    time.sleep(0.01)
"""


def test_ctrl_c_ends_the_wait_for_another_threads_call_and_the_exit_does_not_wait():
    run(f"""{BUSY_CACHE}
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    cache.length()
    raise SystemExit("it did not wait")
except KeyboardInterrupt:
    pass""")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_interpreter_exits_while_daemon_threads_make_calls(library):
    run(f"""
import threading, time, kvattn, {library} as library
q = library.ones((1, 2, 16, 64), dtype=library.float32)
cache = kvattn.KVCache(1, 2, 64)
cache.append(0, q, q)
started = threading.Semaphore(0)

def repeat(call):
    call()
    started.release()
    while True:
        call()

for call in (
    lambda: kvattn.attention(q, q, q, q[0, 0, :, :16] > 0),
    lambda: cache.attend(0, q),
    lambda: cache.length(),
    lambda: kvattn.quantize(q, "q8_0"),
):
    threading.Thread(target=repeat, args=(call,), daemon=True).start()
    started.acquire()

class Slow:  # gives the threads time to ask for the GIL during finalization
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

time.slow = Slow()""")


def test_the_main_thread_is_found_when_another_imports_the_package():
    run("""
import signal, threading, numpy as np
importer = threading.Thread(target=__import__, args=("kvattn",))
importer.start()
importer.join()
import kvattn
k = np.broadcast_to(np.ones(64, np.float32), (2**14, 1, 2**26, 64))
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    kvattn.attention(k[:, :, :1], k, k)
except KeyboardInterrupt:
    pass""")
