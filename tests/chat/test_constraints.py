"""Grammars are run by the worker's own matcher, over a real vocabulary."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message, NamedTool, RawRequest, Tool
from homeserve.kinds.text.worker.grammar import GrammarConstraint
from homeserve.values.errors import RequestError
from tests.support.templates import BY_SYNTAX, PLAIN, allows, read_reply

SOURCES = {"generic": PLAIN, **BY_SYNTAX}
ASK = (Message("user", "Go."),)
LIGHT = Tool(
    "light",
    parameters={
        "$defs": {"Spot": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}},
        "properties": {
            "name": {"type": "string"},
            "mode": {"enum": ["on", "off", "1"]},
            "level": {"type": "integer", "minimum": 0, "maximum": 100},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "rooms": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
            "spot": {"$ref": "#/$defs/Spot"},
            "either": {"anyOf": [{"type": "string", "format": "entity_id"}, {"type": "null"}]},
            "area": {"type": "string", "enum": []},
        },
        "required": ["name", "level"],
    },
)
CLOCK = Tool("clock")
TAGS = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["tags"],
}
VALUE_CLOSERS = {"arg-key-hy3": b"</arg_value:opensource>", "deepseek-v3.2": b"</", "deepseek-v4": b"</"}
every_template = pytest.mark.parametrize("name", SOURCES)


def random_reply(model, prepared, seed):
    """What a model with no sense at all writes under the grammar. It leans towards closing what is open."""
    rng, vocabulary = np.random.default_rng(seed), model.vocabulary
    lean = np.zeros(vocabulary.size, np.float32)
    lean[[*vocabulary.tags().values(), *vocabulary.tokenize('"]}')]] = 4
    constraint, ends, pieces = (
        GrammarConstraint(model.ll_tokenizer, prepared.grammar),
        model.vocab.end_tokens(),
        [],
    )
    closer = VALUE_CLOSERS.get(prepared.reply_format.syntax.name, b"\n</parameter>")
    written = b""
    for _ in range(5000):
        logits = lean + rng.gumbel(size=len(lean)).astype(np.float32)
        begun = max(n for n in range(len(closer)) if written.endswith(closer[:n]))
        logits[vocabulary.tokenize(chr(closer[begun]))] += 12 if begun else 4
        logits[vocabulary.control["｜DSML｜"]] += 12 * written.endswith(b"</")
        constraint.mask(logits)
        token = int(logits.argmax())
        # <|end|> ends this vocabulary's replies, but only a message in gpt-oss's.
        if token in ends and (b"analysis" not in written or b"<|end|>" in written):
            return read_reply(prepared.parser(), pieces)
        constraint.accept(token)
        pieces.append(model.piece(token))
        written += pieces[-1]
    raise AssertionError(f"no end in sight: {written[-200:]}")


def check_light(arguments):
    assert isinstance(arguments.pop("name"), str)
    assert arguments.pop("level") in range(101)
    assert arguments.pop("mode", "on") in ("on", "off", "1")
    assert re.fullmatch("[0-9]{2}", arguments.pop("code", "00"))
    assert all(isinstance(room, str) for room in arguments.pop("rooms", []))
    assert arguments.pop("spot", {"x": True}) in ({"x": True}, {"x": False})
    assert isinstance(arguments.pop("either", None), str | None)
    assert not arguments


@every_template
@pytest.mark.parametrize("choice", ["required", NamedTool("light")], ids=["required", "named"])
@pytest.mark.parametrize("thinking", [None, True])
def test_a_forced_call_is_valid_whatever_the_model_wants(model, name, choice, thinking):
    request = ChatRequest(ASK, (LIGHT, CLOCK), choice, thinking=thinking)
    prepared = model.prompter(SOURCES[name]).prepare(request)
    for seed in range(6):
        _, text, calls, end = random_reply(model, prepared, seed)
        assert (text, end) == ("", "tool_calls")
        assert choice == "required" or [tool for tool, _ in calls] == ["light"]
        for tool, arguments in calls:
            if tool == "light":
                check_light(arguments)
            else:
                assert arguments == {}


@every_template
@pytest.mark.parametrize("thinking", [None, True])
def test_a_structured_answer_is_bare_valid_json(model, name, thinking):
    prepared = model.prompter(SOURCES[name]).prepare(ChatRequest(ASK, schema=TAGS, thinking=thinking))
    thoughts = ""
    for seed in range(8):
        thought, text, _, end = random_reply(model, prepared, seed)
        assert (list(json.loads(text)), text[0], end) == (["tags"], "{", "stop")
        thoughts += thought
    assert bool(thoughts) == bool(
        thinking and name in ("hermes", "qwen-tags", "mistral", "gpt-oss", "gemma4")
    )


@pytest.mark.parametrize("name", [name for name in BY_SYNTAX if name not in ("llama3", "gpt-oss")])
def test_the_grammar_allows_calls_as_the_template_itself_writes_them(model, name):
    calls = (ToolCall("light", {"name": "a b", "mode": "on", "level": 30}), ToolCall("clock", {}))
    prompter = model.prompter(SOURCES[name])
    history = prompter.prepare(ChatRequest((*ASK, Message("assistant", tool_calls=calls))))
    written = model.text(history.prompt.tokens).split("assistant:")[1].partition("<|end|>")[0]
    assert allows(model, prompter.prepare(ChatRequest(ASK, (LIGHT, CLOCK), "required")), written)
    single = ChatRequest(ASK, (LIGHT, CLOCK), "required", parallel_tool_calls=False)
    assert not allows(model, prompter.prepare(single), written)


def test_a_forced_boolean_may_be_spelled_as_the_template_prints_it(model):
    tool = Tool("t", parameters={"properties": {"on": {"type": "boolean"}}})
    prepared = model.prompter(SOURCES["qwen-tags"]).prepare(ChatRequest(ASK, (tool,), "required"))
    call = "<tool_call>\n<function=t>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
    assert allows(model, prepared, call) and read_reply(prepared.parser(), [call])[2] == [("t", {"on": True})]


def test_with_a_schema_and_optional_tools_the_model_may_call_or_answer(model):
    prepared = model.prompter().prepare(ChatRequest(ASK, (CLOCK,), schema=TAGS))
    assert allows(model, prepared, '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')
    assert allows(model, prepared, '{"tags": []}')
    assert not allows(model, prepared, "Noon.")


def of(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object"}, '{"a": [1, {}], "b":null}', '{"a":  1}'),
        (
            TAGS | {"$schema": "http://json-schema.org/draft-07/schema#"},
            '{"tags": ["a"]}',
            '{"tags": [], "x": 1}',
        ),
        (TAGS | {"additionalProperties": True}, '{"tags": [], "x": 1}', "{}"),
        (of(a={"type": "string", "format": "jinja2"}), '{"a": "x"}', '{"a": 1}'),
        (of(a={"type": "string", "nullable": True}), '{"a": null}', '{"a": 1}'),
        (of(a={"type": "String", "required": True, "description": None}), '{"a": "x"}', '{"a": 1}'),
        (of(a={"type": "string", "pattern": "^(?!_)[a-z_]+$"}), '{"a": "x"}', '{"a": 1}'),
        (of(a={"type": "integer", "minimum": 0, "exclusiveMinimum": True}), '{"a": 1}', '{"a": 0}'),
        (of(a={"oneOf": [{"type": "number"}, {"type": "integer"}]}), '{"a": 1}', '{"a": "x"}'),
        (of(a={}) | {"required": ["a", "b"]}, '{"a": 1, "b": 2}', '{"a": 1}'),
        (
            of(type={"type": "string"}, pattern={"const": None}),
            '{"type": "x", "pattern": null}',
            '{"type": 1}',
        ),
        ({"allOf": [of(a={"type": "integer"}), of(b={"type": "integer"})]}, '{"a": 1, "b": 2}', '{"a": "x"}'),
        (of(a={"$ref": "#"}), '{"a": {"a": {}}}', '{"a": 1}'),
    ],
)
def test_odd_schemas_are_tolerated(model, schema, good, bad):
    prepared = model.prompter().prepare(RawRequest("Go.", schema=schema))
    assert allows(model, prepared, good)
    assert not allows(model, prepared, bad)


KEYWORDS = st.sampled_from(
    [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "const",
        "anyOf",
        "allOf",
        "$ref",
        "$defs",
        "nullable",
        "a",
    ]
)
NONSENSE = st.recursive(
    st.sampled_from([None, True, 1, "", "a", "string", "array", "object", "#", "#/$defs/a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("name", ["qwen-tags", "gemma4"])
def test_nonsense_in_a_schema_gives_a_grammar_or_a_400_but_never_a_traceback(model, name):
    prompter = model.prompter(SOURCES[name])

    @settings(max_examples=150)
    @given(st.dictionaries(KEYWORDS, NONSENSE, max_size=4), st.booleans())
    def check(schema, nested):
        tool = Tool("a", parameters=of(a=schema) if nested else schema)
        try:
            assert prompter.prepare(ChatRequest(ASK, (tool,), schema=schema)).grammar
        except RequestError as error:
            assert error.code == "invalid_schema"

    check()


@pytest.mark.parametrize("name", ["qwen-tags", "gemma4", "hermes", "arg-key", "lfm2"])
@pytest.mark.parametrize("value", ["", "Küche 🦔", 'a "b" \\ c', "<think>", "/x/"])
def test_names_and_choices_may_hold_any_text(model, name, value):
    key = f"key {value}".strip().replace(">", "")
    tool = Tool("a.b-c", parameters=of(**{key: {"enum": [value]}}) | {"required": [key]})
    prepared = model.prompter(SOURCES[name]).prepare(ChatRequest(ASK, (tool,), NamedTool(tool.name)))
    assert random_reply(model, prepared, 0)[2] == [(tool.name, {key: value})]
