"""The GPU bundle of this build, unpacked elsewhere and rehearsed on lavapipe."""

import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from scripts import vulkan_sdk
from scripts.errors import ScriptError
from scripts.gpu_bundle import __main__ as packer
from scripts.gpu_check.libraries import Libraries

BUILD = Path(os.environ.get("KVATTN_BUILD_DIR", "build")).absolute()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle") / "a $b"
    archive = directory / "bundle.tar.gz"
    pack = [sys.executable, "-m", "scripts.gpu_bundle", "--build", BUILD, "--output", archive]
    subprocess.run(pack, check=True)
    subprocess.run(["tar", "xzf", archive.name], cwd=directory, check=True)
    return directory / "kvattn-gpu-bundle"


@pytest.fixture
def run(bundle, tmp_path):
    """With an empty environment, and a Python that has only its standard library."""
    venv.create(tmp_path / "python", symlinks=True)
    driver = vulkan_sdk.lavapipe() / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"
    environment = {"PATH": tmp_path / "python/bin", "HOME": tmp_path, "VK_ICD_FILENAMES": driver}

    def run(*flags, **variables):
        command = [bundle / "run", *flags]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    return run


def test_a_rehearsal_checks_every_variant_with_nothing_from_the_checkout(run, bundle, tmp_path):
    result = run(
        *("--backend=vulkan", "--device=0", "--brief", "--jobs=1", "--patience=300"),
        LD_DEBUG="files",
        LD_DEBUG_OUTPUT=tmp_path / "loaded",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "gpu-report.md").read_text()
    for variant in ("dot", "tiled"):
        assert re.search(
            rf"vulkan {variant} on llvmpipe.*: ([1-9]\d*) of \d+ .* \1 are right", report
        )
        assert f"vulkan {variant} prefill" in report
    assert "### vulkan tiny-prefill" in report
    assert "**PASSED IN PART**" in report

    traces = [path.read_text() for path in tmp_path.glob("loaded.*")]
    traces = [text for text in traces if f"initialize program: {bundle}" in text]
    loaded = {Path(path) for text in traces for path in re.findall("calling init: (.*)", text)}
    assert {"libkvattn.so.0", "libvulkan.so.1"} <= {path.name for path in loaded}
    assert not [path for path in loaded if path.is_relative_to(BUILD)]
    assert "taken from the bundle's spares: none" in report


def test_a_spare_is_used_only_where_the_machines_library_is_too_old(run, tmp_path):
    # It has symbol versions, but none of those that kvattn needs.
    (tmp_path / "versions").write_text("OLD { global: *; };")
    library = tmp_path / "old" / "libgomp.so.1"
    library.parent.mkdir()
    flags = ["-shared", "-Wl,--version-script=versions", "-xc", "/dev/null", "-o", library]
    subprocess.run(["cc", *flags], cwd=tmp_path, check=True)
    result = run("--device=99", LD_LIBRARY_PATH=library.parent)
    assert "taken from the bundle's spares: libgomp.so.1." in result.stdout
    assert "vulkan device 0: llvmpipe" in result.stdout
    assert result.returncode == 77


def test_a_hip_module_is_given_a_newer_runtime(bundle, tmp_path, monkeypatch):
    for name in ("bin", "lib", "spare", "links", "rocm/lib"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(bundle / "bin/kvattn", tmp_path / "bin")
    # The module asks for a version that no machine has.
    runtime = tmp_path / "rocm/lib/libamdhip64.so.7"
    library = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*library, runtime, "-Wl,-soname,libamdhip64.so.0"], check=True)
    subprocess.run([*library, tmp_path / "lib/libkvattn-hip.so", runtime], check=True)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    notes = Libraries(tmp_path, tmp_path / "links").notes
    assert f"linked against libamdhip64.so.0, and is given {runtime}" in notes[-1]
    assert (tmp_path / "links/libamdhip64.so.0").resolve() == runtime


def test_it_carries_the_modules_the_spares_and_their_licences(bundle):
    for module in BUILD.glob("lib/libkvattn-[ch][ui]*.so"):
        assert (bundle / "lib" / module.name).is_file()
    spares = {path.name.partition(".")[0] for path in (bundle / "spare").iterdir()}
    assert {"libfmt", "libvulkan", "libEGL", "libGLdispatch", "libstdc++"} <= spares
    assert not {"libc", "libamdhip64"} & spares
    packages = re.findall(r"^  ([^:\s]+)", (bundle / "build.txt").read_text(), re.MULTILINE)
    assert "libvulkan1" in packages
    assert {"kvattn", *packages} <= {path.name for path in (bundle / "licenses").iterdir()}


def test_it_runs_kvattn_itself_when_asked(run):
    assert run("--kvattn", "--version").stdout.startswith("kvattn ")


def test_it_says_that_it_needs_python(run):
    result = run(PATH="/no/such/directory")
    assert result.returncode == 2
    assert "needs Python 3.9" in result.stderr


def test_an_archive_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "MAX_BYTES", 0)
    monkeypatch.setattr(packer, "write_archive", lambda _, archive: archive.touch())
    with pytest.raises(ScriptError, match="must be under"):
        packer.pack(BUILD, tmp_path / "bundle.tar.gz")
    assert list(tmp_path.iterdir()) == []


def test_an_empty_build_is_refused(tmp_path):
    with pytest.raises(ScriptError, match="lacks bin/kvattn"):
        packer.pack(tmp_path, tmp_path / "bundle.tar.gz")
