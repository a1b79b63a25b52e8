"""Puts a llama.cpp program on kvattn's attention, and reads from its log whether that worked."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from scripts.errors import ScriptError

_KERNEL_LINE = re.compile(
    r"kvattn: (?P<backend>\S+) (?P<isa>\S+) (?P<engine>prefill|decode)\S*"
    r" K=(?P<k_format>\w+)\S* V=(?P<v_format>\w+).*"
)
_START_LINE = re.compile(r"kvattn: attention runs on .*")
_COUNT_LINE = re.compile(r"kvattn: computed (\d+) of (\d+) attention nodes")
_UNUSED_LINE = re.compile(r"kvattn: the plug-in was not used(?: on a GPU)?: (.*)")


@dataclass(frozen=True)
class Launcher:
    """One way to start a program: a command in front of it, and variables around it."""

    prefix: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    def command(self, program: Path, *arguments: object) -> list[str]:
        return [*self.prefix, str(program), *map(str, arguments)]

    def environment(self) -> dict[str, str]:
        """Logging is always on, so a log with no kernel line shows that the plug-in did not run.

        The user's own llama.cpp settings are dropped: they could load the plug-in into a baseline
        or change what is compared.
        """
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GGML_BACKEND_PATH", "LLAMA_"))
        }
        return inherited | {"KVATTN_LOG": "1"} | self.variables


STOCK = Launcher()


def kvattn_run(build: Path, gpu: bool = False, **variables: str) -> Launcher:
    flags = ("--gpu",) if gpu else ()
    return Launcher((_built(build / "bin" / "kvattn"), "run", *flags, "--"), variables)


def as_device(build: Path) -> Launcher:
    """Through ggml's own loader. The program needs `-fa on`, as `auto` would switch it off."""
    return Launcher((), {"GGML_BACKEND_PATH": _built(build / "lib" / "libggml-kvattn.so")})


def _built(path: Path) -> str:
    if not path.is_file():
        raise ScriptError(f"{path} does not exist; build it with `make`")
    return str(path.absolute())


@dataclass(frozen=True)
class Kernel:
    engine: str
    k_format: str
    v_format: str
    line: str


def kernels_in(log: str) -> list[Kernel]:
    return [
        Kernel(match["engine"], match["k_format"], match["v_format"], match[0])
        for match in _KERNEL_LINE.finditer(log)
    ]


def node_counts_in(log: str) -> list[tuple[int, int]]:
    """For each wrapped CPU backend that the host has freed: the nodes computed, and those met."""
    return [(int(computed), int(seen)) for computed, seen in _COUNT_LINE.findall(log)]


def complaints_in(log: str) -> list[str]:
    """The plug-in's other lines, each of which says that it left something to the host."""
    routine = (_KERNEL_LINE, _START_LINE, _COUNT_LINE)
    lines = re.findall(r"kvattn: .*", log)
    return [line for line in lines if not any(kind.match(line) for kind in routine)]


def unused_reason(log: str) -> str | None:
    """Why the plug-in was never used, if `kvattn run` said so."""
    match = _UNUSED_LINE.search(log)
    return match[1] if match else None
