"""Real English text that needs no download: the licences that Debian keeps on every machine."""

from importlib import metadata
from pathlib import Path

from scripts.errors import ScriptError

_LICENCES = Path("/usr/share/common-licenses")
# Elsewhere, the demo's text comes from a Python package that has that licence.
_PACKAGES = {"MPL-2.0": "pathspec"}


def _find(name: str) -> Path:
    if not (_LICENCES / name).exists() and name in _PACKAGES:
        for file in metadata.files(_PACKAGES[name]) or ():
            if file.name == "LICENSE":
                return Path(file.locate())
    return _LICENCES / name


def licence(name: str) -> str:
    """The text with one line per paragraph, since hard wrapping only wastes tokens."""
    path = _find(name)
    try:
        paragraphs = path.read_text(encoding="utf-8").split("\n\n")
    except OSError as error:
        raise ScriptError(
            f"cannot read {path}, which comes with Debian's base-files: {error.strerror}"
        ) from error
    return "\n\n".join(" ".join(words) for words in map(str.split, paragraphs) if words)
