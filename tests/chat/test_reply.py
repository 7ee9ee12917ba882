import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.chat.events import Text
from homeserve.chat.reply import ReplyFormat, ReplyParser
from homeserve.chat.scanner import Scanner
from homeserve.chat.syntaxes import SYNTAXES
from homeserve.chat.thinking import ANALYSIS_CHANNEL, THINK
from homeserve.values.jobs import Token
from tests.support.templates import read_reply

SYNTAX = {syntax.name: syntax for syntax in SYNTAXES}
TOOLS = {"add": {"properties": {"item": {"type": "string"}, "count": {"type": "integer"}}}}
FIRST = ("add", {"item": 'oat "milk"\n🦔', "count": 2})
SECOND = ("add", {"item": "7"})
A, B = '{"item": "oat \\"milk\\"\\n🦔", "count": 2}', '{"item": "7"}'
ARG_KEY = (
    '<tool_call$>add@\n<arg_key$>item</arg_key$>\n<arg_value$>oat "milk"\n🦔</arg_value$>\n'
    "<arg_key$>count</arg_key$><arg_value$>2</arg_value$>\n</tool_call$>\n"
    "<tool_call$>add@<arg_key$>item</arg_key$><arg_value$>7</arg_value$></tool_call$>"
)
DSML = (
    '<｜DSML｜invoke name="add">\n'
    '<｜DSML｜parameter name="item" string="true">oat "milk"\n🦔</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="count" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="item" string="true">7</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n"
)

