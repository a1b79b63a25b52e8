"""Compares a model's predictions on one cache with those on another."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import transformers

from kvattn._advise import AdviceError
from kvattn._advise.report import Quality
from kvattn._advise.sizes import Formats
from kvattn._advise.subject import Subject
from kvattn._advise.summary import summarize
from kvattn._advise.trials import make_trial

NewCache = Callable[[], transformers.Cache]


def _compare(
    expected: torch.Tensor, actual: torch.Tensor, continuation: torch.Tensor
) -> Iterator[torch.Tensor]:
    """For a few tokens at a time, since each row is as long as the vocabulary."""
    following = continuation[1:, None].to(actual.device)
    for p, q, tokens in zip(
        *(torch.split(x, 16) for x in (expected, actual, following)), strict=True
    ):
        gap = (p - q).nan_to_num(nan=0.0)  # both may rule a token out
        chances = p.exp()
        # Adding q - p, which sums to 0, makes each term positive and cancels rounding.
        divergence = (chances * gap + q.exp() - chances).sum(-1).clamp(min=0)
        agreed = p.argmax(-1) == q.argmax(-1)
        surprises = (-x.gather(-1, tokens)[:, 0] for x in (q, p))
        yield torch.stack([divergence, agreed, *surprises]).cpu()


class Judge:
    """Compares caches with a reference, by default an f16 one, on some passages."""

    def __init__(
        self,
        subject: Subject,
        passages: torch.Tensor,
        *,
        brief: bool = False,
        reference: NewCache | None = None,
    ) -> None:
        self._subject = subject
        self._trials = [make_trial(passage, brief=brief) for passage in passages]
        new_cache = reference or (lambda: subject.cache("f16"))
        self._expected = [list(subject.predict(trial, new_cache())) for trial in self._trials]
        self.prose_tokens = sum(len(prose) for prose, _ in self._expected)
        self.recall_tokens = sum(len(recall) for _, recall in self._expected)

    def measure(self, formats: Formats, **options: int) -> Quality:
        return self.measure_cache(lambda: self._subject.cache(formats, **options))

    def measure_cache(self, new_cache: NewCache) -> Quality:
        slices: tuple[list[torch.Tensor], ...] = ([], [])
        for trial, expected in zip(self._trials, self._expected, strict=True):
            actual = self._subject.predict(trial, new_cache())
            for found, *sides in zip(slices, expected, actual, trial.continuations, strict=True):
                found.extend(_compare(*sides))
        prose, recall = (torch.cat(found, dim=1).double().numpy() for found in slices)
        if not (np.isfinite(prose).all() and np.isfinite(recall).all()):
            raise AdviceError("the model's logits are not finite; try --dtype float32")
        divergence, agreed, surprise, f16_surprise = prose
        return summarize(divergence, agreed, surprise, f16_surprise, recall[0])
