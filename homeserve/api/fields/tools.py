"""Parse `tools` and `tool_choice`. Whatever kind of tool a client declares, the model sees a function."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, model_validator

from homeserve.api.body import Body
from homeserve.api.routing import not_offered
from homeserve.chat.requests import NamedTool, Schema, Tool, ToolChoice
from homeserve.values.errors import RequestError

MAX_TOOLS = 512
FREE_TEXT = "input"
"""The one parameter of a custom tool, which takes text where a function takes JSON."""

_OWN_KINDS = ("function", "custom", "namespace")
_RUN_IT_YOURSELF = "Offer the model a function, and have the app run it."


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def unwrapped(fields: Any) -> Any:
    """Lift the fields under `function` or `custom` to the top level, where other dialects have them."""
    match fields:
        case {"function": dict(inner)} | {"custom": dict(inner)}:
            return fields | {name: value for name, value in inner.items() if value is not None}
        case {"function": inner} if inner is not None:
            raise ValueError("should have a JSON object as its `function`")
    return fields


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool as the client declared it, which is how a call to it must be named in the reply."""

    name: str
    namespace: str = ""
    free_text: bool = False


class ToolFields(Body):
    type: str = "function"
    name: str = Field("", max_length=256)
    description: str = ""
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    format: dict[str, Any] = Field(default_factory=dict)
    tools: "list[ToolFields]" = Field([], max_length=MAX_TOOLS)

    _unwrap = model_validator(mode="before")(unwrapped)

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not (self.name or self.hosted):
            raise ValueError("should have a `function` with a `name`")
        return self

    @property
    def hosted(self) -> bool:
        """Whether this is a vendor's built-in tool, such as a web search, which has no schema."""
        return self.type not in _OWN_KINDS and self.parameters is None

    @property
    def free_text(self) -> bool:
        return self.type == "custom" and self.parameters is None

    def tool(self, namespace: str) -> Tool:
        name = flat_name(namespace, self.name)
        if not self.free_text:
            return Tool(name, self.description, self.parameters or {}, self.strict)
        text = {"type": "string"}
        if grammar := self.format.get("definition"):
            text["description"] = f"Must follow this {self.format.get('syntax', 'lark')} grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
        return Tool(name, self.description, parameters)


Tools = Annotated[list[ToolFields], Field(max_length=MAX_TOOLS)]


@dataclass(frozen=True, slots=True)
class Choice:
    mode: ToolChoice = "auto"
    among: frozenset[str] | None = None
    """The only tools that may be called. None allows all."""
    single: bool = False


def read_choice(choice: object) -> Choice:
    single = isinstance(choice, dict) and choice.get("disable_parallel_tool_use") is True
    match choice:
        case "auto" | "" | {"type": "auto"}:
            return Choice("auto", single=single)
        case "none" | {"type": "none"}:
            return Choice("none")
        case "required" | "any" | {"type": "required" | "any"}:
            return Choice("required", single=single)
        case {"allowed_tools": {"tools": list(tools), **rest}} | {"tools": list(tools), **rest}:
            mode: ToolChoice = "required" if rest.get("mode") == "required" else "auto"
            return Choice(mode, frozenset(filter(None, map(_chosen_name, tools))))
        case dict() if name := _chosen_name(choice):
            return Choice(NamedTool(name))
        case {"type": str(kind)} if kind not in (*_OWN_KINDS, "tool", "allowed_tools"):
            raise not_offered(f"The tool {kind[:30]!r}", _RUN_IT_YOURSELF, param="tool_choice")
    raise ValueError('should be auto, none, required or {"type": "function", "function": {"name": ...}}')


def _chosen_name(choice: object) -> str:
    match unwrapped(choice):
        case {"name": str(name), **rest}:
            return flat_name(str(rest.get("namespace") or ""), name)
    return ""


@dataclass(frozen=True, slots=True)
class Toolbox:
    tools: tuple[Tool, ...]
    declared: dict[str, DeclaredTool]
    """The namespaced and free-text tools, keyed by the name that the model sees."""
    ignored: list[str]


def read_tools(sent: Sequence[ToolFields], choice: Choice) -> Toolbox:
    """Convert the tools to functions. Hosted ones beside others are ignored, as agents always send some."""
    flat = list(_flattened(sent, ""))
    if len(flat) > MAX_TOOLS:
        raise RequestError(f"`tools` should have at most {MAX_TOOLS} items, groups included.", param="tools")
    hosted = [re.sub(r"[^\w.-]", "", fields.type[:40], flags=re.ASCII) for _, fields in flat if fields.hosted]
    if hosted and len(hosted) == len(flat) and choice.mode != "none":
        raise not_offered(f"The tool {hosted[0]!r}", _RUN_IT_YOURSELF, param="tools")
    ignored = [f"tools.{kind}" for kind in hosted]
    tools, declared = [], {}
    for namespace, fields in flat:
        tool = fields.tool(namespace)
        if fields.hosted or (choice.among is not None and not choice.among & {tool.name, namespace}):
            continue
        tools.append(tool)
        if namespace or fields.free_text:
            declared[tool.name] = DeclaredTool(fields.name, namespace, fields.free_text)
        if fields.free_text and fields.format.get("definition"):
            if choice.mode in ("required", NamedTool(tool.name)):
                way_out = "Leave `tool_choice` at auto, or offer a function with a schema."
                raise not_offered("Holding a custom tool to its `format`", way_out, param="tools")
            ignored.append("tools.format")
    return Toolbox(tuple(tools), declared, ignored)


def _flattened(tools: Sequence[ToolFields], namespace: str) -> Iterator[tuple[str, ToolFields]]:
    for fields in tools:
        if fields.type == "namespace":
            yield from _flattened(fields.tools, fields.name)
        else:
            yield namespace, fields
