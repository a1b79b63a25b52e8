"""What this process inherited, so that `kvattn run` can hand on the same."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

if sys.platform == "linux":
    # Under OMP_PROC_BIND or OMP_PLACES, loading an OpenMP runtime pins this thread.
    _PROCESSORS = os.sched_getaffinity(0)


def restore_processors() -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, _PROCESSORS)


def become(program: Path, arguments: list[str]) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = dict(os.environb)
    restore_processors()
    if sys.platform == "linux":
        # In the C locale, Python has set LC_CTYPE for itself.
        with suppress(OSError):
            entries = Path("/proc/self/environ").read_bytes().split(b"\0")
            original = dict(entry.partition(b"=")[::2] for entry in entries)
            environment.pop(b"LC_CTYPE", None)
            if b"LC_CTYPE" in original:
                environment[b"LC_CTYPE"] = original[b"LC_CTYPE"]
    os.execve(program, [str(program), *arguments], environment)
