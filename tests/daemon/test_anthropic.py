"""Anthropic's own client against a real daemon."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.wire import chunks_of, endless, saying, unread_request, wait_for_phases, written_call

TOOLS = [{"name": "ls", "description": "Lists a folder.", "input_schema": {"type": "object"}}]
BUSY_TURN = f"<think>\nHm.\n</think>\n\nLooking.\n{written_call('ls', path='é')}\n{written_call('ls')}"


def client_for(daemon):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(
        base_url=daemon.url, api_key="unused", max_retries=0, timeout=90, http_client=http
    )


@pytest.fixture
def client(daemon):
    with client_for(daemon) as client:
        yield client


def both_ways(client, **request):
    """Streaming must change nothing but the ids and what was cached."""
    request = {"max_tokens": 32000, **request}
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    whole = client.messages.create(**request)

    def essence(reply):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, prompt_tokens(reply), reply.usage.output_tokens

    assert essence(streamed) == essence(whole)
    return streamed


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def system_of(session):
    billing = f"x-anthropic-billing-header: cc_version=2.1.{session}; cch={session};"
    return [{"type": "text", "text": text} for text in (billing, "You look after a folder. " * 20)]


def test_an_agents_second_turn_carries_its_results_and_hits_the_cache(daemon, client):
    daemon.script(reply=BUSY_TURN, replies={"tool:second": "Done."})
    request = {"model": "claude-any", "tools": TOOLS, "thinking": {"type": "adaptive"}}
    marked = [{"type": "text", "text": "List", "cache_control": {"type": "ephemeral"}}]
    late = {"role": "system", "content": "The folder is /notes."}
    first = both_ways(
        client, **request, system=system_of(1), messages=[{"role": "user", "content": marked}, late]
    )
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert [call.input for call in calls] == [{"path": "é"}, {}]

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ("first", "second"), strict=True)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    request |= {"system": system_of(2), "messages": [{"role": "user", "content": "List"}, late, *turns]}
    second = both_ways(client, **request)
    assert (second.content[0].text, second.stop_reason) == ("Done.", "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)
    assert client.messages.count_tokens(**request).input_tokens == prompt_tokens(second)


def test_every_event_has_the_shape_that_the_client_declares(daemon):
    daemon.script(reply=BUSY_TURN)
    request = saying("List", tools=TOOLS, max_tokens=500, thinking={"type": "enabled", "budget_tokens": 99})
    Message.model_validate(daemon.http.post("/v1/messages?beta=true", json=request).json())
    events, _ = chunks_of(daemon.http.post("/v1/messages", json=request | {"stream": True}).text)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    edges = [(e["type"][14:], e["index"]) for e in events if "index" in e and "delta" not in e]
    assert edges == [(edge, index) for index in range(4) for edge in ("start", "stop")]


def test_thinking_is_off_unless_asked_for_and_each_ending_is_named(daemon, client):
    daemon.script(reply="<think>\nThinking is on.", replies={"</think>": "One. Two."})
    stopped = both_ways(client, **saying("Count", stop_sequences=["Two"]))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One. ",
        "stop_sequence",
        "Two",
    )
    assert both_ways(client, **saying("Count", max_tokens=2)).stop_reason == "max_tokens"


def test_a_last_answer_is_continued(daemon, client):
    request = saying("Count", max_tokens=1)
    request["messages"] += [{"role": "assistant", "content": "One,"}]
    client.messages.create(**request)
    assert daemon.prompt().endswith("One,")


def test_a_schema_and_a_chosen_tool_bind_a_model_that_knows_nothing(client):
    class Answer(pydantic.BaseModel):
        lit: bool

    request = saying("Lit?", max_tokens=200)
    assert isinstance(client.messages.parse(**request, output_format=Answer).parsed_output, Answer)
    tool = {"name": "say", "input_schema": Answer.model_json_schema() | {"additionalProperties": False}}
    reply = client.messages.create(
        **request, tools=[*TOOLS, tool], tool_choice={"type": "tool", "name": "say"}
    )
    assert [(block.name, list(block.input)) for block in reply.content] == [("say", ["lit"])]


def test_refusals_are_in_its_own_shape_and_words(client):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 7\d{3} tokens > 6144 maximum"
    ) as caught:
        client.messages.create(**saying("x" * 7000, max_tokens=1))
    assert (caught.value.body["type"], caught.value.body["error"]["code"]) == (
        "error",
        "context_length_exceeded",
    )
    assert client.messages.count_tokens(**saying("x" * 7000)).input_tokens > 7000
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.batches.list()
    assert next(iter(client.models.list())).id == "talker"


def test_counting_needs_no_slot_and_a_cancelled_stream_raises(slow):
    with (
        client_for(slow) as client,
        unread_request(slow, endless()),
        client.messages.stream(**saying("Go on", max_tokens=8000), extra_body={"ignore_eos": True}) as stream,
    ):
        wait_for_phases(slow, "decode", "decode")
        assert client.messages.count_tokens(**saying("Hello")).input_tokens > len("Hello")
        slow.admin.delete(f"/requests/{stream.response.headers['x-request-id']}").raise_for_status()
        with pytest.raises(anthropic.APIStatusError, match="cancelled"):
            stream.get_final_message()


def test_counting_lets_a_sleeping_engine_sleep(start):
    daemon = start({"supervision": {"idle_sleep_s": 0.1}}, reply="Hi.")
    daemon.wait_for(lambda: daemon.status()["state"] == "sleeping")
    with client_for(daemon) as client:
        assert client.messages.count_tokens(**saying("Hello")).input_tokens > len("Hello")
    assert daemon.http.get("/props").json()["is_sleeping"] and daemon.loads() == 1
    assert daemon.http.post("/api/chat", json=saying("Hello", stream=False)).json()["load_duration"] > 0
