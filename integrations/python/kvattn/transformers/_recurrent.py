"""transformers' convolution and linear-attention layers, beside ours in a `KVattnCache`.

Their own operations can fail halfway, so here they work on copies, which are put in place once
all have succeeded.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer as Layer

__all__ = ["Layer"]


def _history(layer: Layer) -> dict[int, list[torch.Tensor]]:
    return getattr(layer, "recurrent_states_history", {})


def tensors(layer: Layer) -> list[torch.Tensor]:
    """Each has the batch as its first axis."""
    states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
    earlier = [state for some in _history(layer).values() for state in some]
    return [state for state in states if state is not None] + earlier


def _copy(layer: Layer) -> Any:
    """It shares the states, which cropping and reordering replace but do not change."""
    return copy.deepcopy(layer, {id(state): state for state in tensors(layer)})


def replace(layers: list[Layer], others: list[Layer]) -> None:
    for layer, other in zip(layers, others, strict=True):
        layer.__dict__ = other.__dict__


def clear(layer: Layer) -> None:
    """Unlike the layer's own `reset`, it also forgets the size of the batch."""
    fresh: Any = Layer(layer.number_of_states)
    if layer.record_past:
        fresh.activate_past_recording(layer.recurrent_states_to_keep)
    replace([layer], [fresh])


def describe(layer: Layer, keep: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    """For a saved cache. `keep` gives what stands for a tensor."""
    states = []
    for number in range(layer.number_of_states):
        inputs, state = layer.conv_states[number], layer.recurrent_states[number]
        states.append(
            {
                "has_begun": layer.has_previous_state[number],
                "kernel": layer.conv_kernel_size[number],
                "inputs": None if inputs is None else keep(inputs),
                "state": None if state is None else keep(state),
                "earlier": [keep(earlier) for earlier in _history(layer).get(number, [])],
            }
        )
    records = layer.recurrent_states_to_keep if layer.record_past else None
    return {"length": int(layer.get_seq_length()), "records": records, "states": states}


def restored(record: dict[str, Any], fetch: Callable[[Any], torch.Tensor]) -> Layer:
    """The inverse of `describe`."""
    layer: Any = Layer(len(record["states"]))
    if record["records"] is not None:
        layer.activate_past_recording(record["records"])
    for number, own in enumerate(record["states"]):
        layer.has_previous_state[number] = own["has_begun"]
        layer.conv_kernel_size[number] = own["kernel"]
        if own["inputs"] is not None:
            layer.conv_states[number] = inputs = fetch(own["inputs"])
            layer.is_conv_states_initialized[number] = True
            if layer.device is None:
                layer.dtype, layer.device = inputs.dtype, inputs.device
        if own["state"] is not None:
            layer.recurrent_states[number] = fetch(own["state"])
            layer.is_recurrent_states_initialized[number] = True
        if own["earlier"]:
            _history(layer)[number] = [fetch(earlier) for earlier in own["earlier"]]
    layer.cumulative_length_linear = torch.tensor(int(record["length"]), device=layer.device)
    return layer  # type: ignore[no-any-return]


def reordered(layer: Layer, sources: torch.Tensor) -> Layer:
    other = _copy(layer)
    other.reorder_cache(sources)
    for states in _history(other).values():
        states[:] = [state[sources] for state in states]
    return other  # type: ignore[no-any-return]


def history_lengths(layer: Layer) -> dict[int, int]:
    return {number: len(states) for number, states in _history(layer).items()}


def trim_history(layer: Layer, before: dict[int, int], tokens: int) -> None:
    """A long call records states for only its last tokens, and `crop` would not see the gap.

    So all before the gap goes: the earlier calls' states, and the one from this call's start.
    """
    for number, states in _history(layer).items():
        if len(states) - before[number] < tokens:
            del states[: before[number] + 1]


def _recorded_tokens(layer: Layer) -> int:
    """How far it can go back."""
    limits = [length := int(layer.get_seq_length())]
    for number, inputs in layer.conv_states.items():
        if inputs is not None and inputs.shape[-1] < length:
            limits.append(inputs.shape[-1] - layer.conv_kernel_size[number])  # type: ignore[operator]
        if layer.recurrent_states[number] is not None:
            limits.append(len(_history(layer)[number]))
    return min(limits)


def cropped(layer: Layer, tokens: int) -> Layer:
    if tokens > (most := _recorded_tokens(layer) if layer.record_past else 0):
        raise ValueError(
            f"the cache cannot drop {tokens} tokens, since a recurrent layer can undo only {most}; "
            "call activate_past_recording before filling it"
        )
    other = _copy(layer)
    if layer.record_past:
        other.crop(-tokens)
    return other  # type: ignore[no-any-return]
