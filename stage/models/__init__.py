"""Model families. The registry imports none of them, so it can be read without torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from stage.models.base import Model

# The keys are values of `model_type` in config.json.
FAMILIES = {
    "llama": "stage.models.llama:Llama",
    "mistral": "stage.models.mistral:Mistral",
    "qwen2": "stage.models.qwen:Qwen2",
    "qwen3": "stage.models.qwen:Qwen3",
    "ouro": "stage.models.ouro:Ouro",
    "nanbeige": "stage.models.nanbeige:Nanbeige",
    "huginn_raven": "stage.models.huginn:Huginn",
}


def model_class(model_type: str) -> "type[Model]":
    return cast("type[Model]", resolve_name(FAMILIES[model_type]))
