"""The tools that a request offers the model: its `tools`, which its messages may add to, load or remove."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from homeserve.api.body import Body, validate
from homeserve.api.fields.tools import (
    MAX_TOOLS,
    RUN_IT_YOURSELF,
    Choice,
    DeclaredTool,
    ToolFields,
    Tools,
    flat_name,
)
from homeserve.api.routing import not_offered
from homeserve.chat.messages import paragraphs
from homeserve.chat.requests import Message, NamedTool, Tool
from homeserve.values.errors import RequestError

_State = Literal["shown", "deferred", "removed"]


@dataclass(slots=True)
class _Entry:
    fields: ToolFields
    namespace: str
    about_namespace: str
    state: _State


class _Definitions(Body):
    tools: Tools = Field(default_factory=list)


class _Reference(Body):
    type: str = ""
    name: str = ""
    namespace: str = ""


class _Update(Body):
    """The Responses API's change of tools. It adds a definition, or a `reference` to an earlier one."""

    add: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    remove: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    replace: list[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)


class Toolbox:
    """Every method may raise RequestError."""

    def __init__(self, sent: Sequence[ToolFields], choice: Choice) -> None:
        self._choice = choice
        self._entries: dict[str, _Entry] = {}
        """By the name that the model sees. A tool that is loaded moves to the end."""
        self._hosted: list[str] = []
        self._ignored: list[str] = [*choice.unread]
        self.add(sent)

    def add(self, sent: Sequence[ToolFields]) -> list[str]:
        """Add or redefine tools, and return the names that the model would see."""
        names = []
        for entry in _flattened(sent):
            if entry.fields.hosted:
                self._hosted.append(entry.fields.type)
                continue
            names.append(name := flat_name(entry.namespace, entry.fields.name))
            if (earlier := self._entries.get(name)) and earlier.fields.tool("") != entry.fields.tool(""):
                self._ignored.append(f"tools.{name}")  # its earlier definition
            self._entries[name] = entry
        if len(self._entries) > MAX_TOOLS:
            message = f"`tools` should have at most {MAX_TOOLS} items, groups and later additions included."
            raise RequestError(message, param="tools")
        return names

    def change(self, kind: str, fields: dict[str, Any]) -> str | None:
        """Apply a content part that changes the tools, taking the keys that are used out of `fields`.

        Return the part's text for the model, or None if it is another kind of part.
        """
        match kind:
            case "additional_tools":
                self._define(fields.pop("tools", None))
            case "configuration_update":
                self._update(fields.pop("tools", None) or {})
            case "tool_addition" | "tool_removal":
                tool = fields.pop("tool", None)
                if kind == "tool_addition" and isinstance(tool, dict) and "definition" in tool:
                    self._define([tool["definition"]])
                    fields["tool"] = {n: v for n, v in tool.items() if n not in ("type", "definition")}
                else:
                    self._set_referred(tool, "shown" if kind == "tool_addition" else "removed")
            case "tool_search_output":
                return self._found(self._define(fields.pop("tools", None)))
            case "tool_reference" if isinstance(fields.get("tool_name"), str):
                return self._found([fields.pop("tool_name")])
            case _:
                return None
        return ""

    def offer(self, messages: Sequence[Message]) -> tuple[Tool, ...]:
        """The tools to show the model. A deferred one is loaded if it has been called, or is now chosen."""
        mode = self._choice.mode
        wanted = [call.name for message in messages for call in message.tool_calls]
        for name in (*wanted, *([mode.name] if isinstance(mode, NamedTool) else [])):
            if name in self._entries and self._entries[name].state == "deferred":
                self._set(name, "shown")
        # Hosted tools beside others are only ignored, since agents always send some.
        if self._hosted and mode != "none" and all(e.state != "shown" for e in self._entries.values()):
            way_out = "Leave out `defer_loading`." if self._entries else RUN_IT_YOURSELF
            raise not_offered(f"The tool {self._hosted[0][:40]!r}", way_out, param="tools")
        tools, described = [], set()
        for name, entry in self._offered().items():
            tool = entry.fields.tool(entry.namespace)
            if entry.about_namespace and entry.about_namespace not in described:
                described.add(entry.about_namespace)
                tool = replace(tool, description=paragraphs(tool.description, entry.about_namespace))
            has_grammar = entry.fields.free_text and entry.fields.format.get("definition")
            if has_grammar and mode in ("required", NamedTool(name)):
                way_out = "Leave `tool_choice` at auto, or offer a function with a schema."
                raise not_offered("Holding a custom tool to its `format`", way_out, param="tools")
            tools.append(tool)
        return tuple(tools)

    def declared(self) -> dict[str, DeclaredTool]:
        """The offered tools as the client declared them, keyed by the name that the model sees."""
        return {
            name: DeclaredTool(e.fields.name, e.namespace, e.fields.free_text, e.fields.finds_tools)
            for name, e in self._offered().items()
        }

    def ignored(self) -> list[str]:
        deferred = any(entry.state == "deferred" for entry in self._entries.values())
        return [*self._ignored, *(["tools.deferred"] if deferred else [])]

    def _offered(self) -> dict[str, _Entry]:
        among = self._choice.among
        return {
            name: entry
            for name, entry in self._entries.items()
            if entry.state == "shown" and (among is None or among & {name, entry.namespace})
        }

    def _define(self, definitions: object) -> list[str]:
        body = validate(_Definitions, {"tools": definitions})
        self._ignored += body.unread()
        return self.add(body.tools)

    def _update(self, fields: object) -> None:
        update = validate(_Update, fields)
        self._ignored += update.unread("tools")
        for entry in self._entries.values() if update.replace is not None else ():
            entry.state = "removed"
        for reference in update.remove:
            self._set_referred(reference, "removed")
        for added in (*(update.replace or ()), *update.add):
            if added.keys() == {"reference"}:
                self._set_referred(added["reference"], "shown")
            else:
                self._define([added])

    def _found(self, names: Sequence[str]) -> str:
        """Load the tools that a search has found, and word its result."""
        for name in names:
            self._set(name, "shown")
        return f"Tools found: {', '.join(names) or 'none'}."

    def _set_referred(self, fields: object, state: _State) -> None:
        reference = validate(_Reference, fields)
        self._ignored += reference.unread("tools")
        self._set(flat_name(reference.namespace, reference.name or reference.type), state)

    def _set(self, name: str, state: _State) -> None:
        """Change the state of a tool, or of all those in a namespace."""
        in_namespace = (each for each, entry in self._entries.items() if entry.namespace == name)
        names = [name] if name in self._entries else list(in_namespace)
        self._ignored += [] if names else [f"tools.{name}"]
        for each in names:
            if self._entries[each].state != state:
                self._entries[each] = replace(self._entries.pop(each), state=state)


def _flattened(tools: Sequence[ToolFields], group: _Entry | None = None) -> Iterator[_Entry]:
    for fields in tools:
        deferred = fields.defer_loading or (group and group.state == "deferred")
        state: _State = "deferred" if deferred else "shown"
        namespace, about = (group.namespace, group.about_namespace) if group else ("", "")
        if fields.type != "namespace":
            yield _Entry(fields, namespace, about, state)
            continue
        own = fields.description and f"About the {fields.name} tools: {fields.description}"
        yield from _flattened(fields.tools, _Entry(fields, fields.name, paragraphs(about, own), state))
