"""Run by test_package.py over the GPU emulator, whose device memory is the host's."""

import ctypes
import re
import sys

import numpy as np
import pytest
from oracle import attend, error, normal

import kvattn

CUDA, ROCM = 2, 10
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class OnGpu:
    """An array of another library, which DLPack describes as a GPU's."""

    def __init__(self, array, kind=CUDA):
        self.array, self.shape, self.dtype, self.kind = array, array.shape, array.dtype, kind

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        device_type = pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_int32.from_address(device_type).value = self.kind
        return capsule


q, k, v = normal(1, 2, 3, 64), normal(1, 1, 40, 64), normal(1, 1, 40, 64, seed=1)
expected = attend(q, k, v, causal=True)[0]

out = OnGpu(np.zeros_like(q))
blocks = kvattn.quantize(OnGpu(k), "q8_0", out=OnGpu(np.zeros((1, 1, 40, 68), np.uint8)))
assert np.array_equal(blocks.data.array, kvattn.quantize(k, "q8_0").data)
kvattn.attention(OnGpu(q), blocks, OnGpu(v), is_causal=True, out=out)
assert error(out.array, expected) < 2e-4

out = OnGpu(np.zeros_like(q))
cache = kvattn.KVCache(1, 1, 64, "q8_0", device=out)
cache.append(0, OnGpu(k), OnGpu(v))
cache.attend(0, OnGpu(q), out=out)
assert error(out.array, expected) < 2e-4
with pytest.raises(ValueError, match="keys holds nan"):
    cache.append(0, OnGpu(np.full_like(k, np.nan)), OnGpu(v))
assert cache.length() == 40
with pytest.raises(ValueError, match="takes no row lists"):
    cache.attend(0, OnGpu(q), key_rows=OnGpu(np.array([[0]])), is_causal=False, out=out)

latents = kvattn.KVCache(1, 1, 64, "q8_0", value_size=32, latent=True, device=out)
latents.append(0, OnGpu(k))
narrow = latents.attend(0, OnGpu(q), out=OnGpu(np.zeros((1, 2, 3, 32), np.float32)))
assert error(narrow.array, attend(q, k, k[..., :32], causal=True)[0]) < 2e-4

with pytest.raises(ValueError, match="key is on the CPU, but query is on GPU 0"):
    kvattn.attention(OnGpu(q), k, OnGpu(v), out=out)
with pytest.raises(ValueError, match=r"key_lengths\[0\] is 41"):
    kvattn.attention(OnGpu(q), OnGpu(k), OnGpu(v), key_lengths=OnGpu(np.array([41])), out=out)
with pytest.raises(ValueError, match=r"attn_mask has 41 columns"):
    cache.attend(0, OnGpu(q), OnGpu(normal(3, 41)), out=out)

large, halves = np.full((2, 32), 1e5, np.float32), np.zeros((2, 32), np.float16)
with pytest.raises(ValueError, match="f16 needs finite values"):
    kvattn.quantize(OnGpu(large), "f16", out=OnGpu(halves.view(np.uint8)))
blocks = kvattn.Quantized(OnGpu(kvattn.quantize(large, "q8_0").data), "q8_0")
with pytest.raises(ValueError, match="f16 needs finite values"):
    kvattn.dequantize(blocks, out=OnGpu(halves))
assert not halves.any()

# The arguments are two stand-ins for the HIP runtime.
first, second = sys.argv[1:]
ctypes.CDLL(first)
out = OnGpu(np.zeros_like(q), ROCM)
kvattn.KVCache(device=out)
ctypes.CDLL(second)
with pytest.raises(ValueError, match=re.escape(f"runtimes are loaded, {first} and {second}")):
    kvattn.attention(OnGpu(q, ROCM), OnGpu(k, ROCM), OnGpu(v, ROCM), out=out)
with pytest.raises(ValueError, match="set ROCM_PATH"):
    kvattn.KVCache(device=out)
kvattn.KVCache(device=OnGpu(q))
