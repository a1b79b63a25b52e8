"""The text that a model is measured on, and its passages."""

import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from pydoc_data import topics
from typing import Any

import torch

from kvattn._advise import AdviceError

DEFAULT_TEXT_NAME = "Python's language reference"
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


@dataclass(frozen=True)
class Passages:
    """Token numbers, one row for each. No two rows overlap in the text."""

    calibration: torch.Tensor
    held_out: torch.Tensor


def cut_passages(text: str, tokenizer: Any, tokens: int, held_out: int) -> Passages:
    """Spreads them over the text, and makes them shorter if it is too short."""
    calibration = (held_out + 1) // 2
    count = calibration + held_out
    # Far more characters than any tokenizer needs, so that a huge file costs nothing.
    most = 32 * tokens + 100_000
    if len(text) > count * most:
        starts = range(0, len(text) // count * count, len(text) // count)
        text = "".join(text[start : start + most] for start in starts)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    opening = tokenizer("a").input_ids[:1]
    opening = opening if opening == [tokenizer.bos_token_id] else []

    share = len(ids) // count
    if share < min(tokens, SHORTEST_PASSAGE):
        raise AdviceError(
            f"the text has {len(ids):,} tokens, but {count} passages need at least "
            f"{count * min(tokens, SHORTEST_PASSAGE):,}; give a longer one"
        )
    if share < tokens:
        print(f"The text has room for passages of only {share:,} tokens.", file=sys.stderr)
    length = min(tokens, share)
    rows = torch.tensor(
        [(opening + ids[i * share : (i + 1) * share])[:length] for i in range(count)]
    )
    is_calibration = torch.arange(count) % 3 == 1
    return Passages(rows[is_calibration], rows[~is_calibration])
