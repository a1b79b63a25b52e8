"""Installs conda-forge's glslc and Vulkan headers, or its software driver, and prints where."""

import argparse
from pathlib import Path

from scripts import conda_forge


def tools() -> Path:
    """Debian 12's are too old for cooperative matrices."""
    packages = ["shaderc 2026.*", "libvulkan-headers 1.4.341.*"]
    return conda_forge.install("vulkan-tools-1.4.341", packages).parent


def lavapipe() -> Path:
    """With the validation layer."""
    packages = ["mesa-lavapipe 26.2.*", "vulkan-validation-layers 1.4.341.*"]
    return conda_forge.install("lavapipe-26.2", packages).parent


def main() -> None:
    parts = {"tools": tools, "lavapipe": lavapipe}
    parser = argparse.ArgumentParser(prog="python -m scripts.vulkan_sdk", description=__doc__)
    parser.add_argument("part", choices=parts)
    print(parts[parser.parse_args().part]())


if __name__ == "__main__":
    main()
