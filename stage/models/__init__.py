"""Model families. The registry imports none of them, so it can be read without torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from stage.models.base import Model

# By the `model_type` in config.json.
FAMILIES = {
    "llama": "stage.models.llama:Llama",
    "ouro": "stage.models.ouro:Ouro",
}


def family(model_type: str) -> "type[Model]":
    return cast("type[Model]", resolve_name(FAMILIES[model_type]))
