"""The start of a chat's next prompt is foreseen from its last reply."""

from dataclasses import replace

import pytest

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import AnsweredChat, ChatRequest, Message, Tool
from tests.chat.test_thinking import FAMILIES
from tests.support.templates import BY_SYNTAX, PLAIN

ASK = Message("user", "Lamp on")
REPLY = Message("assistant", "It is <|turn|> lit.", "Hm.")
KEEPS_THOUGHTS = FAMILIES["opened by the prompt"][0]


def foresee(model, source, request, reply, sent_back=None, **more):
    """The next turn, and the text of the real next prompt that it leaves to be read."""
    prompter = model.prompter(source, **more)
    next_turn = prompter.next_turn(AnsweredChat(request, reply))
    new = [Message("tool", "New", tool_call_id=call.id) for call in reply.tool_calls] or [
        Message("user", "New")
    ]
    messages = (*request.messages, sent_back or reply, *new)
    tokens = prompter.prepare(replace(request, messages=messages)).prompt.tokens
    assert tokens[: len(next_turn.tokens)] == next_turn.tokens
    return next_turn, model.text(tokens[len(next_turn.tokens) :])


@pytest.mark.parametrize("syntax", BY_SYNTAX)
@pytest.mark.parametrize("calls", [(), (ToolCall("lamp", {"on": True}, "call_1"),)], ids=["answer", "call"])
def test_all_but_the_new_message_is_foreseen(model, syntax, calls):
    request = ChatRequest((ASK,), tools=(Tool("lamp"),))
    next_turn, rest = foresee(model, BY_SYNTAX[syntax], request, replace(REPLY, tool_calls=calls))
    assert rest.startswith("tool:New" if calls else "user:New")
    assert not next_turn.guessed


@pytest.mark.parametrize("earlier_thought", ["", "Well."])
def test_a_thought_is_expected_back_from_a_client_that_has_sent_one(model, earlier_thought):
    request = ChatRequest((ASK, Message("assistant", "Which?", earlier_thought), ASK))
    sent_back = REPLY if earlier_thought else replace(REPLY, reasoning="")
    next_turn, rest = foresee(model, KEEPS_THOUGHTS, request, REPLY, sent_back)
    assert (next_turn.guessed, rest.startswith("user:New")) == (not earlier_thought, True)


def test_a_long_chat_is_trimmed_as_its_next_turn_will_be(model):
    request = ChatRequest((ASK, replace(REPLY, reasoning="")) * 40 + (ASK,), truncate=True)
    assert foresee(model, PLAIN, request, REPLY, context_tokens=600)[1].startswith("user:New")


def test_a_template_is_seen_to_rewrite_turns_if_it_thinks_or_moves_text(model):
    moving = PLAIN.replace("{{ m.content }}", "{% if loop.last %}Mind the rules. {% endif %}{{ m.content }}")
    assert [model.template(each).rewrites_turns for each in (PLAIN, KEEPS_THOUGHTS, moving)] == [
        False,
        True,
        True,
    ]
