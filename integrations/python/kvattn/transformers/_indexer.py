"""The keys by which sparse attention picks its tokens. They stay as the model gives them.

It has the methods of `RecurrentLayer`, and likewise works on copies.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.cache_utils import DynamicCompressedLayer

_HELD = ("compressed_states", "compression_tails", "compression_history")


class IndexerLayer(DynamicCompressedLayer):
    kind = "indexer"
    length = 0

    def get_seq_length(self) -> int:
        return self.length

    def update_compressed_states(
        self, states: torch.Tensor, mask: torch.Tensor, tokens: int, *others: Any
    ) -> torch.Tensor:
        self.length += tokens
        return super().update_compressed_states(states, mask, tokens, *others)

    def _held(self) -> dict[str, Any]:
        return {name: dict(getattr(self, name)) for name in _HELD}

    def _hold(self, held: dict[str, Any]) -> None:
        self.compressed_states, self.compression_tails, history = (held[name] for name in _HELD)
        self.compression_history = defaultdict(list, history)

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        other = copy.copy(self)
        other._hold(tree_map_only(torch.Tensor, change, self._held()))
        return other

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self._held()) if isinstance(leaf, torch.Tensor)]

    def cleared(self) -> Self:
        other = type(self)()
        other.record_past = self.record_past
        return other

    def reordered(self, sources: torch.Tensor) -> Self:
        return self._mapped(lambda tensor: tensor[sources])

    def cropped(self, tokens: int) -> Self:
        other = self._mapped(lambda tensor: tensor)
        try:
            other.crop(-tokens)
        except RuntimeError:
            raise ValueError(
                f"the cache cannot drop {tokens} tokens, since its indexer has joined them into "
                "groups; call activate_past_recording before filling it"
            ) from None
        other.length -= tokens
        return other

    def describe(self, keep: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        streams = {
            name: {
                "keys": keep(keys),
                "tail": keep(self.compression_tails[name])
                if name in self.compression_tails
                else None,
                "earlier": [
                    {"group": size, "counts": keep(counts), "groups": keep(groups)}
                    for size, counts, groups in self.compression_history.get(name, ())
                ],
            }
            for name, keys in self.compressed_states.items()
        }
        return {"length": self.length, "records": self.record_past, "streams": streams}

    @classmethod
    def restored(cls, record: dict[str, Any], fetch: Callable[[Any], torch.Tensor]) -> Self:
        layer = cls()
        layer.length, layer.record_past = int(record["length"]), record["records"]
        for name, own in record["streams"].items():
            layer.compressed_states[name] = fetch(own["keys"])
            if own["tail"] is not None:
                layer.compression_tails[name] = fetch(own["tail"])
            layer.compression_history[name] = [
                (one["group"], fetch(one["counts"]), fetch(one["groups"])) for one in own["earlier"]
            ]
        return layer
