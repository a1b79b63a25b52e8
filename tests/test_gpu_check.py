"""The runner behind `make gpu-check` and the GPU bundle, over stand-ins for what it runs."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.gpu_check import libraries, process

ROOT = Path(__file__).parent.parent


def device(backend, number, software=False, **rest):
    entry = {"backend": backend, "device": number, "device_name": f"{backend}{number}"}
    return entry | {"software": software, "available": not rest} | rest


INFO = {
    "version": "0",
    "processor": "a processor",
    "backends": [{"backend": "cuda", "reason": "libcuda is absent"}],
    "devices": [
        device("hip", 0),
        device("vulkan", 0),
        device("vulkan", 1, software=True),
        device("vulkan", 2, reason="it lacks a feature"),
        device("metal", 3, reason="it is asleep"),
    ],
}
LIST = {
    "variants": [{"variant": "fast"}, {"variant": "plain"}],
    "families": [{"family": "masks", "cases": 4}, {"family": "sizes", "cases": 4}],
}
SHAPE = dict.fromkeys(("queries", "keys", "heads", "kv_heads", "head_size", "value_size"), 1)
ROW = {"gflops": 1, "gb_per_s": 1, "share_of_ceiling": None, "workspace_bytes": 0, "kernel": "k"}
ROWS = [
    ROW | {"format": name, "milliseconds": time, "error": "ERROR", "error_bound": 1e-5}
    for name, time in {"f16": 98, "q8_0": 100, "q4_0": 102}.items()
]
BENCH = json.dumps({"shapes": [SHAPE | {"results": ROWS}]}).replace('"ERROR"', "'$error'")

# Each step first calls `at` with its name, which is where a test makes it misbehave.
STAND_IN = """#!/bin/sh
at() { case $1 in FAULTS esac; }
hang() { printf 'last words'; exec sleep 600; }
crash() { echo 'last words' >&2; kill -SEGV $$; }
error=0
case $* in
  info*) at "info $VK_DRIVER_FILES"; echo 'INFO';;
  check*--list*) echo 'LIST';;
  check*)
    at "start $3 $7 $9"
    for case in 0 1 2 3; do
      [ $case -ge "${11}" ] || continue
      echo '{"starting": '$case', "case": "shape '$case'"}'
      failures=
      at "check $3 $7 $9 $case"
      echo '{"cases": 1, "share_of_bound": 0.5, "kernels": ["k"], "failures": ['$failures']}'
    done;;
  bench*) at "bench $3 $6"; echo 'BENCH';;
  *) echo "${0##*/} did" "$@";;
