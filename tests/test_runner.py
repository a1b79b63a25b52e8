"""A run of tests that tested too little fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(os.environ.get("KVATTN_BUILD_DIR", "build")) / "bin" / "kvattn_tests"
QUICK = "--gtest_filter=Dispatch.*"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_run_that_meets_its_demands_passes():
    assert run(PROGRAM, QUICK, "--tests=2", "--kernel=cpu portable decode *").returncode == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--gtest_filter="], "0 tests passed, and 1 must"),
        (["--gtest_filter=Judging.*:Renamed.*"], "no test that passed matches 'Renamed.*'"),
        # No build has both Metal and HIP.
        (
            [f"--gtest_filter=*/{'hip' if sys.platform == 'darwin' else 'metal'}_*"],
            "0 tests passed",
        ),
        ([QUICK, "--tests=3"], "2 tests passed, and 3 must"),
        ([QUICK, "--kernel=cuda mma *"], "no kernel that was judged matches 'cuda mma *'"),
        ([QUICK, "--kernel=cpu portable * on emulated"], "no kernel that was judged"),
    ],
)
def test_a_run_that_falls_short_fails(flags, complaint):
    result = run(PROGRAM, *flags)
    assert result.returncode == 1
    assert complaint in result.stdout


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("pytest.skip()", 5)])
def test_pytest_fails_when_all_is_skipped(tmp_path, body, status):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    assert run(sys.executable, "-m", "pytest", cwd=tmp_path).returncode == status
