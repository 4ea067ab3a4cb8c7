"""Small random checkpoints of every family and kind of RoPE that transformers implements."""

import json

import torch
import transformers

from tests.support.models.checkpoints import SIZES, VOCAB, randomise, save_dense, save_tokenizer

ORIGINAL = 32  # the context before RoPE was stretched, which the longer prompts exceed
PROMPTS = [[(7 * i + n) % VOCAB for i in range(n)] for n in (1, 16, 17, 90)]
LONG_PROMPTS = [[(5 * i + n) % VOCAB for i in range(n)] for n in (ORIGINAL + 1, 70)]

_STRETCHED = {"rope_theta": 500.0, "original_max_position_embeddings": ORIGINAL}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN = _STRETCHED | {"rope_type": "yarn", "factor": 8.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = _STRETCHED | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13]}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21}
SWITCHED = MIXED | {"use_sliding_window": True}
GEMMA = MIXED | {"head_dim": 24, "query_pre_attn_scalar": 40, "pad_token_id": None}
GEMMA["rope_parameters"] = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROWING = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}, "head_dim": 16}
GROUPED = {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {"moe_intermediate_size": 16, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = GROUPED | {"kv_lora_rank": 40, "q_lora_rank": 24, "num_key_value_heads": 4}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
SHARPENED = {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.2}}
# With fewer heads, ReLU would often leave several tokens with the same score of 0.
SPARSE = LATENT | {"index_n_heads": 20, "index_head_dim": 12, "index_topk": 21}
DORY = {"num_hidden_layers": 5, "n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 3}
DORY |= {"layer_types": [MIXED["layer_types"][n] for n in (0, 0, 1, 0, 1)], "sliding_window": 21}
DORY |= {"head_dim": 16, "initializer_range": 0.2, "ngpt_alpha_init": 0.3}

# The keys and the values differ in width, and there are more value heads than key heads.
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 12}
DELTA |= {"linear_value_head_dim": 8, "num_hidden_layers": 3, "head_dim": 16}
DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
MAMBA = {"n_groups": 4, "mamba_num_heads": 8, "ssm_state_size": 12, "mamba_head_dim": 8}
MAMBA |= {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]
}
MAMBA |= {"head_dim": 16, "n_routed_experts": 5, "moe_intermediate_size": 16, "chunk_size": 16}
MAMBA |= {"moe_shared_expert_intermediate_size": 24, "moe_latent_size": 32, "num_hidden_layers": 5}

HYBRIDS = {
    "qwen3_next": DELTA | SHARED_EXPERT | {"mlp_only_layers": [1]},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe": DELTA | SHARED_EXPERT,
    "nemotron_h": MAMBA | {"routed_scaling_factor": 1.5},
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 21, "rope_parameters": LINEAR},
    "ministral": MIXED | {"head_dim": 16},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32, "sliding_window": 21},
    "qwen2": SWITCHED,
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": ORIGINAL}
    | {"sliding_window": 45, "pad_token_id": None},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": None},
    "ministral3": GROWING,
    "mistral3": GROWING | {"model_type": "ministral3"},
    "gpt_oss": MIXED
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 16}
    | {"rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": LATENT | SHARPENED,
    "kimi_k25": LATENT | {"n_group": 1, "topk_group": 1},
    "deepseek_v32": SPARSE | SHARPENED,
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
    | {"head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}},
    "dory": DORY,
    "idefics3": {"model_type": "llama"},
    "qwen3_vl": {"head_dim": 16},
    "qwen3_vl_moe": EXPERTS | {"head_dim": 16},
    **HYBRIDS,
}
# These hold their text model inside one that can also see images.
WRAPPERS = {
    "gemma3": {"mm_tokens_per_image": 4},
    "mistral3": {},
    "kimi_k25": {"projection_hidden_size": 8},
    **{name: {} for name in ("qwen3_5_moe", "idefics3", "qwen3_vl", "qwen3_vl_moe")},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4, "depth": 1, "num_heads": 1}


def save_family(folder, family, **changes):
    """Save a random model of the family, with all that is special about it, and return it."""
    fields = json.loads(json.dumps(FAMILIES[family] | changes))  # transformers edits them
    if family not in WRAPPERS:
        return save_dense(folder, family, **fields)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=SIZES | fields, vision_config=dict(_VISION), **WRAPPERS[family]
    )
    randomise(model := transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
