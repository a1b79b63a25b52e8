"""Shares a memory budget among the layers."""

from collections.abc import Mapping, Sequence

import numpy as np

Options = Mapping[str, tuple[int, float]]
"""Each pair's bytes, and the divergence that it is expected to add."""


def least_divergent(parts: Sequence[Options], budget: int) -> list[str]:
    """An option for each part. Divergences add up, so this is a multiple-choice knapsack.

    Part by part, it keeps the choices so far that no other beats in both bytes and divergence.
    """
    sizes, losses = np.zeros(1, np.int64), np.zeros(1)
    history = []
    for options in parts:
        option_sizes, option_losses = zip(*options.values(), strict=True)
        sizes = np.add.outer(sizes, option_sizes).ravel()
        losses = np.add.outer(losses, option_losses).ravel()
        order = np.lexsort((losses, sizes))
        order = order[sizes[order] <= budget]
        if not len(order):
            raise ValueError(f"no choice of formats fits {budget} bytes")
        best_before = np.minimum.accumulate(np.append(np.inf, losses[order]))[:-1]
        kept = order[losses[order] < best_before]
        sizes, losses = sizes[kept], losses[kept]
        history.append(kept)

    chosen = []
    index = len(sizes) - 1
    for options, kept in zip(reversed(parts), reversed(history), strict=True):
        index, option = divmod(int(kept[index]), len(options))
        chosen.append(list(options)[option])
    return chosen[::-1]
