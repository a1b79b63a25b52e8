"""Numbers as people type and read them."""

import re
from argparse import ArgumentTypeError
from decimal import Decimal

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.ASCII)
_COUNTS = {"": 1, "k": 2**10, "m": 2**20}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def _parse(text: str, units: dict[str, int], example: str) -> int:
    grouped = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.lower())
    match = _QUANTITY.fullmatch(grouped)
    if match is None or match[2] not in units or Decimal(match[1]) * units[match[2]] < 1:
        raise ArgumentTypeError(f"{text!r} is not {example}")
    return int(Decimal(match[1]) * units[match[2]])


def parse_count(text: str) -> int:
    return _parse(text, _COUNTS, "a positive count, such as 4096 or 32k")


def parse_bytes(text: str) -> int:
    return _parse(text, _BYTES, "a positive size, such as 512MiB or 2GiB")


def show_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f} {unit}"
    return f"{count} B"
