"""The model under study: loading it, and running it on a cache of chosen formats."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvattn import FORMATS, KVCache
from kvattn._advise import AdviceError, intervals
from kvattn._advise.report import Quality
from kvattn.transformers import KVattnCache

Formats = str | Sequence[str]

_MOST_SCORED_TOKENS = 1024
_TIMED_STEPS = 12


@dataclass(frozen=True)
class LayerShape:
    heads: int
    sizes: tuple[int, int]
    """Of K and V."""
    window: int | None

    def token_bytes(self, side: int, name: str) -> int:
        known = FORMATS[name]
        return self.heads * math.ceil(self.sizes[side] / known.block_values) * known.block_bytes

    def tokens_held(self, context: int) -> int:
        """In whole pages, as the cache counts them."""
        # Two sizes, whose tables cancel.
        small, large = (KVCache(1, 1, size, "f16", window=self.window) for size in (1, 2))
        small.reserve(context)
        large.reserve(context)
        extra_bytes = large.allocated_bytes - small.allocated_bytes
        return extra_bytes // (large.token_bytes - small.token_bytes)


class _Recorder(KVattnCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config, "f32")
        self.shapes: dict[int, LayerShape] = {}
        self._settings = transformers.cache_utils.get_layer_types_and_kwargs(
            config.get_text_config(decoder=True)
        )[1]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        sizes = (key_states.shape[-1], value_states.shape[-1])
        window = self._settings[layer_idx].get("sliding_window")
        self.shapes[layer_idx] = LayerShape(key_states.shape[1], sizes, window)
        return super().update(key_states, value_states, layer_idx)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _load(name: str, device: str, dtype: str) -> tuple[Any, Any]:
    if Path(name).is_file():
        raise AdviceError(
            f"{name} is a file; give a model's folder or its name on Hugging Face. For a GGUF "
            "file, that is the model which it was converted from."
        )
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise AdviceError(f"there is no folder {name}")
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise AdviceError(f"cannot use the device {device!r}: {_first_line(error)}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_encoder or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise AdviceError(f"{name} is a {config.model_type} model; advise needs a decoder")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="kvattn", dtype=dtype, trust_remote_code=False
        )
    except (KeyError, OSError, ValueError) as error:
        raise AdviceError(f"cannot load {name}: {_first_line(error)}") from None
    return model.to(device).eval(), tokenizer


class Subject:
    def __init__(self, name: str, device: str = "cpu", dtype: str = "float32") -> None:
        self.model, self.tokenizer = _load(name, device, dtype)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        text_config = self.model.config.get_text_config(decoder=True)
        self.longest_context: int | None = getattr(text_config, "max_position_embeddings", None)
        recorder = _Recorder(self.model.config)
        self._logits(torch.zeros(1, dtype=torch.long), recorder)
        self.layer_count = len(recorder.layers)
        self.layers = recorder.shapes
        """Those that have K and V."""
        if not self.layers:
            raise AdviceError(f"{name} keeps no KV cache")

    def cache(self, formats: Formats, **options: bool) -> KVattnCache:
        return KVattnCache(self.model.config, formats, **options)

    @torch.inference_mode()
    def _logits(self, ids: torch.Tensor, cache: KVattnCache, only_last: bool = False) -> Any:
        options = {"logits_to_keep": 1} if only_last and self._can_skip_logits else {}
        ids = ids[None].to(self.model.device)
        return self.model(ids, cache=cache, use_cache=True, **options).logits[0]

    def predict(self, passage: torch.Tensor, cache: KVattnCache) -> torch.Tensor:
        """Log-probabilities for the passage's end. Its start is the prompt, as in generation."""
        scored = min(len(passage) // 2, _MOST_SCORED_TOKENS)
        self._logits(passage[: -scored - 1], cache, only_last=True)
        logits = self._logits(passage[-scored - 1 : -1], cache)
        return torch.log_softmax(logits, -1, dtype=torch.float32)

    def decode_steps(self, formats: Formats, context: int) -> Iterator[float]:
        """Seconds for each step at the end of a context, which is filled with noise."""
        cache = self.cache(formats)
        steps = min(_TIMED_STEPS, context - 1)
        generator = torch.Generator().manual_seed(0)
        widest = max(layer.heads * max(layer.sizes) for layer in self.layers.values())
        noise = torch.randn(1024, widest, generator=generator).to(self.model.device)
        for start in range(0, context - steps, len(noise)):
            rows = noise[: context - steps - start]
            for number, layer in self.layers.items():
                key, value = (
                    rows[:, : layer.heads * size].view(1, -1, layer.heads, size).transpose(1, 2)
                    for size in layer.sizes
                )
                cache.update(key, value, number)
        for _ in range(steps):
            begin = time.perf_counter()
            self._logits(torch.zeros(1, dtype=torch.long), cache)[0, 0].item()
            yield time.perf_counter() - begin


def summarize(
    divergence: NDArray[np.float64],
    agreed: NDArray[np.float64],
    surprise: NDArray[np.float64],
    f16_surprise: NDArray[np.float64],
) -> Quality:
    """Each argument has a value for each scored token, in the text's order."""

    def exp_of_mean(values: NDArray[np.float64]) -> list[float]:
        margin = intervals.margin(intervals.block_means(values))
        return [float(np.exp(values.mean() + shift)) for shift in (0, -margin, margin)]

    kl, by_block = float(divergence.mean()), intervals.block_means(divergence)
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
        top_token_agreement=agreement,
        top_token_agreement_interval=agreement_interval,
        perplexity=perplexity,
        perplexity_interval=(low, high),
        perplexity_change=change,
        perplexity_change_interval=(least, most),
    )


class Judge:
    """Compares caches with an f16 one, on some passages."""

    def __init__(self, subject: Subject, passages: torch.Tensor) -> None:
        self._subject = subject
        self._passages = passages
        self._expected = [subject.predict(passage, subject.cache("f16")) for passage in passages]
        self.scored_tokens = sum(map(len, self._expected))

    def measure(self, formats: Formats, **options: bool) -> Quality:
        return self.measure_cache(lambda: self._subject.cache(formats, **options))

    def measure_cache(self, new_cache: Callable[[], KVattnCache]) -> Quality:
        slices = []
        for passage, expected in zip(self._passages, self._expected, strict=True):
            actual = self._subject.predict(passage, new_cache())
            following = passage[-len(actual) :, None].to(actual.device)
            # In slices, since each row is as long as the vocabulary.
            for p, q, tokens in zip(
                *(x.split(16) for x in (expected, actual, following)), strict=True
            ):
                gap = (p - q).nan_to_num(nan=0.0)  # both may rule a token out
                # Adding q - p, which sums to 0, makes each term positive and cancels rounding.
                divergence = (p.exp() * gap + q.exp() - p.exp()).sum(-1).clamp(min=0)
                agreed = p.argmax(-1) == q.argmax(-1)
                surprises = (-x.gather(-1, tokens)[:, 0] for x in (q, p))
                slices.append(torch.stack([divergence, agreed, *surprises]).cpu())
        by_token = torch.cat(slices, dim=1).double()
        if not torch.isfinite(by_token).all():
            raise AdviceError("the model's logits are not finite; try --dtype float32")
        return summarize(*by_token.numpy())
