"""The text that a model is measured on, and how it is read."""

import unicodedata
from pathlib import Path
from pydoc_data import topics

from kvattn._advise import AdviceError

DEFAULT_TEXT_NAME = "Python's language reference"
STEP_TOKENS = 32
"""Queries see their own batch exact, so only short ones show a format's error."""
QUOTE_TOKENS = 16
SHORTEST_PASSAGE = 512
"""A shorter one is read mostly from exact tokens, so that every format would look good."""


def default_text() -> str:
    """Prose and code that every Python has. Its topics repeat one another's paragraphs."""
    paragraphs = "\n\n".join(topics.topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any system's line ends."""
    cure = "Save it as UTF-8 text, or convert it with `iconv -f ITS_ENCODING -t UTF-8`."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AdviceError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        byte = error.object[error.start]
        raise AdviceError(
            f"{path} is not UTF-8: line {line} has the byte {byte:#04x}. {cure}"
        ) from None
    # UTF-16 without a byte-order mark can be valid UTF-8.
    if "\0" in text:
        raise AdviceError(
            f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 and binary files do. {cure}"
        )
    # A final newline, or accents saved apart from their letters, would move every passage.
    return unicodedata.normalize("NFC", text.rstrip())
