"""The two ways in which a model is made to continue a passage.

Prose is the passage's own end. It depends mostly on recent tokens, which a cache holds exact.
Recall is short quotes from far back in a shuffled order, which no recent token helps to continue.
"""

import random
from dataclasses import dataclass

import torch

from kvattn._cache import EXACT_TOKENS

QUOTE_TOKENS = 16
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
