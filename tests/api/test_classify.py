import pytest

from homeserve.access import Caller
from homeserve.api import classify as classifying
from homeserve.chat.requests import ChatRequest, Message, RawRequest, Tool
from homeserve.config.settings import Settings
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Owner


def classify(request, model, headers, default_class, highest_class, **settings):
    caller = Caller(Owner("key"), default_class, highest_class)
    return classifying.classify(request, model, headers, caller, Settings(**settings).classes)


def saying(text, **fields):
    return ChatRequest((Message("user", text),), **fields)


PLAIN = saying("Hello")
SPOKEN = saying("Lights on", tools=(Tool("intent__HassTurnOn"),))
STRUCTURED = saying("Tag this", schema={"type": "object"})
TITLE = saying("### Task:\nName this chat.\n<chat_history>\nUSER: good search queries?\n</chat_history>")
SEARCH = saying("### Task:\nDecide whether search queries are needed.")


@pytest.mark.parametrize(
    ("request_", "model", "headers", "default", "expected"),
    [
        (PLAIN, "m", {}, None, "chat"),
        (PLAIN, "voice", {}, None, "chat"),
        (PLAIN, "llama3.2:3b", {}, None, "chat"),
        (PLAIN, "llama3.2:3b:Code", {}, "voice", "code"),
        (PLAIN, "m:voice:latest", {}, None, "voice"),
        (PLAIN, "m:voice", {"x-homeserve-class": " Document"}, None, "document"),
        (PLAIN, "m", {}, "code", "code"),
        (SPOKEN, "m", {}, None, "voice"),
        (SPOKEN, "m", {}, "background", "background"),
        (saying("Hi", tools=(Tool("search_notes"),)), "m", {}, None, "chat"),
        (STRUCTURED, "m", {}, None, "document"),
        (STRUCTURED, "m", {}, "voice", "document"),
        (STRUCTURED, "m", {"x-title": "Karakeep"}, "document", "background"),
        (TITLE, "m", {}, "chat", "background"),
        (TITLE, "m:chat", {}, None, "chat"),
        (TITLE, "m", {"x-openwebui-task": "{{TASK}}"}, None, "background"),
        (SEARCH, "m", {}, None, "chat"),
        (TITLE, "m", {"x-openwebui-task": "query_generation"}, None, "chat"),
        (PLAIN, "m", {"x-openwebui-task": "TASKS.FOLLOW_UP_GENERATION"}, None, "background"),
        (PLAIN, "m", {"x-openwebui-task": ""}, None, "chat"),
        (RawRequest("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"), "m", {}, None, "code"),
        (RawRequest("a", suffix="b"), "m", {}, None, "code"),
        (RawRequest((1, 2)), "m", {}, None, "chat"),
    ],
)
def test_the_class(request_, model, headers, default, expected):
    assert classify(request_, model, headers, default, None).request_class == expected


def test_the_ceiling_lowers_and_never_raises():
    assert classify(PLAIN, "m:voice", {}, None, "code").request_class == "code"
    assert classify(PLAIN, "m:background", {}, None, "code").request_class == "background"


def test_a_speaker_lowered_by_its_key_still_does_not_wait_for_thinking():
    assert not classify(SPOKEN, "m", {}, None, "chat").thinks_by_default
    assert classify(PLAIN, "m", {}, None, "chat").thinks_by_default


def test_a_side_task_is_one_off_in_any_class():
    assert classify(TITLE, "m:chat", {}, None, None).one_off
    assert not classify(PLAIN, "m", {}, None, None).one_off


def test_an_unknown_class_lists_the_known_ones():
    with pytest.raises(RequestError, match=r"'urgent'.*voice, chat, code, document, background"):
        classify(PLAIN, "m", {"x-homeserve-class": "urgent"}, None, None)


def test_a_ceiling_goes_by_the_configured_priorities():
    assert classify(PLAIN, "m:code", {}, None, "chat").request_class == "code"
    assert (
        classify(PLAIN, "m:code", {}, None, "chat", classes={"code": {"priority": 0}}).request_class == "chat"
    )
