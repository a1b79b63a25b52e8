"""Times long prompts in llama-bench with and without the plug-in, and how far VRAM rises."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scripts.gpu_check import process
from scripts.gpu_check.devices import Device
from scripts.gpu_check.process import Command, Deadline
from scripts.gpu_check.steps import Steps

SAMPLE_SECONDS = 0.5
QUERY_SECONDS = 5


@dataclass(frozen=True)
class Model:
    llama_cpp: Path
    file: Path
    formats: Sequence[str]
    tokens: Sequence[int]


def usual_formats(llama_cpp: Path) -> list[str]:
    has_turbo = any(b"turbo3" in path.read_bytes() for path in llama_cpp.glob("libggml-base*"))
    return ["q8_0", "turbo3"] if has_turbo else ["q8_0"]


def used_vram() -> int | None:
    """In MiB, over all GPUs and programs."""
    if counters := list(Path("/sys/class/drm").glob("card*/device/mem_info_vram_used")):
        return sum(int(counter.read_text()) for counter in counters) >> 20
    if shutil.which("nvidia-smi") is None:
        return None
    query = Command(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    lines: list[str] = []
    process.run(query, Deadline.after(QUERY_SECONDS), lines.append, lines.append)
    words = " ".join(lines).split()
    return sum(map(int, words)) if words and all(map(str.isdigit, words)) else None


def _peak_vram(finished: threading.Event) -> int:
    peak = 0
    while not finished.wait(SAMPLE_SECONDS):
        peak = max(peak, used_vram() or 0)
    return peak


def _time_prompt(steps: Steps, words: list[str], slot: Deadline, may_fail: bool) -> None:
    idle = used_vram()
    finished = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(_peak_vram, finished)
        try:
            outcome = steps.run(Command(words, steps.environment), slot, may_be_silent=True)
        finally:
            finished.set()
    if idle is not None:
        steps.report.log(f"VRAM rose by {max(peak.result() - idle, 0)} MiB")
    if outcome.succeeded:
        return
    how = "alone" if may_fail else "with the plug-in"
    what = f"llama-bench {how}, given {' '.join(words[-6:])}, {outcome.description}"
    if may_fail:
        steps.report.leave_out(what)
    else:
        steps.report.fail(what)


def measure(steps: Steps, devices: Sequence[Device], model: Model, deadline: Deadline) -> None:
    steps.report.text(f"## {model.file.name} in llama.cpp")
    # Each is a way to start the plug-in, and the flags that place the model for it.
    routes: dict[tuple[object, ...], tuple[str, ...]] = {}
    for device in devices:
        if device.backend == "vulkan":
            variables = ("KVATTN_BACKEND=vulkan", f"KVATTN_DEVICE={device.number}")
            on_vulkan = ("env", *variables, steps.program, "run", "--")
            routes[on_vulkan] = ("-dev", "none")
        else:
            routes[steps.program, "run", "--gpu", "--"] = ()
    bench = (model.llama_cpp / "llama-bench", "-m", model.file, "-fa", 1, "-r", 1, "-n", 0)
    runs = [
        (launcher, (*bench, *placement, "-p", tokens, "-ctk", name, "-ctv", name))
        for ours, placement in routes.items()
        for tokens in model.tokens
        for launcher, formats in (((), {"f16", *model.formats}), (ours, set(model.formats)))
        for name in sorted(formats)
    ]
    for done, (launcher, flags) in enumerate(runs):
        if deadline.left() == 0:
            steps.report.leave_out(f"{len(runs) - done} of {len(runs)} prompts were not timed")
            return
        # One run may take up to half of what is left. The host alone may well run out of memory.
        slot = deadline.share(max(1 / 2, 1 / (len(runs) - done)))
        _time_prompt(steps, [*map(str, (*launcher, *flags))], slot, may_fail=not launcher)
