"""The fields that make a reply fit a format, in OpenAI's and in vLLM's spellings."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from router.errors import ApiError
from router.protocols.bodies.json_text import parse_json
from router.protocols.bodies.schemas import Object
from router.text.conversation import Json, OutputFormat

ANY_OBJECT = {"type": "object"}


def _parse_text(schema: Any) -> Any:
    return parse_json(schema) if isinstance(schema, str) else schema


JsonSchema = Annotated[Json, BeforeValidator(_parse_text, Json | str)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class SchemaHolder(Object):
    json_schema: JsonSchema = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None

    def formats(self) -> Iterator[OutputFormat]:
        place = "response_format"
        if self.type == "json_object":
            yield OutputFormat("json", ANY_OBJECT, place)
        elif self.type == "json_schema":
            if self.json_schema is None:
                raise ApiError(400, f"{place}.json_schema: Field required", place)
            yield OutputFormat("json", self.json_schema.json_schema, f"{place}.json_schema.schema")


class StructuredOutputs(Object):
    json_schema: JsonSchema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False

    @model_validator(mode="after")
    def _refuse_other_options(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f"{name[:64]} is not supported; leave it out")
        return self


class FormatFields(Object):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def output_format(self) -> OutputFormat | None:
        given = [each for each in self._formats() if each.value is not None]
        if len(given) > 1:
            message = f"{given[0].place} and {given[1].place} each set the format; keep one"
            raise ApiError(400, message, given[1].place.partition(".")[0])
        return given[0] if given else None

    def _formats(self) -> Iterator[OutputFormat]:
        if self.response_format:
            yield from self.response_format.formats()
        if given := self.structured_outputs:
            any_object = ANY_OBJECT if given.json_object else None
            yield OutputFormat("json", any_object, "structured_outputs.json_object")
            yield OutputFormat("json", given.json_schema, "structured_outputs.json")
            yield OutputFormat("regex", given.regex, "structured_outputs.regex")
            yield OutputFormat("choice", given.choice, "structured_outputs.choice")
            yield OutputFormat("grammar", given.grammar, "structured_outputs.grammar")
        yield OutputFormat("json", self.guided_json, "guided_json")
        yield OutputFormat("regex", self.guided_regex, "guided_regex")
        yield OutputFormat("choice", self.guided_choice, "guided_choice")
        yield OutputFormat("grammar", self.guided_grammar, "guided_grammar")
