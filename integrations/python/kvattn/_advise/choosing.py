"""Which of the measured choices to recommend."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from kvattn._advise import intervals
from kvattn._advise.intervals import Interval
from kvattn._advise.report import Measured, Quality

HARMLESS_DIVERGENCE = 0.01

Choice = TypeVar("Choice", bound=Measured)


def excess(one: Quality, two: Quality) -> Interval:
    """How much more `one` diverges than `two`, over prose and recall.

    Both were measured on the same blocks. A hard block is hard for both, so their difference is
    known far better than their own intervals suggest.
    """
    mean = one.overall - two.overall
    margin = intervals.margin(np.subtract(one.overall_by_block, two.overall_by_block))
    return mean - margin, mean + margin


def is_clearly_worse(choice: Measured, other: Measured) -> bool:
    return excess(choice.quality, other.quality)[0] > 0


def is_harmless(choice: Measured) -> bool:
    quality = choice.quality
    most = max(quality.kl_divergence_interval[1], quality.recall_kl_divergence_interval[1])
    return most < HARMLESS_DIVERGENCE


def _undominated(choices: Iterable[Choice]) -> list[Choice]:
    """From the smallest up, those that diverge less than every smaller one."""
    kept: list[Choice] = []
    for choice in sorted(choices, key=lambda one: (one.context_bytes, one.quality.overall)):
        if not kept or choice.quality.overall < kept[-1].quality.overall:
            kept.append(choice)
    return kept


def smallest_harmless(choices: Iterable[Choice]) -> Choice | None:
    return next(filter(is_harmless, _undominated(choices)), None)


def best_within(choices: Sequence[Choice], budget: int) -> Choice | None:
    """The smallest choice that none in the budget clearly beats, or None if none fits.

    So memory is spent only on a gain that exceeds the noise, or that makes the cache harmless.
    """
    fitting = [choice for choice in choices if choice.context_bytes <= budget]
    unbeaten = [
        choice
        for choice in _undominated(fitting)
        if not any(is_clearly_worse(choice, other) for other in fitting)
    ]
    return smallest_harmless(unbeaten) or next(iter(unbeaten), None)
