"""From the source package to a repaired wheel, as if the system had only a compiler and pip."""

import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HEADERS = ("CLI/CLI.hpp", "fmt/format.h", "nlohmann/json.hpp", "vulkan/vulkan.hpp")


def run(*command, cwd=None, **variables):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    program = "import scikit_build_core.build as build, sys; build.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, folder, cwd=ROOT)
    (archive,) = folder.iterdir()
    return archive


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    # The compiler looks here after the directories that the build names, and before the system's.
    decoys = tmp_path_factory.mktemp("decoys")
    for header in HEADERS:
        (decoys / header).parent.mkdir()
        (decoys / header).write_text("#error this is not from a build requirement\n")
    settings = {
        "CMAKE_IGNORE_PREFIX_PATH": "/;/usr;/usr/local",
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",
        "KVATTN_INSTRUCTION_SETS": "portable",
    }
    options = [f"--config-settings=cmake.define.{name}={value}" for name, value in settings.items()]
    built, repaired = tmp_path_factory.mktemp("built"), tmp_path_factory.mktemp("repaired")
    command = (BIN / "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", built)
    run(*command, *options, source, CPLUS_INCLUDE_PATH=str(decoys), VULKAN_SDK="")
    path = f"{BIN}:{os.environ['PATH']}"  # for patchelf
    run(BIN / "auditwheel", "repair", "--wheel-dir", repaired, *built.iterdir(), PATH=path)
    (wheel,) = repaired.iterdir()
    return wheel


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(BIN / "pip", "install", "--no-deps", "--target", folder, wheel)
    return folder


def test_the_source_package_holds_nothing_that_was_built(source):
    with tarfile.open(source) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    assert "CMakeLists.txt" in names
    junk = r"^build/|^\.git/|__pycache__|(^|/)\.\w+_cache/|\.(o|a|so|whl)$"
    assert [name for name in names if re.search(junk, name)] == []


def test_auditwheel_has_no_library_to_add(wheel):
    assert "manylinux" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"kvattn"}


def test_the_module_computes_on_the_openmp_that_it_carries(site):
    program = """import kvattn, numpy
ones = numpy.ones((1, 1, 4, 32), "float32")
assert numpy.allclose(kvattn.attention(ones, ones, 3 * ones), 3)
print(open("/proc/self/maps").read())"""
    maps = run(sys.executable, "-c", program, PYTHONPATH=str(site))
    assert set(re.findall(r"\S*/libgomp\S*", maps)) == {str(site / "kvattn/lib/libgomp.so.1")}


def test_the_command_preloads_the_plugin_and_no_openmp(site):
    maps = run(site / "bin/kvattn", "run", "--", "cat", "/proc/self/maps", PYTHONPATH=str(site))
    assert str(site / "kvattn/lib/libggml-kvattn.so") in maps
    assert "libgomp" not in maps


def test_info_says_how_to_get_each_backend_that_was_left_out(site):
    command = (site / "kvattn/bin/kvattn", "info")
    backends = json.loads(run(*command, "--json"))["backends"]
    recipes = {each["backend"]: each["to_get"] for each in backends if "to_get" in each}
    assert set(recipes) == {"cpu", "cuda", "hip", "vulkan", "metal"}
    assert "KVATTN_CUDA_ARCHITECTURES" in recipes["cuda"]["pip"]
    assert "glslc" in recipes["vulkan"]["needs"]
    text = run(*command)
    printed = re.findall(r"(\w+) +needs: (.*)\n +pip: +(.*)\n +make: +(.*)", text)
    assert printed == [(backend, *recipe.values()) for backend, recipe in recipes.items()]
