"""Prints the path of an nvcc: the machine's own, or else conda-forge's, which it installs."""

import shutil
from pathlib import Path

from scripts import conda_forge


def find() -> Path:
    if own := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return Path(own)
    packages = ["cuda-nvcc-impl 13.0.*", "cuda-cudart-static"]
    return conda_forge.install("nvcc-13.0", packages) / "nvcc"


if __name__ == "__main__":
    print(find())
