"""Small chat templates, one for each tool syntax, written for these tests; and a model to go with them."""

import functools
from dataclasses import dataclass, field

import numpy as np

from homeserve.chat.events import Reasoning, Text, ToolCall
from homeserve.chat.prompts import Prompter
from homeserve.chat.template import ChatTemplate
from homeserve.kinds.text.worker.grammar import GrammarConstraint
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.values.engine import Placement
from homeserve.values.jobs import Token
from tests.support.shaped import Vocabulary, write_shape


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
BARE_VALUE = "{{ v if v is string else v|tojson }}"
ARG_KEY_CALL = (
    "<tool_call$>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key$>{{ k }}</arg_key$>"
    "<arg_value$>" + BARE_VALUE + "</arg_value$>{% endfor %}</tool_call$>"
)
DEEPSEEK_SECTION = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}


def dsml(section):
    return with_calls(
        '<｜DSML｜invoke name="{{ f.name }}">\n{% for k, v in f.arguments.items() %}'
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string)|tojson }}">' + BARE_VALUE
        + "</｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>" + NEWLINE,
        before=f"<｜DSML｜{section}>\n",
        after=f"</｜DSML｜{section}>",
    )  # fmt: skip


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
    "arg-key": with_calls(ARG_KEY_CALL.replace("$", "")),
    "arg-key-hy3": with_calls(
        ARG_KEY_CALL.replace("{{ f.name }}", "{{ f.name }}<tool_sep$>\n").replace("$", ":opensource"),
        before="<tool_calls:opensource>\n",
        between=NEWLINE,
        after="</tool_calls:opensource>",
    ),
    "deepseek": with_calls(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + ARGUMENTS + "<｜tool▁call▁end｜>",
        **DEEPSEEK_SECTION,
    ),
    "deepseek-r1": with_calls(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        + ARGUMENTS
        + "\n```<｜tool▁call▁end｜>",
        between=NEWLINE,
        **DEEPSEEK_SECTION,
    ),
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "kimi": with_calls(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "lfm2": with_calls(
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v|tojson if v is string else v }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
}

CONTROL = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|stop|>")
CONTROL += ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
CONTROL += ("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>")
CONTROL += ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "｜DSML｜", "<｜tool▁sep｜>")
CONTROL += tuple(f"<｜tool▁{what}▁{end}｜>" for what in ("call", "calls") for end in ("begin", "end"))
ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>')
ADDED += ("<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", "<table>")
ADDED += ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


@dataclass
class Model:
    """A real vocabulary, loaded in this process."""

    vocab: LlamaVocab
    _pieces: dict = field(default_factory=dict)

    @classmethod
    def load(cls, path):
        return cls(LlamaVocab(load_model(path, Placement(), vocab_only=True)))

    @functools.cached_property
    def vocabulary(self):
        return self.vocab.for_prompts()

    @functools.cached_property
    def ll_tokenizer(self):
        return self.vocab.for_grammars()

    def template(self, source):
        return _template(source, self.vocabulary.bos_text, self.vocabulary.eos_text)

    def prompter(self, source=PLAIN, context_tokens=100_000):
        return Prompter(self.vocabulary, context_tokens, self.template(source))

    def piece(self, token):
        if token not in self._pieces:
            self._pieces[token] = self.vocab.piece(token)
        return self._pieces[token]

    def text(self, tokens):
        return b"".join(map(self.piece, tokens)).decode()


@functools.cache
def _template(source, bos_text, eos_text):
    return ChatTemplate(source, {"bos_token": bos_text, "eos_token": eos_text})


def write_tagged_model(folder):
    """One token a byte, and a token for every family's tags."""
    return Model.load(
        write_shape("tiny-dense", folder / "tags.gguf", Vocabulary(control=CONTROL, added=ADDED))
    )


def allows(model, prepared, text):
    constraint = GrammarConstraint(model.ll_tokenizer, prepared.grammar)
    for token in [*model.vocabulary.tokenize(text), model.vocab.end_tokens()[0]]:
        logits = np.zeros(model.vocabulary.size, np.float32)
        constraint.mask(logits)
        if logits[token]:
            return False
        constraint.accept(token)
    return True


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
