"""Model families. The registry imports none of them, so it can be read without torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from stage.models.base import Model

# The keys are values of `model_type` in config.json.
FAMILIES = {
    "llama": "dense.llama:Llama",
    "mistral": "dense.mistral:Mistral",
    "ministral": "dense.mistral:Mistral",
    "ministral3": "dense.mistral:Ministral3",
    "mistral3": "dense.mistral:Mistral3",
    "qwen2": "dense.qwen:Qwen2",
    "qwen3": "dense.qwen:Qwen3",
    "qwen3_vl": "dense.qwen:Qwen3VL",
    "idefics3": "dense.idefics:Idefics3",
    "gemma3": "dense.gemma:Gemma3",
    "gemma3_text": "dense.gemma:Gemma3Text",
    "phi3": "dense.phi:Phi3",
    "smollm3": "dense.smollm3:SmolLM3",
    "mixtral": "experts.mixtral:Mixtral",
    "qwen3_moe": "experts.qwen:Qwen3Moe",
    "qwen3_vl_moe": "experts.qwen:Qwen3VLMoe",
    "gpt_oss": "experts.gpt_oss:GptOss",
    "deepseek_v3": "experts.deepseek:DeepseekV3",
    "deepseek_v32": "experts.deepseek:DeepseekV32",
    "kimi_k2": "experts.deepseek:DeepseekV3",
    "kimi_k25": "experts.kimi:KimiK25",
    "glm4_moe": "experts.glm:Glm4Moe",
    "glm_moe_dsa": "experts.glm:GlmMoeDsa",
    "minimax_m2": "experts.minimax:MiniMaxM2",
    "qwen3_next": "hybrid.qwen:Qwen3Next",
    "qwen3_5": "hybrid.qwen:Qwen35",
    "qwen3_5_text": "hybrid.qwen:Qwen35Text",
    "qwen3_5_moe": "hybrid.qwen:Qwen35Moe",
    "qwen3_5_moe_text": "hybrid.qwen:Qwen35MoeText",
    "nemotron_h": "hybrid.nemotron:NemotronH",
    "ouro": "looped.ouro:Ouro",
    "nanbeige": "looped.nanbeige:Nanbeige",
    "huginn_raven": "looped.huginn:Huginn",
    "dory": "looped.dory:Dory",
}


def model_class(model_type: str) -> "type[Model]":
    return cast("type[Model]", resolve_name(f"{__name__}.{FAMILIES[model_type]}"))
