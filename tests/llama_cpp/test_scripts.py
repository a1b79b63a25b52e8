"""The cache and the demo when things go wrong. Nothing here needs a download."""

import subprocess
import sys

import pytest

from scripts import demo
from scripts.cache import cached_directory
from scripts.errors import ScriptError


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KVATTN_CACHE", str(tmp_path / "cache"))


def test_an_interrupted_entry_is_rebuilt_once():
    def interrupted(directory):
        (directory / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_directory("entry", interrupted)
    entry = cached_directory("entry", lambda directory: (directory / "whole").touch())

    assert cached_directory("entry", interrupted) == entry
    assert (entry / "whole").exists()
    assert not (entry / "half").exists()


def test_an_unwritable_cache_is_explained(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ScriptError, match="KVATTN_CACHE"):
        cached_directory("entry", lambda _: None)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--build", "missing", "build it with `make`"),
        ("--llama-cpp", "missing", "no llama-server in"),
        ("--model", "missing.gguf", "cannot read the model"),
        ("--model", "text.gguf", "is not a GGUF file"),
    ],
)
def test_the_demo_explains_bad_input(pytestconfig, build, tmp_path, flag, value, message):
    (tmp_path / "text.gguf").write_text("not a model")
    result = subprocess.run(
        [sys.executable, "-m", "scripts.demo", "--build", build.absolute(), flag, tmp_path / value],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


def test_the_demo_fails_if_the_plugin_did_not_run():
    with pytest.raises(ScriptError, match="did not run: flash attention is off"):
        demo.show_kernels("kvattn: the plug-in was not used: flash attention is off\n")