esac
"""


class Machine:
    def __init__(self, directory):
        self.build = directory / "a $b"
        self.programs = self.build / "bin"
        self.programs.mkdir(parents=True)

    def command(self, *flags, faults=None, info=INFO):
        script = STAND_IN.replace("BENCH", BENCH).replace("LIST", json.dumps(LIST))
        arms = (f"{step.replace(' ', '?')}) {action};;" for step, action in (faults or {}).items())
        script = script.replace("INFO", json.dumps(info)).replace("FAULTS", " ".join(arms))
        for name in ("kvattn", "llama-bench"):
            (self.programs / name).write_text(script)
            (self.programs / name).chmod(0o755)
        # Without site-packages: the runner needs none, and PyTorch is slow to start.
        return [sys.executable, "-S", "-m", "scripts.gpu_check", "--build", self.build, *flags]

    def check(self, *flags, **behaviour):
        return subprocess.run(self.command(*flags, **behaviour), cwd=ROOT, timeout=120).returncode

    @property
    def report(self):
        return (self.build / "gpu-report.md").read_text()

    @property
    def summary(self):
        return self.report.partition("## Summary")[2]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_every_variant_of_every_backend_is_checked_and_timed(machine):
    assert machine.check() == 0
    assert machine.summary.count("8 of 8 cases ran, and 8 are right") == 4
    assert machine.summary.count("12 of 12 shapes are timed") == 2
    assert "bench --backend hip --device 0 llama-decode --keys 131072" in machine.report
    assert "cuda is not checked: libcuda is absent" in machine.report
    assert "PyTorch is not timed: it is not installed" in machine.summary


def test_a_brief_run_starts_one_step_for_each_job_and_times_every_shape(machine):
    assert machine.check("--brief", "--jobs=1") == 0
    assert machine.report.count("--seconds 0.0 --events") == machine.report.count("--events") == 4
    assert machine.summary.count("12 of 12 shapes are timed") == 2
    assert "**PASSED IN PART**" in machine.summary


def test_a_wrong_answer_fails(machine):
    faults = {
        "check hip fast masks 1": """failures='"too far"'""",
        "bench vulkan encoder": "error=null",
    }
    assert machine.check(faults=faults) == 1
    assert "[hip fast, masks] WRONG: too far" in machine.report
    assert "hip fast: 1 of 8 cases are wrong" in machine.summary
    assert "vulkan encoder: the answer in f16 is wrong" in machine.summary


def test_a_crash_loses_only_its_case(machine):
    faults = {"check hip fast masks 1": "crash", "bench hip llama-decode": "crash"}
    assert machine.check(faults=faults) == 1
    assert "[hip fast, masks] last words" in machine.report
    assert "in case 1 (shape 1), kvattn crashed with signal 11" in machine.summary
    assert "hip fast on hip0: 8 of 8 cases ran, and 7 are right" in machine.summary
    assert machine.summary.count("and 8 are right") == 3
    assert "hip: 10 of 12 shapes are timed" in machine.summary


def test_a_hang_loses_only_its_family_and_keeps_its_output(machine):
    assert machine.check("--patience=2", "--jobs=1", faults={"check hip fast masks 1": "hang"}) == 1
    assert "[hip fast, masks] last words" in machine.report
    assert "in case 1 (shape 1), kvattn hung" in machine.summary
    assert "| masks | 1 of 4 | 0 | 1 | 2 |" in machine.report
    assert "hip fast: 2 of 8 cases were not run" in machine.summary
    assert machine.summary.count("and 8 are right") == 3
    assert machine.summary.count("12 of 12 shapes are timed") == 2


def test_a_slow_backend_is_stopped_and_the_other_has_its_share(machine):
    assert machine.check("--seconds=4", faults={"bench hip *": "hang"}) == 0
    assert "hip llama-prefill: `kvattn bench` was killed when its time ran out" in machine.summary
    assert "hip: 0 of 12 shapes are timed" in machine.summary
    assert "vulkan: 0 of" not in machine.summary
    assert "**PASSED IN PART**" in machine.summary


def test_the_deadline_holds_when_everything_hangs(machine):
    assert machine.check("--seconds=1", "--patience=500", faults={"[cb]*": "hang"}) == 1
    assert "was killed when its time ran out" in machine.summary


def test_a_check_that_runs_no_case_fails(machine):
    assert machine.check("--backend=hip", faults={"start *": "exit 0"}) == 1
    assert "hip fast: no case was checked" in machine.summary


def test_a_vulkan_driver_that_crashes_at_its_start_spares_the_other_backend(machine):
    assert machine.check(faults={"info /dev/null": ":", "info *": "crash"}) == 1
    assert "hip fast on hip0: 8 of 8" in machine.summary


def test_an_interrupted_run_ends_its_report(machine):
    faults = {"check hip fast masks 1": "echo stuck; hang"}
    command = machine.command("--backend=hip", faults=faults)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as runner:
        next(line for line in runner.stdout if "stuck" in line)
        assert "stuck" in machine.report
        runner.send_signal(signal.SIGTERM)
        runner.communicate()
    assert runner.returncode == 1
    assert "the run was interrupted" in machine.summary


@pytest.mark.parametrize(
    ("flags", "status", "reason"),
    [
        (["--device=2"], 77, "vulkan is not checked: vulkan2: it lacks a feature"),
        (["--device=9"], 77, "hip is not checked: there is no device 9"),
        (["--backend=cuda", "--backend=hip"], 1, "FAILED: cuda is not checked: libcuda is absent"),
    ],
)
def test_a_missing_device_fails_with_its_reason(machine, flags, status, reason):
    assert machine.check(*flags) == status
    assert reason in machine.report


def test_a_software_driver_is_checked_when_named(machine):
    assert machine.check("--device=1") == 0
    assert "check --backend vulkan --device 1 --variant fast" in machine.report
    assert "--backend hip" not in machine.report


def test_metal_is_held_against_its_target(machine):
    assert machine.check(info=INFO | {"devices": [device("metal", 0)]}) == 0
    assert "phi3-prefill q8_0: 0.980, met" in machine.report
    assert "phi3-prefill q4_0: 0.961, MISSED" in machine.report


def test_a_model_is_timed_with_and_without_the_plugin(machine):
    model = ("--llama-cpp", machine.programs, "--model", machine.programs / "kvattn")
    assert machine.check(*model) == 0
    assert machine.report.count("kvattn did run --gpu") == 2
    assert machine.report.count("KVATTN_BACKEND=vulkan KVATTN_DEVICE=0") == 2
    assert machine.report.count("llama-bench did") == 8


def test_a_programs_children_are_killed_with_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    command = process.Command(["sh", "-c", "exec 3>pipe; sleep 600 &"], directory=tmp_path)
    assert process.run(command, process.Deadline.after(60), print, print).succeeded
    select.select([pipe], [], [], 60)
    assert os.read(pipe, 1) == b""  # no writer is left
    os.close(pipe)


def test_a_process_that_cannot_be_killed_is_left_behind(monkeypatch):
    survivors = []
    monkeypatch.setattr(os, "killpg", lambda group, _: survivors.append(group))
    monkeypatch.setattr(process, "SECONDS_TO_DIE", 0.01)
    outcome = process.run(process.Command(["sleep", "600"]), process.Deadline(0), print, print)
    os.kill(survivors[0], signal.SIGKILL)
    assert outcome.end is process.End.HUNG
    assert "lives on" in outcome.description


def test_a_mounted_nvidia_driver_is_used_unless_the_user_names_one(tmp_path, monkeypatch):
    manifest = tmp_path / "share/vulkan/icd.d/nvidia_icd.json"
    manifest.parent.mkdir(parents=True)
    manifest.touch()
    monkeypatch.setattr(libraries, "NVIDIA_MOUNT", tmp_path)
    for name in libraries.VULKAN_DRIVER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert libraries.Libraries(tmp_path, tmp_path).environment["VK_DRIVER_FILES"] == str(manifest)
    monkeypatch.setenv("VK_ICD_FILENAMES", "mine.json")
    assert "VK_DRIVER_FILES" not in libraries.Libraries(tmp_path, tmp_path).environment
