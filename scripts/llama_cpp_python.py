"""Installs the current llama-cpp-python, which pip builds for this processor, and prints where.

It goes into the cache and not into the environment, since building it takes minutes.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.cache import cached_directory, processor_identity
from scripts.errors import DownloadError

VERSION = "0.3.38"
# Also builds llama.cpp's RPC server, which conda-forge leaves out.
SETTINGS = """\
set(LLAMA_BUILD_COMMON OFF)
add_executable(rpc-server tools/rpc/rpc-server.cpp)
target_compile_features(rpc-server PRIVATE cxx_std_17)
target_link_libraries(rpc-server PRIVATE ggml)
set_target_properties(rpc-server PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS rpc-server DESTINATION ${SKBUILD_PLATLIB_DIR}/llama_cpp/lib)
"""


def _built_for() -> str:
    """A build may use every feature of the processor, so another kind needs its own."""
    facts = (*processor_identity(), sys.implementation.cache_tag, SETTINGS)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def install() -> Path:
    """Returns the directory to put on Python's path."""

    def fill(directory: Path) -> None:
        print(f"Building llama-cpp-python {VERSION} into {directory}", file=sys.stderr)
        # ggml and libllama are as a user gets them. Half the time would go into two libraries that
        # text models never load.
        settings = directory / "settings.cmake"
        settings.write_text(SETTINGS)
        defines = {
            "LLAVA_BUILD": "OFF",
            "GGML_RPC": "ON",
            "CMAKE_PROJECT_llama.cpp_INCLUDE": settings,
        }
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
        command = (
            *pip,
            "--no-cache-dir",  # or pip would offer this smaller build to other installations
            f"--target={directory}",
            f"--config-settings=cmake.args={';'.join(f'-D{n}={v}' for n, v in defines.items())}",
            f"llama-cpp-python=={VERSION}",
        )
        if subprocess.run(command, stdout=sys.stderr).returncode != 0:
            raise DownloadError(f"pip could not install llama-cpp-python {VERSION}")
        shutil.rmtree(directory / "lib", ignore_errors=True)  # a second copy of its libraries

    return cached_directory(f"llama-cpp-python-{VERSION}-{_built_for()}", fill)


if __name__ == "__main__":
    print(install())
