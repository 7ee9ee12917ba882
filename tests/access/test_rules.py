"""A person's rules and id, as they are typed, stored and passed from key to key."""

import json
from datetime import datetime

import pytest

from homeserve.access import Gate, KeyStore, Rights, Rules
from homeserve.access.keys import digest
from homeserve.cli.main import main
from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.config.settings import Listen
from homeserve.values.errors import RequestError

CHILD = Rules(models=("homework",), prompt="Give hints.", hours="07:00-20:00")
CHILD_FLAGS = ("--models", "Homework:latest", "--rules", "Give hints.", "--hours", "7:00-20:00")


@pytest.fixture
def store():
    return KeyStore(paths.user_state_dir())


@pytest.fixture
def run(capsys, tiny_dense):
    config = paths.user_config_path()
    config.parent.mkdir(parents=True)
    config.write_text(f"model: {tiny_dense}\naliases: [family]\nmodels: {{homework: {tiny_dense}}}\n")

    def run(*words, code=0):
        assert main(words) == code
        return capsys.readouterr()

    return run


def key_of(store, secret):
    return Gate(Listen(), store.path.parent).identify(secret.strip(), "127.0.0.1").key


@pytest.mark.parametrize(
    ("hours", "inside", "outside"),
    [
        ("07:00-20:00", "07:00 19:59", "06:59 20:00 00:00"),
        ("22:30-06:00", "22:30 23:59 00:00 05:59", "06:00 12:00 22:29"),
        (" 7.05 – 24:00 ", "07:05 23:59", "00:00 07:04"),
    ],
)
def test_hours_include_their_start_and_not_their_end(hours, inside, outside):
    times = f"{inside} {outside}".split()
    assert [t for t in times if Rules(hours=hours).is_open(datetime.strptime(t, "%H:%M"))] == inside.split()


@pytest.mark.parametrize(
    "flags",
    [
        *(
            ("--hours", typed)
            for typed in ("9-5", "7am-8pm", "07:00", "07:00-24:30", "7:60-9:00", "8:00-08:00")
        ),
        ("--hours", "07:00-09:00", "--hours", "15:00-20:00"),
        *(("--models", typed) for typed in ("homwork", "homework family", ",", "homework:voice")),
        ("--rules", "K\udcfcche"),
    ],
)
def test_a_rule_that_cannot_be_read_changes_nothing(run, store, flags):
    run("key", "add", "sam", *CHILD_FLAGS)
    before = store.read()
    for command in (("key", "set", "sam"), ("key", "add", "jo"), ("invite", "sam", "--again")):
        assert flags[0] in run(*command, *flags, code=2).err
    assert store.read() == before


def test_set_changes_and_lifts_only_the_rules_that_it_is_given(run, store):
    secret = run("key", "add", "sam", *CHILD_FLAGS).out
    assert key_of(store, secret).rules == CHILD
    shown = run("key", "set", "Sam", "--models", "tiny-dense, family", "--hours", "21:00-06:00").out
    assert "only tiny-dense, family" in shown and "06:00 the next day" in shown and "Give hints." in shown
    assert "--hours" in run("key", "set", "sam", code=2).err
    assert "no rules" in run("key", "set", "sam", "--models", "", "--rules", "", "--hours", "").out
    assert key_of(store, secret).rules == Rules()


def test_an_empty_rule_is_pointed_out(run):
    assert "--rules is empty" in run("invite", "sam", "--rules", " ", "--hours", "07:00-20:00").err


def test_set_changes_a_keys_share_and_checks_it_against_the_rest(run, store):
    secret = run("key", "add", "sam", "--class", "chat", "--weight", "2", *CHILD_FLAGS).out
    assert "above" in run("key", "set", "sam", "--highest-class", "document", code=2).err
    run("key", "set", "sam", "--highest-class", "voice")
    key = key_of(store, secret)
    assert (key.rights, key.rules) == (Rights(default_class="chat", highest_class="voice", weight=2), CHILD)


def test_a_person_keeps_their_id_and_rules_through_every_kind_of_new_key(run, store):
    def invite(*flags):
        return json.loads(run("invite", "sam", "--json", *flags).out)["key"]

    secrets = [invite(*CHILD_FLAGS), invite("--again"), run("key", "rotate", "SAM").out]
    run("key", "revoke", "sam")
    secrets.append(invite())
    keys = store.read()
    assert len({key.id for key in keys}) == 4
    assert {(key.name, key.person_id, key.rules, key.rights) for key in keys} == {
        ("sam", keys[0].id, CHILD, keys[0].rights)
    }
    assert key_of(store, secrets.pop()) == keys[-1]
    for secret in secrets:
        with pytest.raises(RequestError, match="revoked"):
            key_of(store, secret)


def test_list_shows_rules_as_text(run):
    run("key", "add", "sam", "--rules", "\ufeff[/bold]\x1b[2J\r\n:smile:\r\n", "--hours", "07:00-20:00")
    shown = run("key", "list").out
    assert "[/bold] [2J :smile:" in shown and "from 07:00 to 20:00" in shown and "\x1b" not in shown
    (row,) = json.loads(run("key", "list", "--json").out)["keys"]
    assert row["rules"] == {"models": [], "prompt": "[/bold]\x1b[2J\n:smile:", "hours": "07:00-20:00"}


def test_format_1_joins_the_keys_of_one_name_and_is_saved_as_a_format_that_its_readers_refuse(tmp_path):
    def key(name, key_id, revoked_at=None):
        fields = {"name": name, "id": key_id, "sha256": digest(f"hs-{key_id}"), "rights": {"weight": 2}}
        return fields | {"created_at": 1.0, "revoked_at": revoked_at}

    store = KeyStore(tmp_path)
    keys = [key("maya", "a", 2.0), key("kitchen", "b"), key("Maya", "c")]
    store.path.write_text(json.dumps({"version": 1, "keys": keys}))
    before = store.read()
    assert [each.person_id for each in before] == ["a", "b", "a"]
    store.change("maya", CHILD)
    assert json.loads(store.path.read_text())["version"] == 2
    assert store.read()[:2] == before[:2] and key_of(store, "hs-c").rules == CHILD


def test_a_running_gate_lets_nobody_in_by_a_newer_file_whose_rules_it_might_miss(tmp_path):
    store = KeyStore(tmp_path)
    secret = store.add("sam", Rights())
    gate = Gate(Listen(), tmp_path)
    store.path.write_text(store.path.read_text().replace('"version": 2', '"version": 30'))
    with pytest.raises(RequestError, match="cannot read its keys"):
        gate.identify(secret, "127.0.0.1")


def test_the_owner_is_told_when_an_older_daemon_is_still_running(run, monkeypatch):
    monkeypatch.setattr(Endpoint, "get_json", lambda *_, **__: {"version": "0.1.0", "requests": []})
    for command in (
        ("add", "sam"),
        ("set", "sam", "--rules", "Hints."),
        ("rotate", "sam"),
        ("revoke", "sam"),
    ):
        assert "Restart it" in run("key", *command).err
