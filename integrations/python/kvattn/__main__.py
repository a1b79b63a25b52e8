"""The `kvattn` command. All but `advise` is the native program's work."""

import sys
from pathlib import Path

from kvattn import _inherited, _native


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].lower() == "advise":
        from kvattn._advise.command import advise

        sys.exit(advise(arguments[1:]))
    _inherited.become(Path(_native.__file__).parent / "bin" / "kvattn", arguments)


if __name__ == "__main__":
    main()
