"""Passages that test prose and recall in one pass, as text, which is all that llama.cpp takes.

The first half is not scored. The next quarter goes on with it. The last is short quotes from the
first third in a shuffled order, which no recent token helps to continue.
"""

import random
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from kvattn._advise import AdviceError
from kvattn._advise.text import QUOTE_TOKENS, SHORTEST_PASSAGE

_MOST_CHARACTERS = 32  # for each token
_PROSE_END = 3 / 4


@dataclass(frozen=True)
class Trial:
    text: str
    tokens: int
    """That are read. The text has more."""
    prose_end: int
    """The number of the first quote's first token."""

    @property
    def prose_rows(self) -> int:
        """How many of the predictions for its second half are of prose."""
        return self.prose_end - self.tokens // 2 - 1


def _cut(text: str, tokens: int, count_tokens: Callable[[str], int]) -> tuple[str, int]:
    """A start of the text that has about so many tokens, or all of it, and their number."""
    piece = text[: 4 * tokens]
    count = count_tokens(piece)
    for _ in range(4):
        if abs(count - tokens) <= tokens // 50 or (piece == text and count < tokens):
            break
        piece = text[: len(piece) * tokens // max(count, 1)]
        count = count_tokens(piece)
    return piece, count


def _with_quotes(prose: str, count: int, tokens: int) -> Trial:
    width = max(len(prose) * QUOTE_TOKENS // count, 1)
    whole = {"expand_tabs": False, "replace_whitespace": False, "drop_whitespace": False}
    wrapper = textwrap.TextWrapper(width, **whole)  # type: ignore[arg-type]
    # The first tokens stay exact, so their quote is left out.
    _, *quotes = wrapper.wrap(prose[: len(prose) * tokens // (3 * count)])
    random.Random(0).shuffle(quotes)
    return Trial("".join([prose, *quotes, prose]), tokens, count)


def make_trials(
    text: str, count_tokens: Callable[[str], int], tokens: int, passages: int
) -> list[Trial]:
    """Spreads them over the text, and makes them shorter if it is too short."""
    share = len(text) // passages
    parts = [text[i * share :][: min(share, _MOST_CHARACTERS * tokens)] for i in range(passages)]
    pieces = [_cut(part, int(tokens * _PROSE_END), count_tokens) for part in parts]
    room = int(min(count for _, count in pieces) / _PROSE_END)
    if room < 0.9 * tokens:
        least = min(tokens, SHORTEST_PASSAGE)
        if room < least:
            raise AdviceError(
                f"the text has room for passages of only {room:,} tokens, but they need at least "
                f"{least:,}; give a longer one"
            )
        print(f"The text has room for passages of only {room:,} tokens.", file=sys.stderr)
        tokens = room
        pieces = [_cut(part, int(tokens * _PROSE_END), count_tokens) for part in parts]
    if any(count > 0.9 * tokens or count < 0.6 * tokens for _, count in pieces):
        raise AdviceError("the text's tokens are too uneven to cut passages from; give another")
    return [_with_quotes(prose, count, tokens) for prose, count in pieces]
