"""Parse `tools` and `tool_choice`. Whatever kind of tool a client declares, the model sees a function."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, model_validator

from homeserve.api.body import Body
from homeserve.api.ignored import keys, path_to, unread_keys
from homeserve.api.routing import not_offered
from homeserve.chat.requests import NamedTool, Schema, Tool, ToolChoice

MAX_TOOLS = 512
FREE_TEXT = "input"
"""The one parameter of a custom tool, which takes text where a function takes JSON."""
RUN_IT_YOURSELF = "Offer the model a function, and have the app run it."

_OWN_KINDS = ("function", "custom", "namespace")
_TOOL_SEARCH = "tool_search"
_NAMING = ("type", "name", "namespace", "function.name", "custom.name")
_AMONG = ("mode", *(f"tools.{path}" for path in _NAMING))
_CHOICE_KEYS = keys(
    *_NAMING, *_AMONG, *(f"allowed_tools.{path}" for path in _AMONG), "disable_parallel_tool_use"
)


def flat_name(namespace: str, name: str) -> str:
    """The name that the model sees. Codex groups its ordinary tools under `functions`."""
    return name if namespace in ("", "functions") else f"{namespace.removesuffix('__')}__{name}"


def unwrapped(fields: Any) -> Any:
    """Lift the fields under `function` or `custom` to the top level, where other dialects have them."""
    match fields:
        case {"function": dict(inner), **outer} | {"custom": dict(inner), **outer}:
            return outer | {name: value for name, value in inner.items() if value is not None}
        case {"function": inner} if inner is not None:
            raise ValueError("should have a JSON object as its `function`")
    return fields


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool as the client declared it, which is how a call to it must be named in the reply."""

    name: str
    namespace: str = ""
    free_text: bool = False
    finds_tools: bool = False


class ToolFields(Body):
    type: str = "function"
    name: str = Field("", max_length=256)
    description: str = ""
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    format: dict[str, Any] = Field(default_factory=dict)
    input_examples: list[Any] = Field(default_factory=list)
    defer_loading: bool = False
    """The model is not shown the tool until a search or a later message loads it."""
    execution: str = "client"
    tools: "list[ToolFields]" = Field([], max_length=MAX_TOOLS)

    _unwrap = model_validator(mode="before")(unwrapped)

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.finds_tools:
            self.name = self.name or _TOOL_SEARCH
        if not (self.name or self.hosted):
            raise ValueError("should have a `function` with a `name`")
        return self

    @property
    def hosted(self) -> bool:
        """Whether this is a vendor's built-in tool, such as a web search, which has no schema."""
        return self.type not in _OWN_KINDS and (self.parameters is None or self.execution == "server")

    @property
    def finds_tools(self) -> bool:
        return self.type == _TOOL_SEARCH

    @property
    def free_text(self) -> bool:
        return self.type == "custom" and self.parameters is None

    def unread(self, path: str = "") -> Iterator[str]:
        if self.hosted:
            yield path_to(self.type, path)
            return
        yield from super().unread(path)
        if self.type not in (*_OWN_KINDS, _TOOL_SEARCH):
            yield path_to("type", path)  # it has a schema, so it is offered as a function
        if self.format and self.format != {"type": "text"}:
            yield path_to("format", path)  # a grammar is shown to the model, but not enforced
        if self.tools and self.type != "namespace":
            yield path_to("tools", path)

    def tool(self, namespace: str) -> Tool:
        name, description = flat_name(namespace, self.name), self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description}\nExamples of its arguments: {examples}".lstrip()
        if not self.free_text:
            return Tool(name, description, self.parameters or {}, self.strict)
        text = {"type": "string"}
        if grammar := self.format.get("definition"):
            text["description"] = f"Must follow this {self.format.get('syntax', 'lark')} grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
        return Tool(name, description, parameters)


Tools = Annotated[list[ToolFields], Field(max_length=MAX_TOOLS)]


@dataclass(frozen=True, slots=True)
class Choice:
    mode: ToolChoice = "auto"
    among: frozenset[str] | None = None
    """The only tools that may be called. None allows all."""
    single: bool = False
    unread: tuple[str, ...] = ()


def read_choice(choice: object) -> Choice:
    unread = unread_keys(choice, "tool_choice", _CHOICE_KEYS) if isinstance(choice, dict) else ()
    return replace(_choice(choice), unread=tuple(unread))


def _choice(choice: object) -> Choice:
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
            return Choice(mode, frozenset(filter(None, map(chosen_name, tools))))
        case dict() if name := chosen_name(choice):
            return Choice(NamedTool(name))
        case {"type": str(kind)} if kind not in (*_OWN_KINDS, "tool", "allowed_tools"):
            raise not_offered(f"The tool {kind[:30]!r}", RUN_IT_YOURSELF, param="tool_choice")
    raise ValueError('should be auto, none, required or {"type": "function", "function": {"name": ...}}')


def chosen_name(choice: object) -> str:
    match unwrapped(choice):
        case {"name": str(name), **rest}:
            return flat_name(str(rest.get("namespace") or ""), name)
    return ""
