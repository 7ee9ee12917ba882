"""A model's chat template, and what rendering sample conversations reveals about it."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from homeserve.chat import messages as repairs
from homeserve.chat.events import ToolCall
from homeserve.chat.messages import Conversation
from homeserve.chat.reply import ReplyFormat, ReplyParser
from homeserve.chat.requests import Message, Tool
from homeserve.chat.sandbox import compile_template
from homeserve.chat.syntaxes import SYNTAXES
from homeserve.chat.syntaxes.base import ToolSyntax
from homeserve.chat.thinking import thought_tags
from homeserve.values.jobs import Token

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""For a model that comes with no template."""

_RULES = Message("system", "SampleRules")
_QUESTION = Message("user", "SampleQuestion")
_ANSWER = Message("assistant", "SampleAnswer")
_CALL = ToolCall("sample_tool", {"room": "hall"}, "call00001")
_TOOL = Tool(
    _CALL.name,
    "SampleDescription",
    {"properties": {"room": {"type": "string", "description": "A room."}}, "required": ["room"]},
)
_ROUND = [
    _QUESTION,
    Message("assistant", tool_calls=(_CALL,)),
    Message("tool", "SampleResult", tool_call_id=_CALL.id, name=_CALL.name),
]


class ChatTemplate:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` has `bos_token` and `eos_token`. Raises if a plain chat does not render."""
        self.source = source
        self._template = compile_template(source)
        self._token_names = token_names
        sample = self._render([_QUESTION], (), True, {})
        if _QUESTION.content not in sample:
            raise ValueError("it leaves the user's message out of the prompt")

        self.thought = thought_tags(source)
        self.asks_for_thought = bool(self.thought and self.thought.opener in sample)
        """Its own instructions tell the model to think, and no switch takes them away."""
        self.syntax = self._recognise_syntax()
        """None if it has no tool calls that can be read back."""
        self._takes_first_system = _RULES.content in (
            self._sample([_RULES, *_ROUND], [_TOOL]) if self.syntax else self._sample([_RULES, _QUESTION])
        )
        self._takes_later_system = _RULES.content in self._sample([_QUESTION, _ANSWER, _RULES, _QUESTION])

    def render(
        self,
        messages: Conversation,
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        generation_prompt: bool,
    ) -> str:
        if not self.syntax:
            messages = repairs.with_tools_as_text(messages, [_tool_json(tool)["function"] for tool in tools])
            tools = ()
        elif self.syntax.one_call_a_turn:
            messages = repairs.with_one_call_a_turn(messages)
        messages = repairs.with_system_placed(
            messages, first=self._takes_first_system, later=self._takes_later_system
        )
        return self._render(messages, tools, generation_prompt, variables)

    def _render(
        self,
        messages: Conversation,
        tools: Sequence[Tool],
        generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        given: dict[str, Any] = {"date_string": f"{date.today():%d %b %Y}"}
        given |= {name: value for name, value in variables.items() if name != "tools"}
        given |= {"messages": [_message_json(message) for message in messages], **self._token_names}
        if tools:
            given["tools"] = [_tool_json(tool) for tool in tools]
        return self._template.render(given | {"add_generation_prompt": generation_prompt})

    def _sample(self, messages: Conversation, tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(messages, tools, True, {})
        except Exception:  # Failing in any way is an answer: it cannot render such a conversation.
            return ""

    def _recognise_syntax(self) -> ToolSyntax | None:
        text = self._sample(_ROUND, [_TOOL])
        if _TOOL.description not in text or _ROUND[-1].content not in text:
            return None
        turn = text.partition(_QUESTION.content)[2]
        for syntax in SYNTAXES:
            if syntax.telltale in turn and syntax.opener in turn:
                parser = ReplyParser(ReplyFormat(syntax=syntax, tools={_TOOL.name: _TOOL.parameters}))
                events = parser.feed([Token(0, turn[turn.index(syntax.opener) :].encode())])
                if any(
                    isinstance(event, ToolCall) and event.arguments == _CALL.arguments for event in events
                ):
                    return syntax
        return None


def _message_json(message: Message) -> dict[str, Any]:
    """Templates test whether a key is present, so an empty field is left out."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= {"reasoning_content": message.reasoning, "thinking": message.reasoning}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        fields |= {"tool_call_id": message.tool_call_id, "name": message.name}
    return fields


def _tool_json(tool: Tool) -> dict[str, Any]:
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    parameters |= {key: value for key, value in tool.parameters.items() if value is not None}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
