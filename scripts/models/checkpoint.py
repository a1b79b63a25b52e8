"""Reads a model in Hugging Face's layout: JSON settings beside one safetensors file."""

import json
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

from scripts.models.hub import download

Tensor = NDArray[np.float32]


class Checkpoint:
    def __init__(self, repository: str) -> None:
        self.repository = repository
        self.config = self._read_json("config.json")
        self.tokenizer = self._read_json("tokenizer.json")
        self.tokenizer_config = self._read_json("tokenizer_config.json")

    def tokens(self) -> list[str]:
        """The vocabulary, in order of id."""
        ids = self.tokenizer["model"]["vocab"]
        return sorted(ids, key=ids.get)

    def special_tokens(self) -> set[str]:
        return {token["content"] for token in self.tokenizer["added_tokens"] if token["special"]}

    def token_id(self, role: str) -> int:
        """The id of the token with a role such as "eos" or "pad"."""
        return int(self.tokenizer["model"]["vocab"][self.tokenizer_config[f"{role}_token"]])

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The floating-point tensors by name, widened to f32."""
        # safetensors' NumPy loader refuses bf16, for which NumPy has no type.
        content = download(self.repository, "model.safetensors").read_bytes()
        for name, tensor in sorted(safetensors.deserialize(content)):
            if tensor["dtype"] in ("F32", "F16", "BF16"):
                data = np.frombuffer(tensor["data"], np.uint8)
                values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor["dtype"]])
                yield name, values.reshape(tensor["shape"])

    def _read_json(self, file_name: str) -> Any:
        return json.loads(download(self.repository, file_name).read_bytes())
