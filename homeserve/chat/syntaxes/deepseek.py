"""The three generations of DeepSeek's tool-call syntax."""

import re
from collections.abc import Sequence

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import (
    Tools,
    ToolSyntax,
    WritableSyntax,
    checked_call,
    offered_name,
    to_json,
)
from homeserve.chat.syntaxes.literals import read_object
from homeserve.chat.syntaxes.tag_values import is_bare_string, typed_value, value_grammar

_NAME_CLOSER = "<｜tool▁sep｜>"
_NAME_END = re.compile(r"[<`{\n]")
_TAG_END = re.compile(r"[>\n]")
_ATTRIBUTES = re.compile(r"""name=["']?(.*?)["']?(?: string=["']?(true|false)["']?)?""")
_PARAMETER, _PARAMETER_CLOSER = "<｜DSML｜parameter", "</｜DSML｜parameter>"


class DeepSeek(WritableSyntax):
    """V3.1: `<｜tool▁call▁begin｜>N<｜tool▁sep｜>{...}<｜tool▁call▁end｜>`."""

    name = "deepseek"
    section = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    opener, closer = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    markers = (_NAME_CLOSER,)
    template_hints: tuple[str, ...] = (_NAME_CLOSER,)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        """Parse a call in this form or in R1's, which the later models sometimes still write."""
        name = yield from scanner.word(_NAME_END)
        yield from scanner.expect(_NAME_CLOSER)
        name = (yield from scanner.word(_NAME_END)) or name
        yield from scanner.spaces()
        fenced = yield from scanner.accept("```json", "```")
        call = checked_call(name, (yield from read_object(scanner)), tools)
        if fenced:
            yield from scanner.close("```")
        return [call]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return name + _NAME_CLOSER, f"function{_NAME_CLOSER}{name}"

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        before, between, after = map(lark.markup, self._around_name_and_arguments())
        return f"{before} {lark.text(name)} {between} {lark.json(schema)} {after}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        before, between, after = self._around_name_and_arguments()
        written = (before + call.name + between + to_json(call.arguments) + after for call in calls)
        return self.section[0] + self.separator.join(written) + self.section[1]

    def _around_name_and_arguments(self) -> tuple[str, str, str]:
        return self.opener, _NAME_CLOSER, self.closer


class DeepSeekR1(DeepSeek):
    """R1 and V3: the word `function` comes first, and the arguments are in a code block."""

    name = "deepseek-r1"
    signature = "```json"
    template_hints = (_NAME_CLOSER, signature)
    separator = "\n"

    def _around_name_and_arguments(self) -> tuple[str, str, str]:
        return f"{self.opener}function{_NAME_CLOSER}", "\n```json\n", f"\n```{self.closer}"


class Dsml(ToolSyntax):
    """V3.2 and V4: `<｜DSML｜invoke name="N"><｜DSML｜parameter name="K" string="true">V</...`."""

    opener, closer = "<｜DSML｜invoke", "</｜DSML｜invoke>"
    markers = (_PARAMETER, _PARAMETER_CLOSER)
    separator = "\n"

    def __init__(self, name: str, section_name: str) -> None:
        self.name = name
        self.section = f"<｜DSML｜{section_name}>", f"</｜DSML｜{section_name}>"

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        name, _ = yield from _read_attributes(scanner)
        name, arguments = offered_name(name, tools), {}
        while (yield from scanner.expect(_PARAMETER, self.closer)) == _PARAMETER:
            key, is_string = yield from _read_attributes(scanner)
            text, _ = yield from scanner.until(_PARAMETER_CLOSER)
            arguments[key] = text if is_string else typed_value(text, key, tools[name])
        return [ToolCall(name, arguments)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        members = []
        for key, value, required in schemas.members(schema, schema):
            attributes = lark.text(f' name="{key}" string="{to_json(is_bare_string(value, schema))}">')
            body = value_grammar(lark, value, schema, _PARAMETER_CLOSER)
            members.append((f'{lark.markup(_PARAMETER)} {attributes} {body} "\\n"', required))
        head = lark.text(f' name="{name}">\n')
        return f"{lark.markup(self.opener)} {head} {lark.sequence(members)} {lark.markup(self.closer)}"


def _read_attributes(scanner: Scanner) -> Steps[tuple[str, bool]]:
    """Parse the rest of an opening tag: return its `name`, and whether `string` is true."""
    found = _ATTRIBUTES.fullmatch((yield from scanner.word(_TAG_END)))
    yield from scanner.expect(">")
    return (found[1], found[2] == "true") if found else ("", False)
