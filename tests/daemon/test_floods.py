"""What stands in front of the scheduler is bounded, and one sender's flood is its own trouble."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from homeserve.access import KeyStore, Rights
from tests.daemon.conftest import scripted_daemon
from tests.support.daemon import running_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import CHAT, endless, saying, unread_request, wait_for_phases

BODY_BYTES = 2**20
LIMITS = {"slots": 2, "context": 8192, "queue_length": 2, "body_bytes": BODY_BYTES}


@pytest.fixture(scope="module")
def shared(talker, tmp_path_factory):
    with scripted_daemon(
        talker, tmp_path_factory.mktemp("floods"), {"limits": LIMITS}, step_s=0.01
    ) as daemon:
        daemon.keys = KeyStore(daemon.state_dir)
        daemon.kitchen = daemon.keys.add("kitchen", Rights(default_class="voice"))
        yield daemon


@pytest.fixture
def daemon(shared):
    wait_for_phases(shared)
    return shared


def bearer(key, **more):
    return {"Authorization": f"Bearer {key}", **more}


def speak(daemon):
    return daemon.http.post(CHAT, json=saying("Lights on", max_tokens=1), headers=bearer(daemon.kitchen))


def connect(daemon):
    url = urlsplit(daemon.url)
    return socket.create_connection((url.hostname, url.port), timeout=60)


def begin_upload(daemon, key, size_bytes=None):
    connection = connect(daemon)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    length = f"Content-Length: {size_bytes}" if size_bytes else "Transfer-Encoding: chunked"
    connection.sendall(f"{head}{length}\r\n\r\n".encode())
    return connection


def stages(daemon):
    return [request["stage"] for request in daemon.status()["requests"]]


def test_a_flood_in_several_classes_and_names_gets_nobody_else_a_429(daemon):
    key = daemon.keys.add("webui", Rights(front_end=True))
    with ExitStack() as stack:
        for count, (request_class, person) in enumerate(
            [("background", "a")] * 4 + [("background", "b")] * 2 + [("document", "a")] * 2, 1
        ):
            headers = bearer(key, **{"X-Homeserve-Class": request_class, "X-OpenWebUI-User-Id": person})
            stack.enter_context(unread_request(daemon, endless(), headers=headers))
            daemon.wait_for(lambda count=count: stages(daemon) == ["engine"] * count)
        refused = daemon.http.post(CHAT, json=endless(), headers=headers | {"X-OpenWebUI-User-Id": "c"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert speak(daemon).status_code == 200


def test_stalled_uploads_hold_a_bounded_share_and_keep_out_no_other_body(daemon):
    key = daemon.keys.add("uploader", Rights())
    with ExitStack() as stack:
        sizes = [BODY_BYTES] + [BODY_BYTES >> halvings for halvings in range(2, 15)] + [BODY_BYTES] * 4
        for count, size_bytes in enumerate(sizes, 1):
            stack.enter_context(begin_upload(daemon, key, size_bytes))
            daemon.wait_for(lambda count=count: len(stages(daemon)) == count)
        assert stack.enter_context(begin_upload(daemon, key, BODY_BYTES)).recv(99).startswith(b"HTTP/1.1 429")
        assert speak(daemon).status_code == 200
        largest = json.dumps(saying("Hello", max_tokens=1)).ljust(BODY_BYTES)
        assert daemon.http.post(CHAT, content=largest, headers=bearer(daemon.kitchen)).status_code == 200


def test_a_body_of_unknown_length_takes_room_only_as_it_grows(daemon):
    key, body = daemon.keys.add("streamer", Rights()), json.dumps(saying("Hello", max_tokens=1)).encode()
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(begin_upload(daemon, key))
        daemon.wait_for(lambda: len(stages(daemon)) == 3)
        for padding_bytes, status in ((0, 200), (BODY_BYTES // 2, 200), (BODY_BYTES, 413)):
            chunks = iter([body, b" " * padding_bytes])
            assert (
                daemon.http.post(CHAT, content=chunks, headers=bearer(daemon.kitchen)).status_code == status
            )


def test_a_large_body_is_read_as_a_small_one_is(daemon):
    padded = saying("Hello", max_tokens=2, ignore_eos=True, metadata={"padding": "x" * 500_000})
    headers = bearer(daemon.kitchen)
    assert daemon.http.post(CHAT, json=padded, headers=headers).json()["usage"]["completion_tokens"] == 2
    error = daemon.http.post(CHAT, json=padded | {"top_p": 7}, headers=headers).json()["error"]
    assert (error["param"], error["code"]) == ("top_p", "invalid_request")


def test_time_before_the_engine_counts_towards_the_first_token(daemon):
    body = json.dumps(saying("Hello", max_tokens=1)).encode()
    with begin_upload(daemon, daemon.kitchen, len(body)) as connection:
        daemon.wait_for(lambda: any(request["age_s"] > 0.3 for request in daemon.status()["requests"]))
        connection.sendall(body)
        reply = b""
        while not reply.endswith(b"}\n"):
            reply += connection.recv(9999)
    assert json.loads(reply.partition(b"\r\n\r\n")[2])["timings"]["queue_s"] > 0.3


def test_a_key_at_its_cap_gets_429_and_nobody_else_does(daemon):
    headers = bearer(daemon.keys.add("script", Rights(max_concurrent=1)))
    with unread_request(daemon, endless(), headers=headers):
        wait_for_phases(daemon, "decode")
        over = daemon.http.post(CHAT, json=endless(), headers=headers)
        assert (over.status_code, over.headers["Retry-After"]) == (429, "2")
        assert daemon.http.get("/api/tags", headers=headers).status_code == 200
        assert speak(daemon).status_code == 200
    wait_for_phases(daemon)
    assert daemon.http.post(CHAT, json=saying("Hi", max_tokens=1), headers=headers).status_code == 200
    daemon.wait_for_log("script: rejected (key_limit_reached)")


def test_a_key_revoked_during_an_upload_is_refused(daemon):
    body = json.dumps(saying("Hello", max_tokens=1)).encode()
    with begin_upload(daemon, daemon.keys.add("leaked", Rights()), len(body)) as connection:
        daemon.wait_for(lambda: stages(daemon))
        daemon.keys.revoke("leaked")
        connection.sendall(body)
        assert connection.recv(99).startswith(b"HTTP/1.1 401")


def test_a_key_revoked_while_no_file_can_be_opened_is_dead(daemon):
    headers = bearer(daemon.keys.add("old", Rights()))
    assert daemon.http.get("/v1/models", headers=headers).status_code == 200
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        daemon.keys.revoke("old")
        assert daemon.http.get("/v1/models", headers=headers).status_code == 503
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert daemon.http.get("/v1/models", headers=headers).status_code == 401


def test_more_idle_connections_than_the_file_limit_lock_nobody_out(daemon):
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        with ExitStack() as stack:
            for _ in range(3):
                process.suspend()  # so that the command arrives in one burst with the flood
                try:
                    for number in range(100):
                        idle = stack.enter_context(connect(daemon))
                        idle.sendall(b"GET /health HTTP/1.1\r\n" * (number % 2))
                    command = unread_request(
                        daemon, saying("Hi", max_tokens=1), headers=bearer(daemon.kitchen)
                    )
                    voice = stack.enter_context(command)
                finally:
                    process.resume()
                assert voice.recv(99).startswith(b"HTTP/1.1 200")
                assert httpx.get(f"{daemon.url}/health", trust_env=False).status_code == 200
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, limits)


def test_the_wait_for_a_slot_is_limited_and_the_limit_can_be_reloaded(daemon):
    headers = bearer(daemon.kitchen, **{"X-Homeserve-Class": "chat"})
    with (
        unread_request(daemon, endless(), headers=headers),
        unread_request(daemon, endless(), headers=headers),
    ):
        wait_for_phases(daemon, "decode", "decode")
        daemon.write_config({"limits": {"queue_wait_s": 0.1}})
        daemon.reload()
        refused = daemon.http.post(CHAT, json=saying("Me too"), headers=headers)
        daemon.write_config({"limits": {"queue_wait_s": 300}})
        daemon.reload()
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "queue_timeout")
        wait_for_phases(daemon, "decode", "decode")


def test_a_model_file_that_is_replaced_or_lost_during_sleep_is_never_served(tiny_dense, tmp_path):
    model = tmp_path / "model.gguf"
    shutil.copy(tiny_dense, model)
    with running_daemon(model, tmp_path, {"supervision": {"idle_sleep_s": 0.2}}) as daemon:

        def ask():
            return daemon.http.post(CHAT, json=saying("Hello", max_tokens=1))

        other = write_shape("tiny-dense", tmp_path / "other.gguf", Vocabulary(added=("<new>",)))
        for harm, words in ((lambda: other.replace(model), "has changed"), (model.unlink, "Cannot read")):
            daemon.wait_for(lambda: daemon.status()["worker_pid"] is None)
            harm()
            refused = ask()
            assert refused.status_code == 503 and words in refused.text
            shutil.copy(tiny_dense, model)
            daemon.wait_for(lambda: ask().status_code == 200)


def test_a_log_that_nobody_reads_blocks_nothing(tmp_path, pytestconfig):
    source = (
        "import logging\nfrom homeserve.daemon.logs import logging_to_stderr\nwith logging_to_stderr():\n"
        "    for _ in range(9999): logging.getLogger('homeserve').info('x' * 200)\n"
    )
    unread, stderr = os.pipe()
    done = subprocess.run(
        [sys.executable, "-c", source], cwd=pytestconfig.rootpath, stderr=stderr, timeout=60
    )
    assert done.returncode == 0 and os.read(unread, 2**20).endswith(b"x\n")
