"""How the peer benchmark judges and reports. Its contestants here are stand-ins that do no work."""

import contextlib
import sys

import pytest

from bench.contest import Contestant, ContestError, Process, require_one_device
from bench.plots import plot
from bench.table import summary, table

FACTS = {
    "keys": 1024,
    "streaming": True,
    "caches": 1,
    "cache_bytes": 1e9,
    "operations": 1e9,
    "workspace_bytes": 1 << 20,
    "error_bound": 1e-5,
}
STAND_IN = """
import json, sys
print("a peer's own note")
print(json.dumps({introduction!r}), flush=True)
for _, answer in zip(sys.stdin, {answers!r}):
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture
def stand_in():
    with contextlib.ExitStack() as stack:
        yield lambda introduction, answers: Process(
            [sys.executable, "-c", STAND_IN.format(introduction=introduction, answers=answers)],
            stack,
        )


@pytest.fixture
def result(stand_in):
    def result(name, seconds, error, preset="llama-decode", int16=100e9):
        multiply = {"f32": 25e9, "int16": int16}
        machine = stand_in({}, [multiply, {"read": 40e9}, multiply, {"read": 30e9}])
        process = stand_in(FACTS | {"error": error}, [{"seconds": each} for each in seconds])
        contestant = Contestant(name, "q8_0", process)
        for _ in seconds:
            contestant.take_turn(machine)
        return contestant.result(preset)

    return result


def test_best_times_are_compared_and_a_wrong_peer_does_not_count(result):
    results = [
        result("kvattn", [0.1, 0.05], 1e-7),
        result("ik", [0.1, 0.2], 1e-4),
        result("ggml", [1], 0.5),
    ]
    assert table(results).splitlines()[-1] == (
        "| llama-decode | q8_0 | 50.00 | 20.0 GB/s | 50% | 1e-07 | 2.0 x | wrong |"
    )
    assert summary(results) == "Against ik, in 1 cells: at least 2.00 x, geometric mean 2.00 x."


@pytest.mark.parametrize(("int16", "share"), [(100e9, 0.25), (20e9, 0.5), (0, 0.4)])
def test_the_roofline_is_the_slower_of_reading_and_multiplying(result, int16, share):
    assert result("kvattn", [0.1], 0, int16=int16).share_of_roofline == pytest.approx(share)


def test_kvattn_is_held_to_its_own_bound(result):
    assert "WRONG" in table([result("kvattn", [0.1], 1e-4)])


def test_a_contestant_that_ends_is_named():
    with contextlib.ExitStack() as stack, pytest.raises(ContestError, match="ended with status 3"):
        Process([sys.executable, "-c", "raise SystemExit(3)"], stack)


def test_plots_are_written(result, tmp_path):
    plot(
        [result("kvattn", [0.1], 0, preset) for preset in ("llama-prefill", "llama-decode")],
        tmp_path,
    )
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"] * 2


def test_contestants_on_different_gpus_are_refused(stand_in):
    ours, peer = (Contestant(name, "f16", stand_in({"device": name}, [])) for name in "AB")
    require_one_device([ours])
    with pytest.raises(ContestError, match="the devices differ"):
        require_one_device([ours, peer])
