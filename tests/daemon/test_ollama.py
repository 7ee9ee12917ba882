"""Ollama's own client against a real daemon."""

import json
import re
import shutil

import ollama
import pytest

from homeserve.models.catalog import find_in_catalog
from homeserve.models.folders import repository_folders
from tests.daemon.conftest import scripted_daemon
from tests.support.wire import CHAT, saying, send_input

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(daemon, ollama_for):
    return ollama_for(daemon)


def test_chat_and_generate_carry_the_characters_that_split_lines(daemon, client):
    text = "one\u2028two\x85three\n\n🦔"
    daemon.script(reply=text)
    *parts, last = client.chat("llama3.2:latest", HELLO, stream=True)
    assert "".join(part.message.content for part in [*parts, last]) == text
    assert (last.done, last.done_reason, last.model) == (True, "stop", "llama3.2:latest")
    assert last.eval_count == len(text.encode()) + 1
    assert last.total_duration > last.eval_duration > 0
    assert client.chat("any", HELLO).message.content == text
    assert "".join(part.response for part in client.generate("any", "Hello", stream=True)) == text
    cut = client.generate("any", "Hello", options={"num_predict": 3})
    assert (cut.response, cut.done_reason) == ("one", "length")


def test_a_tool_call_and_its_result(daemon, client):
    def switch_on(room: str):
        """Switch a light on."""

    call = '<tool_call>\n{"name": "switch_on", "arguments": {"room": "porch"}}\n</tool_call>'
    daemon.script(reply=call, replies={"tool:it is on": "Done."})
    parts = list(client.chat("any", HELLO, tools=[switch_on], stream=True))
    (asking,) = [part.message for part in parts if part.message.tool_calls]
    assert [(c.function.name, c.function.arguments) for c in asking.tool_calls] == [
        ("switch_on", {"room": "porch"})
    ]
    history = [*HELLO, asking, {"role": "tool", "content": "it is on"}]
    assert client.chat("any", history, tools=[switch_on]).message.content == "Done."


def test_thinking(daemon, client):
    daemon.script(reply="<think>\nHm.\n</think>\n\nYes.", replies={"</think>": "Yes."})
    parts = [part.message for part in client.chat("any", HELLO, think=True, stream=True)]
    assert ["".join(part.get(field) or "" for part in parts) for field in ("thinking", "content")] == [
        "Hm.",
        "Yes.",
    ]
    assert client.generate("any", "Hello", think="high").thinking == "Hm."
    assert client.chat("any", HELLO, think=False).message.thinking is None


def test_format(client):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    assert [type(item) for item in json.loads(client.generate("any", "Two?", format=schema).response)] == [
        bool
    ] * 2


def test_log_probabilities(daemon, client):
    daemon.script(reply="Yes.")
    whole = client.chat("any", HELLO, logprobs=True, top_logprobs=2).logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in whole] == [(letter, 2) for letter in "Yes."]
    parts = list(client.generate("any", "Hello", logprobs=True, stream=True))
    streamed = [entry for part in parts for entry in part.logprobs or ()]
    assert [entry.logprob for entry in streamed] == pytest.approx(
        [entry.logprob for entry in whole], abs=0.05
    )


def test_context_carries_a_conversation_from_one_generate_to_the_next(daemon, client):
    daemon.script(reply="Grüß dich.")
    *_, first = client.generate("any", "I am in the kitchen.", system="Be brief.", stream=True)
    second = client.generate("any", "Where am I?", context=first.context)
    client.generate("any", "Sure?", context=second.context)
    texts = ("Be brief.", "I am in the kitchen.", "Grüß dich.", "Where am I?", "Grüß dich.", "Sure?")
    assert re.search(".*".join(map(re.escape, texts)), daemon.prompt(), re.DOTALL)
    with pytest.raises(ollama.ResponseError, match="another server's `context`"):
        client.generate("any", "Where am I?", context=[1, 2, 3])


def test_an_empty_request_loads_or_unloads_and_none_resizes_or_re_times(daemon, client):
    before = daemon.status()["worker_pid"]
    assert client.generate("any", keep_alive="1ms").done_reason == "load"
    asked = saying("Hello", options={"num_ctx": 131072, "num_predict": 1}, keep_alive="1ms")
    assert "keep_alive" in daemon.http.post("/api/chat", json=asked).headers["x-homeserve-ignored"]
    assert [daemon.status()[field] for field in ("state", "worker_pid", "context")] == ["ready", before, 6144]

    assert [part.done_reason for part in client.chat("any", [], keep_alive=0, stream=True)] == ["unload"]
    assert (client.ps().models, daemon.status()["worker_pid"]) == ([], None)
    assert client.generate("llama3.2").done_reason == "load"
    assert [model.model for model in client.ps().models] == ["talker:latest"]
    assert {client.pull(name).status for name in ("talker", "talker:voice", "llama3.2:latest")} == {"success"}


