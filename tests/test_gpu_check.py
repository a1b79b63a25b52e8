"""`make gpu-check`, over stand-ins for the programs that it runs."""

import json
import subprocess
import sys

import pytest

DEVICES = [
    {"backend": "hip", "device": 0, "software": False, "available": True},
    {"backend": "vulkan", "device": 0, "software": False, "available": False},
    {"backend": "vulkan", "device": 1, "software": True, "available": True},
    {"backend": "metal", "device": 3, "software": True, "available": True},
]
TIMES = {"f16": 98, "q8_0": 100, "q4_0": 102}


@pytest.fixture
def gpu_check(tmp_path):
    def gpu_check(*flags, check_status=0):
        info = json.dumps({"devices": DEVICES})
        results = [{"format": name, "milliseconds": time} for name, time in TIMES.items()]
        times = json.dumps({"shapes": [{"results": results}]})
        programs = tmp_path / "a $b" / "bin"
        programs.mkdir(parents=True)
        for name in ("kvattn", "llama-bench"):
            (programs / name).write_text(
                f"#!/bin/sh\ncase $* in info*) echo '{info}';; check*) exit {check_status};;\n"
                f"bench*--json) echo '{times}';;\n"
                f'*) echo {name} did "$@";; esac\n'
            )
            (programs / name).chmod(0o755)
        flags += (
            "--build",
            programs.parent,
            "--llama-cpp",
            programs,
            "--model",
            programs / "kvattn",
        )
        result = subprocess.run([sys.executable, "-m", "scripts.gpu_check", *flags], check=False)
        return result.returncode, (programs.parent / "gpu-report.md").read_text()

    return gpu_check


@pytest.mark.parametrize(("check_status", "expected"), [(0, 0), (3, 1)])
def test_each_step_is_reported(gpu_check, check_status, expected):
    status, report = gpu_check(check_status=check_status)
    assert status == expected
    assert ("FAILED with status 3" in report) == (check_status != 0)
    assert "kvattn did bench --backend hip --device 0 llama-decode --keys 131072" in report
    assert "--backend vulkan" not in report
    assert report.count("kvattn did run --gpu") == 2
    assert report.count("llama-bench did") == 4


def test_a_software_driver_is_checked_when_named(gpu_check):
    status, report = gpu_check("--device", "1")
    assert status == 0
    assert "check --backend vulkan --device 1" in report
    assert report.count("KVATTN_BACKEND=vulkan KVATTN_DEVICE=1") == 2
    assert "--backend hip" not in report


def test_metal_is_held_against_its_target(gpu_check):
    status, report = gpu_check("--device", "3")
    assert status == 0
    assert "phi3-prefill q8_0: 0.980, met" in report
    assert "phi3-prefill q4_0: 0.961, MISSED" in report
    assert report.count("kvattn did run --gpu") == 2


def test_a_device_that_does_not_exist_fails(gpu_check):
    assert gpu_check("--device", "2")[0] == 77
