"""Which tokens a cache holds, so that it never serves a prompt that they do not begin."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# Saved caches hold fingerprints, so their meaning cannot change.
_UNKNOWN = -1  # the caller put it there, by other means than its id
_EMBEDDED = -2  # `generate` put it there, by other means than its id
_PADDING = -3
_WITH_DATA = 1 << 62  # set on the tokens of a call that also had an image or the like

# Arguments that are a prompt's tokens, or only describe them. Any other tensor adds to them.
_TOKEN_NAMES = ("input_ids", "cache_position", "labels", "logits_to_keep")
_DESCRIPTION_ENDINGS = ("_mask", "position_ids", "token_type_ids", "_sizes", "_thw")


def has_data(arguments: dict[str, Any]) -> bool:
    """Whether they hold more than tokens, such as an image."""
    others = [
        given
        for name, given in arguments.items()
        if name not in _TOKEN_NAMES and not name.endswith(_DESCRIPTION_ENDINGS)
    ]
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(others))


def fingerprints(ids: Any, arguments: dict[str, Any]) -> torch.Tensor | None:
    """For each token, a number on the host for its id and its type, or for being masked."""
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        return None

    def latest(name: str) -> torch.Tensor | None:
        """The argument may cover earlier tokens too."""
        given = arguments.get(name)
        if not isinstance(given, torch.Tensor) or given.ndim != 2:
            return None
        given = given[:, given.shape[1] - ids.shape[1] :]
        return given.to("cpu", torch.int64) if given.shape == ids.shape else None

    numbers = ids.to("cpu", torch.int64)
    if (types := latest("token_type_ids")) is not None:
        numbers = numbers + ((types + 1) << 32)
    if has_data(arguments):
        numbers = numbers | _WITH_DATA
    if (mask := latest("attention_mask")) is not None:
        numbers = numbers.masked_fill(mask == 0, _PADDING)
    return numbers


def embedded(rows: int, tokens: int) -> torch.Tensor:
    """Fingerprints that no prompt matches."""
    return torch.full((rows, tokens), _EMBEDDED)


class TokenRecord:
    """It may be shorter than the cache. The rest is then unknown."""

    def __init__(self) -> None:
        self.fingerprints = torch.empty((0, 0), dtype=torch.int64)

    def _first(self, rows: int, length: int) -> torch.Tensor:
        known = self.fingerprints[:, :length]
        if len(known) != rows:
            known = known.new_empty((rows, 0))
        return torch.nn.functional.pad(known, (0, length - known.shape[1]), value=_UNKNOWN)

    def extend(self, start: int, tokens: torch.Tensor) -> None:
        self.fingerprints = torch.cat([self._first(len(tokens), start), tokens], 1)

    def truncate(self, length: int) -> None:
        self.fingerprints = self.fingerprints[:, :length].clone()

    def reorder(self, sources: torch.Tensor) -> None:
        if self.fingerprints.numel():
            self.fingerprints = self.fingerprints[sources]

    def begins(self, prompt: torch.Tensor, rows: int, length: int) -> bool:
        """Whether the cache's tokens begin the prompt, and leave some of it to compute.

        The prompt may have several rows, such as beams, for each of the cache's.
        """
        if length >= prompt.shape[1] or len(prompt) % rows:
            return False
        held = self._first(rows, length).repeat_interleave(len(prompt) // rows, 0)
        is_unknown = held == _UNKNOWN
        had_data = held >= _WITH_DATA
        if not (is_unknown | (held - had_data * _WITH_DATA == prompt[:, :length])).all():
            return False
        if (is_unknown | had_data).any():
            raise ValueError(
                "the cache was filled from more than token ids, such as an image or embeddings, "
                "so kvattn cannot tell whether the prompt continues it. Call its reset; or, to "
                "continue, pass only the new tokens, with an attention_mask that covers the old "
                "ones too"
            )
        return True
