"""Thought tags and efforts are learnt from templates that no list here knows."""

import pytest

from homeserve.chat.requests import ChatRequest, Message
from tests.support.templates import PLAIN, allows, read_reply

ASK = (Message("user", "Lamp on"),)


def template(turn, prompt=""):
    """`turn` writes an answer, with T for its thought and A for its text."""
    turn = turn.replace("T", "{{ m.reasoning_content }}").replace("A", "{{ m.content }}")
    turn = turn.replace("(", "{% if m.reasoning_content %}").replace(")", "{% endif %}")
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}" + turn + "{% else %}"
        "{{ m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + prompt + "{% endif %}"
    )


SWITCH = "{% if enable_thinking is false %}[go]say[.]{% else %}[go]mull[.]{% endif %}"
FAMILIES = {
    "opened by the model": (template("(<mull>T</mull>)A"), "<mull>Hm.</mull>Lit."),
    "opened by the prompt": (template("(<mull>T</mull>)A", "<mull>"), "Hm.</mull>Lit."),
    "in every turn": (template("<|mull|> T<|done|>A", "<|mull|> "), "Hm.<|done|>Lit."),
    "opened in words": (template("(T [say] )A", "Let me see: "), "Hm. [say] Lit."),
    "only mentioned": (template("A", "{# </my:reasoning> #}"), "<my:reasoning>Hm.</my:reasoning>Lit."),
    "a message of its own": (
        template("( to=me<|m|>T<|more|><|turn|>assistant:) to=you<|m|>A"),
        " to=me<|m|>Hm.<|more|><|turn|>assistant: to=you<|m|>Lit.",
    ),
    "tags made of words": (
        template("[go]mull[.]T[stop]mull[.][go]say[.]A[stop]say[.]", SWITCH),
        "Hm.[stop]mull[.][go]say[.]Lit.[stop]say[.]",
    ),
}
every_family = pytest.mark.parametrize(("source", "reply"), FAMILIES.values(), ids=FAMILIES)


@every_family
def test_the_thought_is_never_part_of_the_answer(model, source, reply):
    prepared = model.prompter(source).prepare(ChatRequest(ASK))
    assert read_reply(prepared.parser(), reply)[:2] == ("Hm.", "Lit.")


@every_family
def test_with_thinking_off_no_thought_is_left_open(model, source, reply):
    prompter = model.prompter(source)
    assert read_reply(prompter.prepare(ChatRequest(ASK, thinking=False)).parser(), "Lit.")[:2] == ("", "Lit.")
    tags, prepared = model.template(source).thought, prompter.prepare(ChatRequest(ASK, schema={"const": 1}))
    assert not tags.opened_by(model.text(prepared.prompt.tokens))
    assert allows(model, prepared, tags.answer_opener + "1")


@every_family
def test_a_raw_reply_sent_back_is_shown_as_if_it_had_been_parsed(model, source, reply):
    def prompt(answer):
        return model.prompter(source).prepare(ChatRequest((*ASK, answer, *ASK))).prompt.tokens

    assert prompt(Message("assistant", reply.replace("[stop]say[.]", ""))) == prompt(
        Message("assistant", "Lit.", "Hm.")
    )


@pytest.mark.parametrize("reply", ["</mull>Lit.", "<mull>Hm</mull>\n<mull>.</mull>Lit."])
def test_a_lone_closer_and_a_second_thought_are_not_spoken(model, reply):
    prepared = model.prompter(FAMILIES["opened by the model"][0]).prepare(ChatRequest(ASK))
    assert read_reply(prepared.parser(), reply)[1] == "Lit."


def taking_only(*efforts):
    condition = f"reasoning_effort and reasoning_effort not in {efforts}"
    return "{% if " + condition + " %}{{ raise_exception('No such effort') }}{% endif %}"


@pytest.mark.parametrize(
    ("check", "given"),
    [
        (taking_only("low", "medium", "xhigh"), ["low", "medium", "xhigh", "xhigh", "xhigh"]),
        (taking_only("low", "high", "max"), ["low", "high", "high", "max", "max"]),
        (taking_only("deep", "shallow"), [""] * 5),
        ("", ["low", "medium", "high", "high", "high"]),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(model, check, given):
    prompter = model.prompter(check + "({{ reasoning_effort }})" + PLAIN)
    for effort, expected in zip(("low", "medium", "high", "xhigh", "max"), given, strict=True):
        for wish in ({"reasoning_effort": effort}, {"template_variables": {"reasoning_effort": effort}}):
            assert f"({expected})" in model.text(prompter.prepare(ChatRequest(ASK, **wish)).prompt.tokens)
