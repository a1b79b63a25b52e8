"""Which tokens a cache holds, so that it never serves a prompt that they do not begin."""

import torch

_UNKNOWN = -1  # it came as an embedding, or outside a model's call
_PADDING = -2


def marked(ids: torch.Tensor, mask: object) -> torch.Tensor:
    """The ids on the host, with those that a mask of all tokens so far hides made alike."""
    ids = ids.to("cpu", torch.int32)
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] >= ids.shape[1]:
        return ids.masked_fill(mask[:, mask.shape[1] - ids.shape[1] :].cpu() == 0, _PADDING)
    return ids


class TokenRecord:
    """It may be shorter than the cache. The rest is then unknown."""

    def __init__(self) -> None:
        self.ids = torch.empty((0, 0), dtype=torch.int32)

    def _first(self, rows: int, length: int) -> torch.Tensor:
        known = self.ids[:, :length] if len(self.ids) == rows else self.ids.new_empty((rows, 0))
        return torch.nn.functional.pad(known, (0, length - known.shape[1]), value=_UNKNOWN)

    def extend(self, start: int, ids: torch.Tensor) -> None:
        self.ids = torch.cat([self._first(len(ids), start), ids], 1)

    def truncate(self, length: int) -> None:
        self.ids = self.ids[:, :length].clone()

    def reorder(self, sources: torch.Tensor) -> None:
        if self.ids.numel():
            self.ids = self.ids[sources]

    def begins(self, prompt: torch.Tensor, rows: int, length: int) -> bool:
        """Whether the cache's tokens begin the prompt, and leave some of it to compute."""
        if length >= prompt.shape[1] or rows % len(prompt):
            return False
        held = self._first(rows, length)
        is_unknown = held == _UNKNOWN
        wanted = prompt[:, :length].repeat_interleave(rows // len(prompt), 0)
        if not (is_unknown | (held == wanted)).all():
            return False
        if is_unknown.any():
            raise ValueError(
                "the cache was not filled from token ids, so kvattn cannot tell whether the "
                "prompt continues it. Call its reset; or, to continue, pass only the new tokens, "
                "with an attention_mask that covers the old ones too"
            )
        return True
