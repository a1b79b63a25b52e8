"""Lists the GPU attention kernels' registers and spills, from what their compilers left."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_TILINGS = Path(__file__).parent.parent / "src" / "backends" / "simt" / "tilings.h"
_NUMBER = r"6kernelILi(\d+)E"  # in a kernel's mangled name


@dataclass(frozen=True)
class Tiling:
    family: str
    size: int
    decodes: bool
    is_direct: bool  # if K and V go straight to registers


@dataclass(frozen=True)
class Kernel:
    target: str
    tiling: Tiling
    registers: int
    scratch_bytes: int  # spills, and arrays that did not stay in registers
    code: str


def tilings() -> list[Tiling]:
    rows = re.findall(r"Tiling\{Family::(\w+), +(\d+), +\d+, +(\d+),(.*)", _TILINGS.read_text())
    return [
        Tiling(family, int(size), row_waves == "1", "Path::direct" in rest)
        for family, size, row_waves, rest in rows
    ]


def _number_in(text: str, pattern: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output lacks {pattern!r}")
    return int(match[1])


def _by_number(text: str, start: str) -> Iterator[tuple[int, str]]:
    """Cuts the text where a kernel starts."""
    parts = re.split(start + r"\w*" + _NUMBER, text, flags=re.MULTILINE)
    return zip(map(int, parts[1::2]), parts[2::2], strict=True)


def _cuda(directory: Path) -> Iterator[tuple[str, int, int, int, str]]:
    sources = {}
    for path in directory.glob("*.ptx"):
        text = path.read_text()
        sources[_number_in(text, r"\.target sm_(\d+)")] = dict(_by_number(text, r"\.entry "))
    log = (directory / "compiler.log").read_text()
    for number, report in _by_number(log, "Compiling entry function '"):
        target = _number_in(report, r"for 'sm_(\d+)")
        code = sources.get(target, sources.get(80, {}))[number]  # see cmake/modules.cmake
        registers = _number_in(report, r"Used (\d+) registers")
        scratch = _number_in(report, r"(\d+) bytes stack frame")
        yield f"sm_{target}", number, registers, scratch, code


def _hip(directory: Path) -> Iterator[tuple[str, int, int, int, str]]:
    for path in directory.glob("*amdgcn*.s"):
        for number, code in _by_number(path.read_text(), "^"):
            registers = _number_in(code, r"; (?:Total)?NumVgprs: (\d+)")
            scratch = _number_in(code, r"; ScratchSize: (\d+)")
            yield path.stem.rpartition("-")[2], number, registers, scratch, code


def kernels(build: Path) -> list[Kernel]:
    """Without the empty ones that stand for other devices' families."""
    table = tilings()
    found = []
    for vendor, read in (("cuda", _cuda), ("hip", _hip)):
        if (directory := build / "modules" / vendor).is_dir():
            found += sorted(read(directory))
    return [
        Kernel(target, table[number], registers, scratch, code)
        for target, number, registers, scratch, code in found
        if number < len(table) and re.search(r"bar\.sync|s_barrier", code)
    ]


def table(build: Path) -> str:
    lines = ["target   family  engine   size  registers  scratch"]
    for kernel in kernels(build):
        tiling = kernel.tiling
        lines.append(
            f"{kernel.target:8} {tiling.family:7} {'decode' if tiling.decodes else 'prefill':7}"
            f" {tiling.size:5} {kernel.registers:10} {kernel.scratch_bytes:8}"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, nargs="?", default=Path("build"))
    print(table(parser.parse_args().build))
