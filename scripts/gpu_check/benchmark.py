"""Runs `kvattn bench` in a process for each shape, and judges the answers that it timed."""

from __future__ import annotations

from dataclasses import dataclass

from scripts.gpu_check.devices import Device
from scripts.gpu_check.process import Deadline, End
from scripts.gpu_check.report import Report
from scripts.gpu_check.steps import Json, Steps

# The most telling first, since time may run out.
SHAPES = {
    "llama-prefill": "llama-prefill",
    "llama-decode": "llama-decode",
    "llama-verify": "llama-verify",
    "qwen-prefill": "qwen-prefill",
    "qwen-decode": "qwen-decode",
    "phi3-prefill": "phi3-prefill",
    "phi3-decode": "phi3-decode",
    "mla-prefill": "mla-prefill --formats f16,q8_0",
    "mla-decode": "mla-decode --formats f16,q8_0",
    "encoder": "encoder --formats f16,f32",
    "long-decode": "llama-decode --keys 131072",
    "long-prefill": "llama-prefill --queries 4096 --keys 32768",
}
# A software driver would take minutes over one call of those.
REHEARSAL_SHAPES = {
    "tiny-prefill": "small-prefill --queries 32 --keys 256 --formats f16,q8_0 --repeats 1",
    "tiny-encoder": "encoder --queries 32 --keys 64 --formats f16 --repeats 1",
}
METAL_TARGET_SHAPES = ("llama-prefill", "phi3-prefill", "qwen-prefill")
METAL_PREFILL_TARGET = 0.97  # of our speed on f16


@dataclass(frozen=True)
class Timing:
    device: Device
    name: str
    shape: Json  # as `kvattn bench --json` gives it

    def milliseconds(self) -> dict[str, float]:
        """By format, for those whose answer was right."""
        return {
            row["format"]: row["milliseconds"] for row in self.shape["results"] if is_right(row)
        }


def is_right(row: Json) -> bool:
    return row["error"] is not None and bool(row["error"] <= row["error_bound"])


def _report_shape(report: Report, timing: Timing) -> None:
    report.text(
        "{queries} queries, {keys} keys, {heads}/{kv_heads} heads of size "
        "{head_size}/{value_size}:".format(**timing.shape)
    )
    rows = [
        [
            row["format"],
            f"{row['milliseconds']:.4f}",
            f"{row['gflops']:.1f}",
            f"{row['gb_per_s']:.1f}",
            "" if row["share_of_ceiling"] is None else f"{row['share_of_ceiling']:.0%}",
            f"{row['workspace_bytes'] / 2**20:.2f}",
            "not finite" if row["error"] is None else f"{row['error']:.1e}",
            row["kernel"],
        ]
        for row in timing.shape["results"]
    ]
    report.table(
        ["Format", "ms", "GFLOP/s", "GB/s", "Of a copy's rate", "Workspace MiB", "Error", "Kernel"],
        rows,
    )
    for row in timing.shape["results"]:
        if not is_right(row):
            report.fail(
                f"{timing.device.backend} {timing.name}: the answer in {row['format']} is wrong"
            )


def _compare_with_f16(report: Report, timings: list[Timing]) -> None:
    """A miss is a result to report, and not a failure."""
    report.log(f"Quantized prefill over f16, with a target of {METAL_PREFILL_TARGET}:")
    for timing in timings:
        times = timing.milliseconds()
        if timing.name in METAL_TARGET_SHAPES and (f16_time := times.pop("f16", None)):
            for name, milliseconds in times.items():
                ratio = f16_time / milliseconds
                verdict = "met" if ratio >= METAL_PREFILL_TARGET else "MISSED"
                report.log(f"{timing.name} {name}: {ratio:.3f}, {verdict}")


def measure(steps: Steps, device: Device, slot: Deadline, deadline: Deadline) -> list[Timing]:
    """No shape starts after `slot`. One that has started gets a little longer, so a hang shows."""
    limit = Deadline(slot.at + min(steps.patience + 1, (deadline.at - slot.at) / 4))
    report = steps.report
    report.text(f"## Speed of {device.backend} on {device.name}")
    if device.is_software:
        report.text("This is a software driver: the shapes are tiny, and no GPU's speed follows.")
    shapes = REHEARSAL_SHAPES if device.is_software else SHAPES
    timings, untimed = [], []
    for name, flags in shapes.items():
        if slot.left() == 0:
            untimed.append(name)
            continue
        report.text(f"### {device.backend} {name}")
        command = steps.kvattn("bench", *device.flags, *flags.split(), "--json", **device.variables)
        outcome, answer = steps.ask(command, limit)
        if answer is not None:
            timings.append(Timing(device, name, answer["shapes"][0]))
            _report_shape(report, timings[-1])
        elif outcome.end is End.LATE:
            report.leave_out(f"{device.backend} {name}: `kvattn bench` {outcome.description}")
        else:
            report.fail(f"{device.backend} {name}: `kvattn bench` {outcome.description}")
    if device.backend == "metal":
        _compare_with_f16(report, timings)
    report.results.append(f"{device.backend}: {len(timings)} of {len(shapes)} shapes are timed")
    if untimed:
        report.leave_out(f"{device.backend}: there was no time to measure {', '.join(untimed)}")
    return timings
