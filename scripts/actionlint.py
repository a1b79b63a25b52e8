"""Installs conda-forge's actionlint, and runs it on the GitHub workflows."""

import os
from pathlib import Path

from scripts import conda_forge

if __name__ == "__main__":
    # It checks the workflows' scripts too, if it finds shellcheck.
    programs = conda_forge.install("actionlint-1.7", ["actionlint 1.7.*", "shellcheck 0.11.*"])
    workflows = sorted(Path(".github/workflows").glob("*.yml"))  # it finds them only beside a .git
    shellcheck = f"-shellcheck={programs / 'shellcheck'}"
    os.execl(programs / "actionlint", "actionlint", shellcheck, *workflows)
