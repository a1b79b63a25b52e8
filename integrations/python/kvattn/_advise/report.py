"""What a study found. The JSON file is this, field for field."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quality:
    kl_divergence: float
    """From the predictions with an f16 cache, in nats per token."""
    top_token_agreement: float
    perplexity: float


@dataclass(frozen=True)
class Choice:
    formats: str | list[str]
    """A pair, or one for each layer."""
    token_bytes: int
    context_bytes: int
    quality: Quality
    decode_tokens_per_second: float


@dataclass(frozen=True)
class Sensitivity:
    """The divergence when only this layer's K, or its V, is q4_0."""

    layer: int
    key: float
    value: float


@dataclass(frozen=True)
class Report:
    model: str
    text: str
    device: str
    context: int
    passage_tokens: int
    held_out_tokens: int
    """The scored tokens behind each `Quality`."""
    calibration_tokens: int
    """Those behind the sensitivities, on which the plan was chosen."""
    budget_bytes: int
    budget_was_given: bool
    pairs: list[Choice]
    layers: list[Sensitivity]
    recommended_pair: Choice | None
    """None if only a plan fits the budget."""
    plan: Choice
    llama_cpp: Choice | None
    """Measured without rotation or key mean. None if no format of llama.cpp's fits."""
