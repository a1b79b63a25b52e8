"""Times contestants in turns, each in a process of its own, with the machine's ceilings."""

import contextlib
import json
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS = "kvattn"
# An idle contestant's OpenMP threads spin for a moment before they sleep.
SETTLE_SECONDS = 0.02
# A slow contestant sits out the remaining rounds once it has had this long.
SECONDS_PER_CONTESTANT = 3.0
# Peers round Q or the weights to 8 bits, so they are held only to this.
PEER_ERROR_BOUND = 1e-2

Message = dict[str, Any]


class ContestError(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    build: Path
    threads: int
    rounds: int
    ggml: Path
    ik: Path | None = None
    turbo: Path | None = None
    torch: Path | None = None  # a Python that has it
    without_ggml: bool = False
    vulkan: int | None = None  # the device, as kvattn numbers them

    def program(self, *arguments: object) -> list[str]:
        path = self.build / "bin" / "kvattn_contestant"
        return list(map(str, (path, "--threads", self.threads, *arguments)))


@dataclass(frozen=True)
class Row:
    """A shape, and the formats that take turns on it."""

    preset: str
    formats: Sequence[str]
    keys: int | None = None
    with_ik: bool = True


@dataclass(frozen=True)
class Result:
    preset: str
    keys: int
    format: str
    contestant: str
    seconds: float
    streaming: bool
    speed: float  # bytes per second if streaming, and else operations
    ceilings: dict[str, float]
    share_of_roofline: float | None
    workspace_bytes: int | None
    error: float
    right: bool
    device: str | None


class Process:
    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.introduction = self._read()

    def ask(self, request: str) -> Message:
        time.sleep(SETTLE_SECONDS)
        print(request, file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Message:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith("{"):  # peers print notes of their own
                return dict(json.loads(line))
        raise ContestError(f"{self._process.args!r} ended with status {self._process.wait()}")


class Contestant:
    """Keeps its best time, and the best of the ceilings that were taken just before its turns."""

    def __init__(self, name: str, pair: str, process: Process) -> None:
        self.name, self.pair, self.process = name, pair, process
        self.seconds = math.inf
        self.spent = 0.0
        self.ceilings: dict[str, float] = {}

    def take_turn(self, machine: Process | None) -> None:
        """On a GPU there is no machine to ask."""
        if self.name != OURS and self.spent > SECONDS_PER_CONTESTANT:
            return
        facts = self.process.introduction
        ceilings = machine.ask("multiply") if machine else {}
        if machine and facts["streaming"]:
            ceilings |= machine.ask("read")
        for name, value in ceilings.items():
            self.ceilings[name] = max(value, self.ceilings.get(name, 0))
        seconds = self.process.ask("attend")["seconds"]
        self.seconds = min(self.seconds, seconds)
        self.spent += seconds * facts["caches"]

    def share_of_roofline(self) -> float | None:
        if not self.ceilings:
            return None
        facts = self.process.introduction
        multiplying = facts["operations"] / (self.ceilings["int16"] or self.ceilings["f32"])
        reading = facts["cache_bytes"] / self.ceilings.get("read", math.inf)
        return float(max(multiplying, reading) / self.seconds)

    def result(self, preset: str) -> Result:
        facts = self.process.introduction
        work = facts["cache_bytes" if facts["streaming"] else "operations"]
        bound = facts["error_bound"] if self.name == OURS else PEER_ERROR_BOUND
        return Result(
            preset=preset,
            keys=facts["keys"],
            format=self.pair,
            contestant=self.name,
            seconds=self.seconds,
            streaming=facts["streaming"],
            speed=work / self.seconds,
            ceilings=self.ceilings,
            share_of_roofline=self.share_of_roofline(),
            workspace_bytes=facts["workspace_bytes"],
            error=facts["error"],
            right=facts["error"] <= bound,
            device=facts.get("device"),
        )


def enter(setup: Setup, row: Row, pair: str, stack: contextlib.ExitStack) -> list[Contestant]:
    """Starts kvattn and each peer that has this format."""
    host = setup.turbo if "turbo" in pair else setup.ggml
    if host is None:
        raise ContestError(f"{pair} needs --turbo, since only that fork has the type")
    keys = ("--keys", row.keys) if row.keys else ()
    shape = setup.program("--preset", row.preset, "--format", pair, *keys)
    plugin = setup.build / "lib" / "libggml-kvattn.so"
    ggml = [*shape, "--library", str(host)]
    if setup.vulkan is None:
        ours = Process([*ggml, "--plugin", str(plugin)], stack)
    else:
        ours = Process([*shape, "--vulkan", str(setup.vulkan)], stack)
        ggml += ["--gpu", "Vulkan0"]

    peers = {} if setup.without_ggml else {"ggml": ggml}
    if setup.ik and row.with_ik and "turbo" not in pair:
        peers["ik"] = [*shape, "--library", str(setup.ik), "--precision", "0"]
    if setup.torch and pair in ("f32", "bf16"):
        script = Path(__file__).with_name("torch_contestant.py")
        facts = ours.introduction | {"format": pair, "threads": setup.threads}
        peers["torch"] = [str(setup.torch), str(script), json.dumps(facts)]

    contestants = [Contestant(OURS, pair, ours)]
    for name, command in peers.items():
        try:
            contestants.append(Contestant(name, pair, Process(command, stack)))
        except ContestError as error:  # ggml aborts on what it does not support
            print(f"{name} cannot run {row.preset} in {pair}: {error}", file=sys.stderr)
    if setup.vulkan is not None:
        require_one_device(contestants)
    return contestants


def require_one_device(contestants: Sequence[Contestant]) -> None:
    devices = {each.name: each.process.introduction["device"] for each in contestants}
    if len(set(devices.values())) > 1:
        raise ContestError(f"the devices differ: {devices}; GGML_VK_VISIBLE_DEVICES picks ggml's")


def run_row(setup: Setup, row: Row, machine: Process) -> list[Result]:
    with contextlib.ExitStack() as stack:
        contestants = [each for pair in row.formats for each in enter(setup, row, pair, stack)]
        for _ in range(setup.rounds):
            for contestant in contestants:
                contestant.take_turn(machine if setup.vulkan is None else None)
    return [contestant.result(row.preset) for contestant in contestants]
