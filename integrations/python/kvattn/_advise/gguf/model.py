"""A GGUF file, and what llama.cpp's log says of it.

llama.cpp judges the file, since only it knows the architectures and types of its own release.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from kvattn._advise import AdviceError
from kvattn._advise.gguf.hosts import Host, HostError
from kvattn._advise.sizes import server_cells

_MAGIC = b"GGUF"
_PROBE_TOKENS = 64
_MIB = 2**20
_CUT_SHORT = re.compile(r"not within the file bounds|gguf_init\w*: (failed to read|.* exceeds)")
_CACHE = re.compile(
    r"(?P<ring>creating +SWA KV cache(?s:.)*?)?llama_kv_cache\w*: size = +(?P<size>[\d.]+) MiB"
    r" \( *(?P<cells>\d+) cells"
)
_EXACT_TOKENS = re.compile(r"kvattn: .* tokens stay exact, in ([\d.]+) MiB")


def require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise AdviceError(f"cannot read {path}: {error.strerror}") from None
    if _MAGIC.startswith(start):
        raise AdviceError(f"{path} is {'cut short' if start else 'empty'}; download it again")
    if not start.startswith(_MAGIC):
        raise AdviceError(
            f"{path} is not a GGUF file: it begins with {repr(start).removeprefix('b')}. Give a "
            "GGUF file, a model's folder, or its name on Hugging Face."
        )


def _last_load(log: str) -> str:
    """llama.cpp's programs first load a model on trial, to see if it fits."""
    return log[max(log.rfind("n_ctx_train  "), 0) :]


def _number(name: str, log: str) -> int:
    found = re.search(rf"\b{name} +=\s+(\d+)", _last_load(log))
    return int(found[1]) if found else 0


@dataclass(frozen=True)
class CacheSize:
    token_bytes: int
    context_bytes: int
    """In llama-server, with one sequence's exact tokens."""
    has_exact_tokens: bool


def cache_size(log: str, context: int) -> CacheSize:
    """Scales up the cache of a shorter run."""
    token_bytes = context_bytes = 0.0
    for cache in _CACHE.finditer(_last_load(log)):
        cell_bytes = float(cache["size"]) * _MIB / int(cache["cells"])
        token_bytes += cell_bytes
        window = _number("n_swa", log) if cache["ring"] else None
        context_bytes += cell_bytes * server_cells(window, context)
    exact = _EXACT_TOKENS.search(log)
    context_bytes += float(exact[1]) * _MIB if exact else 0
    return CacheSize(round(token_bytes), round(context_bytes), exact is not None)


def load(host: Host) -> tuple[int | None, str]:
    """Runs it briefly with an f16 cache. Gives the longest context that it knows, and the log."""
    no_cache = AdviceError(f"{host.model} keeps no KV cache; advise needs a decoder with attention")
    try:
        host.count_tokens("one")  # which finds a damaged file without reading its weights
        log = host.predict("one two " * _PROBE_TOKENS, _PROBE_TOKENS, "f16/f16").log
    except HostError as error:
        if _CUT_SHORT.search(error.log):
            raise AdviceError(
                f"{host.model} is cut short or damaged; download it again. llama.cpp says: {error}"
            ) from None
        if "compute buffer size" in error.log and not _CACHE.search(error.log):
            raise no_cache from None
        raise AdviceError(f"{host.name} cannot run {host.model}: {error}") from None
    if not _CACHE.search(log):
        raise no_cache
    return _number("n_ctx_train", log) or None, log
