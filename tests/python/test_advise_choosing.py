"""kvattn advise's intervals and recommendations, on constructed figures."""

import itertools

import numpy as np
import pytest

from kvattn._advise import choosing, intervals, study, wording
from kvattn._advise.report import Choice, Report
from kvattn._advise.summary import summarize

TOKENS = 2048
# Passages differ in how hard they are, for every format alike. The mean is 1.
HARDNESS = np.repeat(np.linspace(0.2, 1.8, 16), TOKENS // 16)
# Noise of one format's own. The mean is 0.
WOBBLE = np.repeat([1.0, -1.0, -1.0, 1.0] * 4, TOKENS // 16)
PLAN = ["q8_0/q4_0", "q4_0/q4_0"]


def quality(divergence, recall_factor=1):
    ones = np.ones(len(divergence))
    return summarize(divergence, ones, ones, ones, recall_factor * divergence)


def choice(formats, size, kl, wobble=0.0, recall_factor=1):
    found = quality(kl * HARDNESS * (1 + wobble * WOBBLE), recall_factor)
    return Choice(formats, size, size, found, 1, (1, 1))


def correlated(random, trials):
    """Unit-normal series in which neighbours are alike for some 20 tokens."""
    series = random.standard_normal((TOKENS, trials))
    for token in range(1, TOKENS):
        series[token] = 0.95 * series[token - 1] + np.sqrt(1 - 0.95**2) * series[token]
    return series.T


def test_intervals_hold_the_true_value_although_tokens_are_correlated():
    random = np.random.default_rng(0)
    held = []
    for one, other in zip(correlated(random, 400), correlated(random, 400), strict=True):
        surprises = 2.1 + other + one / 9, 2 + other
        found = summarize(np.exp(one), (one < 1.2816) * 1.0, *surprises, np.exp(other))
        share = np.array([intervals.block_means(np.exp(x)) for x in (one, other)])
        truths = (
            (np.exp(0.5), found.kl_divergence_interval),
            (np.exp(0.5), found.recall_kl_divergence_interval),
            (0.9, found.top_token_agreement_interval),
            (np.exp(2.1), found.perplexity_interval),
            (np.exp(0.1) - 1, found.perplexity_change_interval),
            (0.5, intervals.share_of(share[0], share.sum(axis=0))[1]),
            (0.0, intervals.of_median(random.standard_normal(12))),
        )
        held.append([low <= truth <= high for truth, (low, high) in truths])
    # Such long and skewed runs cost a few points. Taking tokens as independent would cost sixty.
    assert np.mean(held, axis=0) == pytest.approx(0.93, abs=0.05)


def test_full_agreement_on_few_tokens_is_no_certainty():
    low, high = quality(np.full(32, 1e-4)).top_token_agreement_interval
    assert (low, high) == pytest.approx((0.88, 1), abs=0.02)


def test_a_gain_within_the_noise_is_not_worth_more_memory():
    small, large = choice("small", 50, 0.0204, wobble=0.2), choice("large", 90, 0.0200)
    assert choosing.best_within([large, small], 100) is small


def test_a_steady_gain_counts_even_where_the_intervals_overlap():
    small, large = choice("small", 50, 0.022), choice("large", 90, 0.020)
    assert small.quality.kl_divergence_interval[0] < large.quality.kl_divergence
    assert choosing.best_within([large, small], 100) is large
    assert choosing.best_within([large, small], 89) is small
    assert choosing.best_within([large, small], 49) is None


def test_good_prose_does_not_make_up_for_bad_recall():
    forgetful = choice("forgetful", 50, 0.001, recall_factor=15)
    sound = choice("sound", 90, 0.002, recall_factor=2)
    assert choosing.best_within([forgetful, sound], 100) is sound
    assert choosing.smallest_harmless([forgetful, sound]) is sound


def test_noise_is_no_excuse_for_a_choice_that_is_both_larger_and_worse():
    best, steady = choice("best", 90, 0.020), choice("steady", 50, 0.021)
    noisy = choice("noisy", 60, 0.022, wobble=0.5)
    assert not any(choosing.is_clearly_worse(noisy, other) for other in (best, steady))
    assert choosing.best_within([noisy, steady, best], 100) is best


def test_no_choice_in_the_budget_dominates_the_recommended_one():
    random = np.random.default_rng(0)
    pool = [
        choice("", int(random.integers(1, 9)), random.uniform(0.007, 0.011), random.uniform(-1, 1))
        for _ in range(10)
    ]
    for choices in itertools.combinations(pool, 4):
        best = choosing.best_within(choices, 6)
        for other in (one for one in choices if one.context_bytes <= 6):
            assert best.context_bytes <= 6
            assert not choosing.is_clearly_worse(best, other)
            if other.context_bytes <= best.context_bytes:
                assert other.quality.kl_divergence >= best.quality.kl_divergence


def test_without_a_budget_it_goes_up_until_a_pair_is_clearly_harmless():
    measured = {
        "hopeless": choice("hopeless", 10, 0.5),
        "borderline": choice("borderline", 20, 0.0099),
        "safe": choice("safe", 30, 0.005),
        "f16/f16": choice("f16/f16", 99, 0.0),
    }
    expected = {name: one.quality.kl_divergence for name, one in measured.items()}
    found = list(study.finalists(expected, lambda n: measured[n].context_bytes, measured.get, None))
    assert [one.formats for one in found] == ["borderline", "safe"]
    assert choosing.smallest_harmless(found).formats == "safe"


@pytest.mark.parametrize(
    ("plan_kl", "winner", "code"),
    [(0.01, "per-layer plan", '"q8_0/q4_0", "q4_0/q4_0"'), (0.04, "q5_0/q5_0", '"q5_0/q5_0"')],
)
def test_only_the_better_of_pair_and_plan_is_recommended(plan_kl, winner, code):
    pair, plan = choice("q5_0/q5_0", 90, 0.02), choice(PLAN, 95, plan_kl)
    report = Report(
        *("model", "text", "cpu", 1024, 1024, TOKENS, TOKENS, TOKENS),
        *(100, True, [pair], [], 0.5, (0, 1)),
        recommended=choosing.best_within([pair, plan], 100),
        recommended_pair=pair,
        plan=plan,
        llama_cpp=None,
    )
    first, second, _ = wording.advice(report)
    assert first.title == f"Recommended: {winner}"
    assert code in first.code
    assert "so it is worse" in second.summary
    assert not second.code
    verdicts = {row[0]: row[-1] for row in (wording.cells(report, one) for one in (pair, plan))}
    assert verdicts.pop(winner) == "recommended"
    assert list(verdicts.values()) == ["worse"]
