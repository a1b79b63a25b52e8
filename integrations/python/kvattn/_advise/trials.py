"""Passages of a text, and the two ways in which a model is made to continue one.

Prose is the passage's own end. It depends mostly on recent tokens, which a cache holds exact.
Recall is short quotes from far back in a shuffled order, which no recent token helps to continue.
"""

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch

from kvattn._advise import AdviceError
from kvattn._advise.text import QUOTE_TOKENS, SHORTEST_PASSAGE
from kvattn._cache import EXACT_TOKENS

_PAGE_TOKENS = 128
_MOST_SCORED_TOKENS = 1024
_LEAST_QUOTES = 2


@dataclass(frozen=True)
class Trial:
    """Token numbers. Each continuation follows the prompt, and all but its first are scored."""

    prompt: torch.Tensor
    prose: torch.Tensor
    recall: torch.Tensor

    @property
    def continuations(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.prose, self.recall


def make_trial(passage: torch.Tensor, *, brief: bool = False) -> Trial:
    """A brief one has no more tokens in all than the passage."""
    scored = min(len(passage) // 2, _MOST_SCORED_TOKENS)
    prompt, prose = passage[:-scored], passage[-scored:]
    # Quotes come from sealed pages in the first third. The first tokens stay exact, so they are
    # left out. Only a model with a tiny context has no sealed page by then.
    sealed = (len(prompt) - EXACT_TOKENS) // _PAGE_TOKENS * _PAGE_TOKENS
    far = max(min(len(passage) // 3, sealed) // QUOTE_TOKENS, 1 + _LEAST_QUOTES)
    order = list(range(1, far))
    random.Random(0).shuffle(order)
    recall = passage[: far * QUOTE_TOKENS].view(far, QUOTE_TOKENS)[order].flatten()
    limit = scored // 2 if brief else scored
    limit = max(limit, _LEAST_QUOTES * QUOTE_TOKENS)
    return Trial(prompt, prose[:limit], recall[:limit])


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
