"""Checks and times kvattn on this machine's GPU, and writes a report to attach to a bug."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from scripts import compiled_kernels

BENCHMARKS = (
    ("llama-prefill", "llama-decode", "llama-verify", "qwen-prefill", "qwen-decode"),
    ("phi3-prefill", "phi3-decode"),
    ("encoder", "--formats", "f16,f32"),
    ("mla-prefill", "mla-decode", "--formats", "f16,q8_0"),
    ("llama-prefill", "--queries", "4096", "--keys", "32768"),
    ("llama-decode", "--keys", "131072"),
)
TARGET_SHAPES = ("llama-prefill", "phi3-prefill", "qwen-prefill")
METAL_PREFILL_TARGET = 0.97  # of our speed on f16
SAMPLE_SECONDS = 0.5
NO_GPU_STATUS = 77  # the Makefile knows it too


def used_vram() -> int | None:
    """In MiB, over all GPUs and programs."""
    if counters := list(Path("/sys/class/drm").glob("card*/device/mem_info_vram_used")):
        return sum(int(counter.read_text()) for counter in counters) >> 20
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    words = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    return sum(map(int, words)) if words and all(map(str.isdigit, words)) else None


class Report:
    """Written as it grows, so that a hang or a reset loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures = 0
        path.write_text("# kvattn on a GPU\n")

    def add(self, text: str) -> None:
        block = "\n" + "".join(f"    {line}\n" for line in text.splitlines())
        print(block, end="", flush=True)
        with self.path.open("a") as file:
            file.write(block)

    def run(self, *command: object, watch_vram: bool = False, may_fail: bool = False) -> None:
        words = list(map(str, command))
        self.add("$ " + shlex.join(words))
        idle = used_vram() if watch_vram else None
        peak = idle or 0
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT)
            while idle is not None and process.poll() is None:
                peak = max(peak, used_vram() or 0)
                time.sleep(SAMPLE_SECONDS)
            status = process.wait()
            output.seek(0)
            self.add(output.read())
        if idle is not None:
            self.add(f"VRAM rose by {peak - idle} MiB")
        if status != 0:
            self.add(f"FAILED with status {status}")
            self.failures += not may_fail


def gpus(kvattn: Path, number: int | None) -> dict[str, int]:
    """Each backend's device of that number, or else its first that is not a software driver."""
    chosen: dict[str, int] = {}
    for entry in json.loads(subprocess.check_output([kvattn, "info", "--json"]))["devices"]:
        is_wanted = not entry["software"] if number is None else entry["device"] == number
        if is_wanted and entry["available"]:
            chosen.setdefault(entry["backend"], entry["device"])
    return chosen


def compare_with_f16(report: Report, bench: Sequence[object], target: float) -> None:
    """A miss is a result to report, and not a failure."""
    lines = [f"Quantized prefill over f16, with a target of {target}:"]
    for shape in TARGET_SHAPES:
        words = [*map(str, bench), shape, "--json"]
        result = subprocess.run(words, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            lines.append(f"{shape}: FAILED: {result.stderr}")
            report.failures += 1
            continue
        results = json.loads(result.stdout)["shapes"][0]["results"]
        times = {entry["format"]: entry["milliseconds"] for entry in results}
        f16_time = times.pop("f16")
        for name, milliseconds in times.items():
            ratio = f16_time / milliseconds
            lines.append(f"{shape} {name}: {ratio:.3f}, {'met' if ratio >= target else 'MISSED'}")
    report.add("\n".join(lines))


def time_model(
    report: Report, ours: Sequence[object], placement: Sequence[str], options: argparse.Namespace
) -> None:
    bench = (options.llama_cpp / "llama-bench", "-m", options.model, "-fa", 1, "-r", 1, "-n", 0)
    for tokens in options.tokens:
        for launcher, formats in (((), {"f16", *options.formats}), (ours, options.formats)):
            for name in sorted(formats):
                # The host alone may well run out of memory.
                flags = (*placement, "-p", tokens, "-ctk", name, "-ctv", name)
                report.run(*launcher, *bench, *flags, watch_vram=True, may_fail=not launcher)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", type=int, help="as `kvattn info` numbers them")
    parser.add_argument("--llama-cpp", type=Path, help="a directory with llama-bench, for a GPU")
    parser.add_argument("--model", type=Path, help="a GGUF file")
    parser.add_argument("--formats", nargs="+", help="default: q8_0, and turbo3 if the host has it")
    parser.add_argument("--tokens", nargs="+", type=int, default=[30000, 120000])
    options = parser.parse_args()
    if (options.llama_cpp is None) != (options.model is None):
        parser.error("give both llama.cpp's directory and a model, or neither")
    needed = [options.build / "bin" / "kvattn"]
    if options.model:
        options.llama_cpp = options.llama_cpp.absolute()
        needed += [options.model, options.llama_cpp / "llama-bench"]
    for path in needed:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if options.model and not options.formats:
        has_turbo = b"turbo3" in b"".join(
            path.read_bytes() for path in options.llama_cpp.glob("libggml-base*")
        )
        options.formats = ["q8_0", "turbo3"] if has_turbo else ["q8_0"]
    return options


def main() -> None:
    options = parse_arguments()
    kvattn = (options.build / "bin" / "kvattn").absolute()
    report = Report(options.build / "gpu-report.md")
    report.run(kvattn, "info")
    devices = gpus(kvattn, options.device)
    if not devices:
        print("gpu-check: no such GPU is available; the lines above say why", file=sys.stderr)
        sys.exit(NO_GPU_STATUS)
    if devices.keys() - {"vulkan", "metal"}:
        report.add(compiled_kernels.table(options.build))
    for backend, device in devices.items():
        where = ("--backend", backend, "--device", device)
        report.run(kvattn, "check", *where)
        for flags in BENCHMARKS:
            report.run(kvattn, "bench", *where, *flags)
        if backend == "metal":
            compare_with_f16(report, (kvattn, "bench", *where), METAL_PREFILL_TARGET)
    if options.model and devices.keys() != {"vulkan"}:
        time_model(report, (kvattn, "run", "--gpu", "--"), (), options)
    if options.model and "vulkan" in devices:
        variables = ("KVATTN_BACKEND=vulkan", f"KVATTN_DEVICE={devices['vulkan']}")
        time_model(report, ("env", *variables, kvattn, "run", "--"), ("-dev", "none"), options)
    print(f"\n{report.failures} steps failed. The report is {report.path}.")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
