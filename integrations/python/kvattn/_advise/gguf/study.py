"""Measures pairs of formats in llama.cpp, and picks one."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from kvattn._advise import AdviceError
from kvattn._advise.choosing import best_within, is_harmless, smallest_harmless
from kvattn._advise.gguf.hosts import Host, HostError, Prediction
from kvattn._advise.gguf.model import cache_size
from kvattn._advise.gguf.trials import Trial
from kvattn._advise.report import Measured
from kvattn._advise.summary import summarize
from kvattn._advise.units import show_bytes
from kvattn._formats import split_pair

REFERENCE = "f16/f16"
# Keys are nearly always the more sensitive, so the mixed pairs spend more on them.
_PAIRS = ("q8_0/q8_0", "q8_0/q4_0", "q5_0/q5_0", "q5_0/q4_0", "q4_0/q4_0")
_PAIRS_FOR_FRAGILE_KEYS = ("f16/q8_0", "f16/q4_0")
_SMALLEST_SHARE = 4.5 / 16  # of f16's bytes
_EXACT_TOKENS = "KVATTN_EXACT_TOKENS"
_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Report:
    """The JSON file is this, field for field."""

    model: str
    text: str
    host: str
    context: int
    passage_tokens: int
    held_out_tokens: int
    recall_tokens: int
    has_exact_tokens: bool
    """They are kept only for layers on the CPU."""
    budget_bytes: int
    budget_was_given: bool
    pairs: list[Measured]
    refused: dict[str, str]
    """The pairs that llama.cpp could not run, with what it said."""
    recommended: Measured
    command: str


def compare(expected: Prediction, actual: Prediction) -> NDArray[np.float64]:
    """For each token: the divergence, whether the top tokens agree, and the two surprises."""
    found = []
    for first in range(0, len(expected.logits), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        p, q = (_log_softmax(one.logits[rows]) for one in (expected, actual))
        chances = np.exp(p)
        # Adding q - p, which sums to 0, makes each term positive and cancels rounding.
        divergence = (chances * (p - q) + np.exp(q) - chances).sum(-1).clip(0)
        at = np.arange(len(p)), expected.following[rows]
        found.append(np.stack([divergence, p.argmax(-1) == q.argmax(-1), -q[at], -p[at]]))
    return np.concatenate(found, axis=1, dtype=np.float64)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    # Some models rule tokens out, with minus infinity.
    shifted: NDArray[np.float32] = np.maximum(logits - logits.max(-1, keepdims=True), -1e4)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


class Judge:
    """Compares pairs with an f16 cache, a passage at a time, since predictions are large."""

    def __init__(self, host: Host, trials: Sequence[Trial], context: int) -> None:
        self._host, self._trials, self._context = host, trials, context
        self.refused: dict[str, str] = {}
        self.has_exact_tokens = False
        self.prose_tokens = sum(trial.prose_rows for trial in trials)
        self.recall_tokens = sum(trial.tokens - trial.prose_end for trial in trials)

    def measure(self, pairs: Sequence[str]) -> list[Measured]:
        """The reference comes first."""
        found: dict[str, list[list[NDArray[np.float64]]]] = {}
        logs = {}
        runs = [(trial, pair) for trial in self._trials for pair in (REFERENCE, *pairs)]
        progress = tqdm(runs, desc="Pairs", unit="run")
        for trial, pair in progress:
            progress.set_postfix_str(pair)
            if (actual := self._predict(trial, pair)) is None:
                continue
            if pair == REFERENCE:
                expected = actual
            by_token = compare(expected, actual)
            if not np.isfinite(by_token).all():
                self._refuse(pair, "the model's logits are not finite")
            found.setdefault(pair, []).append(np.hsplit(by_token, [trial.prose_rows]))
            logs[pair] = actual.log
        return [
            self._summary(pair, parts, logs[pair])
            for pair, parts in found.items()
            if pair not in self.refused
        ]

    def _predict(self, trial: Trial, pair: str) -> Prediction | None:
        try:
            if pair not in self.refused:
                return self._host.predict(trial.text, trial.tokens, pair)
        except HostError as error:
            self._refuse(pair, str(error))
        return None

    def _refuse(self, pair: str, reason: str) -> None:
        if pair == REFERENCE:
            raise AdviceError(f"{self._host.name} cannot run {self._host.model}: {reason}")
        self.refused[pair] = reason

    def _summary(self, pair: str, parts: list[list[NDArray[np.float64]]], log: str) -> Measured:
        prose, recall = (np.hstack(kind) for kind in zip(*parts, strict=True))
        size = cache_size(log, self._context)
        self.has_exact_tokens |= size.has_exact_tokens
        divergence, agreed, surprise, f16_surprise = prose
        quality = summarize(divergence, agreed, surprise, f16_surprise, recall[0])
        return Measured(pair, size.token_bytes, size.context_bytes, quality)


def _too_small(budget: int, context: int, least: float) -> AdviceError:
    return AdviceError(
        f"the budget is {show_bytes(budget)}, but {context:,} tokens take at least "
        f"{show_bytes(round(least))}; raise it, or lower --context"
    )


def require_room(f16_log: str, context: int, budget: int | None) -> None:
    least = cache_size(f16_log, context).context_bytes * _SMALLEST_SHARE
    if budget is not None and budget < least:
        raise _too_small(budget, context, least)


def _command(host: Host, context: int, pair: str) -> str:
    key, value = split_pair(pair)
    server = (host.server, "-m", str(host.model), "-c", str(context))
    words = shlex.join(("kvattn", "run", "--", *server, "-fa", "on", "-ctk", key, "-ctv", value))
    setting = os.environ.get(_EXACT_TOKENS)
    return f"{_EXACT_TOKENS}={shlex.quote(setting)} {words}" if setting else words


def study(
    host: Host, trials: Sequence[Trial], context: int, budget: int | None, text_name: str
) -> Report:
    judge = Judge(host, trials, context)
    pairs = judge.measure(_PAIRS)
    if len(pairs) > 1 and not any(map(is_harmless, pairs[1:])):
        pairs += judge.measure(_PAIRS_FOR_FRAGILE_KEYS)[1:]
    best = smallest_harmless(pairs) if budget is None else best_within(pairs, budget)
    if best is None:
        raise _too_small(budget or 0, context, min(one.context_bytes for one in pairs))
    return Report(
        model=str(host.model),
        text=text_name,
        host=host.name,
        context=context,
        passage_tokens=trials[0].tokens,
        held_out_tokens=judge.prose_tokens,
        recall_tokens=judge.recall_tokens,
        has_exact_tokens=judge.has_exact_tokens,
        budget_bytes=budget or best.context_bytes,
        budget_was_given=budget is not None,
        pairs=sorted(pairs, key=lambda one: -one.context_bytes),
        refused=judge.refused,
        recommended=best,
        command=_command(host, context, str(best.formats)),
    )
