"""Attention in float64, written plainly."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def attend(q, k, v, bias=0.0, causal=False, softcap=None, sinks=None):
    """Returns the output and the log-sum-exp."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    logits = logits + bias
    if causal:
        queries, keys = logits.shape[-2:]
        logits = np.where(np.tri(queries, keys, keys - queries, bool), logits, -np.inf)
    weights = np.exp(logits)
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks)[:, None])
    return weights @ v / total[..., None], np.log(total)


def error(actual, expected):
    """Normalised mean squared error."""
    assert tuple(actual.shape) == tuple(expected.shape)
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.square(actual - expected).sum() / np.square(expected).sum()
