"""Writes a BERT sentence encoder with mean pooling as GGUF."""

from pathlib import Path

import gguf

from scripts.models.checkpoint import Checkpoint
from scripts.models.writer import ModelWriter


def write_bert(checkpoint: Checkpoint, path: Path) -> None:
    writer = ModelWriter(checkpoint, gguf.MODEL_ARCH.BERT)
    writer.add_layer_norm_eps(checkpoint.config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)

    special = checkpoint.special_tokens()
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [token if token in special else _mark_word_start(token) for token in checkpoint.tokens()]
    )
    writer.add_token_type_count(checkpoint.config["type_vocab_size"])
    writer.add_bos_token_id(checkpoint.token_id("cls"))
    writer.add_sep_token_id(checkpoint.token_id("sep"))
    writer.add_unk_token_id(checkpoint.token_id("unk"))
    writer.add_pad_token_id(checkpoint.token_id("pad"))
    writer.add_mask_token_id(checkpoint.token_id("mask"))

    # Mean pooling leaves BERT's own pooler unused, and llama.cpp refuses tensors it does not use.
    writer.add_weights(
        (name, values) for name, values in checkpoint.weights() if not name.startswith("pooler.")
    )
    writer.save(path)


def _mark_word_start(piece: str) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    return piece.removeprefix("##") if piece.startswith("##") else f"\u2581{piece}"
