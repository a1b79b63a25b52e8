"""The parts of a GGUF file that do not depend on the architecture."""

from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from scripts.models.checkpoint import Checkpoint, Tensor

# llama.cpp adds these tables to f32 activations as they are, which needs them in f32.
_F32_TABLES = ("position_embd.weight", "token_types.weight")


class ModelWriter(gguf.GGUFWriter):
    """A GGUF writer that starts out with the checkpoint's dimensions and token types."""

    def __init__(self, checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH) -> None:
        super().__init__(None, gguf.MODEL_ARCH_NAMES[architecture])
        config = checkpoint.config
        self._names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
        self.add_name(checkpoint.repository)
        self.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        self.add_block_count(config["num_hidden_layers"])
        self.add_context_length(config["max_position_embeddings"])
        self.add_embedding_length(config["hidden_size"])
        self.add_feed_forward_length(config["intermediate_size"])
        self.add_head_count(config["num_attention_heads"])
        special = checkpoint.special_tokens()
        self.add_token_types(
            [
                gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL
                for token in checkpoint.tokens()
            ]
        )

    def add_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Adds tensors under llama.cpp's names: matrices in f16, norms and biases in f32."""
        for source_name, values in weights:
            name = self._names.get_name(source_name, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise ValueError(f"llama.cpp has no name for the tensor {source_name}")
            keep_f32 = values.ndim == 1 or name in _F32_TABLES
            self.add_tensor(name, values if keep_f32 else values.astype(np.float16))

    def save(self, path: Path) -> None:
        self.write_header_to_file(path)
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()
