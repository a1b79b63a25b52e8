"""Real English text that needs no download: the licences that Debian keeps on every machine."""

from pathlib import Path

from scripts.errors import ScriptError

_LICENCES = Path("/usr/share/common-licenses")


def licence(name: str) -> str:
    """The text with one line per paragraph, since hard wrapping only wastes tokens."""
    path = _LICENCES / name
    try:
        paragraphs = path.read_text(encoding="utf-8").split("\n\n")
    except OSError as error:
        raise ScriptError(
            f"cannot read {path}, which comes with Debian's base-files: {error.strerror}"
        ) from error
    return "\n\n".join(" ".join(words) for words in map(str.split, paragraphs) if words)
