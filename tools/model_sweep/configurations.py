"""A family's configuration, cut down to one layer of each kind, and to small widths."""

import copy

import transformers

_SIZES = {
    96: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size audio_vocab_size"
    " pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff dim_ff d_inner mlp_dim feed_forward_size"
    " dense_intermediate_size intermediate_size_mlp ffn_hidden_size first_dense_intermediate_size"
    " mlp_only_intermediate_size",
    32: "hidden_size d_model n_embd embed_dim embedding_size dim projection_dim out_hidden_size kv_lora_rank"
    " o_lora_rank image_size hidden_dim word_embed_proj_dim q_lora_rank emb_dim lru_width qk_head_dim ple_embed_dim"
    " hidden_size_global backbone_hidden_size input_embedding_size output_embedding_size pronunciation_embed_dim"
    " shape_embed_dim embedding_dim attention_hidden_size prompt_mid_dim pooler_output_size input_size mm_embed_dim"
    " output_proj_dims router_hidden_size adapter_in_dim adapter_out_dim adapter_input_size",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim d_kv v_head_dim index_head_dim indexer_head_dim linear_key_head_dim linear_value_head_dim"
    " qk_rope_head_dim qk_nope_head_dim linear_head_dim swa_head_dim kv_channels dim_head d_head attention_head_size"
    " mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim mamba_headdim query_pre_attn_scalar",
    8: "rotary_dim hidden_size_per_layer_input num_experts num_local_experts n_routed_experts moe_num_experts"
    " laurel_rank hc_lowrank mamba_chunk_size chunk_size time_step_rank mamba_dt_rank adapter_rank loop_gate_rank",
    20: "index_n_heads",  # with few, the relu makes many scores 0, and `topk` breaks ties as it likes
    4: "sliding_window attention_chunk_size local_attention index_topk sliding_window_size window_size indexer_budget"
    " attention_window_size zero_expert_num mamba_n_heads mamba_num_heads linear_num_value_heads split_ngram_parts",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"
    " num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_heads o_groups"
    " num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts indexer_n_heads"
    " index_num_heads linear_num_key_heads n_groups n_group num_expert_group num_kv_heads indexer_compress_ratio"
    " num_attention_heads_per_layer heads_per_ngram",
    1: "topk_group",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_GROUPED = {"num_key_value_heads": "num_attention_heads", "swa_num_key_value_heads": "swa_num_attention_heads"}
_DEPTHS = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_encoder_layers",
    "num_decoder_layers",
    "depth",
    "num_blocks",
    "conf_num_hidden_layers",
]
_LAYER_NUMBERS = [
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
    "hybrid_layer_ids",
    "cross_attention_layers",
    "global_attn_indexes",
    "attn_layer_indices",
    "local_layer_ids",
]
_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_TOKENS = 96


def configuration(family, *changes, narrow=True):
    """The default one, with few layers. `changes` are dicts of settings, which reach into those of its parts."""
    kind = transformers.CONFIG_MAPPING[family]
    settings = _cut(kind(**copy.deepcopy(changes[0])).to_dict(), narrow)
    for change in changes[1:]:
        settings = merged(settings, change)
    return kind.from_dict(settings)


def merged(settings, changes):
    deep = {name for name, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(name), dict)}
    deep -= {"per_layer_config"}
    return settings | copy.deepcopy(changes) | {name: merged(settings[name], changes[name]) for name in deep}


def _cut(settings, narrow):
    settings = _shallow(
        {name: value for name, value in settings.items() if name not in ("out_features", "out_indices")}
    )
    parts = {name: _cut(value, narrow) for name, value in settings.items() if _is_part(name, value)}
    return (_narrow(settings) if narrow else settings) | parts


def _is_part(name, value):
    return (
        isinstance(value, dict) and ("model_type" in value or name.endswith("_config")) and name != "per_layer_config"
    )


def _shallow(settings):
    """Keeps the first layer of each kind, and two layers at least."""
    depths = [name for name in _DEPTHS if type(settings.get(name)) is int and settings[name] > 1]
    if not depths:
        return settings
    count = settings[depths[0]]
    listed = [name for name, value in settings.items() if isinstance(value, list) and len(value) == count > 2]
    numbered = [name for name in _LAYER_NUMBERS if settings.get(name)]
    listed = [name for name in listed if name not in numbered and name != "kv_source_layers"]
    own = {int(layer): values for layer, values in (settings.get("per_layer_config") or {}).items()}
    dense = [name for name in _DENSE_LAYERS if settings.get(name)]

    def kind(layer):
        marks = [layer in settings[name] for name in numbered] + [layer < settings[name] for name in dense]
        return str([*(settings[name][layer] for name in listed), *marks, layer in own])

    kept = sorted({kind(layer): layer for layer in reversed(range(count))}.values())
    kept = kept if len(kept) > 1 else [0, 1]
    few = dict.fromkeys(depths, len(kept))
    few |= {name: [settings[name][layer] for layer in kept] for name in listed}
    few |= {name: [at for at, layer in enumerate(kept) if layer in settings[name]] for name in numbered}
    few |= {name: sum(layer < settings[name] for layer in kept) for name in dense}
    if own:
        few["per_layer_config"] = {at: own[layer] for at, layer in enumerate(kept) if layer in own}
    return settings | few


def _narrow(settings):
    small = dict(settings)
    for name, value in settings.items():
        if name in _SMALL and type(value) is int and value > 1:
            small[name] = _SMALL[name]
        elif name in _SMALL and isinstance(value, list):
            small[name] = [_SMALL[name]] * len(value)
        elif name in _GROUPED and value:
            small[name] = 2 if value == settings.get(_GROUPED[name], value) else 1
        elif value is None and name in ("head_dim", "num_key_value_heads"):
            small[name] = _SMALL.get(name, 2)
        elif name == "pad_token_id" and type(value) is int:
            small[name] = min(value, 1)
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= _TOKENS:
            small[name] = _TOKENS - 1 - sorted(set(_large_tokens(settings))).index(value)
        elif name == "per_layer_config" and value:
            small[name] = {at: _narrow(own) | _wider_heads(own) for at, own in value.items()}
        elif "drop" in name and type(value) is float:
            small[name] = 0.0
    return small


def _large_tokens(settings):
    tokens = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    return [token for token in tokens if type(token) is int and token >= _TOKENS]


def _wider_heads(own):
    return {"head_dim": 32} if "head_dim" in own else {}
