"""What dyld needs of the products, read from those that `make test-macos` cross-compiles."""

import struct
from pathlib import Path

import pytest

LIBRARIES = Path("build/macos/lib")
DYLIB = 6
HAS_THREAD_LOCALS = 0x800000


def type_and_flags(name):
    return struct.unpack_from("<12xI8xI", (LIBRARIES / name).read_bytes())


def test_the_inserted_library_is_one_that_dyld_lets_interpose():
    name = "libkvattn-interpose.dylib"
    assert type_and_flags(name)[0] == DYLIB
    assert b"__interpose\0" in (LIBRARIES / name).read_bytes()


@pytest.mark.parametrize("name", ["libkvattn.dylib", "libggml-kvattn.so"])
def test_dyld_never_unloads(name):
    assert type_and_flags(name)[1] & HAS_THREAD_LOCALS
