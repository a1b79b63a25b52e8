"""Packs a build into an archive that checks a GPU on a machine with no network or toolchain."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from scripts import compiled_kernels
from scripts.errors import ScriptError
from scripts.gpu_bundle import system_libraries
from scripts.gpu_check.libraries import SPARES

NAME = "kvattn-gpu-bundle"
MAX_BYTES = 50 << 20
HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
# Header-only libraries that are compiled into the command.
HEADER_PACKAGES = ("libcli11-dev", "nlohmann-json3-dev")


def products(build: Path) -> dict[str, Path]:
    """Here and below, files are keyed by their place in the bundle."""
    files = [build / "bin" / "kvattn"]
    files += [path for path in build.glob("lib/libkvattn.so.*") if path.suffixes[-2] == ".so"]
    if len(files) < 2 or not files[0].is_file():
        raise ScriptError(f"{build} lacks bin/kvattn or lib/libkvattn.so; `make` builds them")
    files += sorted(build.glob("lib/libkvattn-cuda.so")) + sorted(
        build.glob("lib/libkvattn-hip.so")
    )
    return {str(path.relative_to(build)): path for path in files}


def runner() -> dict[str, Path]:
    sources = [*(ROOT / "scripts/gpu_check").glob("*.py"), ROOT / "scripts/__init__.py"]
    sources += [
        ROOT / "bench" / f"{name}.py" for name in ("__init__", "torch_contestant", "torch_timer")
    ]
    files = {f"python/{path.relative_to(ROOT)}": path for path in sources}
    # Python runs a directory that has this file, and imports from there, not from the current one.
    files["python/__main__.py"] = files.pop("python/scripts/gpu_check/__main__.py")
    return files | {"run": HERE / "run", "README.txt": HERE / "README.txt"}


def revision() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    found = shutil.which("git") and subprocess.run(command, capture_output=True, text=True).stdout
    return (found or "unknown").strip()


def description(build: Path, ours: dict[str, Path], packages: list[str]) -> str:
    """The report repeats this."""
    lines = [
        f"Packed at revision {revision()}, with {', '.join(ours)}.",
        f"It needs glibc {system_libraries.least_glibc(ours.values())} or later.",
        "Its spare libraries are from these packages:",
        *(f"  {package} {system_libraries.version_of(package)}" for package in packages),
    ]
    if compiled_kernels.kernels(build):
        lines.append(compiled_kernels.table(build))
    return "\n".join(lines) + "\n"


def write_archive(files: dict[str, Path], archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as tar:
        for name, path in sorted(files.items()):
            entry = tar.gettarinfo(path, f"{NAME}/{name}")
            entry.uid = entry.gid = 0
            entry.uname = entry.gname = ""
            entry.mode = 0o755 if name in ("run", "bin/kvattn") else 0o644
            with path.open("rb") as content:
                tar.addfile(entry, content)


def pack(build: Path, output: Path) -> int:
    """Returns the archive's size. If it is too large, none is left."""
    ours = products(build)
    spares = system_libraries.spares(ours["bin/kvattn"], ours.values())
    packages = sorted(set(map(system_libraries.package_of, spares.values())))
    files = ours | runner() | {f"{SPARES}/{name}": path for name, path in spares.items()}
    files["licenses/kvattn"] = ROOT / "LICENSE"
    for package in (*packages, *filter(system_libraries.version_of, HEADER_PACKAGES)):
        for name, path in system_libraries.licences(package).items():
            files[f"licenses/{name}"] = path

    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as directory:
        files["build.txt"] = Path(directory) / "build.txt"
        files["build.txt"].write_text(description(build, ours, packages))
        draft = Path(directory) / "draft"
        write_archive(files, draft)
        if (size := draft.stat().st_size) >= MAX_BYTES:
            raise ScriptError(
                f"the bundle takes {size / 2**20:.1f} MiB, and must be under {MAX_BYTES >> 20}; "
                "build for fewer architectures, or without debugging information"
            )
        draft.rename(output)
    return size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_bundle", description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--output", type=Path, help=f"default: {NAME}.tar.gz in the build")
    options = parser.parse_args()
    output = options.output or options.build / f"{NAME}.tar.gz"
    try:
        size = pack(options.build.absolute(), output)
    except (ScriptError, OSError) as error:
        sys.exit(f"gpu-bundle: {error}")
    print(f"{output} takes {size / 2**20:.1f} MiB. Unpack it, and run {NAME}/run.")


if __name__ == "__main__":
    main()
