"""The plug-in and the command that the wheel carries, and llama-cpp-python's way to the plug-in."""

import ctypes
import functools
from importlib import import_module
from pathlib import Path

from kvattn import _native

_CPU_DEVICE = 0  # GGML_BACKEND_DEVICE_TYPE_CPU


def plugin_path() -> Path:
    """For `LD_PRELOAD`, `GGML_BACKEND_PATH` or `ggml_backend_load`."""
    return Path(_native.__file__).parent / "lib" / "libggml-kvattn.so"


def program_path() -> Path:
    """The native `kvattn` command."""
    return Path(_native.__file__).parent / "bin" / "kvattn"


@functools.cache
def enable_llama_cpp() -> None:
    """Gives llama-cpp-python's attention on the CPU to kvattn, as `kvattn run` would.

    Call it before creating a `Llama`, and create that with `flash_attn=True`.
    """
    # Through the handle of the very library that it loaded, which leads to its own ggml.
    host = import_module("llama_cpp.llama_cpp")._lib
    try:
        find_device = host["ggml_backend_dev_by_type"]
    except AttributeError:
        raise RuntimeError("this llama-cpp-python lists no devices; upgrade it") from None
    find_device.restype = ctypes.c_void_p
    host["llama_backend_init"]()  # loads the backends that are not linked in
    device = find_device(_CPU_DEVICE)
    if device is None:
        raise RuntimeError("this llama-cpp-python has no CPU backend")
    wrap = ctypes.CDLL(str(plugin_path()))["kvattn_wrap_cpu_device"]
    wrap.argtypes, wrap.restype = [ctypes.c_void_p], ctypes.c_bool
    if not wrap(device):
        raise RuntimeError("kvattn declined llama-cpp-python; the reason is on standard error")
