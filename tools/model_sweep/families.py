"""What some families need beyond their defaults: to have the layers of their checkpoints, or to run small."""

NAMED = {
    "AutoModelForCausalLM": "qwen3_5_text qwen3_5_moe_text gemma4_text llama4_text deepseek_v3 deepseek_v32 glm4_moe"
    " glm_moe_dsa kimi_linear nemotron_h mamba2 phi3 olmo3",
    "AutoModelForImageTextToText": "qwen3_5 qwen3_vl",
}
"""The families that must run whole, and that tools/bench_models.py times."""

DECODERS = [
    "bert",
    "bert-generation",
    "big_bird",
    "camembert",
    "data2vec-text",
    "electra",
    "ernie",
    "megatron-bert",
    "rembert",
    "roberta",
    "roberta-prelayernorm",
    "roc_bert",
    "roformer",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
    "reformer",
]
"""Encoders, whose causal language models must be told that they are decoders."""

PARTS = {"musicgen": "decoder", "musicgen_melody": "decoder", "gemma3n": "text_config"}
"""The part of the configuration that makes the causal language model, where the whole does not, or needs timm."""

_GEMMA4 = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4 |= {"final_logit_softcapping": 30.0}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
_INDEXER |= {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 2}
_QWEN3_VL = {"out_hidden_size": 4096}
_WINDOW_AND_FULL = ["sliding_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

RELEASED = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere_compass_text": {
        "layer_types": _WINDOW_AND_FULL * 20,
        "rope_parameters": dict.fromkeys(_WINDOW_AND_FULL, _ROPE),
        "logit_scale": 0.25,
    },
    "dbrx": {"attn_config": {"rope_theta": 500000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 128, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "gemma4": {"text_config": _GEMMA4, "vision_config": {}},
    "gemma4_text": _GEMMA4,
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 30},
    "qwen3_vl": {"text_config": {"intermediate_size": 12288, "num_key_value_heads": 8}, "vision_config": _QWEN3_VL},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}
"""Settings at full size, given to the configuration before it is cut down."""

_MROPE = {"rope_parameters": {"mrope_section": [2, 3, 3]}}
_HALF_MROPE = {"rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
_VISION = {"patch_size": 4, "num_position_embeddings": 16}
_DEEPSTACK = {"vision_config": _VISION | {"deepstack_visual_indexes": [0]}, "text_config": _MROPE}
_SHARING = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": [*_WINDOW_AND_FULL, "full_attention"]}
_GEMMA3N = _SHARING | {"intermediate_size": [48] * 3, "activation_sparsity_pattern": [0.95, 0.0, 0.0]}
_LOOPED = {"num_hidden_layers": 4, "layer_types": ["hybrid_sliding", "hybrid"] * 2, "n_layers_per_attn_res_block": 1}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ZAMBA |= {"attention_hidden_size": 64, "attention_head_dim": 32}

SMALL = {
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "codegen": {"n_head": 4},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dory": {
        "initializer_range": 1.0,  # the unit of its scales, which noise would otherwise make chaotic
        "num_hidden_layers": 3,
        "layer_types": [*_WINDOW_AND_FULL, "full_attention"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
    },
    "dots3_note": {"text_config": {"head_dim": 32}},
    "dots3_note_text": {"head_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"vision_config": {"patch_size": 8}, "mm_tokens_per_image": 4},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {
        "vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 8},
        "text_config": _SHARING | {"per_layer_config": {1: {"head_dim": 32}, 2: {"head_dim": 32}}},
    },
    "git": {"vision_config": {"patch_size": 16}},
    "got_ocr2": {"vision_config": {"patch_size": 4, "output_channels": 8}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 4, "H_cycles": 2, "L_cycles": 1},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2} | _LOOPED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_layers": None,
        "kv_source_layers": None,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "llama4": {
        "vision_config": {
            "patch_size": 8,
            "intermediate_size": 128,
            **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
        }
    },
    "mamba2": {"num_heads": 4},
    "minimax_m3_vl_text": {"index_n_heads": 1, "index_block_size": 2, "index_topk_blocks": 2},
    "pegasus_x": {"block_size": 4, "num_global_tokens": 2},
    "qwen3_5": {"vision_config": _VISION, "text_config": _HALF_MROPE},
    "qwen3_5_moe": {"vision_config": _VISION, "text_config": _HALF_MROPE},
    "qwen3_5_moe_text": _HALF_MROPE,
    "qwen3_5_text": _HALF_MROPE,
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0},
    "t5": {"decoder_start_token_id": 0},
    "vit": {"patch_size": 8},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "n_mamba_heads": 4},
}
"""Settings that go over the small ones."""
