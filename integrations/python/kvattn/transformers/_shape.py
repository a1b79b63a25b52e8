"""A model's shape, as far as its config tells which caches fit it. Saved caches hold it."""

from typing import Any

from transformers import PreTrainedConfig, cache_utils

_KINDS = {
    "full_attention": "attention",
    "sliding_attention": "attention",
    "chunked_attention": "attention",
    "indexed_attention": "indexed",
    "hybrid": "hybrid",
    "hybrid_sliding": "hybrid",
    "conv": "recurrent",
    "linear_attention": "recurrent",
    "dummy": "none",
}
LATENT_SIZES = ("kv_lora_rank", "swa_kv_lora_rank")
# As in config.json. A model has only some of them.
_SIZES = (
    "hidden_size num_attention_heads num_key_value_heads head_dim v_head_dim "
    "kv_lora_rank swa_kv_lora_rank qk_rope_head_dim index_head_dim "
    "conv_kernel conv_L_cache state_size ssm_state_size mamba_d_conv mamba_d_state mamba_expand "
    "linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_value_heads"
)


def _sizes_in(config: PreTrainedConfig) -> dict[str, int]:
    sizes = {name: getattr(config, name, None) for name in _SIZES.split()}
    return {name: size for name, size in sizes.items() if type(size) is int}


def shape_of(config: PreTrainedConfig) -> dict[str, Any]:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config has type {type(config).__name__}; pass model.config")
    decoder = config.get_text_config(decoder=True)
    if not hasattr(decoder, "num_hidden_layers"):
        raise ValueError(f"{type(config).__name__} describes no decoder's layers to hold")
    kinds, settings = cache_utils.get_layer_types_and_kwargs(decoder)
    layers: list[dict[str, Any]] = []
    last, sizes = None, {}
    for kind, setting, own in zip(kinds, settings, decoder.per_layer_config, strict=False):
        if kind not in _KINDS:
            raise ValueError(f"the model has layers of type {kind!r}, which kvattn cannot hold")
        is_crossed = len(layers) in (getattr(decoder, "cross_attention_layers", None) or ())
        layer = {
            "kind": "cross" if is_crossed else _KINDS[kind],
            "window": setting.get("sliding_window"),
        }
        if "number_of_states" in setting:
            layer["states"] = setting["number_of_states"]
        if own is not last:  # a config is slow to read, and most layers share one
            last, sizes = own, _sizes_in(own)
        layers.append(layer | sizes)
    return {"type": decoder.model_type, "layers": layers}


def require_same(saved: dict[str, Any], given: dict[str, Any]) -> None:
    """A size that only one has is passed over, since releases differ in what a config has."""

    def compare(what: str, was: object, now: object) -> None:
        if was != now:
            raise ValueError(
                f"it is from another model: {what} is {was} there, but {now} in the config"
            )

    compare("the model's type", saved["type"], given["type"])
    compare("the number of layers", len(saved["layers"]), len(given["layers"]))
    for number, (was, now) in enumerate(zip(saved["layers"], given["layers"], strict=True)):
        for name in now:
            compare(f"layer {number}'s {name}", was.get(name, now[name]), now[name])
