"""The Responses API, through OpenAI's own client against a real daemon."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.wire import chunks_of, written_call

ROUTE = "/v1/responses"
LIST = {"type": "function", "name": "ls", "parameters": {"type": "object"}}
TOOLS = [
    LIST,
    {"type": "namespace", "name": "notes", "description": "", "tools": [LIST]},
    {"type": "custom", "name": "patch"},
    {"type": "web_search"},
]
CALLS = [written_call("ls", path="é"), written_call("notes__ls"), written_call("patch", input="+ a\n")]
BUSY_TURN = "<think>\nHm.\n</think>\n\nLooking.\n" + "\n".join(CALLS)


@pytest.fixture
def client(daemon, openai_for):
    return openai_for(daemon)


def without_ids(items):
    return [{name: value for name, value in item.items() if not name.endswith("id")} for item in items]


@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
def test_a_stream_builds_the_same_items_as_a_whole_reply(daemon, reasoning):
    daemon.script(reply=BUSY_TURN)
    request = {"input": "List", "tools": TOOLS, "reasoning": reasoning}
    whole = daemon.http.post(ROUTE, json=request)
    Response.model_validate(whole.json())
    assert whole.headers["x-homeserve-ignored"] == "tools.web_search"

    text = daemon.http.post(ROUTE, json=request | {"stream": True}).text
    events, _ = chunks_of(text)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [line[7:] for line in text.splitlines() if line.startswith("event: ")] == [
        e["type"] for e in events
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    assert without_ids(items) == without_ids(whole.json()["output"])
    deltas = ["".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) for item in items]
    assert deltas == ["Hm.", "Looking.", '{"path": "é"}', "{}", "+ a\n"]
    assert items[0]["summary" if reasoning else "content"][0]["text"] == "Hm."


def test_an_agents_second_turn_carries_its_results_and_hits_the_cache(daemon, client):
    daemon.script(reply=BUSY_TURN, replies={"tool:third": "Done."})
    request = {"model": "any", "instructions": "You tidy notes. " * 20, "tools": TOOLS, "store": False}
    history = [{"role": "user", "content": "List"}]
    with client.responses.stream(**request, input=history) as stream:
        first = stream.get_final_response()
    _, _, plain, grouped, custom = first.output
    assert (plain.name, plain.namespace, json.loads(plain.arguments)) == ("ls", None, {"path": "é"})
    assert (grouped.name, grouped.namespace, custom.type) == ("ls", "notes", "custom_tool_call")
    assert first.usage.output_tokens_details.reasoning_tokens == len("?\nHm.")

    history += [item.to_dict() for item in first.output]
    for call, output in zip((plain, grouped, custom), ("first", "second", "third"), strict=True):
        history.append({"type": f"{call.type}_output", "call_id": call.call_id, "output": output})
    counted = client.responses.input_tokens.count(
        input=history, instructions=request["instructions"], tools=TOOLS
    )
    second = client.responses.create(**request, input=history)
    assert (second.output_text, second.status) == ("Done.", "completed")
    assert '"name": "notes__ls", "arguments": {}' in daemon.prompt()
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert counted.input_tokens == second.usage.input_tokens


def test_parse_gets_a_reply_that_follows_the_model(client):
    class Answer(pydantic.BaseModel):
        lit: bool

    assert isinstance(
        client.responses.parse(model="any", input="Lit?", text_format=Answer).output_parsed, Answer
    )


def test_a_reply_cut_short_is_incomplete_and_has_its_log_probabilities(daemon, client):
    daemon.script(reply="A long answer.")
    request = {
        "model": "any",
        "input": "Hi",
        "max_output_tokens": 3,
        "include": ["message.output_text.logprobs"],
    }
    *_, last = client.responses.create(**request, stream=True)
    assert last.type == "response.incomplete"
    for reply in (last.response, client.responses.create(**request)):
        assert (reply.output_text, reply.incomplete_details.reason) == ("A l", "max_output_tokens")
        assert [entry.token for entry in reply.output[0].content[0].logprobs] == ["A", " ", "l"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_in_openais_words(client, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 6144 tokens") as caught:
        client.responses.create(model="any", input="x" * 7000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_a_cancelled_stream_fails_in_both_ways_that_clients_read(slow):
    request = {"model": "any", "input": "Read this slowly. " * 440, "stream": True}
    with slow.http.stream("POST", ROUTE, json=request) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        assert [next(events)["type"] for _ in range(2)] == ["response.created", "response.in_progress"]
        slow.admin.delete(f"/requests/{reply.headers['x-request-id']}").raise_for_status()
        *_, error, failed = events
    assert (error["error"]["code"], failed["type"]) == ("cancelled", "response.failed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_later_turn_may_refer_to_its_owners_earlier_items(daemon, stream):
    def second_turn(items, http=daemon.http):
        references = [{"type": "item_reference", "id": item["id"]} for item in items]
        history = [{"role": "user", "content": "List"}, *references, {"role": "user", "content": "Again"}]
        reply = http.post(ROUTE, json={"input": history, "tools": TOOLS[:3]}).raise_for_status()
        return daemon.prompt(), reply.headers.get("x-homeserve-ignored", "")

    def first_turn(**fields):
        reply = daemon.http.post(ROUTE, json={"input": "List", "tools": TOOLS, "stream": stream, **fields})
        return (chunks_of(reply.text)[0][-1]["response"] if stream else reply.json())["output"]

    daemon.script(reply=BUSY_TURN)
    items = first_turn()
    prompt, ignored = second_turn(items)
    assert (
        f"assistant:Looking.{CALLS[0]}" in prompt.replace("é", "\\u00e9") and "item_reference" not in ignored
    )

    elsewhere = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=daemon.url, transport=elsewhere, trust_env=False, timeout=90) as stranger:
        unkept = [second_turn(items, stranger), second_turn(first_turn(store=False))]
    for prompt, ignored in unkept:
        assert "Looking." not in prompt and "no longer kept" in prompt and "input.item_reference" in ignored


def test_a_tool_that_the_app_searches_for_is_shown_once_it_is_found(daemon):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    hidden = LIST | {"description": "Lists a folder", "defer_loading": True}
    request = {"input": [{"role": "user", "content": "List"}], "tools": [search, hidden]}
    daemon.script(reply=written_call("tool_search", query="list"), replies={"found: ls": written_call("ls")})
    events, _ = chunks_of(daemon.http.post(ROUTE, json=request | {"stream": True}).text)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "list"})
    assert "Lists a folder" not in daemon.prompt()
    request["input"] += [call, {"type": "tool_search_output", "call_id": call["call_id"], "tools": [hidden]}]
    (call,) = daemon.http.post(ROUTE, json=request).json()["output"]
    assert (call["type"], call["name"]) == ("function_call", "ls") and "Lists a folder" in daemon.prompt()


def test_a_response_cannot_be_fetched_again(client):
    with pytest.raises(openai.NotFoundError, match="keeps no conversations"):
        client.responses.retrieve("resp_1")
