"""The `kvattn` command. All but `advise` is the native program's work."""

import os
import signal
import sys
from pathlib import Path

from kvattn import _native


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].lower() == "advise":
        from kvattn._advise.command import advise

        sys.exit(advise(arguments[1:]))
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(_native.__file__).parent / "bin" / "kvattn")
    os.execv(program, [program, *arguments])


if __name__ == "__main__":
    main()
