"""Times PyTorch's attention on the shapes that kvattn was timed on, and tabulates the ratios."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path

from scripts.gpu_check import process
from scripts.gpu_check.benchmark import Timing
from scripts.gpu_check.process import Command, Deadline, End
from scripts.gpu_check.steps import Json, Steps, json_object

ROOT = Path(__file__).absolute().parents[2]  # holds bench/, in a checkout and in a bundle


def _facts(timing: Timing) -> Json:
    """As bench/torch_contestant.py takes them."""
    shape = timing.shape
    same = ("batches", "heads", "kv_heads", "value_size", "queries", "keys", "causal", "v_inside_k")
    return {name: shape[name] for name in same} | {
        "name": timing.name,
        "key_size": shape["head_size"],
        "format": "f16",
        "caches": next(row["caches"] for row in shape["results"] if row["format"] == "f16"),
    }


def _tabulate(steps: Steps, timings: list[Timing], best: dict[str, Json]) -> None:
    formats = list(dict.fromkeys(name for timing in timings for name in timing.milliseconds()))
    rows = []
    for timing in timings:
        if peer := best.get(timing.name):
            ours, theirs = timing.milliseconds(), peer["seconds"] * 1e3
            ratios = [f"{theirs / ours[name]:.2f}" if name in ours else "" for name in formats]
            rows.append(
                [timing.name, timing.device.backend, f"{theirs:.4f}", peer["method"], *ratios]
            )
    steps.report.text(
        "PyTorch's time over kvattn's, so above 1 kvattn is faster. PyTorch reads an f16 cache, by "
        "the fastest call that gave the right answer. Its times below 0.03 ms may be Python's own."
    )
    steps.report.table(["Shape", "Backend", "PyTorch ms", "PyTorch's call", *formats], rows)


def compare(steps: Steps, timings: list[Timing], slot: Deadline) -> None:
    report = steps.report
    report.text("## Beside PyTorch")
    if importlib.util.find_spec("torch") is None:
        report.leave_out(f"PyTorch is not timed: it is not installed for {sys.executable}")
        return
    if not timings or slot.left() == 0:
        report.leave_out(
            f"PyTorch is not timed: there is no {'time' if timings else 'shape'} for it"
        )
        return
    # Vulkan numbers its devices differently, and a software driver runs on the processor.
    ours = timings[0].device
    device = "cpu" if ours.is_software else f"cuda:{0 if ours.backend == 'vulkan' else ours.number}"
    shapes = {timing.name: _facts(timing) for timing in timings}
    best: dict[str, Json] = {}
    obstacles: list[str] = []
    log = steps.logger()

    def on_output(line: str) -> None:
        event = json_object(line) or {}
        if "unavailable" in event:
            obstacles.append(event["unavailable"])
        elif "failure" in event:
            report.fail(f"PyTorch raised an error on {event['failure'].splitlines()[0]}")
        elif "seconds" not in event:
            log(line)
        elif not event["right"]:
            report.fail("PyTorch's answer for {name}, by {method}, is wrong".format(**event))
        else:
            log(f"{event['name']}, {event['method']}: {event['seconds'] * 1e3:.4f} ms")
            fastest = best.setdefault(event["name"], event)
            best[event["name"]] = min(fastest, event, key=lambda each: each["seconds"])

    report.log(f"$ python -m bench.torch_timer {device} SHAPES")
    words = [
        sys.executable,
        "-B",
        "-m",
        "bench.torch_timer",
        device,
        json.dumps([*shapes.values()]),
    ]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = Command(words, {**os.environ, "PYTHONPATH": paths}, ROOT)
    # From a cold disk, importing PyTorch alone can take as long as kvattn is allowed to be silent.
    outcome = process.run(command, slot, on_output, log, max(2 * steps.patience, 60))
    if outcome.end is End.LATE:
        obstacles.append(f"it {outcome.description}")
    elif not outcome.succeeded:
        report.fail(f"PyTorch {outcome.description}")
    if best:
        _tabulate(steps, timings, best)
        report.results.append(f"PyTorch: {len(best)} of {len(shapes)} shapes are timed")
    if untimed := [name for name in shapes if name not in best]:
        report.leave_out(": ".join([f"PyTorch is not timed on {', '.join(untimed)}", *obstacles]))
