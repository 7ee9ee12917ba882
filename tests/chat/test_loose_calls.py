"""Calls as models really write them. Every reply is read whole and a byte at a time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.chat.reply import ReplyFormat, ReplyParser
from homeserve.chat.syntaxes import SYNTAXES
from homeserve.chat.thinking import THINK
from tests.support.templates import read_reply

SYNTAX = {syntax.name: syntax for syntax in SYNTAXES}
TOOLS = {"note": {"properties": {"text": {"type": "string"}, "pin": {"type": "boolean"}}}}
LEEKS = [("note", {"text": "leeks"})]
JSON = '{"name": "note", "arguments": {"text": "leeks"}}'
TAGS = "<function=note>\n<parameter=text>\nleeks\n</parameter>\n</function>"


def read(name, reply, reason="stop", **options):
    reply_format = ReplyFormat(thought=THINK, syntax=SYNTAX[name], tools=TOOLS, **options)
    whole = read_reply(ReplyParser(reply_format), [reply], reason)
    assert read_reply(ReplyParser(reply_format), [bytes([b]) for b in reply.encode()], reason) == whole
    return whole


@pytest.mark.parametrize("before", ["", "Saving it.\n\n"])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", JSON),
        ("hermes", f"{JSON}\n</tool_call>"),
        ("hermes", json.dumps(json.loads(JSON), indent=2)),
        ("hermes", f"<tool_call>{JSON}"),
        ("hermes", f"<tool_call>{JSON}}}</tool_call>"),
        ("hermes", f"<tool_call>{JSON[:-1]}</tool_call>"),
        ("hermes", "<tool_call>{'name': 'note', 'arguments': {'text': 'leeks',},}</tool_call>"),
        ("hermes", "<tool_call>{name: “functions.note”, arguments: {text: “leeks”}}</tool_call>"),
        ("hermes", '<tool_call>{"arguments": "{\\"text\\": \\"leeks\\"}", "name": "note"}</tool_call>'),
        ("llama3", '{"type": "function", "name": "note", "parameters": {"text": "leeks"}}'),
        ("qwen-tags", f"{TAGS}\n</tool_call>"),
        ("qwen-tags", TAGS),
        ("qwen-tags", f"<tool_call>{JSON}</tool_call>"),
        ("qwen-tags", '<tool_call><function="note"><parameter name="text">leeks</parameter></tool_call>'),
        ("qwen-tags", "<tool_call>\n<function=note>\n<parameter=text>\nleeks\n</function>\n</tool_call>"),
        ("gemma4", 'call:note{text:<|"|>leeks<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:note{text="leeks"}<tool_call|>'),
        ("gemma4", "<|tool_call>call:note(text='leeks')<tool_call|>"),
        ("gemma4", '<|tool_call>call:note{<|"|>text<|"|>: "leeks"}<tool_call|>'),
        ("mistral", 'note[ARGS]{"text": "leeks"}'),
        ("mistral", '[TOOL_CALLS]note{"text": "leeks"}'),
        ("mistral-list", f"[{JSON}]"),
        ("arg-key", "note\n<arg_key>text</arg_key>\n<arg_value>leeks</arg_value>\n</tool_call>"),
        ("deepseek", '<｜tool▁call▁begin｜>note<｜tool▁sep｜>{"text": "leeks"}<｜tool▁call▁end｜>'),
        ("deepseek-r1", 'function<｜tool▁sep｜>note\n```json\n{"text": "leeks"}\n```'),
        (
            "deepseek-v4",
            "<｜DSML｜invoke name='note'><｜DSML｜parameter name=text>leeks"
            "</｜DSML｜parameter></｜DSML｜invoke>",
        ),
        ("kimi", 'functions.note:3<|tool_call_argument_begin|>{"text": "leeks"}<|tool_call_end|>'),
        ("lfm2", '[note(text="leeks")]'),
        ("lfm2", f"<|tool_call_start|>[{JSON}]<|tool_call_end|>"),
    ],
)
def test_a_call_with_a_slip_in_it_is_still_a_call(name, call, before):
    assert read(name, before + call) == ("", before.strip(), LEEKS, "tool_calls")


@pytest.mark.parametrize(("name", "call"), [("hermes", JSON), ("qwen-tags", TAGS)])
def test_a_code_block_holds_a_call_only_where_it_opens_the_reply(name, call):
    block = f"```json\n{call}\n```"
    assert read(name, f"{block}\n{block}") == ("", "", LEEKS * 2, "tool_calls")
    example = f"For example:\n\n{block}\nLike that."
    assert read(name, example) == ("", example, [], "stop")


@pytest.mark.parametrize("name", SYNTAX)
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_text_that_only_resembles_a_call_is_left_alone(name, reason):
    text = 'note this\n  [note](a.html)\n{"name": "note", "size": 1\n```\nx\n```\ncall: me\nno'
    text = text.replace('"note"', '"Ann"') if name == "llama3" else text
    assert read(name, text, reason) == ("", text, [], reason)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("'don't'", "don't"),
        (r"'it\'s \"so\"'", 'it\'s "so"'),
        ('"say "hi" now"', 'say "hi" now'),
        (r'"\d+ \u00e9 \ud83e\udd94 \\"', "\\d+ é 🦔 \\"),
        (r'<|"|>C:\new "x"<|"|>', r'C:\new "x"'),
    ],
)
def test_quotes_and_escapes(written, text):
    assert read("gemma4", f"<|tool_call>call:note{{text:{written}}}<tool_call|>")[2] == [
        ("note", {"text": text})
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, st.sampled_from([{}, {"indent": 1}, {"ensure_ascii": False}]))
def test_proper_json_means_what_it_says(value, style):
    call = json.dumps({"name": "note", "arguments": {"x": value}}, **style)
    assert read("hermes", f"<tool_call>{call}</tool_call>")[2] == [("note", {"x": value})]


def test_endless_nesting_is_text():
    reply = '<tool_call>{"name": "note", "arguments": ' + "[" * 2000
    assert read("hermes", reply)[1:3] == (reply, [])


def test_a_value_with_no_closer_ends_at_the_tools_next_key():
    text = "a\n</function>\n<parameter=x>"
    reply = f"<function=note>\n<parameter=text>\n{text}\n<parameter=pin>\nTrue\n</parameter></function>"
    assert read("qwen-tags", reply)[2] == [("note", {"text": text, "pin": True})]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", f"<tool_call>{JSON}</tool_call>"),
        ("qwen-tags", TAGS),
        ("arg-key", "<tool_call>note<arg_key>text</arg_key><arg_value>leeks</arg_value></tool_call>"),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_turn_ends_there(name, call):
    def thinking(reply, reason="stop"):
        return read(name, reply, reason, in_thought=True)

    assert (
        thinking(f"Hm.\n{call}") == thinking(f"Hm.\n{call}\n</think>\n") == ("Hm.", "", LEEKS, "tool_calls")
    )
    assert thinking(f"Hm. {call}</think>No.") == (f"Hm. {call}", "No.", [], "stop")
    assert thinking(f"Hm. {call}</think>{call}") == (f"Hm. {call}", "", LEEKS, "tool_calls")
    assert thinking(f"Hm. {call}", "length") == (f"Hm. {call}", "", [], "length")
