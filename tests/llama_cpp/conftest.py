"""Fixtures for running the plug-in inside each of conda-forge's llama.cpp builds."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_log import assert_plugin_ran

from scripts import conda_forge, models, plugin, texts

HANG_SECONDS = 900
CHUNK_TOKENS = 512  # llama.cpp scores the second half of each chunk
# In a quantized cache a last-bit difference flips roundings, so llama.cpp's own result moves with
# its BLAS code path: by 0.4% over 511 scored tokens. More chunks average that out. With V in q4_0,
# two runs differ by 0.5% in each chunk, even if one is exact.
CHUNKS_BY_V_FORMAT = {"f16": 2, "q8_0": 4, "q4_0": 12}


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("KVATTN_BUILD_DIR", "build"))


@pytest.fixture(scope="session")
def kvattn_run(build):
    return plugin.kvattn_run(build)


@pytest.fixture(scope="session", params=conda_forge.BUILDS, ids="b{}".format)
def llama_build(request):
    return request.param


@pytest.fixture(scope="session")
def llama_bin(llama_build):
    return conda_forge.install_llama_cpp(llama_build)


@pytest.fixture(scope="session")
def device_flags(llama_build):
    """The flags with which llama.cpp uses a device named in GGML_BACKEND_PATH."""
    # With its backends linked in, b9222 reads that variable only for an option that needs the list
    # of devices. An override that matches no tensor is such an option, and changes nothing else.
    load_backends = ("--override-tensor", "^$=CPU") if llama_build >= 9222 else ()
    return ("-fa", "on", *load_backends)


@pytest.fixture(scope="session")
def smollm2():
    return models.smollm2()


@pytest.fixture(scope="session")
def run_llama(llama_bin):
    """Runs one of llama.cpp's programs to its end, which must be a success."""

    def run(launcher, program, *arguments):
        result = subprocess.run(
            launcher.command(llama_bin / program, *arguments),
            env=launcher.environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=HANG_SECONDS,
        )
        assert result.returncode == 0, result.stderr
        if launcher is plugin.STOCK:
            assert "kvattn: " not in result.stderr, "the baseline ran with the plug-in"
        return result

    return run


@pytest.fixture(autouse=True)
def default_precision(monkeypatch):
    monkeypatch.delenv("KVATTN_PRECISION", raising=False)


@pytest.fixture(params=["wrapped", "device"])
def way_in(request):
    return request.param


@pytest.fixture
def ggml_library(llama_bin):
    return llama_bin.parent / "lib" / "libggml.so"


@pytest.fixture
def compute(way_in, build, ggml_library, kvattn_run):
    def compute(variables=None, **options):
        """Runs one_node.py, and returns its report and its log."""
        options = {"library": str(ggml_library), "threads": 2} | options
        if way_in == "device":
            options["device"] = plugin.as_device(build).variables["GGML_BACKEND_PATH"]
        launcher = kvattn_run if way_in == "wrapped" else plugin.STOCK
        script = Path(__file__).with_name("one_node.py")
        result = subprocess.run(
            launcher.command(Path(sys.executable), script, json.dumps(options)),
            env=launcher.environment() | (variables or {}),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    return compute


@pytest.fixture(scope="module")
def perplexity_of(run_llama, smollm2, tmp_path_factory):
    text = tmp_path_factory.mktemp("perplexity") / "text.txt"
    text.write_text(texts.licence("GPL-3"))

    def measure(launcher, k_format, v_format):
        """Returns the log too."""
        chunks = CHUNKS_BY_V_FORMAT[v_format]
        task = ("-m", smollm2, "-f", text, "-c", CHUNK_TOKENS, "--chunks", chunks)
        flags = ("-fa", "on", "-ctk", k_format, "-ctv", v_format)
        log = run_llama(launcher, "llama-perplexity", *task, *flags).stderr
        if launcher is not plugin.STOCK:
            assert_plugin_ran(log, k_format, v_format)
        return float(re.search(r"Final estimate: PPL = (\S+)", log)[1]), log

    return measure
