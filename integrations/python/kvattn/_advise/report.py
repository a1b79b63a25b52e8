"""What a study found. The JSON file is this, field for field. Intervals are of 95% confidence."""

from dataclasses import dataclass

from kvattn._advise import intervals
from kvattn._advise.intervals import Interval


@dataclass(frozen=True)
class Quality:
    """On prose, but for the fields that say recall."""

    kl_divergence: float
    """From the predictions with an f16 cache, in nats per token."""
    kl_divergence_interval: Interval
    kl_divergence_by_block: list[float]
    """In consecutive blocks of tokens, which are the same for every choice."""
    recall_kl_divergence: float
    """On shuffled quotes from far back, which exact recent tokens cannot help to continue."""
    recall_kl_divergence_interval: Interval
    recall_kl_divergence_by_block: list[float]
    top_token_agreement: float
    top_token_agreement_interval: Interval
    perplexity: float
    perplexity_interval: Interval
    perplexity_change: float
    """From an f16 cache's, as a fraction. It varies far less with the text."""
    perplexity_change_interval: Interval

    @property
    def overall(self) -> float:
        """The mean of the two divergences, by which choices are ranked."""
        return (self.kl_divergence + self.recall_kl_divergence) / 2

    @property
    def overall_by_block(self) -> list[float]:
        both = zip(self.kl_divergence_by_block, self.recall_kl_divergence_by_block, strict=True)
        return [(prose + recall) / 2 for prose, recall in both]

    @property
    def overall_interval(self) -> Interval:
        return intervals.of_positive_mean(self.overall, self.overall_by_block)


@dataclass(frozen=True)
class Measured:
    formats: str | list[str]
    """A pair, or one for each layer."""
    token_bytes: int
    """For a sealed token."""
    context_bytes: int
    """With exact tokens and statistics."""
    quality: Quality


@dataclass(frozen=True)
class Choice(Measured):
    decode_tokens_per_second: float
    decode_tokens_per_second_interval: Interval


@dataclass(frozen=True)
class Sensitivity:
    """The overall divergence when only this layer's K, or its V, is q4_0."""

    layer: int
    key: float
    key_interval: Interval
    value: float
    value_interval: Interval


@dataclass(frozen=True)
class Report:
    model: str
    text: str
    device: str
    context: int
    passage_tokens: int
    held_out_tokens: int
    """The scored tokens of prose behind each `Quality`."""
    recall_tokens: int
    calibration_tokens: int
    """Those behind the sensitivities, on which the plan was chosen."""
    budget_bytes: int
    budget_was_given: bool
    pairs: list[Choice]
    layers: list[Sensitivity]
    key_share: float
    """K's part of the sum of the sensitivities."""
    key_share_interval: Interval
    recommended: Choice
    """`recommended_pair` or `plan`."""
    recommended_pair: Choice | None
    """None if only a plan fits the budget."""
    plan: Choice
    llama_cpp: Choice | None
    """With llama.cpp's rotation and sizes. None if no format of llama.cpp's fits."""
