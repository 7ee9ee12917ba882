"""Any order of messages, on templates that each make one of the demands that real ones make."""

from pathlib import Path

import pytest

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message
from tests.support.histories import NOTE, Judge, history, tool_round
from tests.support.templates import BY_SYNTAX, PLAIN

HERMES = BY_SYNTAX["hermes"]
INPUTS = {path.stem: path.read_text() for path in (Path(__file__).parents[1] / "inputs").glob("*.jinja")}


def refusing(condition):
    return (
        "{% for m in messages %}{% set before = messages[loop.index0 - 1] if not loop.first else {} %}"
        "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}{% endfor %}" + HERMES
    )


TEMPLATES = {
    **{name: INPUTS[name] for name in ("alternating", "last-system-wins", "results-inside-turn")},
    **{name: INPUTS[name] for name in ("tags-thinking", "channels")},
    **{name: BY_SYNTAX[name] for name in ("llama3", "kimi", "deepseek-v4")},
    "plain": PLAIN,
    "no system": refusing("m.role == 'system'"),
    "user first": refusing("loop.first and m.role == 'assistant'"),
    "no repeats": refusing("m.role == before.role and m.role != 'tool'"),
    "no user after a result": refusing("before.role == 'tool' and m.role in ('user', 'system')"),
    "every call answered": refusing("before.tool_calls and m.role != 'tool'"),
    "no empty answer": refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "a thought with each answer": refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "content in parts": PLAIN.replace("m.content", "m.content[0].text"),
    "system on top": "{{ messages|selectattr('role', 'eq', 'system')|map(attribute='content')|join }}"
    + PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    "no header for the model": "{% for m in messages %}{% if m.role == 'user' %}[I]{{ m.content }}[/I]"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
    "lists tools, writes no calls": "{% if tools %}List of tools: {{ tools|tojson }}{% endif %}"
    + PLAIN.replace("<|turn|>", "<|im_start|>"),
    "writes calls, lists no tools": BY_SYNTAX["deepseek"].replace("{{ tools|tojson }}", ""),
}


def user(text):
    return Message("user", text)


def turns(model, source, *messages):
    prompt = model.text(model.prompter(source).prepare(ChatRequest(messages)).prompt.tokens)
    return prompt.removeprefix("<s><|turn|>").split("<|end|><|turn|>")[:-1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_renders_whole_and_ends_in_the_models_turn(model, name):
    judge = Judge(model, TEMPLATES[name])
    assert {seed: fault for seed in range(40) if (fault := judge.fault(history(seed)))} == {}


@pytest.mark.parametrize(
    ("name", "syntax", "call"),
    [
        ("lists tools, writes no calls", "lfm2", '<|tool_call_start|>[note(text="Zq1x")]<|tool_call_end|>'),
        ("writes calls, lists no tools", "deepseek", "TOOL_NAME<｜tool▁sep｜>"),
    ],
)
def test_what_a_template_leaves_out_is_written_in_the_models_own_syntax(model, name, syntax, call):
    assert model.template(TEMPLATES[name]).syntax.name == syntax
    assert call in Judge(model, TEMPLATES[name]).prompt(ChatRequest((user("Go."), *tool_round(1)), (NOTE,)))


def test_a_template_that_takes_a_history_gets_it_unchanged(model):
    messages = (
        Message("assistant", "a"),
        user("b"),
        user("c"),
        Message("system", "d"),
        Message("assistant", "e"),
    )
    assert turns(model, PLAIN, *messages) == [f"{m.role}:{m.content}" for m in messages]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hermes", "assistant:On it.\n<tool_call>"),
        ("mistral-list", "assistant:On it.[TOOL_CALLS]["),
        ("deepseek", "assistant:On it.<｜tool▁calls▁begin｜>"),
    ],
)
def test_text_that_the_template_drops_stays_in_front_of_its_call(model, name, expected):
    turn = Message("assistant", "On it.", tool_calls=(ToolCall("note", {}), ToolCall("note", {})))
    assert turns(model, BY_SYNTAX[name], user("Go."), turn)[1].startswith(expected)


def test_gpt_oss_gets_such_text_as_commentary(model):
    source = BY_SYNTAX["gpt-oss"].replace("<|turn|>{{ m.role }}:", "<|start|>{{ m.role }}")
    turn = Message("assistant", "On it.", "Hm.", (ToolCall("note", {}),))
    assert (
        "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|><|start|>assistant to=functions.note<"
        in Judge(model, source).prompt(ChatRequest((user("Go."), turn)))
    )


def test_an_agents_note_after_a_result_starts_no_new_turn(model):
    seen = turns(model, TEMPLATES["no system"], user("Go."), *tool_round(1), Message("system", "Hurry."))
    assert seen[2:] == ["tool:Zq2x\n\nHurry."]


def test_a_result_finds_its_call_across_other_messages_and_a_missing_one_is_said_to_be(model):
    (first, first_result), (second, second_result), (third, _) = map(tool_round, (1, 3, 5))
    seen = turns(
        model, HERMES, first, second, second_result, user("Well?"), first_result, third, user("Stop.")
    )
    assert [turn for turn in seen if not turn.startswith("assistant")] == [
        "tool:Zq2x",
        "tool:Zq4x",
        "user:Well?",
        "tool:No result: the call was interrupted.",
        "user:Stop.",
    ]


@pytest.mark.parametrize(
    "sent_back",
    [
        "Hi.<|end|>",
        "<think>Hm.</think>\n\nHi.",
        "<|channel|>final<|message|>Hi.",
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi.",
    ],
)
def test_markup_sent_back_is_taken_out_of_an_answer(model, sent_back):
    assert turns(model, PLAIN, user("a"), Message("assistant", sent_back), user("b"))[1] == "assistant:Hi."


def test_an_earlier_picture_becomes_a_note(model):
    picture = Message("user", "What is it?", images=(b"png",))
    assert (
        turns(model, PLAIN, picture, user("b"))[0] == "user:[A picture, which you cannot see]\n\nWhat is it?"
    )
