"""Model families. The registry imports none of them, so it can be read without torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from stage.models.base import Model

# The keys are values of `model_type` in config.json.
FAMILIES = {
    "llama": "stage.models.llama:Llama",
    "mistral": "stage.models.mistral:Mistral",
    "ministral": "stage.models.mistral:Mistral",
    "mixtral": "stage.models.mistral:Mixtral",
    "qwen2": "stage.models.qwen:Qwen2",
    "qwen3": "stage.models.qwen:Qwen3",
    "qwen3_moe": "stage.models.qwen:Qwen3Moe",
    "gemma3": "stage.models.gemma:Gemma3",
    "gemma3_text": "stage.models.gemma:Gemma3Text",
    "phi3": "stage.models.phi:Phi3",
    "smollm3": "stage.models.smollm3:SmolLM3",
    "ouro": "stage.models.ouro:Ouro",
    "nanbeige": "stage.models.nanbeige:Nanbeige",
    "huginn_raven": "stage.models.huginn:Huginn",
}


def model_class(model_type: str) -> "type[Model]":
    return cast("type[Model]", resolve_name(FAMILIES[model_type]))
