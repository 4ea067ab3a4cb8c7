"""Small random checkpoints of every family and kind of RoPE that transformers implements."""

import json

import torch
import transformers

from tests.support.models.checkpoints import SIZES, VOCAB, save_dense, save_tokenizer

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
}


def save_family(folder, family, **changes):
    """Save a random model of the family, with all that is special about it, and return it."""
    fields = json.loads(json.dumps(FAMILIES[family] | changes))  # transformers edits them
    if family != "gemma3":
        return save_dense(folder, family, **fields)
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | fields, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
