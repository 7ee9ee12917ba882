"""Starting, failing and stopping."""

import errno
import os
import signal
import socket
import stat

import psutil

from homeserve.access import KeyStore, Rights
from homeserve.config import paths
from homeserve.daemon.sockets import command_socket
from tests.support.daemon import PATIENCE_S, running_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.waiting import wait_until_ended
from tests.support.wire import CHAT, chunks_of, deltas_of, endless, saying, wait_for_phases


def refusal(model, folder, settings=None):
    with running_daemon(model, folder, settings, wait=False) as daemon:
        code = daemon.process.wait(PATIENCE_S)
    assert "Traceback" not in daemon.log()
    assert not daemon.socket_path.exists()
    (message,) = daemon.log().split("\nhomeserve: ")[1:]
    return code, message


def test_a_file_that_is_no_model(tmp_path):
    page = tmp_path / "page.gguf"
    page.write_text("<!DOCTYPE html><html></html>")
    code, message = refusal(page, tmp_path)
    assert code == 1 and str(page) in message


def test_a_model_that_llama_cpp_cannot_load(tmp_path):
    wrong = {"llama.feed_forward_length": 96}
    model = write_shape("tiny-dense", tmp_path / "odd.gguf", Vocabulary(), metadata=wrong)
    code, message = refusal(model, tmp_path)
    assert code == 1 and "shape" in message


def test_a_busy_port(talker, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, message = refusal(talker, tmp_path, {"listen": {"port": port}})
    assert code == 1 and f"port {port}" in message and "--port" in message


def test_limits_that_cannot_fit(talker, tmp_path):
    code, message = refusal(talker, tmp_path, {"memory": {"headroom_bytes": "4096GiB"}})
    assert code != 0 and "not fit" in message


def test_the_lan_without_keys(talker, tmp_path):
    code, message = refusal(talker, tmp_path, {"listen": {"host": "0.0.0.0"}})
    assert code == 78 and "homeserve key add" in message


def test_the_log_has_the_estimate_beside_the_allocation(daemon):
    assert any("estimated" in line.lower() and "allocated" in line for line in daemon.log().splitlines())


def test_only_the_owner_and_group_can_open_the_socket(daemon):
    assert stat.S_IMODE(daemon.socket_path.stat().st_mode) == 0o660


def test_the_daemon_may_dump_no_core(daemon):
    assert set(psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_CORE)) <= {0, 1}


def test_a_socket_that_cannot_be_removed_does_not_spoil_a_stop(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with command_socket(tmp_path, 1, 1) as unix:
        monkeypatch.setattr("pathlib.Path.unlink", read_only)
    monkeypatch.undo()
    assert unix.fileno() == -1
    with command_socket(tmp_path, 1, 1) as successor:
        assert successor.getsockname() == str(paths.socket_path(tmp_path, 1))


ALPHABET = "abcdefghijklmnopqrstuvwxyz" * 6


def test_a_killed_worker_costs_nobody_their_reply(start, openai_for, threads):
    daemon = start({"limits": {"slots": 2}}, step_s=0.02, reply=ALPHABET, replies={"patient": "Served."})
    client = openai_for(daemon, max_retries=0)
    stream = client.chat.completions.create(**saying("Go on"), stream=True)
    whole = threads.submit(client.chat.completions.create, **saying("Go on"))
    wait_for_phases(daemon, "decode", "decode")
    waiting = threads.submit(client.chat.completions.create, **saying("patient"))
    wait_for_phases(daemon, "decode", "decode", "waiting")

    first = daemon.status()["worker_pid"]
    daemon.script(load_s=60)  # Holds the restart back until /health has been seen.
    os.kill(first, signal.SIGKILL)
    daemon.wait_for(lambda: daemon.loads() == 2)
    health = daemon.http.get("/health")
    assert health.status_code == 503 and "SIGKILL" in health.json()["detail"]
    daemon.script()
    os.kill(daemon.status()["worker_pid"], signal.SIGKILL)  # even while it loads
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == ALPHABET
    assert whole.result().choices[0].message.content == ALPHABET
    assert waiting.result().choices[0].message.content == "Served."
    assert daemon.http.get("/health").status_code == 200
    assert daemon.status()["totals"]["restarts"] >= 1

    children = psutil.Process(daemon.process.pid).children()
    daemon.process.kill()
    assert len(children) >= 2
    wait_until_ended(children)


def test_a_hung_worker_is_replaced(start, ollama_for):
    daemon = start({"supervision": {"hang_s": 1}}, hang_at_step=25, only_once=True, reply="x" * 40)
    assert (
        "".join(part.response for part in ollama_for(daemon).generate("any", "Go on", stream=True))
        == "x" * 40
    )
    daemon.wait_for_log("no progress")


def test_a_gpu_that_comes_late_and_then_goes(start):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(PATIENCE_S)
        env = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode()}
        daemon = start(env=env, wait=False, no_gpu=True, reply="x" * 40, fail_at_step=20)

        def hear(text):
            heard = ""
            while text not in heard:
                heard += systemd.recv(4096).decode()
            return heard

        assert "READY=1" not in hear("GPU is expected")
        health = daemon.http.get("/health")
        assert health.status_code == 503 and "device: cpu" in health.json()["detail"]
        assert daemon.http.post(CHAT, json=saying("Hello")).status_code == 503

        daemon.script(no_gpu=False)
        hear("READY=1")
        assert daemon.http.post(CHAT, json=saying("Hello", max_tokens=2)).status_code == 200

        daemon.script(no_gpu=True)
        assert "device: cpu" in daemon.http.post(CHAT, json=saying("Hello")).text
        daemon.wait_for_log("device is lost")
        daemon.wait_for(lambda: "GPU is expected" in daemon.http.get("/health").json()["detail"])
        assert daemon.status()["state"] != "ready"

        daemon.process.terminate()
        hear("STOPPING=1")
        assert daemon.process.wait(PATIENCE_S) == 0


