"""The bytes of a saved `KVattnCache`: a header, JSON, safetensors, and saved `KVCache`s.

Every later release must read them. docs/saved-caches.md has the layout.
"""

import json
import struct
import zlib
from typing import Any

import safetensors.torch
import torch

from kvattn._cache import KVCache

_MAGIC = b"KVATTNHF"
_PLAIN_MAGIC = b"kvattn\r\n"
_VERSION = 1
# The magic, the version, the sizes of the three parts, and the checksums of the first two.
_HEADER = struct.Struct("<8sIIQQII")
_CHECKSUM = struct.Struct("<I")
_PIECE_BYTES = 1 << 20


class _Counter:
    def __init__(self) -> None:
        self.bytes = 0

    def write(self, data: memoryview) -> int:
        self.bytes += len(data)
        return len(data)


def write(
    stream: Any,
    description: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    stores: list[KVCache],
) -> None:
    text = json.dumps(description, separators=(",", ":")).encode()
    # Copies, since safetensors refuses views and tensors that share memory.
    arrays = safetensors.torch.save(
        {name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()}
    )
    counter: Any = _Counter()
    for store in stores:
        store.save(counter)
    sizes = (len(text), len(arrays), counter.bytes)
    header = _HEADER.pack(_MAGIC, _VERSION, *sizes, zlib.crc32(text), zlib.crc32(arrays))
    for part in (header, _CHECKSUM.pack(zlib.crc32(header)), text, arrays):
        left = memoryview(part)
        while left:
            if not (written := stream.write(left)):
                raise OSError(f"the file's write returned {written}, not a number of bytes")
            left = left[written:]
    for store in stores:
        store.save(stream)


class Reader:
    """Call `description`, `tensors` and each `store` in turn. `size` is 0 if it is not known."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream = stream
        magic = self._take(len(_MAGIC), "header")
        if magic == _PLAIN_MAGIC:
            raise ValueError("it holds a KVCache, not a KVattnCache; use kvattn.KVCache.load")
        if magic != _MAGIC:
            raise ValueError("it does not begin as a saved KVattnCache does")
        header = magic + self._take(_HEADER.size - len(magic), "header")
        if self._take(_CHECKSUM.size, "header") != _CHECKSUM.pack(zlib.crc32(header)):
            raise ValueError("it is damaged: the checksum of its header is wrong")
        _, version, *self._sizes, self._text_sum, self._arrays_sum = _HEADER.unpack(header)
        if version != _VERSION:
            raise ValueError(
                f"it has version {version} of the format, but this kvattn reads only version "
                f"{_VERSION}; install a newer one"
            )
        if 0 < size < (whole := _HEADER.size + _CHECKSUM.size + sum(self._sizes)):
            raise ValueError(f"it is cut short: it has {size} of its {whole} bytes")

    def _take(self, count: int, part: str) -> bytes:
        """In pieces, so that a false count takes no more memory than the file has bytes."""
        pieces = []
        while count:
            piece = bytearray(min(count, _PIECE_BYTES))
            if not (filled := self._stream.readinto(piece)):
                raise ValueError(f"it is cut short, in its {part}")
            pieces.append(piece[:filled])
            count -= filled
        return b"".join(pieces)

    def _checked(self, count: int, checksum: int, part: str) -> bytes:
        data = self._take(count, part)
        if zlib.crc32(data) != checksum:
            raise ValueError(f"it is damaged: the checksum of its {part} is wrong")
        return data

    def description(self) -> Any:
        text = self._checked(self._sizes[0], self._text_sum, "description")
        try:
            return json.loads(text)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"it is damaged: its description is not JSON: {error}") from None

    def tensors(self) -> dict[str, torch.Tensor]:
        arrays = self._checked(self._sizes[1], self._arrays_sum, "tensors")
        try:
            return safetensors.torch.load(arrays)
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is damaged: its tensors cannot be read: {error}") from None

    def store(self, device: torch.device) -> KVCache:
        try:
            return KVCache.load(self._stream, device=device)
        except NotImplementedError as error:
            raise ValueError(str(error)) from None
