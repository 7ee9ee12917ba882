"""Small chat templates, one for each tool syntax, written for these tests; and a model to go with them."""

import ctypes
import functools
from dataclasses import dataclass

import llama_cpp

from homeserve.chat.events import Reasoning, Text, ToolCall
from homeserve.chat.prompts import Prompter
from homeserve.chat.template import ChatTemplate
from homeserve.engine.native.grammar import ll_tokenizer
from homeserve.engine.native.model import load_model
from homeserve.engine.tokenizer.main import read_vocabulary
from homeserve.values.geometry import Placement
from homeserve.values.jobs import Token


def with_calls(call, before="", between="", after="", answer="", reply=""):
    """`call` is Jinja that writes the call `f`; `before`, `between` and `after` surround a turn's calls."""
    return (
        "{% macro gemma(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
        "{% for k, x in v|dictsort %}{{ k }}:{{ gemma(x) }}{{ '' if loop.last else ',' }}{% endfor %}"
        "{{ '}' }}{% elif v is sequence %}"
        "[{% for x in v %}{{ gemma(x) }}{{ '' if loop.last else ',' }}{% endfor %}"
        "]{% else %}{{ v }}{% endif %}{% endmacro %}"
        "{% if tools %}<|turn|>tools:{{ tools|tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.tool_calls %}" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after
        + "{% else %}" + answer + "{{ m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + reply + "{% endif %}"
    )  # fmt: skip


NEWLINE = "{{ '\\n' }}"
JSON_CALL = "{{ {'name': f.name, 'arguments': f.arguments}|tojson }}"
HERMES_CALL = f"<tool_call>{NEWLINE}{JSON_CALL}{NEWLINE}</tool_call>"
ARGUMENTS = "{{ f.arguments|tojson }}"

PLAIN = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
BY_SYNTAX = {
    "hermes": with_calls(
        HERMES_CALL, between=NEWLINE, reply="{% if enable_thinking is false %}<think></think>{% endif %}"
    ),
    "qwen-tags": with_calls(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v|tojson if v is mapping else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between=NEWLINE,
        reply="<think>" + NEWLINE,
    ),
    "llama3": with_calls(
        "{{ {'name': f.name, 'parameters': f.arguments}|tojson }}", before="<|python_tag|>\n\n"
    ),
    "mistral": with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS, reply="{# [THINK] #}"),
    "mistral-ids": with_calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS),
    "mistral-list": with_calls(JSON_CALL, before="[TOOL_CALLS][", between=", ", after="]"),
    "gpt-oss": with_calls(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS,
        reply="{# <|channel|>analysis<|message|> #}",
    ).replace("<|end|>", "<|stop|>"),
    "gemma4": with_calls(
        "<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>", reply="{# <|channel>thought #}"
    ),
}

CONTROL = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|stop|>")
CONTROL += ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>')
ADDED += ("<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", "<table>")


@dataclass
class Model:
    """A real vocabulary, loaded in this process."""

    vocab: object

    @classmethod
    def load(cls, path):
        return cls(llama_cpp.llama_model_get_vocab(load_model(path, Placement(), vocab_only=True)))

    @functools.cached_property
    def vocabulary(self):
        return read_vocabulary(self.vocab)

    @functools.cached_property
    def ll_tokenizer(self):
        return ll_tokenizer(self.vocab)

    def prompter(self, source=PLAIN, context_tokens=100_000):
        names = {"bos_token": self.vocabulary.bos_text, "eos_token": self.vocabulary.eos_text}
        return Prompter(self.vocabulary, context_tokens, ChatTemplate(source, names))

    def piece(self, token):
        buffer = (ctypes.c_char * 256)()
        return buffer[: llama_cpp.llama_token_to_piece(self.vocab, token, buffer, 256, 0, True)]

    def text(self, tokens):
        return b"".join(map(self.piece, tokens)).decode()


def read_reply(parser, pieces, reason="stop"):
    """Feeds one piece at a time. Returns the reasoning, the text, the calls and how the reply ended."""
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    events = [event for piece in pieces for event in parser.feed([Token(0, piece)])] + parser.finish(reason)
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert len({call.id for call in calls} - {""}) == len(calls)
    return (
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        "".join(event.text for event in events if isinstance(event, Text)),
        [(call.name, call.arguments) for call in calls],
        parser.finish_reason,
    )
