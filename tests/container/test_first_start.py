"""The image's entry point and health check, on a folder that stands in for the volume."""

import errno
import os
import re
import socket
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from homeserve.access import Gate, KeyStore
from homeserve.cli.main import main
from homeserve.config.load import load_settings
from homeserve.container.first_start import prepare_volume
from homeserve.install.box import Box
from homeserve.values.errors import ConfigError, RequestError
from tests.support.boxes import box, card
from tests.support.daemon import PATIENCE_S

GIVEN = "hs-0123456789abcdef0123456789abcdef"


@pytest.fixture(autouse=True)
def volume(monkeypatch, tmp_path):
    monkeypatch.setenv("HOMESERVE_IMAGE", "cpu")
    monkeypatch.setenv("HOMESERVE_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("HOMESERVE_STATE_DIR", str(tmp_path / "state"))
    return tmp_path


@pytest.fixture
def start(monkeypatch):
    def run(key=""):
        monkeypatch.setenv("HOMESERVE_FIRST_KEY", key)
        return "\n".join(prepare_volume())

    return run


def lets_in(key):
    loaded = load_settings()
    try:
        return not Gate(loaded.settings.listen, loaded.state_dir).identify(key, "192.168.1.20").admin
    except RequestError:
        return False


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_key_is_made_shown_once_and_stored_nowhere(start, volume):
    (key,) = re.findall(r"hs-\w+", start())
    assert load_settings().settings.listen.host == "0.0.0.0"
    assert lets_in(key) and not lets_in(None)
    assert "hs-" not in start()
    assert not any(key.encode() in content for content in contents(volume).values())


def test_a_key_from_the_environment_is_neither_shown_nor_passed_on(start):
    assert GIVEN not in start(f" {GIVEN}\r\n")
    assert lets_in(GIVEN) and "HOMESERVE_FIRST_KEY" not in os.environ
    assert "not one of them" not in start(GIVEN)


@pytest.mark.parametrize(
    "key", ["hunter2", GIVEN[3:], GIVEN[:-1], f'"{GIVEN}"', "hs-" + "x" * 48, f"{GIVEN}/"]
)
def test_a_weak_key_is_refused_and_the_network_stays_shut(start, key):
    with pytest.raises(ConfigError, match="openssl rand") as refusal:
        start(key)
    assert key not in str(refusal.value)
    with pytest.raises(ConfigError, match="no keys yet"):
        lets_in(key)


def test_a_later_start_changes_nothing_and_revives_no_key(start, volume):
    start(GIVEN)
    (volume / "config.yaml").write_text("# mine\nlimits: {slots: 2}\n")
    KeyStore(volume / "state").revoke("first")
    before = contents(volume)
    for key in (GIVEN, GIVEN + "0", "hunter2"):
        assert "only at the first start" in start(key)
        assert not lets_in(key)
    assert "hs-" not in start()
    assert contents(volume) == before


def test_damaged_keys_are_not_replaced(start, volume):
    start()
    (volume / "state/keys.json").write_text("{")
    with pytest.raises(ConfigError, match="damaged"):
        start(GIVEN)
    assert (volume / "state/keys.json").read_text() == "{"


def test_a_slip_in_a_variable_is_found_before_a_key_is_spent(start, volume, monkeypatch):
    monkeypatch.setenv("HOMESERVE_SLOTS", "many")
    with pytest.raises(ConfigError, match="HOMESERVE_SLOTS"):
        start()
    assert not contents(volume)


def test_the_owners_config_beats_the_images_defaults_and_loses_aloud_to_a_variable(
    start, volume, monkeypatch
):
    config = "listen: {host: 127.0.0.1}\ndevice: auto\nlimits: {slots: 2, context: 4k}\n"
    (volume / "config.yaml").write_text(config)
    for name, value in {"SLOTS": "3", "CONTEXT": "4096", "THREADS": "1"}.items():
        monkeypatch.setenv(f"HOMESERVE_{name}", value)
    said = start()
    assert re.findall(r"(\w+) beats", said) == ["HOMESERVE_SLOTS"] and "published port cannot reach" in said
    assert load_settings().settings.device == "auto"


@pytest.mark.parametrize(
    ("image", "expected"),
    [("cpu", ("0.0.0.0", "cpu", 5)), ("cuda", ("0.0.0.0", "auto", 5)), ("", ("127.0.0.1", "auto", 20))],
)
def test_each_image_has_its_defaults(monkeypatch, image, expected):
    monkeypatch.setenv("HOMESERVE_IMAGE", image)
    settings = load_settings(missing_ok=True).settings
    assert (settings.listen.host, settings.device, settings.supervision.drain_s) == expected


@pytest.mark.parametrize(
    ("code", "stranger", "words"),
    [(errno.EACCES, 1, "chown -R"), (errno.EACCES, 0, "access list"), (errno.EROFS, 0, "without `:ro`")],
)
def test_a_volume_that_cannot_be_written_is_named_with_the_way_out(
    start, volume, monkeypatch, code, stranger, words
):
    """The refusal is made up, since root may write anywhere."""
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(code, os.strerror(code))))
    monkeypatch.setattr("os.geteuid", lambda: volume.stat().st_uid + stranger)
    with pytest.raises(ConfigError, match=words) as refusal:
        start()
    assert str(volume) in str(refusal.value) and not contents(volume)


def test_the_health_check_gives_the_daemons_own_cause(volume, capsys):
    (volume / "state").mkdir()
    with socket.socket(socket.AF_UNIX) as stale, socket.socket(socket.AF_UNIX) as daemon:
        stale.bind(str(load_settings(None, {"listen.port": 1}, missing_ok=True).socket_path))
        assert main(["container", "health"]) == 1 and "Nothing answers" in capsys.readouterr().err
        daemon.bind(str(load_settings(missing_ok=True).socket_path))
        daemon.listen()

        def answer():
            with daemon.accept()[0] as client:
                client.recv(4096)
                body = b'{"status": "unavailable", "state": "restarting", "detail": "No card."}'
                client.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n" + body)

        threading.Thread(target=answer, daemon=True).start()
        assert main(["container", "health"]) == 1 and "restarting. No card." in capsys.readouterr().err


def test_the_entry_point_becomes_a_healthy_daemon(volume, tiny_dense, capsys):
    variables = {"HOST": "127.0.0.1", "PORT": "0", "MODEL": str(tiny_dense), "CONTEXT": "256", "THREADS": "1"}
    environment = os.environ | {f"HOMESERVE_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-m", "homeserve", "container", "start"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("Ready: " in line for line in daemon.stderr)
            (volume / "config.yaml").write_text("limits: [")
            assert main(["container", "health"]) == 0 and "ready" in capsys.readouterr().out
        finally:
            daemon.terminate()
        assert daemon.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("capability", "cuda", "needed"),
    [((8, 6), (12, 2), "550"), ((8, 6), (12, 4), None), ((7, 5), (12, 4), "570"), ((6, 1), (13, 0), None)],
)
def test_the_cuda_image_names_the_driver_that_it_lacks(start, monkeypatch, capability, cuda, needed):
    monkeypatch.setenv("HOMESERVE_IMAGE", "cuda")
    host = Box(box(card(compute_capability=capability)), cuda=cuda)
    monkeypatch.setattr("homeserve.container.first_start.read_box", lambda _: host)
    found = re.search(r"driver (\d+) or newer.*ENGINE=vulkan", start())
    assert (found and found[1]) == needed
