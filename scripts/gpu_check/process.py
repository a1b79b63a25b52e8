"""Runs a program that may crash or hang, and comes back in time whatever it does."""

from __future__ import annotations

import contextlib
import enum
import math
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.1
# A process that waits inside a GPU's driver may never die.
SECONDS_TO_DIE = 2.0

# Once this is set, every deadline has passed.
interrupted = threading.Event()

LineHandler = Callable[[str], None]


@dataclass(frozen=True)
class Deadline:
    at: float

    @staticmethod
    def after(seconds: float) -> Deadline:
        return Deadline(time.monotonic() + seconds)

    def left(self) -> float:
        return 0 if interrupted.is_set() else max(self.at - time.monotonic(), 0)

    def share(self, fraction: float) -> Deadline:
        """A part of the time that is left now, so what earlier steps did not use is passed on."""
        return Deadline.after(self.left() * min(fraction, 1))


class End(enum.Enum):
    EXITED = enum.auto()
    CRASHED = enum.auto()
    HUNG = enum.auto()
    LATE = enum.auto()


@dataclass(frozen=True)
class Outcome:
    end: End
    description: str
    status: int | None = None  # if it exited

    @property
    def succeeded(self) -> bool:
        return self.status == 0


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    environment: Mapping[str, str] | None = None
    directory: Path | None = None


class _Output:
    """Hands on a process's two pipes line by line, and never blocks on them."""

    def __init__(self, handlers: dict[int, LineHandler]) -> None:
        self.selector = selectors.SelectSelector()
        self._handlers = handlers
        self._unfinished = dict.fromkeys(handlers, b"")
        for pipe in handlers:
            self.selector.register(pipe, selectors.EVENT_READ)

    def read(self, timeout: float) -> bool:
        """Tells whether anything came."""
        ready = [key.fd for key, _ in self.selector.select(timeout)]
        for pipe in ready:
            if not (data := os.read(pipe, 1 << 16)):
                self.selector.unregister(pipe)
            *lines, self._unfinished[pipe] = (self._unfinished[pipe] + data).split(b"\n")
            for line in lines:
                self._handlers[pipe](line.decode(errors="replace"))
        return bool(ready)

    def drain(self) -> None:
        # A child that left the process group could go on writing for ever.
        end = time.monotonic() + SECONDS_TO_DIE
        while self.read(0) and time.monotonic() < end:
            pass
        for pipe, line in self._unfinished.items():
            if line:
                self._handlers[pipe](line.decode(errors="replace"))


def _watch(
    process: subprocess.Popen[bytes], output: _Output, deadline: Deadline, patience: float
) -> Outcome:
    heard = time.monotonic()
    while (status := process.poll()) is None:
        silence = time.monotonic() - heard
        if silence > patience:
            return Outcome(End.HUNG, f"hung, and was killed after {silence:.0f} s of silence")
        if deadline.left() == 0:
            cause = "the run was interrupted" if interrupted.is_set() else "its time ran out"
            return Outcome(End.LATE, f"was killed when {cause}, after {silence:.0f} s of silence")
        if output.read(POLL_SECONDS if output.selector.get_map() else POLL_SECONDS / 10):
            heard = time.monotonic()
    if status < 0:
        return Outcome(End.CRASHED, f"crashed with signal {-status} ({signal.strsignal(-status)})")
    return Outcome(End.EXITED, f"ended with status {status}", status)


def run(
    command: Command,
    deadline: Deadline,
    on_output: LineHandler,
    on_error: LineHandler,
    patience: float = math.inf,
) -> Outcome:
    """Kills the program and its children at the deadline, or after `patience` silent seconds."""
    try:
        process = subprocess.Popen(
            command.words,
            env=command.environment,
            cwd=command.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        return Outcome(End.CRASHED, f"could not be started: {error}")
    assert process.stdout is not None
    assert process.stderr is not None
    with process.stdout, process.stderr:
        output = _Output({process.stdout.fileno(): on_output, process.stderr.fileno(): on_error})
        try:
            outcome = _watch(process, output, deadline, patience)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        try:
            process.wait(SECONDS_TO_DIE)
        except subprocess.TimeoutExpired:
            outcome = Outcome(
                End.HUNG, f"{outcome.description}, but process {process.pid} lives on"
            )
        output.drain()
    return outcome