TWO_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "add", "arguments": {A}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "add", "arguments": {B}}}\n</tool_call>',
    "qwen-tags": '<tool_call>\n<function=add>\n<parameter=item>\noat "milk"\n🦔\n</parameter>\n'
    "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=add>\n<parameter=item>\n7\n</parameter>\n</function>\n</tool_call>",
    "llama3": f'{{"name": "add", "parameters": {A}}}; {{"name": "add", "parameters": {B}}}',
    "mistral": f"[TOOL_CALLS]add[ARGS]{A}[TOOL_CALLS]add[ARGS]{B}",
    "mistral-ids": f"[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{A}[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{B}",
    "mistral-list": f'[TOOL_CALLS] [{{"name": "add", "arguments": {A}}}, '
    f'{{"name": "add", "arguments": {B}}}]',
    "gpt-oss": f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{A}<|end|>"
    f"<|start|>assistant to=functions.add<|channel|>commentary json<|message|>{B}",
    "gemma4": '<|tool_call>call:add{count:2,item:<|"|>oat "milk"\n🦔<|"|>}<tool_call|>'
    '<|tool_call>call:add{item:<|"|>7<|"|>}<tool_call|>',
    "arg-key": ARG_KEY.replace("$", "").replace("@", ""),
    "arg-key-hy3": f"<tool_calls$>\n{ARG_KEY}\n</tool_calls$>".replace("@", "<tool_sep$>").replace(
        "$", ":opensource"
    ),
    "deepseek": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{A}<｜tool▁call▁end｜>"
    f"<｜tool▁call▁begin｜>add<｜tool▁sep｜>{B}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-r1": "<｜tool▁calls▁begin｜>"
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{A}\n```<｜tool▁call▁end｜>\n"
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{B}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.2": f"<｜DSML｜function_calls>\n{DSML}</｜DSML｜function_calls>",
    "deepseek-v4": f"<｜DSML｜tool_calls>\n{DSML}</｜DSML｜tool_calls>",
    "kimi": "<|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{A}<|tool_call_end|>"
    f"<|tool_call_begin|>functions.add:1<|tool_call_argument_begin|>{B}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "lfm2": """<|tool_call_start|>[add(item='oat "milk"\\n🦔', count=2), add(item="7")]<|tool_call_end|>""",
}
every_syntax = pytest.mark.parametrize("name", SYNTAX)


def parser_for(name, **options):
    thought = ANALYSIS_CHANNEL if name == "gpt-oss" else THINK
    return ReplyParser(ReplyFormat(thought=thought, syntax=SYNTAX[name], **{"tools": TOOLS, **options}))


def plain(**options):
    return ReplyParser(ReplyFormat(**options))


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


def test_characters_split_across_tokens_arrive_whole_on_interleaved_streams():
    greeting = "Grüße 🦔 晩ご飯"
    whole, cut = plain(), plain()
    seen = {whole: "", cut: ""}
    for index, piece in enumerate(bytewise(greeting)):
        for parser in [whole, cut] if index < len("Grüße ".encode()) + 2 else [whole]:
            seen[parser] += "".join(event.text for event in parser.feed([Token(0, piece)]))
    assert (seen[whole], whole.finish("stop")) == (greeting, [])
    assert (seen[cut], cut.finish("length")) == ("Grüße ", [Text("\ufffd")])


def test_no_part_of_a_stop_string_is_sent():
    parser = plain(stop=("==fin==",))
    sent = [parser.feed([Token(0, piece)]) for piece in (b"soup=", b"=fi", b"n==x", b"more")]
    assert sent == [[Text("soup")], [], [], []]
    assert (parser.stopped, parser.stop_string, parser.token_count) == (True, "==fin==", 3)
    assert (parser.finish("length"), parser.finish_reason) == ([], "stop")


def test_half_a_stop_string_is_released_at_the_end():
    assert read_reply(plain(stop=("==fin==",)), ["soup=", "=f"], "length") == ("", "soup==f", [], "length")


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_reply_ends_at_the_stop_string_completed_first(pieces, stops):
    text = "".join(pieces)
    expected = text
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, hits))]
            break
    assert read_reply(plain(stop=tuple(stops)), pieces)[1] == expected


def test_stop_strings_leave_thoughts_and_calls_alone():
    reply = f"<think>one\ntwo</think>{TWO_CALLS['hermes']}"
    assert read_reply(parser_for("hermes", stop=("\n",)), [reply]) == (
        "one\ntwo",
        "",
        [FIRST, SECOND],
        "tool_calls",
    )


def test_stray_control_tokens_are_hidden_unless_they_are_stop_strings():
    hidden = frozenset({b"<|pad|>"})
    assert read_reply(plain(hidden=hidden), ["a", "<|pad|>", "b"])[1] == "ab"
    assert read_reply(plain(hidden=hidden, stop=("<|pad|>",)), ["a", "<|pad|>", "b"])[1] == "a"


@pytest.mark.parametrize(
    ("opening", "reply", "thought", "answer"),
    [
        ("", "\n<think>\nHm.\n\nYes.\n</think>\n\nFour.", "Hm.\n\nYes.", "Four."),
        ("<think>", "Hm.\n</think>\n\nFour.", "Hm.", "Four."),
        ("<think>", "Still going", "Still going", ""),
        ("", "<think>\n\n</think>\n\nFour.", "", "Four."),
        ("", "  A <think> tag opens a thought.\n", "", "  A <think> tag opens a thought.\n"),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(opening, reply, thought, answer):
    assert read_reply(plain(thought=THINK, in_thought=bool(opening)), bytewise(reply))[:2] == (
        thought,
        answer,
    )


def test_gpt_oss_channels_are_told_apart_without_tools_too():
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    assert read_reply(parser_for("gpt-oss", tools={}), bytewise(reply)) == ("Hm.", "Four.", [], "stop")


@every_syntax
def test_two_calls_are_read_wherever_the_reply_is_split(name):
    reply = TWO_CALLS[name].encode()
    for cut in range(len(reply)):
        assert read_reply(parser_for(name), [reply[:cut], reply[cut:]]) == (
            "",
            "",
            [FIRST, SECOND],
            "tool_calls",
        )


@every_syntax
def test_a_call_cut_by_the_limit_is_dropped_and_the_one_before_it_kept(name):
    reply = TWO_CALLS[name]
    for cut in range(reply.rindex("add"), reply.rindex("7") + 1):
        assert read_reply(parser_for(name), [reply[:cut]], "length") == ("", "", [FIRST], "length")


@every_syntax
def test_a_call_to_a_tool_that_was_not_offered_is_text(name):
    _, text, calls, end = read_reply(parser_for(name, tools={"other": {}}), [TWO_CALLS[name]])
    assert ("oat" in text, calls, end) == (True, [], "stop")


@every_syntax
def test_only_the_first_call_is_sent_when_one_was_asked_for(name):
    assert read_reply(parser_for(name, single_call=True), [TWO_CALLS[name]])[2] == [FIRST]


@pytest.mark.parametrize(("forced", "calls"), [(True, [FIRST, SECOND]), (False, [FIRST, SECOND] * 2)])
def test_repeating_a_forced_call_ends_the_reply(forced, calls):
    parser = parser_for("hermes", forced=forced)
    assert read_reply(parser, [TWO_CALLS["hermes"] * 2]) == ("", "", calls, "tool_calls")
    assert parser.stopped == forced


@every_syntax
@settings(max_examples=40)
@given(data=st.data())
def test_even_a_garbled_reply_reads_the_same_wherever_it_is_split(name, data):
    calls = TWO_CALLS[name]
    cuts = st.integers(0, len(calls))
    scraps = st.builds(lambda a, b: calls[a:b], cuts, cuts) | st.sampled_from(
        [calls, "<think>", "</think>", " \n", "\\", '"', "'", "```", "é", "END"]
    )
    reply = "".join(data.draw(st.lists(scraps, max_size=4)))
    reason = data.draw(st.sampled_from(["stop", "length"]))
    options = {"stop": ("END",), "in_thought": data.draw(st.booleans())}
    whole, split = (read_reply(parser_for(name, **options), p, reason) for p in ([reply], bytewise(reply)))
    assert whole == split


