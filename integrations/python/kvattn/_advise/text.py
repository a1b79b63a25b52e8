"""The text that a model is measured on, and its passages."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data import topics
from typing import Any

import charset_normalizer
import torch

from kvattn._advise import AdviceError

DEFAULT_TEXT_NAME = "Python's language reference"
SHORTEST_PASSAGE = 128


def default_text() -> str:
    """Prose and code that every Python has. Its topics repeat one another's paragraphs."""
    paragraphs = "\n\n".join(topics.topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    try:
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise AdviceError(f"cannot read {path}: {error.strerror}") from None
    if text is None:
        raise AdviceError(f"{path} is not plain text; save it as UTF-8")
    if not text.encoding.startswith(("ascii", "utf")):
        print(f"{path} is not UTF-8, and is read as {text.encoding}.", file=sys.stderr)
    return io.StringIO(str(text), newline=None).read()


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
