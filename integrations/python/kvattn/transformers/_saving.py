"""What a `KVattnCache` holds, to and from a description that names nothing of transformers'."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from kvattn import _files
from kvattn._cache import KVCache
from kvattn.transformers import _container, _recurrent
from kvattn.transformers._layer import Layer, Stores
from kvattn.transformers._shape import require_same
from kvattn.transformers._tokens import TokenRecord

_Place = Callable[[str], torch.device]
"""Where something goes that was on the device of this name."""


@dataclass
class Contents:
    shape: dict[str, Any]
    layers: list[Any]
    stores: Stores
    cross: cache_utils.DynamicCache
    tokens: TokenRecord


def _describe(contents: Contents) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor
        return {"tensor": name, "device": str(tensor.device)}

    def describe_layer(layer: Any) -> dict[str, Any]:
        if isinstance(layer, Layer):
            return {"kind": "attention"} | layer.describe()
        if isinstance(layer, _recurrent.Layer):
            return {"kind": "recurrent"} | _recurrent.describe(layer, keep)
        if type(layer) is cache_utils.DummyLayer:
            return {"kind": "none"}
        raise ValueError(
            f"the model has put a {type(layer).__name__} among the cache's layers, which kvattn "
            "cannot save or copy"
        )

    cross: list[Any] = contents.cross.layers
    fingerprints = contents.tokens.fingerprints
    description = {
        "model": contents.shape,
        "stores": [{"device": str(device)} for device, _ in contents.stores],
        "layers": [describe_layer(layer) for layer in contents.layers],
        "cross": [
            {"keys": keep(one.keys), "values": keep(one.values)} if one.is_initialized else None
            for one in cross
        ],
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
    devices = [place(store["device"]) for store in description["stores"]]
    by_device = {
        (device, devices[:number].count(device)): store
        for number, (device, store) in enumerate(zip(devices, stores, strict=True))
    }

    def fetch(reference: dict[str, str]) -> torch.Tensor:
        return tensors[reference["tensor"]].detach().to(place(reference["device"]), copy=True)

    builders: dict[str, Callable[[dict[str, Any]], Any]] = {
        "attention": lambda record: Layer.restored(record, by_device),
        "recurrent": lambda record: _recurrent.restored(record, fetch),
        "none": lambda _: cache_utils.DummyLayer(),
    }
    layers = [builders[record["kind"]](record) for record in description["layers"]]
    cross = cache_utils.DynamicCache()
    for number, record in enumerate(description["cross"]):
        if record is not None:
            cross.update(fetch(record["keys"]), fetch(record["values"]), number)
    tokens = TokenRecord()
    if description["tokens"] is not None:
        tokens.extend(0, tensors[description["tokens"]])
    return Contents(description["model"], layers, by_device, cross, tokens)


def duplicate(contents: Contents) -> Contents:
    stores = copy.deepcopy(list(contents.stores.values()))
    return _build(*_describe(contents), stores, torch.device)


def save(contents: Contents, file: _files.File) -> None:
    description, tensors = _describe(contents)
    with _files.writing(file) as stream:
        _container.write(stream, description, tensors, list(contents.stores.values()))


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
