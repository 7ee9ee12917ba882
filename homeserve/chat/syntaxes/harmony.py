"""gpt-oss: a reply is a run of messages, each with a header that names its channel and any recipient.

`<|channel|>commentary to=functions.N <|constrain|>json<|message|>{...}`; the recipient may come first.
"""

import re

from homeserve.chat.events import Reasoning, Text, ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, checked_call
from homeserve.chat.syntaxes.literals import read_object

_RECIPIENT = re.compile(r"to=([^\s<]+)")
_START = "<|start|>assistant"


class Harmony(ToolSyntax):
    name = "gpt-oss"
    opener = "to=functions."
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    signature = "<|message|>"
    one_call_a_turn = True
    has_headers = True

    @property
    def openers(self) -> tuple[str, ...]:
        return ()

    def read(self, scanner: Scanner, tools: Tools) -> Steps[None]:
        spaces = yield from scanner.spaces()
        if not (yield from scanner.peek("to=", *self.markers)):  # The answer's header has been read.
            yield Text(spaces)
            yield from scanner.relay(Text, "<|end|>")
        while True:
            parts: list[str] = []
            has_body = yield from scanner.relay(parts.append, "<|message|>")
            header = "".join(parts)
            if not has_body:
                if "<|" not in header and not scanner.cut_short:
                    yield Text(header)
                return
            if _RECIPIENT.search(header):
                scanner.put_back(f"{header}<|message|>")
                scanner.mark()
                yield from self.calls_or_text(scanner, tools)
            else:
                yield from scanner.relay(Reasoning if "analysis" in header else Text, "<|end|>")

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        header, _ = yield from scanner.until("<|message|>")
        scanner.mark()
        if not (recipient := _RECIPIENT.search(header)):
            raise MalformedCall
        return [checked_call(recipient[1], (yield from read_object(scanner)), tools)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup('<|channel|>commentary to=functions.')} {lark.text(name)}"
        return f"{head} {lark.markup(' <|constrain|>json<|message|>')} {lark.json(schema)}"

    def with_preamble(self, prompt: str, text: str) -> str:
        head, start, tail = prompt.rpartition(_START)
        return f"{head}{start}<|channel|>commentary<|message|>{text}<|end|>{_START}{tail}"
