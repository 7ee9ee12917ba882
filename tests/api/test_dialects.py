"""Bodies to neutral orders, with no daemon."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.api.ollama import requests as ollama
from homeserve.api.openai import requests as openai
from homeserve.chat.events import Text, ToolCall
from homeserve.chat.requests import ANY_JSON_OBJECT, Message, NamedTool, RawRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Sampling

HELLO = [{"role": "user", "content": "Hello"}]


def order(dialect, **fields):
    return dialect(fields)


def chat(**fields):
    return order(openai.chat, **{"messages": HELLO, **fields})


def test_nulls_and_unknown_fields_mean_the_defaults():
    nulls = dict.fromkeys([*openai.ChatFields.model_fields, "max_completion_tokens"]) | {"messages": HELLO}
    lenient = chat(**nulls, user="01J", service_tier="flex", metadata={"a": 1})
    assert replace(lenient, formatter=None) == replace(chat(), formatter=None)
    assert chat().sampling == Sampling()


def test_every_sampling_field_arrives_in_both_dialects():
    fields = {
        "temperature": 1,
        "top_k": 7.0,
        "top_p": 0.5,
        "min_p": 0.1,
        "seed": 42.0,
        "repeat_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "logit_bias": {"9": -100},
        "ignore_eos": True,
    }
    expected = Sampling(1, 7, 0.5, 0.1, 42, 1.1, 0.2, -0.3, ((9, -100),), True)
    assert chat(**fields).sampling == expected
    assert order(ollama.chat, messages=HELLO, options=fields).sampling == expected


@pytest.mark.parametrize("seed", [0, -2, 2**32 - 1, 2**64])
def test_any_seed_but_minus_one_is_a_seed(seed):
    assert 0 <= chat(seed=seed).sampling.seed < 2**64


def test_reply_limits():
    assert chat(max_tokens=5.0).max_tokens == 5
    assert chat(max_tokens=5, max_completion_tokens=6).max_tokens == 6
    assert chat(max_tokens=5, max_completion_tokens=None).max_tokens == 5
    assert chat(max_tokens=-1).max_tokens is None
    assert order(ollama.generate, prompt="a", options={"num_predict": -2}).max_tokens is None


def test_stop_is_a_string_or_a_list_and_an_empty_one_is_dropped():
    assert chat(stop="end").request.stop == ("end",)
    assert chat(stop=["", "a", None, "b"]).request.stop == ("a", "b")


def test_history_as_clients_send_it():
    calls = [
        {"id": "a", "function": {"name": "add", "arguments": '{"item": "milk"}'}},
        {"id": "b", "function": {"name": "add", "arguments": '{"item": "br'}},
        {"function": {"name": "add", "arguments": {"item": "tea"}}},
    ]
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}],
        },
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "tool_name": "add", "content": "done"},
    ]
    parsed = (
        ToolCall("add", {"item": "milk"}, "a"),
        ToolCall("add", {}, "b"),
        ToolCall("add", {"item": "tea"}),
    )
    assert chat(messages=messages).request.messages == (
        Message("system", "One.\nTwo."),
        Message("assistant", "", "Hm.", parsed),
        Message("tool", "done", tool_call_id="a", name="add"),
    )


@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning_effort": "high"}, True, "high"),
        ({"reasoning": {"effort": "low"}}, True, "low"),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None),
        ({"think": True}, True, None),
    ],
)
def test_thinking_switches(fields, thinking, effort):
    request = chat(**fields).request
    assert (request.thinking, request.reasoning_effort) == (thinking, effort)


def test_formats_and_tool_choices():
    schema = {"type": "array"}
    assert chat(response_format={"type": "text"}).request.schema is None
    assert chat(response_format={"type": "json_object"}).request.schema == ANY_JSON_OBJECT
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert chat(response_format=wrapped).request.schema == schema
    assert order(ollama.chat, messages=HELLO, format="json").request.schema == ANY_JSON_OBJECT
    assert order(ollama.chat, messages=HELLO, format="").request.schema is None
    named = {"type": "function", "function": {"name": "add"}}
    assert chat(tool_choice=named).request.tool_choice == NamedTool("add")


@pytest.mark.parametrize(("sent", "read"), [("a", "a"), (["a"], "a"), ([1, 2], (1, 2)), ([[1, 2]], (1, 2))])
def test_prompts(sent, read):
    assert order(openai.completion, prompt=sent).request == RawRequest(read)


def test_generate_uses_the_template_unless_told_not_to():
    templated = order(ollama.generate, prompt="a", system="b").request
    assert templated.messages == (Message("system", "b"), Message("user", "a"))
    assert order(ollama.generate, prompt="a", raw=True).request == RawRequest("a")
    assert order(ollama.generate, prompt="a", template="{{ .Prompt }}").request == RawRequest("a")
    assert order(ollama.generate, prompt="a", suffix="b").request == RawRequest("a", "b")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": None}, "`messages` is required."),
        ({"messages": []}, "`messages` should have at least 1 item, not 0."),
        ({"messages": ["hi"]}, "`messages[0]` should be a JSON object."),
        ({"messages": [{"role": "cat"}]}, "`messages[0].role` should be 'system', 'user', 'assistant' or"),
        ({"messages": [{"role": "user", "content": [3]}]}, "`messages[0].content` should be text, or a list"),
        ({"temperature": -1}, "`temperature` should be greater than or equal to 0."),
        ({"temperature": "nan"}, "`temperature` should be a finite number."),
        ({"max_tokens": 1.5}, "`max_tokens` should be a valid integer"),
        ({"max_tokens": 0}, "`max_tokens` should be 1 or more"),
        ({"top_k": 2**40}, "`top_k` should be less than"),
        ({"stop": ["a", 7]}, "`stop[1]` should be a valid string"),
        ({"tools": [{"type": "function"}]}, "`tools[0].function` is required."),
        ({"tool_choice": "always"}, "`tool_choice` should be auto, none, required or"),
        ({"response_format": {"type": "json_schema"}}, "`response_format` should have an object at"),
    ],
)
def test_a_wrong_field_is_named(fields, message):
    with pytest.raises(RequestError) as caught:
        chat(**fields)
    assert caught.value.message.startswith(message)
    assert f"`{caught.value.param}`" in message


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (openai.chat, {"messages": HELLO, "n": 2}),
        (openai.chat, {"messages": HELLO, "logprobs": True}),
        (openai.chat, {"messages": HELLO, "functions": [{"name": "add"}]}),
        (openai.chat, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        (openai.completion, {"prompt": ["a", "b"]}),
        (openai.completion, {"prompt": "a", "echo": True}),
        (ollama.chat, {"messages": [{"role": "user", "images": ["aGk="]}]}),
        (ollama.generate, {"prompt": "a", "images": ["aGk="]}),
        (ollama.generate, {"prompt": "a", "template": "[INST] {{ .Prompt }}"}),
    ],
)
def test_what_would_be_silently_wrong_is_refused(dialect, fields):
    with pytest.raises(RequestError, match="not offered"):
        order(dialect, **fields)


FIELD_NAMES = sorted(
    {
        *openai.ChatFields.model_fields,
        *openai.CompletionFields.model_fields,
        *ollama.GenerateFields.model_fields,
    }
)
inner_names = st.sampled_from(["type", "text", "role", "content", "function", "name", "schema", "tool_calls"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "user", "text", "json_schema", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(inner_names, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.sampled_from(FIELD_NAMES), anything)
def test_any_value_in_any_field_is_read_or_refused(name, value):
    for dialect in (openai.chat, openai.completion, ollama.chat, ollama.generate):
        with suppress(RequestError):
            assert order(dialect, **{"messages": HELLO, "prompt": "a", name: value}).max_tokens != 0


@given(st.text(), st.text() | st.just("\0hole\0"))
def test_any_text_survives_the_prebuilt_frame_under_any_model_name(text, model):
    line = ollama.chat({"model": model or "m", "messages": HELLO}).formatter("id", "model").event(Text(text))
    assert line.isascii() and len(line.splitlines()) == 1
    assert (json.loads(line)["model"], json.loads(line)["message"]["content"]) == (model or "m", text)
