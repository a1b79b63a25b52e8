"""What a `KVattnCache` holds, to and from a description that names nothing of transformers'."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from kvattn import _files
from kvattn._cache import KVCache
from kvattn.transformers import _container
from kvattn.transformers._cross import CrossCache, CrossLayer
from kvattn.transformers._indexer import IndexerLayer
from kvattn.transformers._layer import Layer, Stores
from kvattn.transformers._recurrent import RecurrentLayer
from kvattn.transformers._shape import require_same
from kvattn.transformers._tokens import TokenRecord

_Place = Callable[[str], torch.device]
"""Where something goes that was on the device of this name."""

_STATE_LAYERS: dict[str, Any] = {layer.kind: layer for layer in (RecurrentLayer, IndexerLayer)}


@dataclass
class Contents:
    shape: dict[str, Any]
    layers: list[Any]
    stores: Stores
    cross: CrossCache
    tokens: TokenRecord

    @property
    def all_stores(self) -> list[KVCache]:
        return [*self.stores.values(), *self.cross.stores.values()]


def _describe(contents: Contents) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor
        return {"tensor": name, "device": str(tensor.device)}

    def describe_layer(layer: Any) -> dict[str, Any]:
        if isinstance(layer, CrossLayer):
            return {"kind": "cross"}
        if isinstance(layer, Layer):
            companion = None if layer.companion is None else describe_layer(layer.companion)
            return {"kind": "attention", "companion": companion} | layer.describe()
        if isinstance(layer, RecurrentLayer | IndexerLayer):
            return {"kind": layer.kind} | layer.describe(keep)
        if type(layer) is cache_utils.DummyLayer:
            return {"kind": "none"}
        raise ValueError(
            f"the model has put a {type(layer).__name__} among the cache's layers, which kvattn "
            "cannot save or copy"
        )

    fingerprints = contents.tokens.fingerprints
    description = {
        "model": contents.shape,
        "stores": [
            {"device": str(device), "holds": holds}
            for holds, stores in (("layers", contents.stores), ("cross", contents.cross.stores))
            for device, _ in stores
        ],
        "layers": [describe_layer(layer) for layer in contents.layers],
        "cross": [layer.describe() for layer in contents.cross.layers],
        "tokens": keep(fingerprints)["tensor"] if fingerprints.numel() else None,
    }
    return description, tensors


def _build(
    description: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    stores: list[KVCache],
    place: _Place,
) -> Contents:
    """It takes the stores over, and copies the tensors."""
    by_device: dict[str, Stores] = {"layers": {}, "cross": {}}
    for record, store in zip(description["stores"], stores, strict=True):
        device, own = place(record["device"]), by_device[record["holds"]]
        own[device, sum(other == device for other, _ in own)] = store

    def fetch(reference: dict[str, str]) -> torch.Tensor:
        return tensors[reference["tensor"]].detach().to(place(reference["device"]), copy=True)

    def build_layer(record: dict[str, Any]) -> Any:
        if record["kind"] == "none":
            return cache_utils.DummyLayer()
        if record["kind"] != "attention":
            return _STATE_LAYERS[record["kind"]].restored(record, fetch)
        layer = Layer.restored(record, by_device["layers"])
        if record["companion"] is not None:
            layer.companion = build_layer(record["companion"])
        return layer

    crossed = [CrossLayer.restored(record, by_device["cross"]) for record in description["cross"]]
    layers = [
        crossed[number] if record["kind"] == "cross" else build_layer(record)
        for number, record in enumerate(description["layers"])
    ]
    cross = CrossCache(crossed, by_device["cross"])
    tokens = TokenRecord()
    if description["tokens"] is not None:
        tokens.extend(0, tensors[description["tokens"]])
    return Contents(description["model"], layers, by_device["layers"], cross, tokens)


def duplicate(contents: Contents) -> Contents:
    stores = copy.deepcopy(contents.all_stores)
    return _build(*_describe(contents), stores, torch.device)


def save(contents: Contents, file: _files.File) -> None:
    description, tensors = _describe(contents)
    with _files.writing(file) as stream:
        _container.write(stream, description, tensors, contents.all_stores)


def _usable(device: Any) -> torch.device:
    """With its index, as a tensor has it."""
    return torch.empty(0, device=device).device


def _as_saved(name: str) -> torch.device:
    try:
        return _usable(name)
    except (AssertionError, ImportError, RuntimeError):  # by the kind of device, and torch's build
        raise ValueError(f"it was saved from {name}, which is not here; pass device") from None


def load(file: _files.File, shape: dict[str, Any] | None, device: Any) -> Contents:
    """Without a shape, it takes any model's cache."""
    chosen = None if device is None else _usable(device)
    place: _Place = _as_saved if chosen is None else lambda _: chosen
    with _files.reading(file) as (stream, size):
        reader = _container.Reader(stream, size)
        description = reader.description()
        try:
            if shape is not None:
                require_same(description["model"], shape)
            tensors = reader.tensors()
            stores = [reader.store(place(one["device"])) for one in description["stores"]]
            return _build(description, tensors, stores, place)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"it is damaged: its description is malformed: {error!r}") from error
