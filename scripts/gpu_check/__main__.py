"""The order of the steps, and how they share the time."""

from __future__ import annotations

import argparse
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.gpu_check import benchmark, conformance, devices, model, options, process, pytorch
from scripts.gpu_check.libraries import Libraries
from scripts.gpu_check.process import Command, Deadline
from scripts.gpu_check.report import Report
from scripts.gpu_check.steps import Steps

NO_GPU_STATUS = 77  # the Makefile knows it too
# Each is a share of the time that is left when the stage begins.
DISCOVERY_SHARE = 0.5
CONFORMANCE_SHARE = 0.55
BENCHMARK_SHARE = 0.75  # PyTorch gets the rest
DESCRIPTION_SHARE = 0.02


def describe_build(steps: Steps, build: Path, deadline: Deadline) -> None:
    steps.report.text("## The build and the driver")
    if (build / "build.txt").is_file():
        steps.report.log((build / "build.txt").read_text(errors="replace"))
    elif (build / "modules").is_dir():
        words = [sys.executable, "-m", "scripts.compiled_kernels", str(build)]
        steps.run(Command(words, directory=pytorch.ROOT), deadline.share(1 / 2))
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.total,memory.used,compute_mode"
        steps.run(Command(["nvidia-smi", query, "--format=csv"]), deadline)


def run_stages(steps: Steps, given: argparse.Namespace, deadline: Deadline) -> bool:
    """Tells whether there was a device."""
    found = devices.find(steps, deadline.share(DISCOVERY_SHARE), given.backend, given.device)
    if not found:
        return False
    describe_build(steps, given.build, deadline.share(DESCRIPTION_SHARE))

    stage = deadline.share(0 if given.brief else CONFORMANCE_SHARE)
    for done, device in enumerate(found):
        conformance.check(steps, device, given.jobs, stage.share(1 / (len(found) - done)), deadline)

    stage = deadline.share(BENCHMARK_SHARE)
    timings = []
    for done, device in enumerate(found):
        timings += benchmark.measure(steps, device, stage.share(1 / (len(found) - done)), deadline)
    pytorch.compare(steps, timings, deadline)

    if given.model:
        subject = model.Model(given.llama_cpp, given.model, given.formats, given.tokens)
        model.measure(steps, found, subject, Deadline.after(given.model_seconds))
    return True


def check(given: argparse.Namespace, links: Path) -> int:
    start, deadline = time.monotonic(), Deadline.after(given.seconds)
    program = given.build / "bin" / "kvattn"
    libraries = Libraries(given.build, links)
    if given.kvattn is not None:
        status = subprocess.call([program, *given.kvattn], env=libraries.environment)
        return status if status >= 0 else 128 - status
    try:
        report = Report(given.report)
    except OSError as error:
        print(f"cannot write the report: {error}; --report names another file", file=sys.stderr)
        return 2
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: process.interrupted.set())
    # Dumping a crashed process that maps a GPU's memory can take minutes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    report.text("## The machine")
    report.log(f"{time.strftime('%Y-%m-%d %H:%M %Z')}, {platform.platform()}")
    for note in libraries.notes:
        report.log(note)
    steps = Steps(report, program, libraries.environment, given.patience)
    had_device = run_stages(steps, given, deadline)
    if process.interrupted.is_set():
        report.fail("the run was interrupted")
    status = 1 if report.failures else 0 if had_device else NO_GPU_STATUS
    if not had_device:
        report.fail("nothing was checked, since no such GPU is available")
    report.summarise(time.monotonic() - start)
    report.text(f"This report is {report.path.absolute()}.")
    return status


if __name__ == "__main__":
    arguments = options.parse()
    with tempfile.TemporaryDirectory(prefix="kvattn-") as directory:
        sys.exit(check(arguments, Path(directory)))
