"""The comparison with PyTorch that a GPU check makes, on the processor."""

import json
import sys
from pathlib import Path

import pytest
import torch

from bench import torch_timer
from bench.torch_contestant import Problem
from scripts.gpu_check import process, pytorch
from scripts.gpu_check.benchmark import Timing
from scripts.gpu_check.devices import Device
from scripts.gpu_check.report import Report
from scripts.gpu_check.steps import Steps

PREFILL = {"name": "shape", "format": "f16", "batches": 1, "heads": 4, "kv_heads": 2}
PREFILL |= {"key_size": 32, "value_size": 32, "queries": 8, "keys": 40}
PREFILL |= {"causal": True, "v_inside_k": False, "caches": 2}


@pytest.fixture
def timer(monkeypatch, capsys):
    def timer(device, *shapes):
        monkeypatch.setattr(sys, "argv", ["", device, json.dumps(shapes)])
        torch_timer.main()
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if "{" in line]

    monkeypatch.setattr(torch_timer, "REPEATS", 1)
    return timer


@pytest.mark.parametrize(
    ("changes", "methods"),
    [
        ({}, 3),
        ({"queries": 1}, 2),
        ({"queries": 40}, 2),
        ({"kv_heads": 1, "value_size": 16, "v_inside_k": True}, 3),
        ({"kv_heads": 4, "causal": False}, 1),
    ],
)
def test_every_way_of_calling_gives_the_right_answer(timer, changes, methods):
    events = timer("cpu", PREFILL | changes)
    assert [event["right"] and event["seconds"] > 0 for event in events] == [True] * methods


def test_a_call_without_the_mask_is_found_wrong():
    problem = Problem(PREFILL, torch.device("cpu"))
    unmasked = torch.nn.functional.scaled_dot_product_attention
    result = torch_timer.measure(problem, lambda k, v: unmasked(problem.q, k, v, enable_gqa=True))
    assert not result["right"]


def test_a_missing_device_is_named(timer):
    (event,) = timer("cuda:99", PREFILL)
    assert "has no device cuda:99" in event["unavailable"]


def test_the_table_takes_the_fastest_right_answer(tmp_path, monkeypatch):
    def run(command, deadline, on_output, *_):
        assert "cuda:1" in command.words
        for method, seconds, right in (("a", 0.008, True), ("b", 0.006, True), ("c", 0.001, False)):
            event = {"name": "shape", "method": method, "seconds": seconds, "right": right}
            on_output(json.dumps(event))
        return process.Outcome(process.End.EXITED, "ended", 0)

    monkeypatch.setattr(process, "run", run)
    row = {"caches": 1, "error": 0, "error_bound": 1}
    results = [
        row | {"format": "f16", "milliseconds": 4},
        row | {"format": "q8_0", "milliseconds": 2},
    ]
    shape = PREFILL | {"head_size": 32, "results": results}
    report = Report(tmp_path / "report.md")
    timings = [Timing(Device("cuda", 1, "a GPU", False), "shape", shape)]
    pytorch.compare(Steps(report, Path(), {}, 1), timings, process.Deadline.after(60))
    assert "| shape | cuda | 6.0000 | b | 1.50 | 3.00 |" in report.path.read_text()
    assert report.failures == ["PyTorch's answer for shape, by c, is wrong"]
