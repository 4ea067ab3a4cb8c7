"""The OpenAPI document. Bodies come from the classes that check them, and replies from a file."""

from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from router.http import control
from router.protocols.bodies.schemas import Object
from router.protocols.chat.body import ChatBody
from router.protocols.completions.body import CompletionBody
from router.protocols.messages.body import CountTokensBody, MessagesBody
from router.protocols.responses.body import ResponsesBody
from router.protocols.tokenizing import DetokenizeBody, TokenizeBody
from router.text.conversation import Json

_BODIES: dict[str, type[Object]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/cluster/scale": control.ScaleBody,
    "/v1/load_lora_adapter": control.LoadAdapterBody,
    "/v1/unload_lora_adapter": control.UnloadAdapterBody,
    "/update_weights_from_disk": control.UpdateWeightsBody,
}


class _NullMeansTheDefault(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().default_schema(schema)
        default = {"default": found.pop("default")} if "default" in found else {}
        is_nullable = {"type": "null"} in found.get("anyOf", ())
        return (found if is_nullable else {"anyOf": [found, {"type": "null"}]}) | default

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def describe_api(version: str) -> Json:
    document: Json = yaml.safe_load(files("router.http").joinpath("openapi.yaml").read_bytes())
    references, bodies = models_json_schema(
        [(body, "validation") for body in _BODIES.values()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_NullMeansTheDefault,
    )
    for path, body in _BODIES.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    for path, methods in document["paths"].items():
        error = "MessageError" if path.startswith("/v1/messages") else "Error"
        for operation in methods.values():
            operation["responses"]["default"] = {"$ref": f"#/components/responses/{error}"}
    document["components"]["schemas"] |= bodies["$defs"]
    document["info"]["version"] = version
    return document
