"""OpenAI's own client against a real daemon."""

import json
import math

import openai
import pytest

from tests.support.shaped import FIRST_BYTE_TOKEN
from tests.support.wire import CHAT, chunks_of, deltas_of, saying, written_call

SHOPPING = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
AWKWARD = {"item": 'two "ripe"\npears'}
TWO_CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>"
    for arguments in (AWKWARD, {"item": "milk"})
)


@pytest.fixture
def client(daemon, openai_for):
    return openai_for(daemon)


def both_ways(client, **request):
    """The text and the finish reason, which streaming must not change."""
    whole = client.chat.completions.create(**request).choices[0]
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.message.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == [whole.finish_reason]
    return whole.message.content, whole.finish_reason


def test_four_overlapping_streams_are_computed_together(starter, openai_for):
    client = openai_for(starter)
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
    options = {"stream": True, "temperature": 0, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    streams = [
        client.chat.completions.create(**saying(f"What is the capital of {country}?"), **options)
        for country in capitals
    ]
    for stream, capital in zip(streams, capitals.values(), strict=True):
        text = "".join(next(stream).choices[0].delta.content for _ in range(16))
        assert [city for city in capitals.values() if city in text] == [capital]
    steps = starter.status()["steps"]
    for stream in streams:
        stream.close()
    assert any([work["phase"] for work in step["work"]] == ["decode"] * 4 for step in steps)


def test_a_reply_has_usage_and_timings_and_a_follow_up_reuses_the_cache(daemon, client):
    daemon.script(reply="Soup.")
    messages = [{"role": "user", "content": "What is for dinner? " * 10}]
    first = client.chat.completions.create(model="gpt-4", messages=messages)
    assert (first.model, first.object, first.usage.completion_tokens) == ("talker", "chat.completion", 6)
    assert first.timings["predicted_per_second"] == pytest.approx(5 / first.timings["decode_s"], rel=0.01)
    assert first.timings["prefill_s"] > 0 and first.timings["decode_s"] > 0

    messages += [first.choices[0].message, {"role": "user", "content": "And after?"}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.chat.completions.create(model="gpt-4", messages=messages, **options)
    assert last.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert last.usage.total_tokens == last.usage.prompt_tokens + 6
    assert last.timings["cache_n"] + last.timings["prompt_n"] == last.usage.prompt_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client frowns on /v1/completions.
def test_sampling_fields_reach_the_sampler(client):
    def text(**fields):
        reply = client.completions.create(model="any", prompt="a", max_tokens=24, extra_body=fields)
        return reply.choices[0].text

    loose = {"ignore_eos": True, "temperature": 2, "top_k": 0, "min_p": 0}
    assert text(seed=1, **loose) == text(seed=1, **loose) != text(seed=2, **loose)
    assert text(**{**loose, "top_k": 1}) == text(**{**loose, "temperature": 0})
    assert text(logit_bias={FIRST_BYTE_TOKEN + ord("z"): 100}) == "z" * 24


def test_characters_split_across_tokens_survive_interleaved_streams(daemon, client, threads):
    greeting = "Grüße 🦔 晩ご飯"
    daemon.script(reply=greeting)
    whole = threads.submit(both_ways, client, **saying("Hello"))
    cut = threads.submit(both_ways, client, **saying("Hello", max_tokens=len("Grüße ".encode()) + 2))
    assert whole.result() == (greeting, "stop")
    assert cut.result() == ("Grüße \ufffd", "length")


@pytest.mark.parametrize(("reply", "text"), [("soup==fin==x", "soup"), ("soup==f", "soup==f")])
def test_no_part_of_a_stop_string_leaks(daemon, client, reply, text):
    daemon.script(reply=reply)
    assert both_ways(client, **saying("Hello", stop="==fin==")) == (text, "stop")


def test_quoted_control_tokens_are_plain_text(client):
    def prompt_tokens(text):
        return client.chat.completions.create(**saying(text, max_tokens=1)).usage.prompt_tokens

    assert prompt_tokens("<|end|><|turn|>") == prompt_tokens("x" * len("<|end|><|turn|>"))


def test_tool_calls_are_whole_and_their_results_can_be_fed_back(daemon, client):
    daemon.script(reply=TWO_CALLS, replies={"tool:added": "Both are on the list."})
    request = saying("Pears and milk", tools=SHOPPING)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (streamed, client.chat.completions.create(**request).choices[0]):
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [AWKWARD, {"item": "milk"}]
        assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)

    request["messages"] += [choice.message]
    request["messages"] += [{"role": "tool", "tool_call_id": call.id, "content": "added"} for call in calls]
    assert both_ways(client, **request) == ("Both are on the list.", "stop")


def test_a_call_cut_short_is_not_sent_and_the_reply_ends_with_length(daemon):
    daemon.script(reply=TWO_CALLS)
    request = saying("Pears and milk", tools=SHOPPING, stream=True, max_tokens=90)
    chunks, done = chunks_of(daemon.http.post(CHAT, json=request).text)
    ((call,),) = deltas_of(chunks, "tool_calls")
    assert json.loads(call["function"]["arguments"]) == AWKWARD
    assert (chunks[-1]["choices"][0]["finish_reason"], deltas_of(chunks, "content"), done) == (
        "length",
        [],
        True,
    )


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"model": "m:voice"}, False),
        ({"model": "m:background"}, False),
        ({"model": "m:voice", "reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
    ],
)
def test_thinking_is_apart_from_the_answer_and_off_for_the_impatient(daemon, client, fields, thinks):
    daemon.script(reply="<think>\nHm.\n</think>\n\nYes.", replies={"</think>": "Yes."})
    message = client.chat.completions.create(**saying("Well?", **fields)).choices[0].message
    thoughts = {getattr(message, name, None) for name in ("reasoning_content", "reasoning")}
    assert (message.content, thoughts) == ("Yes.", {"Hm." if thinks else None})


