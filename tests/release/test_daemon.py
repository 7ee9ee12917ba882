"""Routes, replies, errors and metrics, from a daemon that runs on the release's config, keys and history."""

import json
import os
import signal
from contextlib import contextmanager, suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.fields import RELEASE, assert_fields, kept, released
from tests.release.home import (
    CALL_TOKEN,
    MODEL_NAME,
    THOUGHT_TOKEN,
    bearer,
    upgraded_daemon,
    write_long_replies,
)
from tests.support.wire import CHAT, chunks_of, endless, saying, wait_for_phases

LAMP = {"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}
PROMPT = {"model": "any", "prompt": "Supper?"}
THINK = {"logit_bias": {THOUGHT_TOKEN: 100}}
CALL = {"logit_bias": {CALL_TOKEN: 100}}
ONE_TOKEN = {"max_tokens": 1, "stream_options": {"include_usage": True}}
ASKS = {
    CHAT: [saying("Supper?", **THINK, **ONE_TOKEN), saying("Light!", tools=[LAMP], **CALL, **ONE_TOKEN)],
    "/v1/completions": [{**PROMPT, "suffix": "Yes.", **THINK, **ONE_TOKEN}],
    "/api/chat": [
        saying("Supper?", options={"num_predict": 1, **THINK}),
        saying("Light!", tools=[LAMP], options={"num_predict": 1, **CALL}),
    ],
    "/api/generate": [{**PROMPT, "system": "Be brief.", "options": {"num_predict": 1, **THINK}}],
}
# Ollama's dialect has these under `options`, and the two that are renamed there are listed apart.
SAMPLING = (
    "temperature top_k top_p min_p repeat_penalty presence_penalty frequency_penalty seed stop logit_bias "
    "ignore_eos"
)
REQUEST_FIELDS = {
    CHAT: f"{SAMPLING} messages stream max_tokens max_completion_tokens repetition_penalty tools tool_choice "
    "parallel_tool_calls response_format reasoning_effort reasoning.enabled think continue_final_message "
    "chat_template_kwargs stream_options.include_usage",
    "/v1/completions": f"{SAMPLING} prompt suffix stream max_tokens stream_options.include_usage",
    "/api/chat": " ".join(f"options.{name}" for name in SAMPLING.split())
    + " messages stream options.num_predict tools format think",
    "/api/generate": "prompt system suffix raw stream options.num_predict options.temperature format think",
}


def parsed_stream(route, text):
    if route.startswith("/api/"):
        return [json.loads(line) for line in text.splitlines()]
    return chunks_of(text)[0]


@pytest.mark.parametrize("route", ASKS)
def test_whole_replies(daemon, route):
    replies = [daemon.http.post(route, json={**body, "stream": False}) for body in ASKS[route]]
    assert_fields(f"POST {route}", *(reply.json() for reply in replies))
    assert {"x-request-id", "x-homeserve-class"} <= set(replies[0].headers)


@pytest.mark.parametrize("route", ASKS)
def test_streamed_replies(daemon, route):
    replies = [daemon.http.post(route, json={**body, "stream": True}) for body in ASKS[route]]
    chunks = [chunk for reply in replies for chunk in parsed_stream(route, reply.text)]
    assert_fields(f"POST {route}, streamed", *chunks)
    kind, ending = ("x-ndjson", "}\n") if route.startswith("/api/") else ("event-stream", "data: [DONE]\n\n")
    assert kind in replies[0].headers["content-type"] and replies[0].text.endswith(ending)


@pytest.mark.parametrize("route", REQUEST_FIELDS)
def test_request_fields_are_still_read(daemon, route):
    """An unknown field is ignored, so only one that is read can be refused."""
    for field in REQUEST_FIELDS[route].split():
        outer, _, inner = field.partition(".")
        wrong = {inner: [[[]]]} if inner else [[[]]]
        reply = daemon.http.post(route, json={**ASKS[route][0], outer: wrong})
        assert (reply.status_code, outer in reply.text) == (400, True), (field, reply.text)


@pytest.mark.parametrize(
    "route",
    [
        "GET /v1/models",
        "GET /v1/models/any",
        "GET /api/tags",
        "GET /api/ps",
        "POST /api/show",
        "GET /api/version",
        "GET /health",
    ],
)
def test_descriptions(daemon, route):
    method, path = route.split()
    reply = daemon.http.request(method, path, json={"model": MODEL_NAME} if method == "POST" else None)
    assert_fields(route, reply.raise_for_status().json())


def test_the_root_answers(daemon):
    assert "is running" in daemon.http.get("/").raise_for_status().text


@pytest.mark.parametrize(("route", "shape"), [(CHAT, "OpenAI's error"), ("/api/chat", "Ollama's error")])
def test_errors(daemon, route, shape):
    post, area = daemon.http.post, route.rpartition("/chat")[0]
    schema = {"type": "no such type"}
    unusable = {
        "format": schema,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), trust_env=False) as keyless:
        replies = {
            (400, "invalid_json"): post(route, content="{"),
            (400, "invalid_request"): post(route, json={"messages": 1}),
            (400, "unknown_class"): post(route, json=saying("Hi"), headers={"X-Homeserve-Class": "royal"}),
            (400, "context_length_exceeded"): post(route, json=saying("x" * 9000)),
            (400, "body_too_deep"): post(route, content=f'{{"a": {"[" * 100}{"]" * 100}}}'),
            (400, "invalid_schema"): post(route, json=saying("Hi", **unusable)),
            (401, "invalid_api_key"): post(route, json=saying("Hi"), headers=bearer("revoked")),
            (403, "host_not_allowed"): keyless.post(daemon.url + route, headers={"Host": "other.example"}),
            (403, "origin_not_allowed"): post(route, headers={"Origin": "https://other.example"}),
            (404, "not_found"): post(f"{area}/nothing"),
            (405, "method_not_allowed"): daemon.http.get(route),
            (413, "body_too_large"): post(route, json=saying("x" * 70_000)),
        }
    bodies = [reply.json() for reply in replies.values()]
    assert_fields(shape, *bodies)
    codes = [(body["error"] if route == CHAT else body)["code"] for body in bodies]
    assert list(zip((reply.status_code for reply in replies.values()), codes, strict=True)) == list(replies)


