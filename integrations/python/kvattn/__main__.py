"""The `kvattn` command. All but `advise` is the native program's work."""

import sys

from kvattn import _inherited
from kvattn._llama_cpp import program_path


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].lower() == "advise":
        from kvattn._advise.command import advise

        sys.exit(advise(arguments[1:]))
    _inherited.become(program_path(), arguments)


if __name__ == "__main__":
    main()
