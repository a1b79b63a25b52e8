"""The C API keeps every promise that it has made."""

import subprocess

import pytest

from scripts import abi

HEADER = abi.HEADER.read_text()


def broken_by(header):
    return set(abi.recorded()) - set(abi.promises(header))


def changed(old, new):
    assert old in HEADER
    return HEADER.replace(old, new, 1)


def test_nothing_has_changed_incompatibly():
    assert broken_by(HEADER) == set()


def test_no_struct_ends_in_padding():
    """A field that was added there would leave struct_size as it was."""
    command = ["cc", "-fsyntax-only", "-Wpadded", "-x", "c", abi.HEADER]
    warnings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "padding struct" in warnings
    assert "padding struct size" not in warnings


def test_all_that_is_new_is_recorded():
    assert set(abi.promises(HEADER)) - set(abi.recorded()) == set(), "run python -m scripts.abi"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("KVA_FORMAT_Q4_0 = 8", "KVA_FORMAT_Q4_0 = 80"),
        ("  float softcap;", "  double softcap;"),
        ("  float softcap;", "  float cap;"),
        ("  float softcap;", "  float bias, softcap;"),
        ("} kva_indices;", "int64_t stride; } kva_indices;"),
        ("kernel[128]", "kernel[256]"),
        ("typedef int32_t kva_status", "typedef int64_t kva_status"),
        ("kva_usual_scale(int64_t", "kva_usual_scale(int32_t"),
        ("kva_cache_copy(", "kva_cache_fork("),
        ("INT64_C(-1)", "INT64_C(-2)"),
    ],
)
def test_it_notices_a_break(old, new):
    assert broken_by(changed(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("} kva_attention;", "float later; } kva_attention;"),
        ("KVA_CACHE_FULL = 8", "KVA_CACHE_FULL = 8, KVA_LATER = 9"),
        ("(int64_t head_size)", "(int64_t size)"),
    ],
)
def test_it_allows_growth(old, new):
    assert not broken_by(changed(old, new))