def test_the_released_keys_open_what_they_opened(daemon):
    def ask(path=CHAT, **headers):
        with httpx.Client(trust_env=False) as plain:
            return plain.post(daemon.url + path, json=saying("Hi", max_tokens=1), headers=headers)

    secret = released("secrets.json")["kitchen"]
    for reply in (ask(**bearer("kitchen")), ask(**{"X-Api-Key": secret}), ask(f"/k/{secret}{CHAT}")):
        assert (reply.status_code, reply.headers["x-homeserve-class"]) == (200, "voice")
    person = {"X-OpenWebUI-User-Id": "7", "X-OpenWebUI-User-Name": "Guest", "X-Homeserve-Class": "voice"}
    assert ask(**bearer("open-webui"), **person).headers["x-homeserve-class"] == "chat"
    assert "open-webui/Guest" in [owner["label"] for owner in daemon.status()["recent"]["owners"]]
    assert ask().status_code == 401
    for path in ("/status", "/metrics"):
        refusal = daemon.http.get(path, headers=bearer("kitchen"))
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "admin_required")


def test_the_released_config_is_in_force(daemon):
    config, status = released("config.yaml"), daemon.status()
    limits = [config["limits"][name] for name in ("slots", "context", "pool", "step_tokens")]
    assert [status[name] for name in ("slots", "context", "pool_tokens", "step_tokens")] == limits
    assert (status["model"], status["batching"], status["sequences"]) == (MODEL_NAME, "static", 5)
    assert status["pool"]["host_limit_bytes"] == 32 * 1024**2
    for name, targets in config["classes"].items():
        assert targets.items() <= status["classes"][name].items()
    names = [model["id"] for model in daemon.http.get("/v1/models", headers=bearer("kitchen")).json()["data"]]
    assert {MODEL_NAME, f"{MODEL_NAME}:voice", *config["aliases"]} <= set(names)
    template = daemon.http.post("/api/show", json={"model": MODEL_NAME}).json()["template"]
    assert template.strip() == (RELEASE / "template.jinja").read_text().strip()
    listed = {"Host": "llm.example.org", "Origin": "https://chat.example.org"}
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), trust_env=False) as keyless:
        reply = keyless.get(f"{daemon.url}/v1/models", headers=listed).raise_for_status()
    assert reply.headers["access-control-allow-origin"] == listed["Origin"]


@contextmanager
def held_reply(daemon, route=CHAT, key="admin"):
    """A streamed reply that has begun and cannot end, since the worker stands still."""
    worker, body = daemon.status()["worker_pid"], endless(options={"ignore_eos": True})
    with daemon.http.stream("POST", route, json=body, headers=bearer(key)) as reply:
        lines = reply.iter_lines()
        next(lines)
        os.kill(worker, signal.SIGSTOP)
        try:
            yield reply.headers["x-request-id"], lines
        finally:
            os.kill(worker, signal.SIGCONT)


