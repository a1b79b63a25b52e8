"""Turns what was measured for each token into a `Quality`."""

import numpy as np
from numpy.typing import NDArray

from kvattn._advise import intervals
from kvattn._advise.report import Quality


def summarize(
    divergence: NDArray[np.float64],
    agreed: NDArray[np.float64],
    surprise: NDArray[np.float64],
    f16_surprise: NDArray[np.float64],
    recall_divergence: NDArray[np.float64],
) -> Quality:
    """Each argument has a value for each scored token, in the text's order."""

    def exp_of_mean(values: NDArray[np.float64]) -> list[float]:
        margin = intervals.margin(intervals.block_means(values))
        return [float(np.exp(values.mean() + shift)) for shift in (0, -margin, margin)]

    kl, by_block = float(divergence.mean()), intervals.block_means(divergence)
    recall_kl = float(recall_divergence.mean())
    recall_by_block = intervals.block_means(recall_divergence)
    agreement = float(agreed.mean())
    agreement_interval = (
        intervals.of_proportion(agreement, intervals.block_means(agreed), len(agreed))
        if kl
        else (agreement, agreement)  # the reference itself
    )
    perplexity, low, high = exp_of_mean(surprise)
    change, least, most = (ratio - 1 for ratio in exp_of_mean(surprise - f16_surprise))
    return Quality(
        kl_divergence=kl,
        kl_divergence_interval=intervals.of_positive_mean(kl, by_block),
        kl_divergence_by_block=by_block,
        recall_kl_divergence=recall_kl,
        recall_kl_divergence_interval=intervals.of_positive_mean(recall_kl, recall_by_block),
        recall_kl_divergence_by_block=recall_by_block,
        top_token_agreement=agreement,
        top_token_agreement_interval=agreement_interval,
        perplexity=perplexity,
        perplexity_interval=(low, high),
        perplexity_change=change,
        perplexity_change_interval=(least, most),
    )
