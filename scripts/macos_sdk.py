"""Installs what a build for macOS needs on Linux, from conda-forge, and prints where."""

from pathlib import Path

from scripts import conda_forge


def install() -> Path:
    """zig brings Apple's C headers and libc++. The libraries are recent, as Homebrew's are."""
    packages = ["zig 0.15.*", "fmt 12.*", "cli11 2.*", "nlohmann_json 3.*"]
    return conda_forge.install("macos-sdk-zig-0.15", packages).parent


if __name__ == "__main__":
    print(install())
