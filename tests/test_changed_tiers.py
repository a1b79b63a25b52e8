"""Which tiers CI runs again, in a small checkout whose tiers only note that they ran."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TIERS = ["emulated", "gpu", "new"]
KERNEL = "src/backends/cpu/kernels/multiply.h"

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-query"), reason="all tiers always run here")


class Checkout:
    def __init__(self, folder):
        self.root, self.cache = folder / "checkout", folder / "cache"
        self.write("Makefile", "test-%:\n\t@echo ran $*\n\t@$(DURING)\n")
        self.write(".gitignore", "/build/")
        self.write(KERNEL, "one")
        for step in ("init", "add ."):
            subprocess.run(["git", *step.split()], cwd=self.root, check=True)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def tiers_run(self, fails=False, **variables):
        result = subprocess.run(
            [sys.executable, "-m", "scripts.changed_tiers", *TIERS],
            cwd=self.root,
            env=os.environ | {"PYTHONPATH": str(ROOT), "KVATTN_CACHE": str(self.cache)} | variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode != 0) == fails, result.stderr
        return [line[4:] for line in result.stdout.splitlines() if line.startswith("ran ")]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_a_tier_runs_again_only_when_the_content_of_an_input_changes(checkout):
    assert checkout.tiers_run() == TIERS
    for name, text in ((KERNEL, "one"), ("docs/page.md", "words"), ("build/object", "code")):
        checkout.write(name, text)
    assert checkout.tiers_run() == []
    checkout.write(KERNEL, "two")
    assert checkout.tiers_run() == ["emulated", "new"]
    (checkout.root / KERNEL).unlink()
    assert checkout.tiers_run() == ["emulated", "new"]
    checkout.write("unheard/of.txt", "")
    assert checkout.tiers_run() == TIERS
    assert checkout.tiers_run(CXX="clang++") == TIERS


def test_a_failure_is_not_remembered_as_a_pass(checkout):
    assert checkout.tiers_run(fails=True, DURING="test $* != gpu") == ["emulated", "gpu"]
    assert checkout.tiers_run() == ["gpu", "new"]


def test_an_edit_during_a_run_is_not_taken_as_tested(checkout):
    checkout.tiers_run(DURING=f"echo $* >{KERNEL}")
    checkout.write(KERNEL, "one")
    assert checkout.tiers_run() == ["emulated", "new"]


def test_without_a_list_of_files_everything_runs(checkout):
    shutil.rmtree(checkout.root / ".git")
    assert checkout.tiers_run() == checkout.tiers_run() == TIERS
