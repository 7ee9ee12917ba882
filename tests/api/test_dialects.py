"""Bodies to neutral orders, with no daemon."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.api.anthropic import requests as anthropic
from homeserve.api.llama import requests as llama
from homeserve.api.ollama import context
from homeserve.api.ollama import requests as ollama
from homeserve.api.openai import requests as openai
from homeserve.api.responses import requests as responses
from homeserve.chat.events import Text, ToolCall
from homeserve.chat.requests import ANY_JSON_OBJECT, Message, NamedTool, RawRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Sampling

HELLO = [{"role": "user", "content": "Hello"}]


def order(dialect, **fields):
    return dialect(fields)


def chat(**fields):
    return order(openai.chat, **{"messages": HELLO, **fields})


def test_nulls_mean_the_defaults_and_unknown_fields_are_named():
    nulls = dict.fromkeys([*openai.ChatFields.model_fields, "max_completion_tokens"]) | {"messages": HELLO}
    lenient = chat(**nulls, user="01J", service_tier="flex", metadata={"a": 1})
    named = ("user", "service_tier", "metadata")
    assert replace(lenient, formatter=None) == replace(chat(), formatter=None, ignored=named)
    assert Sampling(**chat().sampling) == Sampling()


def test_every_sampling_field_arrives_in_both_dialects():
    fields = {
        "temperature": 1,
        "top_k": 7.0,
        "top_p": 0.5,
        "min_p": 0.1,
        "typical_p": 0.9,
        "repeat_last_n": 128,
        "seed": 42.0,
        "repeat_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "logit_bias": {"9": -100},
        "ignore_eos": True,
    }
    expected = fields | {"logit_bias": ((9, -100),), "logprobs": None}
    assert chat(**fields).sampling == expected
    assert order(ollama.chat, messages=HELLO, options=fields).sampling == expected


@pytest.mark.parametrize("seed", [0, -2, 2**32 - 1, 2**64])
def test_any_seed_but_minus_one_is_a_seed(seed):
    assert 0 <= chat(seed=seed).sampling["seed"] < 2**64


def test_reply_limits():
    assert chat(max_tokens=5.0).max_tokens == 5
    assert chat(max_tokens=5, max_completion_tokens=6).max_tokens == 6
    assert chat(max_tokens=5, max_completion_tokens=None).max_tokens == 5
    assert chat(max_tokens=-1).max_tokens is None
    assert order(ollama.generate, prompt="a", options={"num_predict": -2}).max_tokens is None
    assert order(ollama.generate, prompt="a", options={"num_predict": 0}).max_tokens == 0
    assert (chat(n_predict=7).max_tokens, chat(n_predict=0).max_tokens) == (7, 0)


def test_ollamas_options_are_as_lenient_as_its_own():
    options = {"Top_K": 40.5, "repeat_penalty": 0, "frequency_penalty": 2.5}
    asked = ollama.chat({"Messages": [{"Role": "user", "Content": "Hello"}], "Options": options, "stop": "x"})
    assert asked.sampling == {"top_k": 40, "repeat_penalty": 1, "frequency_penalty": 2.5, "logprobs": None}
    assert (asked.request.messages, asked.request.stop) == ((Message("user", "Hello"),), ("x",))


@pytest.mark.parametrize("biases", [{"1": False, "2": 0}, [[1, False], [2, 0]]])
def test_llama_servers_ban_is_a_ban(biases):
    assert chat(logit_bias=biases).sampling["logit_bias"] == ((1, -math.inf), (2, 0))


def test_what_only_shades_a_reply_is_named_as_ignored():
    tools = [{"type": "web\r\nsearch"}, {"name": "add"}]
    asked = chat(mirostat=2, dry_multiplier=0, tools=tools, thinking={"type": "enabled", "budget_tokens": 99})
    assert asked.ignored == ("mirostat", "tools.websearch")
    for read in (openai.completion, ollama.generate):
        asked = order(read, prompt="a", raw=True, system="b", reasoning={"max_tokens": 9})
        assert set(asked.ignored) - {"raw"} == {"thinking budget", "reasoning", "system"}
    asked = order(ollama.generate, prompt="a", tools=tools, options={"num_keep": 24})
    assert (asked.ignored, asked.request.tools) == (("num_keep", "tools.websearch", "tools"), ())


def test_a_keep_alive_is_an_event_for_the_clients_that_do_not_count_comments():
    for dialect, event in ((responses.response, "response.in_progress"), (anthropic.message, "ping")):
        formatter = order(dialect, input="a", messages=HELLO).formatter("id", "model")
        assert formatter.keep_alive().startswith(f'event: {event}\ndata: {{"type":"{event}"')


@pytest.mark.parametrize(
    ("fields", "last", "continued"),
    [
        ({}, {}, False),
        ({"continue_final_message": True}, {}, True),
        ({"add_generation_prompt": False}, {}, True),
        ({}, {"prefix": True}, True),
        ({}, {"partial": True}, True),
    ],
)
def test_signs_that_a_last_answer_is_to_be_continued(fields, last, continued):
    messages = [*HELLO, {"role": "assistant", "content": "Once", **last}]
    assert chat(messages=messages, **fields).request.continue_final_message is continued
    for dialect in (ollama.chat, anthropic.message):
        assert order(dialect, messages=messages).request.continue_final_message
        assert not order(dialect, messages=messages, format="json").request.continue_final_message


@given(st.text(), st.lists(st.tuples(st.text(), st.text()), max_size=3))
def test_any_conversation_survives_as_a_context(system, turns):
    texts = [system, *(text for turn in turns for text in turn)]
    assert context.unpack(context.pack(texts)) == texts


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
        ({"think": "High"}, True, "high"),
        ({"reasoning_effort": ""}, None, None),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "adaptive"}}, True, None),
        ({"thinking": False}, False, None),
        ({"reasoning_budget_tokens": 0}, False, None),
        ({"chat_template_kwargs": {"thinking": False}}, False, None),
    ],
)
def test_thinking_switches(fields, thinking, effort):
    request = chat(**fields).request
    assert (request.thinking, request.reasoning_effort) == (thinking, effort)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 512}},
        {"thinking": {"token_budget": 512}},
        {"thinking": 512},
        {"reasoning": {"max_tokens": 512}},
        {"reasoning_budget_tokens": 512},
        {"thinking_token_budget": 512, "reasoning": {"max_tokens": 600}},
        {"thinking_budget_tokens": 512, "thinking": {"budget_tokens": -1}},
        {"chat_template_kwargs": {"thinking_budget": 512}},
        {"nvext": {"max_thinking_tokens": 512}},
        {"custom_params": {"thinking_budget": 512}},
    ],
)
def test_a_budget_for_thinking_is_read_in_each_spelling_and_turns_thinking_on(fields):
    request = chat(**fields).request
    assert (request.thinking, request.thinking_tokens) == (True, 512)
    assert chat(**fields, think=False).request.thinking is False


def test_ollamas_think_may_be_a_budget():
    request = order(ollama.chat, messages=HELLO, think=512).request
    assert (request.thinking, request.thinking_tokens) == (True, 512)
    assert order(ollama.chat, messages=HELLO, think=1).request.thinking_tokens is None


def test_a_budget_that_is_no_number_is_refused_by_name():
    with pytest.raises(RequestError, match=r"`nvext\.max_thinking_tokens` should be a valid integer"):
        chat(nvext={"max_thinking_tokens": "lots"})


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
    tools = [{"name": "add"}, {"name": "remove"}]
    allowed = {"mode": "required", "tools": [named]}
    for choice in ({"allowed_tools": allowed}, allowed):
        request = chat(tools=tools, tool_choice={"type": "allowed_tools", **choice}).request
        assert ([tool.name for tool in request.tools], request.tool_choice) == (["add"], "required")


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
        ({"messages": [{"content": "hi"}]}, "`messages[0].role` is required."),
        ({"messages": [{"role": "user", "content": [3]}]}, "`messages[0]`: Content should be text, or a"),
        ({"temperature": -1}, "`temperature` should be greater than or equal to 0."),
        ({"temperature": "nan"}, "`temperature` should be a finite number."),
        ({"max_tokens": 1.5}, "`max_tokens` should be a valid integer"),
        ({"max_tokens": 0}, "`max_tokens` should be 1 or more"),
        ({"top_k": 2**40}, "`top_k` should be less than"),
        ({"stop": ["a", 7]}, "`stop[1]` should be a valid string"),
        ({"tools": [{"type": "function"}]}, "`tools[0]` should have a `function` with a `name`."),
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
        (openai.chat, {"messages": HELLO, "logit_bias": {"Paris": 5}}),
        (openai.chat, {"messages": HELLO, "tools": [{"type": "web_search"}]}),
        (openai.chat, {"messages": HELLO, "tool_choice": {"type": "web_search"}}),
        (openai.chat, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        (openai.completion, {"prompt": ["a", "b"]}),
        (openai.completion, {"prompt": "a", "echo": True}),
        (ollama.generate, {"prompt": "a", "images": ["aGk="], "raw": True}),
        (responses.response, {"input": "a", "previous_response_id": "resp_1"}),
        (responses.response, {"input": "a", "conversation": "conv_1"}),
        (responses.response, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        (anthropic.message, {"messages": HELLO, "mcp_servers": [{"name": "a"}]}),
        (llama.infill, {"input_prefix": "", "input_suffix": "", "json_schema": {"const": 1}}),
        (ollama.generate, {"prompt": "a", "template": "[INST] {{ .Prompt }}"}),
    ],
)
def test_what_would_be_silently_wrong_is_refused(dialect, fields):
    with pytest.raises(RequestError, match="not offered"):
        order(dialect, **fields)


@given(st.text(), st.text() | st.just("\0hole\0"))
def test_any_text_survives_the_prebuilt_frame_under_any_model_name(text, model):
    line = ollama.chat({"model": model or "m", "messages": HELLO}).formatter("id", "model").event(Text(text))
    assert line.isascii() and len(line.splitlines()) == 1
    assert (json.loads(line)["model"], json.loads(line)["message"]["content"]) == (model or "m", text)
