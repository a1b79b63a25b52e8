"""What the real compilers made of the kernels. `make test-modules` builds every target first."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from scripts import compiled_kernels

BUILD = Path(os.environ.get("KVATTN_BUILD_DIR", "build"))
MMA = ("mma", ["mma.sync.aligned.m16n8k16", "ldmatrix", "cp.async"])
TARGETS = {
    "sm_75": ("tiled", []),
    "sm_80": MMA,
    "sm_89": MMA,
    "sm_90": MMA,
    "sm_120": MMA,
    "gfx1030": ("tiled", []),
    "gfx1100": ("wmma11", ["v_wmma_f32_16x16x16_f16"]),
    "gfx1201": ("wmma12", ["v_wmma_f32_16x16x16_f16"]),
    "gfx90a": ("mfma", ["v_mfma_f32_16x16x16f16"]),
    "gfx942": ("mfma", ["v_mfma_f32_16x16x16_f16"]),
}


@pytest.fixture(scope="module")
def kernels():
    return compiled_kernels.kernels(BUILD)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_has_its_kernels_and_they_use_its_matrix_instructions(kernels, target):
    family, instructions = TARGETS[target]
    own = [kernel for kernel in kernels if kernel.target == target]
    wanted = [each for each in compiled_kernels.tilings() if each.family in (family, "tiled")]
    assert len(wanted) >= 6
    assert [kernel.tiling for kernel in own] == wanted
    for kernel in own:
        for instruction in instructions:
            assert (instruction in kernel.code) == (kernel.tiling.family == family)


def test_nothing_spills_up_to_head_size_256(kernels):
    small = [kernel for kernel in kernels if kernel.tiling.size <= 256]
    assert len(small) > 50
    assert [(k.target, k.tiling, k.scratch_bytes) for k in small if k.scratch_bytes] == []


def test_the_modules_load_and_without_a_device_say_why():
    info = json.loads(subprocess.check_output([BUILD / "bin" / "kvattn", "info", "--json"]))
    reasons = [
        entry.get("reason", "")
        for entry in info["backends"]
        if entry["backend"] in ("cuda", "hip") and entry["variant"] == "tiled"
    ]
    assert len(reasons) == 2
    for reason in reasons:
        assert reason in ("", "there is no device") or reason.startswith("its runtime says: ")


def test_a_release_holds_nothing_of_the_emulator():
    for name in ("libkvattn.so", "libggml-kvattn.so", "libkvattn-cuda.so", "libkvattn-hip.so"):
        content = (BUILD / "lib" / name).read_bytes()
        assert not any(word in content for word in (b"emulator", b"emulated")), name