def test_only_an_admin_unloads_a_model_for_everyone(daemon, client):
    client.generate("talker")
    before, no_admin = daemon.status()["worker_pid"], {"Host": "localhost:8443"}
    refusal = daemon.http.post("/api/generate", json={"model": "talker", "keep_alive": 0}, headers=no_admin)
    assert (refusal.status_code, refusal.json()["code"]) == (403, "admin_required")
    reply = send_input(daemon.http, "keep-alive-zero-with-prompt", headers=no_admin)
    assert reply.json()["done"] and reply.headers["x-homeserve-ignored"] == "keep_alive"
    assert send_input(daemon.admin, "unknown-name-unloads-default").status_code == 404
    client.generate("talker", "Hi", options={"num_predict": 1})
    assert daemon.status()["worker_pid"] == before

    reply = send_input(daemon.admin, "keep-alive-zero-with-prompt")
    assert reply.json()["eval_count"] and "x-homeserve-ignored" not in reply.headers
    daemon.wait_for(lambda: not client.ps().models)
    assert client.generate("talker").done_reason == "load"


def test_an_unknown_model_is_a_404_here_and_the_default_under_its_true_name_elsewhere(daemon, client):
    refusal = send_input(daemon.http, "unknown-name-echoed")
    assert refusal.status_code == 404
    assert re.match(r"model 'big:360m' not found.*talker.*`aliases: \[big:360m\]`", refusal.json()["error"])
    for call in (client.show, client.generate, lambda name: list(client.generate(name, "Hi", stream=True))):
        with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
            call("big:360m")
    assert daemon.status()["unknown_names"]["big:360m"] == 4
    assert client.chat("any:voice", HELLO, options={"num_predict": 1}).model == "talker"
    for route in (CHAT, "/v1/messages"):
        assert (
            daemon.http.post(route, json=saying("Hi", model="big", max_tokens=1)).json()["model"] == "talker"
        )
    assert daemon.http.get("/v1/models/big").json()["id"] == "talker"


def test_a_default_model_from_the_catalog_answers_to_the_name_that_ollama_has_for_it(talker, tmp_path):
    """The wizard saves the download's address, and the file has a name of its own."""
    listed = find_in_catalog("gemma4:26b")
    path = repository_folders(listed.on_hub)[0] / "download.gguf"
    path.parent.mkdir(parents=True)
    with scripted_daemon(shutil.copy(talker, path), tmp_path) as daemon:
        shown = [daemon.http.post("/api/show", json={"model": name}) for name in ("gemma4:26b", "gemma4:12b")]
    assert [reply.status_code for reply in shown] == [200, 404]


def test_the_routes_that_describe_the_model(daemon, client):
    names = [model.model for model in client.list().models]
    assert names == ["talker:latest", "llama3.2:latest"]
    shown = client.show("llama3.2")
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 6144
    assert {"completion", "tools", "thinking"} <= set(shown.capabilities)
    (running,) = client.ps().models
    assert (running.model, running.context_length, running.size_vram) == ("talker:latest", 6144, 0)
    assert running.size > 0
    assert all(part.isdigit() for part in daemon.http.get("/api/version").json()["version"].split("."))
    assert daemon.http.head("/").status_code == 200


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        (lambda client: client.pull("llama4"), 404, "is named llama4"),
        (lambda client: client.delete("talker"), 404, "not offered"),
        (lambda client: client.embed("any", "a"), 404, "`homeserve pull all-minilm`"),
        (lambda client: client.generate("any", "What is it?", images=[b"png"]), 400, "cannot see pictures"),
        (lambda client: list(client.generate("any", "a" * 7000, stream=True)), 400, "6,144"),
    ],
)
def test_refusals_reach_the_user_as_text(client, call, status, message):
    with pytest.raises(ollama.ResponseError) as caught:
        call(client)
    assert caught.value.status_code == status
    assert isinstance(caught.value.error, str) and message in caught.value.error
