"""The environment in which a bundle's kvattn runs on a machine that may lack libraries.

The machine's own libraries come first, since its GPU drivers may need newer ones than the bundle
has. A spare from the bundle is used only where the machine's is missing or too old. Nothing here
changes the environment of other programs, such as PyTorch.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from scripts.gpu_check import process
from scripts.gpu_check.process import Command, Deadline

SPARES = "spare"  # the directory in a bundle
# Where some clouds mount NVIDIA's driver in a container, without telling any loader.
NVIDIA_MOUNT = Path("/usr/local/nvidia")
VULKAN_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # old loaders know the second
HIP_RUNTIME = "libamdhip64.so"
# These keep the symbols and the layout of hipDeviceProp_t that older versions' programs expect.
COMPATIBLE_HIP_VERSIONS = (7, 6)
TRACE_SECONDS = 5


class Libraries:
    """Chosen libraries are linked from `links`, an empty directory that is searched first."""

    def __init__(self, build: Path, links: Path) -> None:
        self.environment = dict(os.environ)
        self.notes: list[str] = []
        self._build = build
        self._links = links
        self._use_nvidia_mount()
        if (build / SPARES).is_dir():
            self._search_in(links, first=True)
            # Or else an installed kvattn in LD_LIBRARY_PATH would be the one that is checked.
            for library in (build / "lib").glob("libkvattn.so*"):
                (links / library.name).symlink_to(library)
            self._use_spares()
            self._find_hip_runtime()

    def _search_in(self, directory: Path, first: bool = False) -> None:
        others = self.environment.get("LD_LIBRARY_PATH", "")
        parts = [str(directory), others] if first else [others, str(directory)]
        self.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, parts))

    def _trace(self, preloaded: Iterable[str]) -> str:
        """What the dynamic loader would load for kvattn and these libraries, as ldd prints it."""
        lines: list[str] = []
        variables = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": ":".join(preloaded)}
        command = Command([str(self._build / "bin" / "kvattn")], self.environment | variables)
        process.run(command, Deadline.after(TRACE_SECONDS), lines.append, lines.append)
        return "\n".join(lines)

    def _use_nvidia_mount(self) -> None:
        if (NVIDIA_MOUNT / "lib64").is_dir():
            self._search_in(NVIDIA_MOUNT / "lib64")
        for file, variables in (
            ("vulkan/icd.d/nvidia_icd.json", VULKAN_DRIVER_VARIABLES),
            ("glvnd/egl_vendor.d/10_nvidia.json", ("__EGL_VENDOR_LIBRARY_FILENAMES",)),
        ):
            path = NVIDIA_MOUNT / "share" / file
            if path.is_file() and self.environment.keys().isdisjoint(variables):
                self.environment |= dict.fromkeys(variables, str(path))
                self.notes.append(f"{variables[0]} is set to {path}.")

    def _use_spares(self) -> None:
        spares = {path.name: path for path in (self._build / SPARES).iterdir()}
        modules = [path.name for path in (self._build / "lib").glob("libkvattn-*.so")]
        trace = self._trace([*spares, *modules])
        found = set(re.findall(r"(\S+) => (?!not found)", trace))
        too_old = set(re.findall(r"([^/\s]+): version `\S+' not found", trace))
        used = sorted(spares.keys() - (found - too_old))
        for name in used:
            (self._links / name).symlink_to(spares[name])
        self.notes.append(f"Libraries taken from the bundle's spares: {', '.join(used) or 'none'}.")
        if too_old & {"libc.so.6", "libm.so.6"}:
            self.notes.append(
                "This machine's C library is older than the bundle needs. Make the bundle on a "
                "distribution that is no newer than this one."
            )

    def _find_hip_runtime(self) -> None:
        """The runtime must suit the GPU and the kernel's driver, so the bundle has no spare."""
        trace = self._trace(["libkvattn-hip.so"])
        missing = re.search(rf"({re.escape(HIP_RUNTIME)}\.(\d+)) => not found", trace)
        if missing is None:
            return
        needed, version = missing[1], int(missing[2])
        names = [needed, *(f"{HIP_RUNTIME}.{n}" for n in COMPATIBLE_HIP_VERSIONS if n > version)]
        rocm = Path(self.environment.get("ROCM_PATH") or "/opt/rocm").absolute() / "lib"
        searched = re.findall(rf"=> (.*{re.escape(HIP_RUNTIME)}\S*) \(", self._trace(names))
        candidates = [*(rocm / name for name in names), *map(Path, searched)]
        runtime = next((path.absolute() for path in candidates if path.is_file()), None)
        if runtime is None:
            self.notes.append(
                f"HIP needs one of {', '.join(names)}, and none is in {rocm} or the loader's "
                "path. If ROCm is installed elsewhere, set ROCM_PATH."
            )
            return
        (self._links / needed).symlink_to(runtime)
        self._search_in(runtime.parent)  # through the link, it cannot find its neighbours
        self.notes.append(f"The HIP module was linked against {needed}, and is given {runtime}.")
