"""The command line."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

from scripts.gpu_check import conformance, model
from scripts.gpu_check.devices import BACKENDS

MAX_DEFAULT_JOBS = 8


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=os.environ.get("KVATTN_RUNNER_NAME", "python -m scripts.gpu_check"),
        description="Checks and times kvattn on this machine's GPU, and writes a report.",
        epilog="The exit status is 0 if all that ran was right, 1 after a failure, a crash or a "
        "hang, 2 for bad arguments, and 77 if there is no GPU to check.",
    )
    add = parser.add_argument
    add("--build", type=Path, default=Path("build"), help="the directory that holds bin/kvattn")
    add("--report", type=Path, help="default: gpu-report.md, in the build or, for a bundle, here")
    add(
        "--backend",
        action="append",
        choices=BACKENDS,
        default=[],
        help="check only this one, and fail without it; may be repeated",
    )
    add("--device", type=int, help="as `kvattn info` numbers them; may be a software driver")
    add("--seconds", type=positive, default=450, help="for the whole run (default: %(default)s)")
    add(
        "--brief",
        action="store_true",
        help="check one case for each job on each variant, and leave the time to the benchmark",
    )
    add(
        "--patience",
        type=positive,
        default=30,
        help="the seconds of silence after which a step counts as hung (default: %(default)s)",
    )
    add(
        "--jobs",
        type=int,
        default=min(conformance.processor_count(), MAX_DEFAULT_JOBS),
        help="families of cases that are checked at once (default: %(default)s)",
    )
    add("--kvattn", nargs=argparse.REMAINDER, help="only run kvattn, with all that follows")
    add = parser.add_argument_group("also time a model, which needs the plug-in").add_argument
    add("--llama-cpp", type=Path, help="a directory with llama-bench, for a GPU")
    add("--model", type=Path, help="a GGUF file")
    add("--formats", nargs="+", help="default: q8_0, and turbo3 if the host has it")
    add("--tokens", nargs="+", type=int, default=[30000, 120000])
    add(
        "--model-seconds",
        type=positive,
        default=7200,
        help="beyond --seconds (default: %(default)s)",
    )
    return parser


def parse() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; it must be at least 1")
    if (options.llama_cpp is None) != (options.model is None):
        parser.error("give both llama.cpp's directory and a model, or neither")
    options.build = options.build.absolute()
    options.report = options.report or options.build / "gpu-report.md"
    needed = [options.build / "bin" / "kvattn"]
    if options.model:
        options.llama_cpp = options.llama_cpp.absolute()
        options.formats = options.formats or model.usual_formats(options.llama_cpp)
        needed += [options.model, options.llama_cpp / "llama-bench"]
    for path in needed:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return options
