"""Any of transformers' architectures, shrunk to a few thousand random weights."""

import copy
import dataclasses
from contextlib import contextmanager

import torch
import transformers

VOCABULARY = 128
WINDOW = 12
# Each replaces a config's field if that has a number by default.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size encoder_hash_byte_group_vocab unpadded_vocab_size shape_vocab_size",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size "
    "local_attention window_size",
    64: "hidden_size d_model n_embd embed_dim embedding_size emb_dim dim lru_width "
    "word_embed_proj_dim mamba_d_ssm cross_attention_hidden_size hidden_size_global "
    "adapter_in_dim adapter_out_dim adapter_input_size audio_hidden_size conv_channels",
    32: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank chunk_size "
    "mamba_chunk_size shared_experts_intermediate_size mlp_only_intermediate_size "
    "downsample_hidden_size ext_pw_out_channel depthwise_separable_out_channel "
    "nemo_conv_channels intra_bottleneck_size",
    16: "head_dim d_kv kv_channels v_head_dim global_head_dim index_head_dim qk_rope_head_dim "
    "qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "hidden_size_per_layer_input index_topk swa_head_dim",
    8: "rotary_dim mamba_d_state state_size ssm_state_size index_block_size mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads",
    2: "num_key_value_heads num_global_key_value_heads linear_num_key_heads num_experts_per_tok "
    "moe_k moe_topk top_k_experts index_topk_blocks o_groups swa_num_key_value_heads "
    "index_num_heads num_filters",
    1: "n_group topk_group first_k_dense_replace",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers depth num_blocks encoder_num_hidden_layers "
    "decoder_num_hidden_layers"
)
# What the defaults leave unset or unused, or what shrinking breaks.
OVERRIDES = {
    "bailing_hybrid": {"num_local_experts": 4, "num_expert_group": 1, "num_experts_per_token": 2},
    "dots3_note_text": {
        "sliding_window": WINDOW,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "xlstm": {"hidden_size": 128, "num_heads": 2, "qk_dim_factor": 1.0},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "n_input_layers": 1,
        "n_output_layers": 2,
        "num_hidden_layers": 4,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4, "vocab_size": VOCABULARY},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "num_hidden_layers": 2,
        "full_attn_idxs": None,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "num_hidden_layers": 2,
        "mlp_layer_types": None,
        "index_n_heads": 2,
    },
    "ministral": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def _is_number(given):
    return isinstance(given, int) and not isinstance(given, bool)


def _kept_layers(lists):
    """The first layer of each kind, and at least two."""
    first = {}
    for number, kind in enumerate(zip(*lists, strict=True)):
        first.setdefault(str(kind), number)
    kept = sorted(first.values())[:4]
    return kept if len(kept) > 1 else [0, 1]


def shrink(config):
    given = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    depth = getattr(config, "num_hidden_layers", 0)
    lists = {
        name: entries
        for name, entries in given.items()
        if isinstance(entries, list | tuple) and len(entries) == depth > 3
    }
    kept = _kept_layers(lists.values())
    fields = {name: [entries[i] for i in kept] for name, entries in lists.items()}
    for name, value in given.items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = shrink(value)
        elif not _is_number(value):
            continue
        elif name in SIZE_OF:
            fields[name] = min(value, SIZE_OF[name])
        elif name in ("max_position_embeddings", "n_positions", "max_target_positions"):
            fields[name] = 512
        elif name in DEPTHS.split():
            fields[name] = len(kept)
        elif name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            fields[name] = VOCABULARY - 1
    if "qk_rope_head_dim" in declared and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = 4
    fields |= OVERRIDES.get(config.model_type, {})
    return type(config)(**copy.deepcopy(fields))


def config_of(model_type):
    return shrink(transformers.AutoConfig.for_model(model_type))


@torch.no_grad()
def randomise(model):
    """Initial weights leave attention uniform, and gates shut, so that few errors would show."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim >= 2 and weight.numel():
            weight.copy_(noise * max(weight.shape[1:]) ** -0.5)
        else:
            weight.add_(0.2 * noise * weight.abs().where(weight != 0, 1))


def tokens(count, seed=0, rows=1):
    return torch.randint(5, 100, (rows, count), generator=torch.Generator().manual_seed(seed))


@contextmanager
def count_fed_tokens(model):
    """Gives a list, which gets a count for each call."""
    counts = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counts.append(args[0].shape[1])
    ):
        yield counts
