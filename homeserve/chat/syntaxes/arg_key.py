"""GLM, Laguna, Ling and Spark: `<tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`.

Some of them put a line break between the tags.
"""

import re

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, offered_name, read_json_call
from homeserve.chat.syntaxes.tag_values import typed_value, value_grammar

_NAME_END = re.compile(r"[<\n]")
_BREAK = '"\\n"?'


class ArgKey(ToolSyntax):
    name = "arg-key"
    name_closer = ""

    def __init__(self, suffix: str = "") -> None:
        """`suffix` is appended to the name of every tag."""
        self.opener, self.closer = _pair("tool_call", suffix)
        self._key, self._value = _pair("arg_key", suffix), _pair("arg_value", suffix)
        self.signature = self._key[0]
        self.markers = (*self._key, *self._value, self.name_closer)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        if (yield from scanner.peek("{")):
            return [(yield from read_json_call(scanner, tools))]
        name, arguments = offered_name((yield from scanner.word(_NAME_END)), tools), {}
        yield from scanner.accept(self.name_closer)
        while (yield from scanner.expect(self._key[0], self.closer)) != self.closer:
            key, _ = yield from scanner.until(self._key[1])
            yield from scanner.expect(self._value[0])
            text, _ = yield from scanner.until(self._value[1])
            arguments[key.strip()] = typed_value(text, key.strip(), tools[name])
        return [ToolCall(name, arguments)]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return (name + self.name_closer + self._key[0],)

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        members = []
        for key, value, required in schemas.members(schema, schema):
            named = f"{lark.markup(self._key[0])} {lark.text(key)} {lark.markup(self._key[1])} {_BREAK}"
            body = f"{lark.markup(self._value[0])} {value_grammar(lark, value, schema, self._value[1])}"
            members.append((f"{named} {body} {_BREAK}", required))
        head = f"{lark.markup(self.opener)} {lark.text(name)} {lark.markup(self.name_closer)} {_BREAK}"
        return f"{head} {lark.sequence(members)} {lark.markup(self.closer)} {_BREAK}"


class Hunyuan(ArgKey):
    """Hunyuan's Hy3: each tag has a suffix, one more ends the name, and a pair encloses all the calls."""

    name = "arg-key-hy3"
    name_closer = "<tool_sep:opensource>"

    def __init__(self) -> None:
        super().__init__(":opensource")
        self.section = _pair("tool_calls", ":opensource")


def _pair(name: str, suffix: str) -> tuple[str, str]:
    return f"<{name}{suffix}>", f"</{name}{suffix}>"
