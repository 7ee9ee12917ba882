"""Bad input, and requests at the limits."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from tests.support.wire import CHAT, endless, saying, unread_request, wait_for_phases

EMPTY_ENUM = {"type": "json_schema", "json_schema": {"schema": {"enum": []}}}


def encoded(body):
    return json.dumps(body).encode()


def test_the_context_is_each_conversations_own_and_is_published(daemon):
    reply = daemon.http.post(CHAT, json=saying("r" * 6100, max_tokens=4000, ignore_eos=True)).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (6144, "length")
    status = daemon.status()
    assert [status[field] for field in ("slots", "context", "pool_tokens", "waiting")] == [4, 6144, 6144, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_an_oversized_prompt_is_refused_with_both_counts(daemon, openai_for, stream):
    with pytest.raises(openai.BadRequestError, match=r"7,0\d\d tokens.*6,144") as caught:
        openai_for(daemon).chat.completions.create(**saying("d" * 7000, stream=stream))
    assert caught.value.code == "context_length_exceeded"


def test_requests_that_outgrow_the_pool_together_all_finish(daemon, threads):
    bodies = [saying(letter * 1900, max_tokens=400, ignore_eos=True) for letter in "abc"]
    replies = threads.map(lambda body: daemon.http.post(CHAT, json=body).json(), bodies)
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [400] * 3


def test_a_full_queue_is_a_429_with_retry_after(slow, openai_for):
    with (
        unread_request(slow, endless()),
        unread_request(slow, endless()),
        unread_request(slow, endless()),
        unread_request(slow, endless()),
    ):
        slow.wait_for(lambda: len(slow.status()["requests"]) == 4)
        with pytest.raises(openai.RateLimitError, match="queue is full") as caught:
            openai_for(slow).chat.completions.create(**saying("Me too", stream=True))
    assert int(caught.value.response.headers["retry-after"]) > 0
    slow.wait_for_log("rejected (queue_full)")


BAD_BODIES = {
    "empty": (b"", 400, "invalid_json"),
    "cut": (b'{"messages": [', 400, "invalid_json"),
    "not an object": (b"[]", 400, "invalid_request"),
    "deep": (b"[" * 100_000, 400, "body_too_deep"),
    "large": (b" " * (2**20 + 1), 413, "body_too_large"),
    "large and chunked": ([b" " * 2**19] * 3, 413, "body_too_large"),
    "bias past the vocabulary": (encoded(saying("a", logit_bias={"9999": 1})), 400, "invalid_request"),
    "negative bias id": (encoded(saying("a", logit_bias={"-1": 1})), 400, "invalid_request"),
    "too many stop strings": (encoded(saying("a", stop=list(map(str, range(65))))), 400, "invalid_request"),
    "a forced call with no tools": (encoded(saying("a", tool_choice="required")), 400, "invalid_request"),
    "a schema that nothing meets": (encoded(saying("a", response_format=EMPTY_ENUM)), 400, None),
}


def test_bad_bodies_get_a_4xx_and_disturb_no_stream(slow):
    slow.write_config({"limits": {"body_bytes": 2**20}})
    slow.reload()
    with unread_request(slow, endless()):
        wait_for_phases(slow, "decode")
        before = slow.status()
        for name, (body, status, code) in BAD_BODIES.items():
            response = slow.http.post(CHAT, content=body)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (status, code or error["code"]), name
            assert set(error) == {"message", "type", "param", "code"}
        for prompt in ([99999], [-1], [2**70]):
            assert slow.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400, prompt
        after = slow.status()
    assert [request["id"] for request in after["requests"]] == [before["requests"][0]["id"]]
    assert after["worker_pid"] == before["worker_pid"]


def test_odd_text_is_served(daemon):
    body = rb'{"messages": [{"role": "user", "content": "nul \u0000 half \ud83e"}], "max_tokens": 1e0}'
    assert daemon.http.post(CHAT, content=body).json()["usage"]["completion_tokens"] == 1


def test_an_announced_giant_is_refused_before_it_is_sent(daemon):
    url = urlsplit(daemon.url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**40}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_wrong_routes_and_methods_are_explained_in_the_callers_dialect(daemon):
    assert "ends in /v1" in daemon.http.post("/v1/v1/chat/completions").json()["error"]["message"]
    response = daemon.http.get("/api/chat")
    assert (response.status_code, response.json()["error"]) == (405, "This route takes POST, not GET.")


def test_a_foreign_host_or_origin_is_refused_and_there_is_no_cors(daemon):
    assert daemon.http.get("/v1/models", headers={"Host": "elsewhere.example"}).status_code == 403
    response = daemon.http.post(CHAT, json=saying("a"), headers={"Origin": "https://elsewhere.example"})
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_an_offer_of_http_2_does_not_cost_the_request_its_body(daemon):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for body in (encoded(saying("a", max_tokens=1)), [encoded(saying("a", max_tokens=1)), b" " * 200_000]):
        assert daemon.http.post(CHAT, content=body, headers=offer).json()["usage"]["completion_tokens"] == 1
    with unread_request(daemon, saying("a", max_tokens=1), headers=offer) as all_in_one_packet:
        assert all_in_one_packet.recv(100).startswith(b"HTTP/1.1 200")


def test_headers_that_never_end_are_cut_off(daemon):
    url = urlsplit(daemon.url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 2**26)
