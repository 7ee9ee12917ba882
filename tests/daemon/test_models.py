"""Several chat models in a real daemon: together, swapped, added and changed."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import ollama
import psutil
import pytest

from homeserve.access import KeyStore, Rights
from homeserve.config.settings import Settings
from homeserve.history.store import read_records
from homeserve.kinds.survey import plan_models
from homeserve.setup.connecting import rights_for
from tests.daemon.conftest import VOCABULARY, scripted_daemon
from tests.support.boxes import box
from tests.support.daemon import DEFAULTS, merged
from tests.support.hub import running_hub
from tests.support.shaped import write_shape
from tests.support.wire import (
    CHAT,
    chunks_of,
    deltas_of,
    endless,
    phases,
    saying,
    unread_request,
    wait_for_phases,
)

LONG = "abcdefghijklmnopqrstuvwxyz" * 12
SCRIPT = {"step_s": 0.01, "reply": "Yes.", "replies": {"long": LONG}}


def models(daemon):
    return {model["name"]: model for model in daemon.status()["models"]}


def states(daemon):
    return {name: model["state"] for name, model in models(daemon).items()}


def ask(daemon, model, text="Well?"):
    body = daemon.http.post(CHAT, json=saying(text, model=model)).raise_for_status().json()
    return body["model"], body["choices"][0]["message"]["content"]


def begin_long_reply(daemon, threads, model):
    reply = threads.submit(daemon.http.post, CHAT, json=saying("long", model=model, stream=True))
    daemon.wait_for(lambda: any(request["output_tokens"] for request in daemon.status()["requests"]))
    return lambda: "".join(deltas_of(chunks_of(reply.result().text)[0], "content")), reply


@pytest.fixture(scope="module")
def swapping(talker, tiny_hybrid, tmp_path_factory):
    """Either model fits, and not both."""
    folder = tmp_path_factory.mktemp("swapping")
    coder = shutil.copy(tiny_hybrid, folder / "coder.gguf")
    settings = {
        "models": {"coder": {"model": str(coder), "limits": {"slots": 2, "context": 512}}},
        "swapping": {"least_stay_s": 0, "longest_wait_s": 600, "return_after_s": 600},
    }
    ample = plan_models(Settings.model_validate(merged(DEFAULTS, {"model": str(talker), **settings})), box())
    ram = ample.budgets[0]
    env = {"SMALL_BOX_BYTES": str(ram.needed_bytes - ram.host_cache_bytes - 24 * 2**20)}
    with scripted_daemon(talker, folder, settings, env, **SCRIPT) as daemon:
        yield daemon


def test_a_swap_lets_a_reply_finish_and_later_requests_wait_their_turn(swapping, threads):
    assert states(swapping) == {"talker": "ready", "coder": "sleeping"}
    text, _ = begin_long_reply(swapping, threads, "talker")
    coder = threads.submit(ask, swapping, "coder")
    swapping.wait_for(lambda: models(swapping)["coder"]["waiting"])
    late = threads.submit(ask, swapping, "talker")
    assert (text(), coder.result(), late.result()) == (LONG, ("coder", "Yes."), ("talker", "Yes."))
    assert models(swapping)["talker"]["totals"]["pauses"] == 0 and "aside" not in swapping.whole_log()
    swapping.wait_for(lambda: len(read_records(swapping.state_dir)) == 3)
    by_end = sorted(read_records(swapping.state_dir), key=lambda record: record.arrived_at + record.total_s)
    assert [record.model for record in by_end] == ["talker", "coder", "talker"]


def test_a_voice_command_puts_a_long_reply_aside_and_the_default_comes_back(swapping, threads):
    text, reply = begin_long_reply(swapping, threads, "coder")
    assert swapping.http.get("/health").status_code == 200
    assert ask(swapping, "talker:voice") == ("talker", "Yes.") and not reply.done()
    assert text() == LONG
    swapping.wait_for_log("Unloading coder to make room, and putting 1 request aside")

    assert states(swapping) == {"talker": "sleeping", "coder": "ready"}
    swapping.write_config({"swapping": {"return_after_s": 0.1}})
    swapping.reload()
    swapping.wait_for(lambda: states(swapping) == {"talker": "ready", "coder": "sleeping"})


def test_a_chat_overtakes_a_backlog_after_any_swap_and_after_a_reload(swapping):
    def written():
        return sum(request["output_tokens"] for request in swapping.status()["requests"])

    with ExitStack() as stack:
        job = saying("long", model="coder:background")
        for _ in range(16):  # with drafts, this repetitive backlog would be over before the last chat
            stack.enter_context(unread_request(swapping, job, headers={"X-Homeserve-Speculation": "off"}))
        for model in ("talker", "talker", "coder"):
            before = written()
            swapping.wait_for(lambda before=before: written() > before)
            if model == "coder":
                swapping.write_config({"models": {"coder": {"limits": {"slots": 1}}}})
                assert swapping.admin.post("/reload").json()["changed"] == ["coder"]
            assert ask(swapping, model) == (model, "Yes.")
            assert "waiting" in phases(swapping)
    wait_for_phases(swapping)


def test_a_model_whose_file_was_replaced_finishes_its_reply_before_it_gives_way(swapping, threads):
    text, _ = begin_long_reply(swapping, threads, "coder")
    path = swapping.config_path.with_name("coder.gguf")
    write_shape("tiny-hybrid", path.with_name("new.gguf"), VOCABULARY).replace(path)
    assert swapping.admin.post("/reload").json()["changed"] == ["coder"]
    assert (ask(swapping, "talker:voice"), text()) == (("talker", "Yes."), LONG)


@pytest.fixture(scope="module")
def hub():
    with pytest.MonkeyPatch.context() as monkeypatch, running_hub(monkeypatch) as hub:
        monkeypatch.undo()  # only the daemon is told of it
        yield hub


@pytest.fixture(scope="module")
def together(talker, tiny_window, hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    coder = {"model": str(shutil.copy(tiny_window, folder / "coder.gguf")), "aliases": ["qwen2.5-coder:7b"]}
    settings = {"models": {"coder": coder}, "limits": {"context": 8192}}
    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_not_the_users_own", "HF_HUB_OFFLINE": ""}
    with scripted_daemon(talker, folder, settings, env, **SCRIPT) as daemon:
        daemon.wait_for(lambda: set(states(daemon).values()) == {"ready"})
        yield daemon


def test_names_reach_their_models_and_the_doctor_lists_those_that_did_not(together):
    asked = ("Coder", "qwen2.5-coder:7b", "coder:background", "talker", "gpt-4o")
    assert [ask(together, name)[0] for name in asked] == ["coder"] * 3 + ["talker"] * 2
    assert together.status()["unknown_names"] == {"gpt-4o": 1}
    findings = json.loads(together.run("doctor", "--json").stdout)["findings"]
    assert any("gpt-4o (1 request)" in finding["message"] for finding in findings)
    assert any(finding["message"].startswith("coder: Fits") for finding in findings)


def test_one_model_takes_no_steps_while_another_serves_a_voice_command(together):
    together.script(reply=None, replies={})
    with unread_request(together, endless(model="coder")):
        together.wait_for(lambda: models(together)["coder"]["totals"]["output_tokens"] > 30)
        with unread_request(together, endless(model="talker:voice")):
            together.wait_for(lambda: models(together)["talker"]["running"])
            first = models(together)
            together.wait_for(lambda: _steps(models(together), "talker") > _steps(first, "talker") + 30)
            assert _steps(models(together), "coder") <= _steps(first, "coder") + 1
        together.wait_for(lambda: _steps(models(together), "coder") > _steps(first, "coder") + 5)
    together.script()


def _steps(models, name):
    return models[name]["totals"]["steps"]


def test_unloading_waits_for_a_reply(together, threads):
    text, _ = begin_long_reply(together, threads, "coder")
    assert together.admin.post("/unload", json={"model": "coder"}).json() == {
        "unloaded": [],
        "busy": ["coder"],
    }
    assert text() == LONG
    together.wait_for(lambda: models(together)["coder"]["worker_pid"] is None)
    refused = together.run("unload", "codr")
    assert refused.returncode == 1 and "There are talker, coder" in refused.stderr


def test_a_reload_is_the_cure_for_a_changed_file_and_leaves_the_other_models_alone(together):
    default_pid = together.status()["worker_pid"]
    together.admin.post("/unload", json={"model": "coder"})
    write_shape("tiny-hybrid", together.config_path.with_name("coder.gguf"), VOCABULARY)
    refused = together.http.post(CHAT, json=saying("Well?", model="coder"))
    assert refused.status_code == 503 and "`homeserve reload`" in refused.text
    together.wait_for(lambda: models(together)["coder"]["failed"])
    assert together.http.get("/health").status_code == 200

    assert "Loading afresh coder." in together.run("reload").stdout
    assert (ask(together, "coder"), together.status()["worker_pid"]) == (("coder", "Yes."), default_pid)


def test_a_changed_or_removed_model_finishes_its_reply_and_a_bad_one_changes_nothing(together, threads):
    together.write_config({"aliases": ["new"], "models": {"gone": "/no/such.gguf"}})
    refused = together.admin.post("/reload")
    assert refused.is_error and "`models.gone`" in refused.text and not models(together)["talker"]["aliases"]

    text, _ = begin_long_reply(together, threads, "coder")
    retired_pid = models(together)["coder"]["worker_pid"]
    together.settings["models"] = {}
    together.write_config({"limits": {"slots": 3}})
    done = together.admin.post("/reload").json()
    assert (done["changed"], done["removed"], together.status()["slots"]) == (["talker"], ["coder"], 3)
    assert (text(), ask(together, "coder")) == (LONG, ("talker", "Yes."))
    together.wait_for(lambda: not psutil.pid_exists(retired_pid))


def test_a_strict_reply_is_still_checked_after_a_reload_has_replaced_its_model(together, threads):
    together.script(reply=json.dumps(LONG))
    form = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": {"type": "string"}}}
    body = saying("Well?", model="talker:voice", response_format=form, max_tokens=400)
    reply = threads.submit(together.http.post, CHAT, json=body)
    together.wait_for(lambda: any(request["output_tokens"] for request in together.status()["requests"]))
    (worker := psutil.Process(together.status()["worker_pid"])).suspend()
    together.write_config({"limits": {"slots": 2}})
    assert together.admin.post("/reload").json()["changed"] == ["talker"]
    worker.resume()
    together.script()
    assert reply.result().raise_for_status().json()["choices"][0]["message"]["content"] == json.dumps(LONG)


def test_pulling_adds_a_model_to_the_config_and_to_the_daemon(together, tiny_dense, tmp_path):
    together.config_path.write_text(f"# Ours.\n{together.config_path.read_text()}")
    pulled = together.run("pull", str(tiny_dense), "--as", "tiny:1.5b")
    assert "Apps can now ask for tiny:1.5b." in pulled.stdout, pulled.stderr
    assert ask(together, "tiny:1.5b")[0] == "tiny:1.5b"
    config = together.config_path.read_text()
    assert config.startswith("# Ours.")

    broken = write_shape("tiny-dense", tmp_path / "bad.gguf", replace(VOCABULARY, template="{% if %}"))
    refused = together.run("pull", str(broken))
    assert refused.returncode == 1 and "template" in refused.stderr
    assert together.config_path.read_text() == config


def test_ollamas_pull_downloads_with_progress(together, hub, tiny_hybrid, ollama_for):
    client, name = ollama_for(together), "hf.co/acme/tiny:Q8_0"
    hub.publish(tiny_hybrid, "Tiny-Q8_0.gguf")
    *reports, last = client.pull(name, stream=True)
    assert last.status == "success"
    assert reports[-1].digest and reports[-1].completed == reports[-1].total == tiny_hybrid.stat().st_size
    assert ask(together, name) == (name, "Yes.")
    with pytest.raises(ollama.ResponseError, match="Q8_0"):
        list(client.pull("hf.co/acme/tiny:Q2_K", stream=True))


def test_only_an_admin_changes_the_models_and_a_key_is_listed_what_it_may_use(together):
    keys = KeyStore(together.state_dir)
    child, webui = (
        keys.add("child", Rights(highest_class="document")),
        keys.add("webui", Rights(front_end=True)),
    )

    def names(key, route):
        return [model["name"] for model in together.http.get(f"/k/{key}{route}").json()["models"]]

    once, for_voice = names(child, "/api/tags"), keys.add("speakers", rights_for("home-assistant"))
    assert once == names(webui, "/api/tags") and sum(name.startswith("talker") for name in once) == 1
    assert names(for_voice, "/api/tags") == [once[0], "talker:voice", "talker:document", *once[1:]]
    assert "new:latest" in names(webui, "/api/ps") and "new:latest" not in names(child, "/api/ps")
    statuses = [
        together.http.post(f"/k/{child}{route}", json={"model": name}).status_code
        for route, name in (
            ("/reload", ""),
            ("/unload", ""),
            ("/api/pull", "starter"),
            ("/api/pull", "talker"),
        )
    ]
    assert statuses == [403, 403, 404, 200]
