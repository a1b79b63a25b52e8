"""The cache formats, and arrays in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic

from kvattn import _native
from kvattn._arrays import ArrayT, empty, operators_for, shape_of

_ALL = slice(None)


@dataclass(frozen=True)
class Format:
    name: str
    block_values: int
    """A row is a whole number of blocks."""
    block_bytes: int
    rotation_values: int
    """Not 0 if the format stores rotated values, as the turbo ones do."""

    header_bytes: int = 0
    """That a row has ahead of its blocks."""

    @property
    def bits_per_value(self) -> float:
        """Without a row's header."""
        return 8 * self.block_bytes / self.block_values


CACHE_FORMATS: Mapping[str, Format] = MappingProxyType(
    {fields[0]: Format(*fields) for fields in _native.formats()}
)
"""All that a cache takes."""
FORMATS: Mapping[str, Format] = MappingProxyType(
    {name: known for name, known in CACHE_FORMATS.items() if not known.header_bytes}
)
"""Those that arrays can have too."""


def split_pair(pair: str) -> tuple[str, str]:
    """The formats of K and V, from "q8_0/q4_0" or from one name for both."""
    if not isinstance(pair, str):
        raise TypeError(f"a format has type {type(pair).__name__}; it must be like 'q8_0/q4_0'")
    key, slash, value = (part.strip() for part in pair.partition("/"))
    return _native.format_name(key), _native.format_name(value if slash else key)


@dataclass(frozen=True, eq=False)
class Quantized(Generic[ArrayT]):
    """Rows of a cache format, as bytes. They are ggml's, so existing ones can be wrapped."""

    data: ArrayT
    """Of uint8, with one row's bytes along the last axis."""
    format: str

    def __post_init__(self) -> None:
        shape_of("data", self.data)
        if not (isinstance(self.format, str) and self.format in FORMATS):
            object.__setattr__(self, "format", _native.format_name(self.format))
        if self.format not in FORMATS:
            raise ValueError(f"format is {self.format}, which only a KVCache can hold")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values that it holds."""
        *rows, row_bytes = self.data.shape
        known = FORMATS[self.format]
        return (*rows, row_bytes // known.block_bytes * known.block_values)

    @property
    def is_rotated(self) -> bool:
        return FORMATS[self.format].rotation_values != 0

    def __getitem__(self, index: Any) -> "Quantized[ArrayT]":
        """Picks rows; the last axis cannot be indexed."""
        data: Any = self.data
        entries = index if isinstance(index, tuple) else (index,)
        # `keys[..., :n, :]` names the last axis itself.
        *others, last = entries or (...,)
        has_ellipsis = any(entry is Ellipsis for entry in others)
        named = sum(entry is not None for entry in entries)
        if isinstance(last, slice) and last == _ALL and (has_ellipsis or named == len(data.shape)):
            return Quantized(data[entries], self.format)
        if has_ellipsis:
            raise IndexError("the last axis of a Quantized holds blocks, and cannot be indexed")
        return Quantized(data[(*entries, _ALL)], self.format)


def quantize(values: ArrayT, format: str, *, out: ArrayT | None = None) -> Quantized[ArrayT]:
    """Encodes along the last axis, which must be a whole number of the format's blocks.

    NaN, infinity and values beyond the format's range are refused.
    """
    *rows, size = shape_of("values", values)
    if (operators := operators_for(values)) is not None:
        return Quantized(operators.into(out, operators.quantize(values, format)), format)
    if out is None:
        out = empty(values, (*rows, _native.row_bytes(format, size)), "uint8")
    _native.encode(values, (out, format))
    return Quantized(out, format)


def _may_overflow(format: str, out: Any) -> bool:
    dtype = str(getattr(out, "dtype", ""))
    if dtype.endswith("bfloat16"):
        return format == "f32"
    return not dtype.endswith("float32") and format not in ("f16", "f8_e4m3")


def dequantize(
    quantized: Quantized[ArrayT], dtype: Any = "float32", *, out: ArrayT | None = None
) -> ArrayT:
    """The inverse of `quantize`, but for rounding. It undoes a turbo format's rotation.

    A dtype with less range than the format's refuses NaN, infinity and values beyond that range.
    """
    if not isinstance(quantized, Quantized):
        raise TypeError(f"quantized has type {type(quantized).__name__}; it must be Quantized")
    if (operators := operators_for(quantized.data)) is not None:
        like: Any = empty(quantized.data, (0,), dtype) if out is None else out
        values = operators.dequantize(quantized.data, quantized.format, like.dtype)
        return operators.into(out, values)  # type: ignore[no-any-return]
    if out is None:
        out = empty(quantized.data, quantized.shape, dtype)
    blocks = (quantized.data, quantized.format)
    may_overflow = _may_overflow(quantized.format, out)
    if quantized.is_rotated:
        rotated = empty(quantized.data, quantized.shape, "float32")
        _native.decode(blocks, rotated, False)
        _native.rotate(rotated, out, True, may_overflow)
    else:
        _native.decode(blocks, out, may_overflow)
    return out