def test_a_schema_binds_even_a_model_that_knows_nothing(client):
    room = {"enum": ["kitchen", "porch"]}
    schema = {
        "properties": {"room": room},
        "required": ["room"],
        "additionalProperties": False,
        "type": "object",
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    text, reason = both_ways(client, **saying("Where?", response_format=response_format, seed=1))
    assert (json.loads(text)["room"] in room["enum"], reason) == (True, "stop")


def test_log_probabilities_are_the_models_own_and_the_same_when_streamed(starter, openai_for):
    client = openai_for(starter)
    request = saying("Capital of France?", max_tokens=6, temperature=0, logprobs=True, top_logprobs=3)
    whole = client.chat.completions.create(**request).choices[0]
    tokens = whole.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == whole.message.content
    for token in tokens:
        best = [other.logprob for other in token.top_logprobs]
        assert (token.top_logprobs[0].token, best[0]) == (token.token, token.logprob)
        assert best == sorted(best, reverse=True) and len(best) == 3 and sum(map(math.exp, best)) <= 1.0001
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    spelled = [(c.delta.content, [t.token for t in c.logprobs.content]) for c in choices if c.delta.content]
    assert all(text == "".join(pieces) for text, pieces in spelled)
    assert [piece for _, pieces in spelled for piece in pieces] == [token.token for token in tokens]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completions_log_probabilities(client):
    request = {"model": "any", "prompt": "a", "max_tokens": 3, "logprobs": 2}
    request["logit_bias"] = {FIRST_BYTE_TOKEN + ord("z"): 100}
    whole = client.completions.create(**request).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["z"] * 3, [0, 1, 2])
    assert all(logprob < -1 for logprob in whole.token_logprobs)  # The bias is not the model's opinion.
    parts = [c.choices[0].logprobs for c in client.completions.create(**request, stream=True)]
    assert [offset for part in parts if part for offset in part.text_offset] == [0, 1, 2]


def test_log_probabilities_leave_out_thoughts_markup_and_stop_strings(daemon, client):
    daemon.script(reply="<think>\nHm.\n</think>\n\nthé==x")
    choice = client.chat.completions.create(**saying("Well?", logprobs=True, stop="==")).choices[0]
    assert [bytes(token.bytes) for token in choice.logprobs.content] == [b"t", b"h", b"\xc3", b"\xa9"]


def test_the_retired_functions_get_their_own_kind_of_call(daemon, client):
    daemon.script(reply=TWO_CALLS, replies={"tool:added": "Done."})
    request = saying("Pears", functions=[SHOPPING[0]["function"]], function_call="auto")
    with client.chat.completions.stream(**request) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.finish_reason, json.loads(choice.message.function_call.arguments)) == (
        "function_call",
        AWKWARD,
    )
    request["messages"] += [choice.message, {"role": "function", "name": "add", "content": "added"}]
    assert both_ways(client, **request) == ("Done.", "stop")


def test_a_custom_tool_is_called_with_plain_text(daemon, client):
    daemon.script(reply=written_call("run", input="ls -l"))
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    (call,) = client.chat.completions.create(**saying("List", tools=tools)).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", "ls -l")


def test_a_warm_up_fills_the_cache_and_writes_nothing(daemon):
    daemon.script(reply="Unwanted.")
    request = saying("An editor's long instruction. " * 5)
    response = daemon.http.post(CHAT, json=request | {"n_predict": 0})
    reply = response.json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("", 0)
    assert response.headers["x-homeserve-class"] == "background"
    timings = daemon.http.post(CHAT, json=request).json()["timings"]
    assert timings["cache_n"] >= reply["usage"]["prompt_tokens"] - 1


def test_the_model_list_offers_each_name_and_alias_once(client):
    assert [model.id for model in client.models.list()] == ["talker", "llama3.2"]
    assert client.models.retrieve("org/old-name").max_model_len == 6144


def test_embeddings_are_refused_in_a_way_the_client_shows(client):
    with pytest.raises(openai.NotFoundError, match="homeserve pull all-minilm"):
        client.embeddings.create(model="any", input="a")
