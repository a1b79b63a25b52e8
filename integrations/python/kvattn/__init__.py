"""Flash attention that reads any KV cache format in place.

Arrays are NumPy's or PyTorch's, shaped (batch, head, token, size), and are read in place.
`kvattn.transformers` has the attention and the cache for Hugging Face's models.
"""

from kvattn import _inherited  # noqa: F401  (first: it looks before any native library is loaded)
from kvattn._attention import attention, merge
from kvattn._cache import KVCache
from kvattn._formats import CACHE_FORMATS, FORMATS, Format, Quantized, dequantize, quantize
from kvattn._llama_cpp import enable_llama_cpp, plugin_path
from kvattn._native import CacheFullError, get_num_threads, set_num_threads
from kvattn._native import version as __version__
from kvattn._sdpa import scaled_dot_product_attention

__all__ = [
    "CACHE_FORMATS",
    "FORMATS",
    "CacheFullError",
    "Format",
    "KVCache",
    "Quantized",
    "__version__",
    "attention",
    "dequantize",
    "enable_llama_cpp",
    "get_num_threads",
    "merge",
    "plugin_path",
    "quantize",
    "scaled_dot_product_attention",
    "set_num_threads",
]
