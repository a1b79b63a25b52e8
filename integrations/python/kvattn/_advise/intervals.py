"""95% confidence intervals for what is measured on a text.

Neighbouring tokens have similar errors, so they are not independent samples. The method of batch
means cuts them into a few long blocks, and takes the noise from how the blocks' means differ.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Interval = tuple[float, float]

BLOCKS = 16
_T = 2.131  # Student's t at 97.5%, for BLOCKS - 1 degrees of freedom


def block_means(by_token: ArrayLike) -> list[float]:
    return [float(block.mean()) for block in np.array_split(np.asarray(by_token), BLOCKS)]


def margin(blocks: ArrayLike) -> float:
    """Half the width of the interval for the mean of some `block_means`."""
    return _T * float(np.std(np.asarray(blocks), ddof=1)) / math.sqrt(BLOCKS)


def of_positive_mean(mean: float, blocks: ArrayLike) -> Interval:
    """Symmetric in the logarithm, since a few tokens carry much of a divergence."""
    factor = math.exp(margin(blocks) / mean) if mean else 1.0
    return mean / factor, mean * factor


def of_proportion(share: float, blocks: ArrayLike, tokens: int) -> Interval:
    """Wilson's, for as many independent tokens as the blocks are worth.

    Unlike a margin, it has a width even if no token differed.
    """
    spread = max(margin(blocks) ** 2 / (share * (1 - share) or 1.0), _T**2 / tokens)
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(middle - half, 0.0), min(middle + half, 1.0)


def share_of(part: NDArray[np.float64], whole: NDArray[np.float64]) -> tuple[float, Interval]:
    """The ratio of two means over the same blocks, and its interval."""
    total = float(whole.mean()) or 1.0
    share = float(part.mean()) / total
    half = margin(part - share * whole) / total
    return share, (max(share - half, 0.0), min(share + half, 1.0))


def of_median(samples: Sequence[float]) -> Interval:
    """The two samples between which the sign test puts the median. It needs six or more."""
    count = len(samples)
    tail = np.cumsum([math.comb(count, below) for below in range(count)]) / 2**count
    rank = int((tail <= 0.025).sum())
    ordered = sorted(samples)
    return ordered[rank - 1], ordered[-rank]
