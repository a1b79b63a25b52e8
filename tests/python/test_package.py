"""The installed wheel, used from outside the checkout."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from scripts import conda_forge, models, plugin

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@pytest.fixture
def run(tmp_path):
    def run(*command, **variables):
        result = subprocess.run(
            list(map(str, command)),
            cwd=tmp_path,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result

    return run


def python_samples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_example_runs(run):
    (sample,) = python_samples("README.md")
    assert "Paris" in run(sys.executable, "-c", sample).stdout


@pytest.mark.parametrize("page", ["docs/python.md", "docs/cache.md"])
def test_the_manuals_examples_run(run, page):
    samples = python_samples(page)
    assert samples
    run(sys.executable, "-c", "\n".join(samples))


def test_it_carries_no_library_but_openmp_and_numpy_is_all_it_imports(run):
    libraries = {file.name for file in metadata.files("kvattn") if ".so" in file.name}
    others = {name for name in libraries if "kvattn" not in name and "_native" not in name}
    assert others == {"libgomp.so.1"}
    modules = run(sys.executable, "-c", "import kvattn, sys; print(*sys.modules)").stdout.split()
    assert not {"torch", "transformers"} & set(modules)


@pytest.mark.parametrize("order", ["kvattn, torch", "torch, kvattn"])
def test_it_shares_pytorchs_openmp(run, order):
    program = f"""import {order}
torch.set_num_threads(3)
print(kvattn.get_num_threads())
print(open("/proc/self/maps").read())"""
    threads, maps = run(sys.executable, "-c", program).stdout.split("\n", 1)
    assert threads == "3"
    (runtime,) = set(re.findall(r"\S*/lib[gi]?omp\S*", maps))
    assert runtime.endswith("/torch/lib/libgomp.so.1")


def test_the_command_runs_llama_cpp_on_the_plugin(run):
    program = conda_forge.install_llama_cpp(conda_forge.BUILDS[-1]) / "llama-completion"
    task = ("-m", models.smollm2(), "-p", "Hello", "-n", 2, "-no-cnv", "-ctk", "q8_0")
    log = run(BIN / "kvattn", "run", "--", program, *task, KVATTN_LOG="1").stderr
    assert {kernel.k_format for kernel in plugin.kernels_in(log)} == {"q8_0"}


def test_the_command_hands_on_its_processors_and_locale(run):
    script = 'nproc; echo "[$LC_CTYPE]"'
    bare = ("env", "-i", "PATH=/usr/bin:/bin", "OMP_PROC_BIND=true")
    ours = run(*bare, BIN / "kvattn", "run", "--", "sh", "-c", script).stdout
    assert ours.split() == [str(len(os.sched_getaffinity(0))), "[]"]


def test_one_call_switches_it_on_in_an_older_llama_cpp_python(run):
    libraries = conda_forge.install_llama_cpp(conda_forge.BUILDS[-1]).parent / "lib"
    program = f"""import kvattn, llama_cpp
kvattn.enable_llama_cpp()
model = llama_cpp.Llama({str(models.smollm2())!r}, flash_attn=True, type_k=8, type_v=2)
print(model("The capital of France is", max_tokens=3, temperature=0)["choices"][0]["text"])"""
    result = run(sys.executable, "-c", program, LLAMA_CPP_LIB_PATH=str(libraries), KVATTN_LOG="1")
    assert "Paris" in result.stdout
    assert {(k.k_format, k.v_format) for k in plugin.kernels_in(result.stderr)} == {
        ("q8_0", "q4_0")
    }


def test_two_ranks_share_one_context(run):
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone")
    example = ROOT / "examples" / "sharded.py"
    output = run(
        sys.executable, *launch, "--local-addr=127.0.0.1", example, GLOO_SOCKET_IFNAME="lo"
    )
    assert sorted(re.findall(r"Rank (\d) holds 2056 tokens", output.stdout)) == ["0", "1"]


def test_arrays_on_a_gpu_reach_its_backend(run, tmp_path):
    build = Path(os.environ.get("KVATTN_BUILD_DIR", "build")).absolute()
    library = build / "emulated" / "lib" / "libkvattn.so"
    runtimes = [tmp_path / f"libamdhip64.so.{version}" for version in (6, 7)]
    for runtime in runtimes:
        run("cc", "-shared", "-x", "c", os.devnull, "-o", runtime)
    run(
        sys.executable,
        Path(__file__).with_name("on_emulated_gpu.py"),
        *runtimes,
        LD_PRELOAD=str(library),
    )
