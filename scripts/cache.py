"""The directory that keeps llama.cpp builds and converted models between runs."""

import os
import platform
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from scripts.errors import ScriptError


def cache_root() -> Path:
    if override := os.environ.get("KVATTN_CACHE"):
        return Path(override).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kvattn"


def processor_identity() -> tuple[str, ...]:
    """The architecture and its features, for entries that hold only on such a processor."""
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    return platform.machine(), *re.findall(r"^(?:flags|Features)\s*:.*", text, re.MULTILINE)[:1]


def cached_directory(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the cache entry `name`, calling `fill` on an empty directory if it is missing.

    An entry counts only once it holds a marker, written last, so an interrupted one is rebuilt.
    Renaming a finished directory would not do: a conda environment embeds its own path.
    """
    root = cache_root()
    entry = root / name
    marker = entry / ".complete"
    if marker.exists():
        return entry
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                if entry.exists():
                    shutil.rmtree(entry)
                entry.mkdir()
                fill(entry)
                marker.touch()
    except OSError as error:
        raise ScriptError(
            f"cannot write {entry}: {error}; set KVATTN_CACHE to use another directory"
        ) from error
    return entry