@pytest.mark.parametrize(("route", "shape"), [(CHAT, "OpenAI's error"), ("/api/chat", "Ollama's error")])
def test_a_cancelled_stream(daemon, route, shape):
    with held_reply(daemon, route, "kitchen") as (request_id, lines):
        capped = daemon.http.post(route, json=saying("Hi"), headers=bearer("kitchen"))
        assert (capped.status_code, "key_limit_reached" in capped.text) == (429, True)
        assert capped.headers["retry-after"].isdecimal()
        assert_fields("DELETE /requests/ID", daemon.http.delete(f"/requests/{request_id}").json())
        last = parsed_stream(route, "\n".join(lines))[-1]
    assert_fields(shape, last)
    assert (last["error"] if route == CHAT else last)["code"] == "cancelled"


@pytest.fixture(scope="module")
def used(daemon):
    """It has seen a request completed, refused, given up, and blamed for the worker's death."""
    daemon.http.post(CHAT, json=saying("Hi", max_tokens=4, ignore_eos=True)).raise_for_status()
    assert daemon.http.post(CHAT, json=saying("x" * 9000)).status_code == 400
    with held_reply(daemon):
        pass
    wait_for_phases(daemon)

    def kill_whoever_serves_it():
        status = daemon.status()
        if status["state"] == "ready" and [request["phase"] for request in status["requests"]] == ["decode"]:
            with suppress(ProcessLookupError):
                os.kill(status["worker_pid"], signal.SIGABRT)
        return not status["requests"]

    with daemon.http.stream("POST", CHAT, json=endless()) as reply:
        daemon.wait_for(kill_whoever_serves_it)
        assert b"engine_failed" in reply.read()
    daemon.wait_for(lambda: daemon.status()["state"] == "ready")
    return daemon


def test_status(daemon, used, run_json, monkeypatch):
    monkeypatch.setenv("HOMESERVE_URL", daemon.url)
    monkeypatch.setenv("HOMESERVE_API_KEY", released("secrets.json")["admin"])
    with held_reply(daemon):
        assert_fields("GET /status", daemon.http.get("/status").json())
        assert_fields("GET /status", run_json("status"))


def test_metrics(daemon, used):
    families = {each.name: each for each in text_string_to_metric_families(daemon.http.get("/metrics").text)}
    for name, (kind, *labels) in released("metrics.yaml")["families"].items():
        assert families[name].type == kind, name
        assert any(set(labels) <= set(sample.labels) for sample in families[name].samples), name
    for name, (label, values) in released("metrics.yaml")["values"].items():
        assert set(values) <= {sample.labels.get(label) for sample in families[name].samples}, name


def test_ask_and_doctor(daemon):
    def printed(*words):
        return json.loads(daemon.run(*words, "--port", "0", "--json").stdout)

    assert_fields("ask", printed("ask", "Supper?", "--max-tokens", "2"))
    assert_fields("doctor", printed("doctor"))


@pytest.fixture
def replay(daemon, home, run_json):
    server = ("--url", daemon.url, "--api-key", released("secrets.json")["admin"])
    return lambda workload: run_json("replay", *server, "--workload", workload)


def test_a_replay_against_a_server(replay, home):
    assert_fields("replay --url", replay(write_long_replies(home)))


def test_the_released_workload_plays_as_it_did(replay):
    def played(result):
        samples = result["levels"][0]["samples"]
        return [(each["name"], each["request_class"], each["output_tokens"]) for each in samples]

    result, saved = replay(RELEASE / "workload.yaml"), released("replay.json")
    assert kept(saved["workload"], result["workload"]) == saved["workload"]
    assert played(result) == played(saved)


def test_the_released_history_is_replayed(replay):
    result = replay("recorded")
    played = {name: figures["output_tokens"] for name, figures in result["levels"][0]["classes"].items()}
    assert played == {"voice": 3, "chat": 13, "code": 5, "document": 6, "background": 7}


def test_a_stop(model, tmp_path):
    with upgraded_daemon(tmp_path, model, {"HOMESERVE_ALIASES": "one, two"}) as daemon:
        assert {"one", "two"} <= {entry["id"] for entry in daemon.http.get("/v1/models").json()["data"]}
        with held_reply(daemon):
            daemon.process.terminate()
            daemon.wait_for(lambda: daemon.http.get("/health").status_code == 503)
            assert_fields("GET /health, unavailable", daemon.http.get("/health").json())
            refusal = daemon.http.post(CHAT, json=saying("Hi"))
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
        assert daemon.process.wait(90) == 0
        listed = json.loads(daemon.run("key", "list", "--all", "--json").stdout)["keys"]
    for before, after in zip(released("key-list.json")["keys"], listed, strict=True):
        assert after["requests"] == before["requests"] + 2 * (after["name"] == "admin")
