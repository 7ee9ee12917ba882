"""Inside the image there is no systemd, no sudo and no engine to replace."""

import re

import pytest

from homeserve.cli.main import main
from homeserve.hardware.device import choose_device
from tests.support.boxes import box, card


@pytest.fixture(autouse=True)
def image(monkeypatch):
    monkeypatch.setenv("HOMESERVE_IMAGE", "cpu")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("status", "the container's log"),
        ("service install", "restart policy"),
        ("engine install vulkan", "--build-arg ENGINE=vulkan"),
        ("doctor --host 127.0.0.1", "restart policy"),
    ],
)
def test_commands_advise_what_can_be_done_in_a_container(command, words, monkeypatch, capsys):
    monkeypatch.setenv("HOMESERVE_MODEL", "hf:a/b/c.gguf")
    monkeypatch.setenv("HOMESERVE_PORT", "0")
    main(command.split())
    said = " ".join("".join(capsys.readouterr()).split())
    assert words in said and not re.search("systemctl|sudo|service install", said)


def test_a_card_that_the_engine_cannot_use_calls_for_another_image():
    assert "--build-arg ENGINE=cuda" in choose_device("auto", box(card(), backends=())).problem
