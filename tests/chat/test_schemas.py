"""Schemas as generators emit them, the words of a refusal, and what `strict` adds."""

import json
import re
import socket
import sys

import pytest

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message, RawRequest, Tool
from homeserve.chat.schemas.validation import check_reply, compile_failure
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Token
from tests.support.templates import BY_SYNTAX, allows, read_reply

ASK = (Message("user", "Go."),)
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def strict_error(model, schema, reply, reason="stop"):
    parser = model.prompter().prepare(RawRequest("Go.", schema=schema, strict=True)).parser()
    read_reply(parser, [reply], reason)
    try:
        check_reply(parser.unvalidated)
    except RequestError as error:
        return error
    return None


def held(model, schema, good, bad):
    prepared = model.prompter().prepare(RawRequest("Go.", schema=schema))
    good, bad = (json.dumps(value, ensure_ascii=False) for value in (good, bad))
    return allows(model, prepared, good), strict_error(model, schema, good), allows(model, prepared, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**60, 0.5),
        ({"type": "integer", "minimum": "0", "maximum": "18446744073709551615"}, 7, -1),
        ({"type": "number", "minimum": -sys.float_info.max, "maximum": 3.4e38}, 1.5, "x"),
        ({"type": "double", "minimum": 5e-324}, 0.1, 0),
        ({"type": "string", "minLength": 2.0, "maxLength": 2**31 - 1}, "ab", "a"),
        ({"type": "array", "items": {"type": "any"}, "maxItems": 2**31 - 1}, [1, "a"], 1),
        ({"type": ["String", None], "description": 3, "title": []}, None, 1),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "array", "items": [TEXT, NUMBER], "additionalItems": False}, ["a", 1], ["a", 1, 2]),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"enum": ["yes", "zq"], "not": {"const": "yes"}}, "zq", "yes"),
        (
            {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": TEXT},
            {"a": ""},
            {"b": ""},
        ),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"allOf": [{"$ref": "#/$defs/Base"}, of(b=NUMBER)]}, {"a": 1, "b": 2}, {"a": 1}),
        ({"$ref": "#/$defs/Base"} | of(b=NUMBER), {"a": 1, "b": 2}, {"b": 1}),
    ],
)
def test_what_generators_emit_is_held(model, schema, good, bad):
    schema = of(x=schema) | {"$defs": {"Base": of(a=NUMBER)}}
    assert held(model, schema, {"x": good}, {"x": bad}) == (True, None, False)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^{[a-z]+}$", "{a}", "a"),
        (r"^[^[\]]+$", "a", "["),
        (r"^[^\0]+$", "a", ""),
        (r"^[\w-.]+\@\<$", "a-.@<", "a+@<"),
        (r"^[a-c-e+--]+$", "b-e,", "d"),
        (r"^[a&&b~~]$", "&", "c"),
        (r"^][^]{2}$", "]aé", "]a"),
        (r"^[^]]+$", "a", "]"),
        (r"\A(?P<x>a{,2})\Z", "aa", "aaa"),
        (r"^\p{L}\u0041[\b\\b]$", "éAb", "1Ab"),
    ],
)
def test_javascripts_and_pythons_patterns_mean_what_they_do_there(model, pattern, good, bad):
    assert held(model, TEXT | {"pattern": pattern}, good, bad) == (True, None, False)


@pytest.mark.parametrize("name", ["qwen-tags", "arg-key", "deepseek-v4", "gemma4", "lfm2"])
def test_any_local_ref_works_in_a_syntax_that_takes_a_schema_apart(model, name):
    refs = {"b": {"$ref": "#/properties/a"}, "c": {"allOf": [{"$ref": "#/$defs/a~1b"}]}}
    tool = Tool("t", parameters=of(a=TEXT, **refs) | {"$defs": {"a/b": {"$ref": "#/properties/b"}}})
    prompter, arguments = model.prompter(BY_SYNTAX[name]), {"a": "1", "b": "2", "c": "3"}
    turn = Message("assistant", tool_calls=(ToolCall("t", arguments),))
    written = model.text(prompter.prepare(ChatRequest((*ASK, turn))).prompt.tokens)
    written = written.split("assistant:")[1].partition("<|end|>")[0]
    prepared = prompter.prepare(ChatRequest(ASK, (tool,), "required"))
    assert allows(model, prepared, written)
    assert read_reply(prepared.parser(), [written])[2] == [("t", arguments)]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (TEXT | {"pattern": "(a"}, r"unclosed group in the pattern \(a"),
        ({"type": "colour"}, "Invalid type: colour"),
        (NUMBER | {"minimum": 3, "maximum": 1}, r"minimum \(3\) is greater than maximum \(1\)"),
        ({"$ref": "#/$defs/Gone"}, "Gone' does not exist"),
        ({"$ref": "#/$defs/Bad"}, "Invalid type: shade"),
        ({"patternProperties": {"a": {}, "b": {}}}, "not disjoint"),
    ],
)
def test_a_refusal_names_the_property_and_the_reason(model, schema, words):
    whole = of(fine=TEXT, rooms={"type": "array", "items": of(lamp=schema), "minItems": 1}) | {
        "$defs": {"Bad": {"type": "shade"}}
    }
    prepared = model.prompter().prepare(ChatRequest(ASK, (Tool("light", parameters=whole),), "required"))
    error = compile_failure(prepared.reply_format.tools["light"], "light")
    assert re.search(f"of the tool `light` cannot be used at `rooms.lamp`: .*{words}", error.message)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"not": NUMBER}, "a", 1, "not"),
        ({"if": NUMBER, "then": {"minimum": 5}}, 5, 4, "minimum"),
        ({"contains": NUMBER}, [1], ["a"], "contains"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "required"),
        ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}, "maxLength"),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [1], [1, 2], "unevaluatedItems"),
        ({"oneOf": [NUMBER, {"minimum": 2}]}, 1, 3, "oneOf"),
        (TEXT | {"pattern": "^(?!_)"}, "a", "_", "pattern"),
        (TEXT | {"pattern": r"^(a*)*\1b$"}, "b", "a" * 60, "pattern"),
    ],
)
def test_a_strict_reply_that_breaks_what_no_grammar_holds_is_an_error(model, schema, good, bad, keyword):
    assert strict_error(model, of(x=schema), json.dumps({"x": good})) is None
    error = strict_error(model, of(x=schema), json.dumps({"x": bad}))
    assert (error.status, error.code) == (400, "schema_not_met")
    assert f"breaks `{keyword}` at `x`" in error.message


def test_a_strict_reply_may_be_cut_by_the_limit_but_not_by_a_stop_string(model):
    assert strict_error(model, of(x=TEXT), '{"x": "a', "length") is None
    assert "not whole JSON" in strict_error(model, of(x=TEXT), '{"x": "a').message


def test_a_call_to_a_strict_tool_is_held_back_until_it_can_be_validated(model):
    tool = Tool("t", parameters=of(x=NUMBER), strict=True)
    parser = model.prompter().prepare(ChatRequest(ASK, (tool,))).parser()
    assert parser.feed([Token(0, b'<tool_call>{"name": "t", "arguments": {"x": "a"}}</tool_call>')]) == []
    assert [call.arguments for call in parser.finish("stop")] == [{"x": "a"}]
    with pytest.raises(RequestError, match="for the tool `t` breaks `type` at `x`"):
        check_reply(parser.unvalidated)


def test_a_remote_ref_is_refused_and_never_fetched(model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = of(x={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(RequestError, match=r"a\.json"):
            model.prompter().prepare(RawRequest("Go.", schema=schema, strict=True))
        with pytest.raises(BlockingIOError):
            server.accept()
