"""Qwen3.5, Qwen3-Coder and Nemotron 3: `<tool_call><function=N><parameter=K>V</parameter>...`."""

import re
from itertools import islice

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, offered_name, read_json_call
from homeserve.chat.syntaxes.tag_values import typed_value, value_grammar

_NAME_END = re.compile(r"[>\n]")
_PARAMETER_OPENERS = ("<parameter=", "<parameter name=")
_VALUE_CLOSER = "</parameter>"
_CALL_END = "</function>\n</tool_call>"
# How many of a tool's keys can end an unclosed value. Each is searched for at every token.
_MOST_WATCHED_KEYS = 32


class QwenTags(ToolSyntax):
    name = "qwen-tags"
    opener, closer = "<tool_call>", "</tool_call>"
    inner_opener = signature = "<function="
    markers = ("</function>", _VALUE_CLOSER)
    separator = "\n"

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        if (yield from scanner.peek("{")):  # Earlier Qwen models wrote JSON, and these may too.
            return [(yield from read_json_call(scanner, tools))]
        yield from scanner.expect(self.inner_opener, "<function name=")
        name = offered_name((yield from _read_name(scanner)), tools)
        schema, arguments = tools[name], {}
        keys = list(islice(schemas.properties_of(schema), _MOST_WATCHED_KEYS))
        while (
            yield from scanner.expect(*_PARAMETER_OPENERS, "</function>", self.closer)
        ) in _PARAMETER_OPENERS:
            key = yield from _read_name(scanner)
            key = key if key in schemas.properties_of(schema) else key.strip("\"'")
            # A value whose closer was left out ends at the call's end, or at another of the tool's keys.
            others = [f"\n<parameter={other}>" for other in keys if other != key and other not in arguments]
            text, end = yield from scanner.until(_VALUE_CLOSER, f"\n{_CALL_END}", *others)
            if end != _VALUE_CLOSER:
                scanner.put_back(end)
            arguments[key] = typed_value(text.removeprefix("\n").removesuffix("\n"), key, schema)
        return [ToolCall(name, arguments)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        members = []
        for key, value, required in schemas.members(schema, schema):
            head = lark.text(f"<parameter={key}>\n")
            body = value_grammar(lark, value, schema, _VALUE_CLOSER, "\n")
            members.append((f'{head} {body} "\\n"', required))
        opener, head = lark.markup(f"{self.opener}\n"), lark.text(f"<function={name}>\n")
        return f"{opener} {head} {lark.sequence(members)} {lark.markup(_CALL_END)}"


def _read_name(scanner: Scanner) -> Steps[str]:
    name = yield from scanner.word(_NAME_END)
    yield from scanner.accept(">")
    return name
