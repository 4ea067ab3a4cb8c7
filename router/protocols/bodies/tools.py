"""What the APIs share about tools: their declarations, the choice among them, and past calls."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from router.errors import ApiError
from router.protocols.bodies.json_text import parse_json
from router.protocols.bodies.schemas import Object
from router.text.conversation import Json, Tool, ToolOffer
from router.text.json_schema import as_list

Mode = Literal["none", "auto", "required"]
ChoiceType = Literal[Mode, "function", "custom", "allowed_tools"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
TOOL_LIST = Field(max_length=4096, fail_fast=True)


def from_mode(choice: object) -> object:
    """Let a mode alone stand for a tool choice of that type."""
    return {"type": choice} if isinstance(choice, str) else choice


def _check_parameters(schema: Json) -> Json:
    if "object" not in as_list(schema.get("type", "object")):
        raise ValueError("its type should be object")
    if not isinstance(schema.get("properties", {}), dict):
        raise ValueError("its properties should be an object")
    return schema


Parameters = Annotated[Json, AfterValidator(_check_parameters)]


class Function(Object):
    name: ToolName
    description: str | None = None
    parameters: Parameters = Field({"type": "object", "properties": {}})
    strict: bool = False
    _path: str = ""  # within `tools`, if that is not its index

    @property
    def declaration(self) -> Json:
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function}


def offer_tools(
    functions: Sequence[Function],
    schema_field: str,
    mode: Mode,
    names: Sequence[str | None] | None,
    may_call_several: bool | None,
) -> ToolOffer:
    """Check a tool choice, which may leave only `names`. `schema_field` is a path within a tool."""
    tools: dict[str, Tool] = {}
    for number, each in enumerate(functions):
        if each.name in tools:
            raise ApiError(400, f"tools.{number}: another tool is named {each.name} too", "tools")
        place = f"tools.{each._path or number}.{schema_field}"
        tools[each.name] = Tool(each.name, each.parameters, each.strict, place)
    for name in names or ():
        if name not in tools:
            problem = "it needs a name" if name is None else f"no tool is named {name[:128]!r}"
            raise ApiError(400, f"tool_choice: {problem}", "tool_choice")
    allowed = [t for t in tools.values() if mode != "none" and (names is None or t.name in names)]
    if mode == "required" and not allowed:
        raise ApiError(
            400, "tool_choice: a call is required, but there are no tools", "tool_choice"
        )
    declarations = [each.declaration for each in functions]
    return ToolOffer(declarations, allowed, mode == "required", may_call_several)


def as_object(arguments: str | Json, *, may_be_cut: bool = False) -> Json:
    """Decode a call's arguments. Text that is not an object is wrapped in one, and so is kept."""
    if isinstance(arguments, dict):
        return arguments
    try:
        decoded = parse_json(arguments or "{}", may_be_cut=may_be_cut)
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"invalid_json": arguments}
