"""The plug-in that the wheel carries, and llama-cpp-python's way to it."""

import ctypes
import functools
import os
from importlib import import_module
from pathlib import Path

from kvattn import _native


def plugin_path() -> Path:
    """For `LD_PRELOAD`, `GGML_BACKEND_PATH` or `ggml_backend_load`."""
    return Path(_native.__file__).parent / "lib" / "libggml-kvattn.so"


@functools.cache
def enable_llama_cpp() -> None:
    """Gives llama-cpp-python's attention on the CPU to kvattn.

    Call it before creating a `Llama`, and create that with `flash_attn=True`.
    """
    # Through the handle of the very library that it loaded, which leads to its own ggml.
    host = import_module("llama_cpp.llama_cpp")._lib
    try:
        load = host["ggml_backend_load"]
    except AttributeError:
        raise RuntimeError("this llama-cpp-python cannot load backends; upgrade it") from None
    load.argtypes, load.restype = [ctypes.c_char_p], ctypes.c_void_p
    # It looks for the host's own backends only while it has none.
    host["llama_backend_init"]()
    if not load(os.fsencode(plugin_path())):
        raise RuntimeError(
            f"llama-cpp-python did not accept {plugin_path()}; the reason is on standard error"
        )
