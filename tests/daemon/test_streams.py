"""Clients that leave, stall or wait."""

import json
from contextlib import ExitStack

import openai
import pytest

from tests.support.wire import CHAT, endless, saying, unread_request, wait_for_phases


def request_ids(daemon):
    return {request["id"] for request in daemon.status()["requests"]}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["waiting", "prefill", "decode"])
def test_a_client_that_hangs_up_is_dropped(slow, phase, stream):
    others = ["decode"] * 2 if phase == "waiting" else []
    with ExitStack() as stack:
        for _ in others:
            stack.enter_context(unread_request(slow, endless()))
        wait_for_phases(slow, *others)
        staying = request_ids(slow)
        text = f"{stream} " + "p" * 8000 if phase == "prefill" else "Go on"
        with unread_request(slow, endless(text, stream=stream)):
            wait_for_phases(slow, *others, phase)
            (leaving,) = request_ids(slow) - staying
        slow.wait_for_log(f"{leaving} chat from 127.0.0.1: cancelled (client_disconnected)")
        assert request_ids(slow) == staying
    slow.wait_for(lambda: slow.status()["pool"]["active_tokens"] == 0)  # The worker has let go too.


def test_one_of_two_cancels_and_resends_and_nobody_is_disturbed(daemon, openai_for, threads):
    client = openai_for(daemon)
    daemon.script(replies={"first": "1" * 300, "second": "2" * 300})
    first = threads.submit(client.chat.completions.create, **saying("first"))
    client.chat.completions.create(**saying("second"), stream=True).close()
    assert client.chat.completions.create(**saying("second")).choices[0].message.content == "2" * 300
    assert first.result().choices[0].message.content == "1" * 300


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(daemon):
    daemon.script(replies={"long": "x" * 2500}, reply="Hi.")
    # A Unix socket's buffer is small, and does not grow. Logprobs fill it, however many tokens share a chunk.
    bulky = saying("long", stream=True, logprobs=True, top_logprobs=3)
    with unread_request(daemon, bulky, by_socket=True) as stalled:
        daemon.wait_for(lambda: stalled.recv(1))
        daemon.wait_for(lambda: [request["stage"] for request in daemon.status()["requests"]] == ["sending"])
        assert (
            daemon.http.post(CHAT, json=saying("short")).json()["choices"][0]["message"]["content"] == "Hi."
        )
        received = b""
        while b"[DONE]" not in received[-30:]:
            received += stalled.recv(2**20) or pytest.fail("the stream was cut")
    events = [line[6:] for line in received.split(b"\n") if line.startswith(b"data: {")]
    assert (
        "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == "x" * 2500
    )


def test_waiting_streams_get_keep_alives_that_their_clients_accept(slow, ollama_for, threads):
    with unread_request(slow, endless()), unread_request(slow, endless()):
        wait_for_phases(slow, "decode", "decode")
        lines = ollama_for(slow).chat("any", [{"role": "user", "content": "Hello"}], stream=True)
        first_line = threads.submit(next, lines)
        with slow.http.stream("POST", CHAT, json=endless()) as response:
            assert next(response.iter_lines()) == ":"
        assert (first_line.result().message.content, first_line.result().done) == ("", False)
        lines.close()


def test_an_admin_can_cancel_and_the_client_is_told(slow, openai_for):
    stream = openai_for(slow).chat.completions.create(
        **saying("Go on"), stream=True, extra_body={"ignore_eos": True}
    )
    reply_id = next(stream).id
    assert slow.admin.delete(f"/requests/{reply_id}").status_code == 200
    with pytest.raises(openai.APIError, match="owner cancelled"):
        list(stream)
    assert slow.admin.delete(f"/requests/{reply_id}").status_code == 404


def test_reload_drops_no_stream_and_a_bad_file_changes_nothing(start):
    slow = start({"limits": {"context": 8192}}, step_s=0.02)

    def cap():
        reply = slow.http.post(CHAT, json=endless(model="m:code", stream=False, max_tokens=9)).json()
        return reply["usage"]["completion_tokens"]

    with unread_request(slow, endless()):
        wait_for_phases(slow, "decode")
        streaming = request_ids(slow)
        slow.write_config({"classes": {"code": {"reply_tokens": 3}}, "memory": {"kv_type": "q8_0"}})
        slow.write_config({"listen": {"host": "127.0.0.2"}})
        slow.reload()
        assert cap() == 3
        slow.wait_for_log("at the next restart: listen.host.")
        slow.wait_for_log("Loading afresh talker.")

        slow.config_path.write_text("limits:\n  slotz: 3\n")
        slow.reload()
        assert cap() == 3
        assert "Kept the old settings" in slow.log() and "slotz" in slow.log()
        wait_for_phases(slow, "decode")
        assert request_ids(slow) == streaming
