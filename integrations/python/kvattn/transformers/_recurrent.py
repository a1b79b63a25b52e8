"""transformers' convolution and linear-attention layers, beside ours in a `KVattnCache`.

Their own operations can fail halfway, so these give copies, which the cache puts in place once all
have succeeded.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from transformers.cache_utils import LinearAttentionLayer


class RecurrentLayer(LinearAttentionLayer):
    kind = "recurrent"

    @property
    def _history(self) -> dict[int, list[torch.Tensor]]:
        return getattr(self, "recurrent_states_history", {})

    def tensors(self) -> list[torch.Tensor]:
        """Each has the batch as its first axis."""
        states = [*self.conv_states.values(), *self.recurrent_states.values()]
        earlier = [state for some in self._history.values() for state in some]
        return [state for state in states if state is not None] + earlier

    def _copy(self) -> Self:
        """It shares the states, which cropping and reordering replace but do not change."""
        return copy.deepcopy(self, {id(state): state for state in self.tensors()})

    def cleared(self) -> Self:
        """Unlike `reset`, it also forgets the size of the batch."""
        other = type(self)(self.number_of_states)
        if self.record_past:
            other.activate_past_recording(self.recurrent_states_to_keep)
        return other

    def reordered(self, sources: Any) -> Self:
        other = self._copy()
        other.reorder_cache(sources)
        for states in other._history.values():
            states[:] = [state[sources] for state in states]
        return other

    def _recorded_tokens(self) -> int:
        """How far it can go back."""
        limits = [length := int(self.get_seq_length())]
        for number, inputs in self.conv_states.items():
            if inputs is not None and inputs.shape[-1] < length:
                limits.append(inputs.shape[-1] - self.conv_kernel_size[number])  # type: ignore[operator]
            if self.recurrent_states[number] is not None:
                limits.append(len(self._history[number]))
        return min(limits)

    def cropped(self, tokens: int) -> Self:
        if tokens > (most := self._recorded_tokens() if self.record_past else 0):
            raise ValueError(
                f"the cache cannot drop {tokens} tokens, since a recurrent layer can undo only "
                f"{most}; call activate_past_recording before filling it"
            )
        other = self._copy()
        if self.record_past:
            other.crop(-tokens)
        return other

    def history_lengths(self) -> dict[int, int]:
        return {number: len(states) for number, states in self._history.items()}

    def trim_history(self, before: dict[int, int], tokens: int) -> None:
        """A long call records states for only its last tokens, and `crop` would not see the gap.

        So all before the gap goes: the earlier calls' states, and the one from this call's start.
        """
        for number, states in self._history.items():
            if len(states) - before[number] < tokens:
                del states[: before[number] + 1]

    def describe(self, keep: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        """For a saved cache. `keep` gives what stands for a tensor."""
        states = []
        for number in range(self.number_of_states):
            inputs, state = self.conv_states[number], self.recurrent_states[number]
            states.append(
                {
                    "has_begun": self.has_previous_state[number],
                    "kernel": self.conv_kernel_size[number],
                    "inputs": None if inputs is None else keep(inputs),
                    "state": None if state is None else keep(state),
                    "earlier": [keep(earlier) for earlier in self._history.get(number, [])],
                }
            )
        records = self.recurrent_states_to_keep if self.record_past else None
        return {"length": int(self.get_seq_length()), "records": records, "states": states}

    @classmethod
    def restored(cls, record: dict[str, Any], fetch: Callable[[Any], torch.Tensor]) -> Self:
        """The inverse of `describe`."""
        layer: Any = cls(len(record["states"]))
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
                layer._history[number] = [fetch(earlier) for earlier in own["earlier"]]
        layer.cumulative_length_linear = torch.tensor(int(record["length"]), device=layer.device)
        return layer  # type: ignore[no-any-return]
