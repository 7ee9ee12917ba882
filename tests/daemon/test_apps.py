"""The made-up bodies in `requests/`, in the shapes that household apps send. Each says what it expects."""

import json
from pathlib import Path

from tests.support.shaped import FIRST_BYTE_TOKEN
from tests.support.wire import CHAT, chunks_of, deltas_of, endless, saying, unread_request, wait_for_phases


def favouring(*marks):
    """A logit bias. Random weights never close a string or a list unless they are made to."""
    return {FIRST_BYTE_TOKEN + ord(mark): 100 - 30 * rank for rank, mark in enumerate(marks)}


def shape(name):
    return json.loads((Path(__file__).with_name("requests") / f"{name}.json").read_text())


def send(daemon, name, **changes):
    request = shape(name)
    body = {**request["body"], **changes}
    response = daemon.http.request(request["method"], request["path"], headers=request["headers"], json=body)
    assert response.status_code == 200, response.text
    return response


def lines_of(response):
    assert response.content.isascii()
    return [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]


def test_continue_fills_in_the_middle(daemon):
    daemon.script(reply="n * 2;<|file_sep|>more")
    response = send(daemon, "continue_fim", stream_options={"include_usage": True})
    (*chunks, usage), done = chunks_of(response.text)
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == ("n * 2;", True)
    plain_text = "function double(n) {\n  return \n}\n"
    assert usage["usage"]["prompt_tokens"] == 1 + 3 + len(plain_text)  # BOS, three markers, no template
    assert response.headers["x-homeserve-class"] == "code"


def test_home_assistants_second_round_over_ollama(daemon):
    daemon.script(replies={"state: 'off'": "Non, éteinte."})
    response = send(daemon, "ha_ollama_tool_result")
    lines = lines_of(response)
    assert {line["message"]["role"] for line in lines} == {"assistant"}
    assert "".join(line["message"]["content"] for line in lines) == "Non, éteinte."
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert {type(value) for name, value in lines[-1].items() if name.endswith("_duration")} == {int}
    assert response.headers["x-homeserve-class"] == "voice"


def test_home_assistants_probe_may_cut_a_thought_or_a_call(daemon):
    for reply in ("<think>\nThe Ebro", '<tool_call>\n{"name": "noop"'):
        daemon.script(reply=reply)
        chunks, done = chunks_of(send(daemon, "ha_setup_probe").text)
        assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", True)
        assert not deltas_of(chunks, "tool_calls")


def test_home_assistants_probe_passes_on_a_model_without_a_tool_template(starter):
    assert send(starter, "ha_setup_probe", stream=False).json()["choices"][0]["finish_reason"]


def test_home_assistants_voice_command(daemon):
    calls = [("intent__HassTurnOn", {"name": "Porch light"}), ("light__HassLightSet", {"brightness": 30})]
    written = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls]
    daemon.script(reply="<think>\nThinking is on.", replies={"</think>": "\n".join(written)})
    response = send(daemon, "ha_voice_tools")
    chunks, _ = chunks_of(response.text)
    sent = [call for (call,) in deltas_of(chunks, "tool_calls")]
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in sent] == calls
    assert [call["index"] for call in sent] == [0, 1] and all(call["id"] for call in sent)
    assert (chunks[-1]["choices"][0]["delta"], chunks[-1]["choices"][0]["finish_reason"]) == (
        {},
        "tool_calls",
    )
    assert response.headers["x-homeserve-class"] == "voice"


def test_karakeep_over_ollama(daemon):
    body = shape("karakeep_ollama_generate")["body"]
    options = {**body["options"], "logit_bias": favouring("]", "}", '"')}
    lines = lines_of(send(daemon, "karakeep_ollama_generate", model="talker", options=options))
    assert list(json.loads("".join(line["response"] for line in lines))) == ["tags"]
    assert lines[-1]["prompt_eval_count"] > len("user:assistant:" + body["prompt"])  # the template
    assert daemon.status()["context"] == 6144


def test_karakeep_finishes_while_someone_chats(slow):
    with unread_request(slow, endless()):
        wait_for_phases(slow, "decode")
        response = send(slow, "karakeep_tags", logit_bias=favouring("]", "}", '"'))
        wait_for_phases(slow, "decode")
    assert list(json.loads(response.json()["choices"][0]["message"]["content"])) == ["tags"]
    assert response.headers["x-homeserve-class"] == "background"


def test_open_webuis_chat(daemon):
    daemon.script(reply="<think>\nEggs.\n</think>\n\nA frittata.")
    response = send(daemon, "openwebui_chat")
    chunks, done = chunks_of(response.text)
    assert ["".join(deltas_of(chunks, name)) for name in ("reasoning_content", "content")] == [
        "Eggs.",
        "A frittata.",
    ]
    assert chunks[-1]["usage"]["completion_tokens"] and done
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-homeserve-class"] == "chat"


def test_open_webuis_side_tasks_are_capped_and_leave_the_chat_cached(start):
    # An empty pool, and no host cache to bring back what was evicted.
    settings = {"limits": {"context": 6144, "pool": 6144}, "memory": {"host_cache_bytes": 0}}
    daemon = start(settings, reply="Fine.")
    homework = saying("Fractions. " * 360)
    first = daemon.http.post(CHAT, json=homework).json()

    # With the chat, the first of these nearly fills the pool, so the others have to evict something.
    daemon.script(reply="Thinking is on.", replies={"Name it": "Sums", "</think>": "x" * 3000})
    task = shape("openwebui_followups")["body"]["messages"][0]["content"]
    for number in range(3):
        messages = [{"role": "user", "content": f"### Task:\n{number} Name it. {task * 7}"}]
        send(daemon, "openwebui_followups", messages=messages)

    homework["messages"] += [first["choices"][0]["message"], {"role": "user", "content": "Why?"}]
    usage = daemon.http.post(CHAT, json={**homework, "max_tokens": 1}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]

    response = send(daemon, "openwebui_followups")
    assert response.json()["choices"][0]["message"]["content"] == "x" * 2048
    assert response.headers["x-homeserve-class"] == "background"


def test_paperless_gets_its_forced_call(daemon):
    choice = send(daemon, "paperless_forced_tool", logit_bias=favouring('"', "}")).json()["choices"][0]
    call = choice["message"]["tool_calls"][0]["function"]
    assert call["name"] == "DocumentClassifierSchema"
    assert "title" in json.loads(call["arguments"])
