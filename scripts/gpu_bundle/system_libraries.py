"""The libraries of this machine that a bundle carries, and the packages that they come from."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from scripts.errors import ScriptError

# These are opened at run time, so no file of ours names them. NVIDIA's Vulkan driver needs the
# last two even without a display, and containers for CUDA often lack them.
OPENED = {"libvulkan.so.1": "libvulkan1", "libEGL.so.1": "libegl1", "libXext.so.6": "libxext6"}
# The C library comes with the dynamic loader, and HIP's runtime with the GPU's driver.
NEVER_CARRIED = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|amdhip64|kvattn))\.so(\.|$)")


def _output(*command: str | Path) -> str:
    if shutil.which(command[0]) is None:
        raise ScriptError(f"{command[0]} is missing; make the bundle on Debian or Ubuntu")
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def _locate(program: Path, name: str) -> Path:
    """Asks the dynamic loader, which knows the program's architecture and search path."""
    variables = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name}
    trace = subprocess.run([program], capture_output=True, text=True, env=variables).stdout
    if match := re.search(rf"{re.escape(name)} => (/.*) \(", trace):
        return Path(match[1])
    advice = f"; install {OPENED[name]}" if name in OPENED else ""
    raise ScriptError(f"the bundle must carry {name}, which this machine lacks{advice}")


def _needed_by(file: Path) -> list[str]:
    return re.findall(r"\(NEEDED\).*\[(.*)\]", _output("readelf", "--dynamic", file))


def spares(program: Path, ours: Iterable[Path]) -> dict[str, Path]:
    """By the name under which they are loaded."""
    found: dict[str, Path] = {}
    wanted = [*OPENED, *(name for file in ours for name in _needed_by(file))]
    while wanted:
        name = wanted.pop()
        if name not in found and not NEVER_CARRIED.match(name):
            found[name] = _locate(program, name)
            wanted += _needed_by(found[name])
    return dict(sorted(found.items()))


def least_glibc(files: Iterable[Path]) -> str:
    versions = re.findall(r"Name: GLIBC_2\.(\d+)", _output("readelf", "--version-info", *files))
    return f"2.{max(map(int, versions))}"


def package_of(library: Path) -> str:
    # The package may list the file under /lib or under /usr/lib.
    pattern = "*/" + "/".join(library.resolve().parts[-2:])
    if package := _output("dpkg-query", "--search", pattern).partition(": ")[0]:
        return package
    raise ScriptError(f"{library} belongs to no package, so its licence is not known")


def version_of(package: str) -> str:
    return _output("dpkg-query", "--show", "--showformat=${Version}", package)


def licences(package: str) -> dict[str, Path]:
    """Its copyright file, and the full texts that this refers to; by name in the bundle."""
    name = package.partition(":")[0]
    notice = Path("/usr/share/doc") / name / "copyright"
    if not notice.is_file():
        raise ScriptError(f"{notice} is missing; reinstall {name} with its documentation")
    texts = re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text(errors="replace"))
    return {name: notice} | {path.name: path for path in map(Path, texts) if path.is_file()}
