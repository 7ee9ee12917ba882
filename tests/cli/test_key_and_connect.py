import json
import re
import tomllib

import pytest
import yaml

from homeserve.access import Gate, KeyStore
from homeserve.cli.main import main
from homeserve.client.apps import APPS
from homeserve.config import paths
from homeserve.config.settings import Listen
from homeserve.history.store import append_records
from tests.support.daemon import running_daemon
from tests.support.records import make_record


@pytest.fixture
def run(capsys, monkeypatch, tiny_dense):
    monkeypatch.setenv("HOMESERVE_MODEL", str(tiny_dense))

    def run(line, code=0):
        assert main(line.split()) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


def caller_with(secret):
    return Gate(Listen(), paths.user_state_dir()).identify(secret, "127.0.0.1")


def test_add_prints_only_the_key_and_list_never_does(run):
    secret = run("key add kitchen --class chat --highest-class voice --weight 2 --max-concurrent 3").strip()
    caller = caller_with(secret)
    assert (caller.default_class, caller.highest_class, caller.owner.weight) == ("chat", "voice", 2)
    (listed,) = json.loads(run("key list --json"))["keys"]
    assert (listed["name"], listed["max_concurrent"], listed["last_used_at"]) == ("kitchen", 3, None)
    assert secret not in run("key list") + run("key list --json")
    run("key revoke kitchen")
    assert "kitchen" not in run("key list") and "revoked" in run("key list --all")


def test_list_adds_up_a_keys_people_and_survives_impossible_dates(run):
    run("key add chat")
    run("key add old")
    store = KeyStore(paths.user_state_dir())
    store.revoke("old")
    store.path.write_text(re.sub(r'"revoked_at": [\d.]+', '"revoked_at": 1e18', store.path.read_text()))
    owner = store.read()[0].owner_id
    records = [make_record(owner=owner, arrived_at=1e18), make_record(owner=owner, arrived_at=1e9)]
    append_records(store.path.parent, [*records, make_record(owner=f"{owner}/guest", arrived_at=2e9)], keep=9)
    listed = json.loads(run("key list --json"))["keys"][0]
    assert (listed["requests"], listed["output_tokens"], listed["last_used_at"]) == (2, 42, 2e9)
    assert "revoked –" in run("key list --all")


@pytest.mark.parametrize(
    "flags", ["--weight 0", "--weight nan", "--max-concurrent 0", "--class voice --highest-class chat"]
)
def test_rights_that_make_no_sense_add_no_key(run, flags):
    assert flags.split()[0] in run(f"key add kitchen {flags}", code=2)
    assert KeyStore(paths.user_state_dir()).read() == []


def test_a_broken_config_does_not_keep_a_key_alive(run, tmp_path):
    run("key add kitchen")
    (tmp_path / "config.yaml").write_text("limts: 1")
    assert "Revoked" in run(f"key revoke kitchen --config {tmp_path / 'config.yaml'}")


@pytest.mark.parametrize("name", APPS)
def test_connect_fills_in_the_address_a_working_key_and_the_model(run, name):
    report = json.loads(run(f"connect {name} --host 0.0.0.0 --port 9000 --container --new-key --json"))
    pasted = " ".join(
        text for step in report["steps"] for text in (*step["settings"].values(), step["file_text"])
    )
    assert all(part in pasted for part in ("http://host.docker.internal:9000", report["key"], "tiny-dense"))
    caller = caller_with(report["key"])
    assert (caller.owner.label, caller.admin) == (name, False)
    assert caller.front_end == caller.truncate == (name == "open-webui")


def test_connect_prints_files_that_their_apps_can_parse(run):
    def file_for(name):
        return run(f"connect {name} --api-key hs-1").split("\n\nhomeserve's")[0].split(":\n\n", 1)[1]

    codex = tomllib.loads(file_for("codex"))
    assert codex["model_providers"][codex["model_provider"]]["http_headers"] == {
        "Authorization": "Bearer hs-1"
    }
    (model,) = yaml.safe_load(file_for("continue").split("\n\n")[0])["models"]
    assert model["defaultCompletionOptions"]["contextLength"] == codex["model_context_window"]
    frigate = yaml.safe_load(file_for("frigate").split("\n\n")[0])["genai"]["homeserve"]
    assert frigate["base_url"] == "http://127.0.0.1:11435/k/hs-1"


def test_connect_leads_with_what_stops_the_app_working(run, monkeypatch):
    def paragraphs(line):
        return [" ".join(text.split()) for text in run(line).split("\n\n")]

    _, first, second, *rest = paragraphs("connect codex --container --new-key")
    assert first.startswith("This will not work yet") and "wants 32,768 or more" in second
    assert "http://host.docker.internal:11435/v1" in rest[2] and "--new-key" not in " ".join([first, *rest])
    monkeypatch.setenv("HOMESERVE_CONTEXT", "32k")
    _, first, *_, last = paragraphs("connect codex")
    assert first.startswith("At the top of") and "`homeserve key rotate codex`" in last


def test_connect_gives_the_address_that_the_daemon_took_from_its_flags(tiny_dense, tmp_path):
    with running_daemon(tiny_dense, tmp_path, flags=("--host", "localhost")) as daemon:
        assert json.loads(daemon.run("connect", "openai", "--json").stdout)["url"] == daemon.url
        assert daemon.url.startswith("http://localhost:")
        daemon.write_config({"listen": {"host": "0.0.0.0"}})
        waiting = json.loads(daemon.run("connect", "openai", "--json").stdout)
        assert "until the daemon is restarted" in waiting["problems"][0]


def test_connect_makes_no_key_for_a_port_that_is_not_known_yet(run, monkeypatch):
    monkeypatch.setenv("HOMESERVE_PORT", "0")
    assert "`listen.port` is 0" in run("connect openai --new-key", code=2)
    assert KeyStore(paths.user_state_dir()).read() == []


def test_connect_changes_nothing_and_says_what_is_missing(run):
    shown = run("connect Paperless-ngx")
    assert "ENDPOINT=http://127.0.0.1:11435/v1" in shown and "listens on loopback" in shown
    assert "YOUR-KEY" not in shown and KeyStore(paths.user_state_dir()).read() == []
    run("key add laptop")
    assert "https://llm.example.org/k/YOUR-KEY" in run("connect ollama --url https://llm.example.org")
    assert "Did you mean karakeep?" in run("connect karakep", code=2)
