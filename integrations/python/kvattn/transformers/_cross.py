"""Cross-attention's K and V, which are written once and then only read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from kvattn._arrays import packed
from kvattn.transformers._layer import Layer, Stores, refuse_batch


class CrossLayer(Layer):
    """Neighbouring rows that are equal, as beams are, share one sequence of the store.

    Reordering the batch changes only which sequence each row reads.
    """

    is_cross = True
    _rows: Sequence[int] = ()

    @classmethod
    def create(cls, stores: Stores, formats: str, exact_tokens: int, **options: Any) -> Self:
        """No token is more recent than another, but a key mean needs one that is exact."""
        return cls(stores, None, formats, exact_tokens=min(exact_tokens, 1), **options)

    def append(self, key: torch.Tensor, value: torch.Tensor) -> None:
        if self.length:
            raise ValueError(
                "the model adds to cross-attention's K and V, so it cannot use a KVattnCache"
            )
        self.batches = 0  # so that the store is made as wide as the batch
        super().append(key, value)

    def _write(self, key: torch.Tensor, value: torch.Tensor) -> None:
        rows: list[int] = []
        for row in range(len(key)):
            if row and all(torch.equal(one[row], one[row - 1]) for one in (key, value)):
                rows.append(rows[-1])
            else:
                own = (packed(one[row : row + 1]) for one in (key, value))
                self._store.append(self._number, *own, sequences=[row])
                rows.append(row)
        self._rows = rows

    def follow_store(self) -> None:
        self.batches = len(self._rows)
        self.length = self._store.length(self._number, self._rows[0]) if self._rows else 0

    def select(self, sources: Sequence[int]) -> None:
        """Row i becomes what row `sources[i]` was."""
        self._rows = [self._rows[source] for source in sources] if self._rows else ()
        self.follow_store()

    def _sequences(self) -> Sequence[int]:
        return self._rows

    def attend(self, query: torch.Tensor, **options: Any) -> Any:
        if len(query) != self.batches:
            refuse_batch(len(query), self.batches)
        rows, beams = self._rows, self._rows.count(self._rows[0])
        can_fold = (
            beams > 1
            and query.shape[2] == 1
            and not (options["is_causal"] or options["window"] or options["return_lse"])
            and rows == [first for first in rows[::beams] for _ in range(beams)]
        )
        if not can_fold:
            return super().attend(query, sequences=rows, **options)

        def folded(array: torch.Tensor) -> torch.Tensor:
            """Beams as the queries of one sequence, whose K and V are then read only once."""
            by_beam = array.expand(len(rows), -1, 1, -1).squeeze(2)
            return torch.unflatten(by_beam, 0, (-1, beams)).transpose(1, 2)

        views = {
            name: folded(options[name])
            for name in ("attn_mask", "out")
            if options[name] is not None
        }
        return super().attend(folded(query), sequences=rows[::beams], **options | views)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"rows": list(self._rows)}

    @classmethod
    def restored(cls, record: dict[str, Any], stores: Stores) -> Self:
        layer = super().restored(record, stores)
        layer._rows = list(record["rows"])
        layer.follow_store()
        return layer


@dataclass
class CrossCache:
    """It has stores of its own, since it is neither cropped nor reordered with the others."""

    layers: list[CrossLayer]
    stores: Stores

    def select(self, sources: Sequence[int]) -> None:
        for layer in self.layers:
            layer.select(sources)

    def reset(self) -> None:
        for store in self.stores.values():
            store.truncate(0)
        self.select(())
