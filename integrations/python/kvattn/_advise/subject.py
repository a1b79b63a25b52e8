"""The model under study: loading it, and running it on a cache of chosen formats."""

import copy
import inspect
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvattn._advise import AdviceError
from kvattn._advise.sizes import Formats, LayerShape
from kvattn._advise.stepping import SteppedCache
from kvattn._advise.text import STEP_TOKENS
from kvattn._advise.trials import Trial
from kvattn.transformers import KVattnCache

_TIMED_STEPS = 12


class _Recorder(SteppedCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config, "f32")
        self.shapes: dict[int, LayerShape] = {}
        if any(layer["kind"] == "indexed" for layer in self._shape["layers"]):
            raise AdviceError("the model has sparse attention, whose speed advise cannot measure")

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        states = super().update(key_states, value_states, layer_idx)
        sizes, layer = (key_states.shape[-1], value_states.shape[-1]), states[0].layer
        self.shapes[layer_idx] = LayerShape(
            key_states.shape[1], sizes, layer._window, layer.is_latent
        )
        return states


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _load(name: str, device: str, dtype: str) -> tuple[Any, Any]:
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
        self._cache_type = SteppedCache if recorder.was_read_once else KVattnCache

    def cache(self, formats: Formats, **options: Any) -> KVattnCache:
        return self._cache_type(self.model.config, formats, **options)

    @torch.inference_mode()
    def _logits(self, ids: torch.Tensor, cache: transformers.Cache, only_last: bool = False) -> Any:
        options = {"logits_to_keep": 1} if only_last and self._can_skip_logits else {}
        ids = ids[None].to(self.model.device)
        return self.model(ids, cache=cache, use_cache=True, **options).logits[0]

    def predict(self, trial: Trial, cache: transformers.Cache) -> Iterator[torch.Tensor]:
        """Log-probabilities for each continuation, with the cache read in short steps."""
        takes_long_calls = isinstance(cache, SteppedCache | transformers.DynamicCache)

        def calls(ids: torch.Tensor) -> list[torch.Tensor]:
            return [ids] if takes_long_calls else list(torch.split(ids, STEP_TOKENS))

        def follow(tokens: torch.Tensor, own: transformers.Cache) -> torch.Tensor:
            logits = [self._logits(ids, own) for ids in calls(tokens[:-1])]
            joined = logits[0] if takes_long_calls else torch.cat(logits)
            return torch.log_softmax(joined, -1, dtype=torch.float32)

        for ids in calls(trial.prompt):
            self._logits(ids, cache, only_last=True)
        yield follow(trial.prose, copy.deepcopy(cache))
        yield follow(trial.recall, cache)

    def decode_steps(self, formats: Formats, context: int, **options: Any) -> Iterator[float]:
        """Seconds for each step at the end of a context, which is filled with noise."""
        cache = KVattnCache(self.model.config, formats, **options)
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
