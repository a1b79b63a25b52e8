"""The further arguments that models pass to attention. Each is honoured, harmless or refused."""

import re
from typing import Any

import torch
from transformers import Cache

from kvattn._arrays import additive

# Models hand their keyword arguments down through every layer, so attention gets many that are
# meant for something else. These are regular expressions.
_HARMLESS = {
    "what the model returns": "labels logits_to_keep num_items_in_batch output_attention_mask "
    r"output_hidden_states\w* output_router_logits return_dict return_shared_kv_states "
    "shift_labels use_cache",
    "already in Q, K, V or the mask": "always_partition cache_offset cache_position "
    "cross_attention_mask cycle_offset full_text_row_masked_out_mask interpolate_pos_encoding "
    "position_embeddings position_ids prev_topk_indices sliding_window t_cond timestep_embeds",
    "for choosing a token": "guidance_scale",
    "for other kernels": "cu_seqlens deterministic max_length_[kq] max_seqlen seq_idx",
    "the model's inputs": r"(audio|decoder|image|input|pixel|video|vision)_\w+ encoder_outputs "
    "grid_thw inputs_embeds mm_token_type_ids second_per_grid_ts",
    "from tokenizers": "length offset_mapping overflow_to_sample_mapping special_tokens_mask "
    "token_type_ids",
}
_HARMLESS_NAME = re.compile("|".join(" ".join(_HARMLESS.values()).split()))


def _is_harmless(name: str, given: Any) -> bool:
    if given is None:
        return True
    if name == "output_attentions":
        return not given
    if name == "cache":  # K and V came from it; a paged cache, though, is for attention to fill
        return isinstance(given, Cache)
    return _HARMLESS_NAME.fullmatch(name) is not None


def refuse_unknown(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    for name, given in arguments.items():
        if not _is_harmless(name, given):
            raise ValueError(
                f"{type(module).__name__} passes {name} to attention, which kvattn does not "
                'support; leave it out, or use attn_implementation="eager"'
            )


def packed_sequences(
    query: torch.Tensor, keys: int, query_starts: torch.Tensor | None, key_starts: Any
) -> torch.Tensor:
    """The mask that keeps apart the sequences of one row, from `cu_seq_lens_q` and `_k`."""
    batches, _, tokens, _ = query.shape
    if (
        query_starts is None
        or key_starts is None
        or not torch.equal(query_starts, key_starts)
        or (batches, tokens, keys) != (1, int(query_starts[-1]), tokens)
    ):
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must be equal, and divide a batch of one row with "
            f"nothing cached; it has {batches} rows of {tokens} queries and {keys} keys"
        )
    positions = torch.arange(tokens, device=query.device)
    sequence = torch.bucketize(positions, query_starts.to(positions), right=True)
    mask: torch.Tensor = additive((sequence[:, None] == sequence)[None, None])
    return mask
