"""Writes SmolLM2, a llama with a byte-level BPE tokenizer, as GGUF."""

from pathlib import Path

import gguf
import numpy as np

from scripts.models.checkpoint import Checkpoint, Tensor
from scripts.models.writer import ModelWriter


def write_smollm(checkpoint: Checkpoint, path: Path) -> None:
    config = checkpoint.config
    head_size = config["hidden_size"] // config["num_attention_heads"]

    writer = ModelWriter(checkpoint, gguf.MODEL_ARCH.LLAMA)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # GPT-2's splitting, with each digit on its own
    writer.add_token_list(checkpoint.tokens())
    writer.add_token_merges(checkpoint.tokenizer["model"]["merges"])
    writer.add_bos_token_id(checkpoint.token_id("bos"))
    writer.add_eos_token_id(checkpoint.token_id("eos"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(checkpoint.tokenizer_config["chat_template"])

    rotated = ("q_proj.weight", "k_proj.weight")
    writer.add_weights(
        (name, _pair_rotated_rows(values, head_size) if name.endswith(rotated) else values)
        for name, values in checkpoint.weights()
    )
    writer.save(path)


def _pair_rotated_rows(projection: Tensor, head_size: int) -> Tensor:
    """Reorders each head's rows as 0, h/2, 1, h/2 + 1, ... for head size h.

    The checkpoint's rotary embedding turns dimension i with i + h/2; llama.cpp's turns neighbours.
    """
    first_half = np.arange(head_size // 2)
    order = np.column_stack([first_half, first_half + head_size // 2]).ravel()
    heads = projection.reshape(-1, head_size, projection.shape[1])
    return heads[:, order].reshape(projection.shape)