@pytest.mark.parametrize(
    "body",
    ['{"name": "add", "arguments": {"count": NaN}}', '{"name": "add", "arguments": [1]}', "{oops}", "hi"],
)
def test_a_broken_call_is_passed_on_as_text(body):
    reply = f"<tool_call>{body}</tool_call>"
    assert read_reply(parser_for("hermes"), bytewise(reply)) == ("", reply, [], "stop")


def test_text_before_a_call_is_kept_and_an_argument_may_quote_the_closing_tag():
    reply = 'On it.\n\n<tool_call>{"name": "add", "arguments": {"item": "</tool_call>}"}}</tool_call>\n'
    assert read_reply(parser_for("hermes"), bytewise(reply))[1:3] == (
        "On it.",
        [("add", {"item": "</tool_call>}"})],
    )


def test_llama_streams_json_that_is_not_a_call():
    assert parser_for("llama3").feed([Token(0, b'{"tags": [')]) == [Text('{"tags": [')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '"true"', '"true"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "light", "light"),
        ({}, "30", 30),
    ],
)
def test_a_tag_value_takes_its_type_from_the_schema(schema, text, value):
    parser = parser_for("qwen-tags", tools={"add": {"properties": {"x": schema}}})
    reply = f"<tool_call><function=add><parameter=x>\n{text}\n</parameter></function></tool_call>"
    assert read_reply(parser, [reply])[2] == [("add", {"x": value})]


@every_syntax
@pytest.mark.parametrize("place", ["answer", "call", "thought"])
def test_the_work_of_parsing_is_linear(name, place, monkeypatch):
    """Every reading step scans only the unread text, so the sum of its lengths bounds the work."""
    scanned = []

    def watched(scanner):
        scanned.append(len(scanner.__dict__["unread"]))
        return scanner.__dict__["unread"]

    monkeypatch.setattr(
        Scanner, "unread", property(watched, lambda s, text: s.__dict__.update(unread=text)), False
    )
    head = "" if place == "answer" else TWO_CALLS[name].partition("oat")[0]

    def work(unit, chars):
        scanned.clear()
        read_reply(parser_for(name, in_thought=place == "thought"), [head + unit * (chars // len(unit))])
        return sum(scanned)

    for unit in ("x", " ", "<", "{", '\\"', "add and so on\n", TWO_CALLS[name]):
        assert work(unit, 6_000) < 6 * work(unit, 1_500), unit
