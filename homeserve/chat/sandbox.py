"""Run a chat template, which is untrusted code, in Jinja's sandbox with Hugging Face's extensions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from homeserve.chat.requests import Message, Tool

RESERVED_VARIABLES = frozenset(("messages", "tools", "add_generation_prompt", "bos_token", "eos_token"))
"""The template variables that a request cannot set."""


class TemplateRefusal(Exception):
    """The template called `raise_exception` to reject the conversation."""


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's interface

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateRefusal(str(message))


def _to_json(value: Any, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither sorts keys nor escapes HTML: models were trained without."""
    return json.dumps(value, indent=indent, **{"ensure_ascii": False, **options})


def compile_template(source: str) -> Template:
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment.from_string(source)


@dataclass(frozen=True, slots=True)
class Renderer:
    """Renders a template, passing it the messages in the same JSON form as Hugging Face does."""

    template: Template
    token_names: Mapping[str, str]
    """`bos_token` and `eos_token`."""
    content_in_parts: bool = False
    """The template wants a list of typed parts where others take a string."""
    thought_always: bool = False
    """The template needs a reasoning field on every answer, even an empty one."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        generation_prompt: bool = True,
    ) -> str:
        given: dict[str, Any] = {"date_string": f"{datetime.now():%d %b %Y}"}
        given |= {name: value for name, value in (variables or {}).items() if name not in RESERVED_VARIABLES}
        given |= {"messages": [self._message_json(message) for message in messages], **self.token_names}
        if tools:
            given["tools"] = [{"type": "function", "function": function_json(tool)} for tool in tools]
        return self.template.render(given | {"add_generation_prompt": generation_prompt})

    def _message_json(self, message: Message) -> dict[str, Any]:
        """Convert a message, leaving out empty fields, because templates test whether a key is present."""
        content = [{"type": "text", "text": message.content}] if self.content_in_parts else message.content
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if message.reasoning or (self.thought_always and message.role == "assistant"):
            fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            fields["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in message.tool_calls
            ]
        if message.role == "tool":
            fields |= {"tool_call_id": message.tool_call_id, "name": message.name}
        return fields


def function_json(tool: Tool) -> dict[str, Any]:
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    parameters |= {key: value for key, value in tool.parameters.items() if value is not None}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}