def test_polling_neither_prevents_sleep_nor_ends_it_and_one_load_serves_all(start, threads):
    daemon = start({"supervision": {"idle_sleep_s": 0.3}}, reply="Up.")

    def poll():
        for route in ("/health", "/metrics", "/v1/models", "/api/tags", "/api/ps", "/api/version"):
            daemon.http.get(route).raise_for_status()
        daemon.http.post("/api/show", json={"model": "any"}).raise_for_status()
        return daemon.status()

    daemon.wait_for(lambda: poll()["worker_pid"] is None)
    assert (poll()["state"], daemon.http.get("/api/ps").json()) == ("sleeping", {"models": []})
    daemon.write_config({"supervision": {"idle_sleep_s": None}})
    daemon.reload()
    replies = threads.map(lambda text: daemon.http.post(CHAT, json=saying(text)).json(), "abc")
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["Up."] * 3
    assert daemon.loads() == 2


def test_sigterm_lets_replies_finish_and_a_second_signal_ends_the_rest(start, threads):
    settings = {"supervision": {"drain_s": 600}, "limits": {"context": 8192}}
    daemon = start(settings, step_s=0.02, replies={"short": "x" * 80})
    long = threads.submit(daemon.http.post, CHAT, json=endless())
    wait_for_phases(daemon, "decode")
    with daemon.http.stream("POST", CHAT, json=saying("short", stream=True)) as short:
        daemon.process.terminate()
        daemon.wait_for(lambda: daemon.http.get("/health").status_code == 503)
        assert daemon.http.post(CHAT, json=saying("late")).json()["error"]["code"] == "shutting_down"
        chunks, done = chunks_of(short.read().decode())
    assert ("".join(deltas_of(chunks, "content")), done) == ("x" * 80, True)

    daemon.process.send_signal(signal.SIGINT)
    chunks, done = chunks_of(long.result().text)
    assert (chunks[-1]["error"]["code"], done) == ("shutting_down", False)
    assert daemon.process.wait(PATIENCE_S) == 0
    assert not daemon.socket_path.exists()


def test_keys_keep_people_apart_and_out_of_the_log_and_a_drain_has_a_deadline(start, ollama_for, threads):
    daemon = start({"supervision": {"drain_s": 0.2}, "limits": {"context": 8192}}, step_s=0.005)
    keys = KeyStore(daemon.state_dir)
    laptop = keys.add("laptop", Rights(highest_class="code"))
    webui = keys.add("webui", Rights(front_end=True))
    secret = saying("The surprise is a kayak. " * 4, max_tokens=1)

    def post(key, person="", **fields):
        headers = {"Authorization": f"Bearer {key}", "X-OpenWebUI-User-Id": person}
        return daemon.http.post(CHAT, json={**secret, **fields}, headers=headers)

    def cached(*caller):
        return post(*caller).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    opening = len(["<s>", "<|turn|>", *"user:"])
    assert max(cached(laptop), cached(webui, "u-7"), cached(webui, "u-8")) <= opening
    assert min(cached(laptop), cached(webui, "u-7")) > 100
    assert post(laptop, model="m:voice").headers["x-homeserve-class"] == "code"
    assert post("sk-0000").json()["error"]["code"] == "invalid_api_key"
    assert post(laptop, temperature="kayak").status_code == 400
    assert ollama_for(daemon, f"/k/{laptop}").generate("any", "kayak", options={"num_predict": 1}).done
    status = daemon.admin.get("/status").text

    open_reply = threads.submit(post, laptop, max_tokens=None, ignore_eos=True)
    wait_for_phases(daemon, "decode")
    daemon.process.terminate()
    assert open_reply.result().json()["error"]["code"] == "shutting_down"
    assert daemon.process.wait(PATIENCE_S) == 0
    assert "from laptop" in daemon.log()
    written = daemon.log() + status + (daemon.state_dir / "history.sqlite3").read_text(errors="replace")
    assert [word for word in (laptop, webui, "kayak") if word in written] == []
