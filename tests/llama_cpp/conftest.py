"""Fixtures for running the plug-in inside each of conda-forge's llama.cpp builds."""

import os
import subprocess
from pathlib import Path

import pytest

from scripts import conda_forge, models, plugin

HANG_SECONDS = 900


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
