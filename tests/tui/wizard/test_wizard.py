"""The wizard at 80×24, by its keys alone, against the real engine."""

import asyncio
import functools
import subprocess
import sys
import threading
import time

import httpx
import psutil
import pytest
import yaml

from homeserve.config import paths
from homeserve.history.store import append_records
from homeserve.models import discover
from homeserve.setup.decisions import Setup
from homeserve.tui.wizard import hardware_step, model
from homeserve.tuning import capacity
from homeserve.tuning.launcher import free_port
from homeserve.tuning.options import ReplayOptions
from tests.support import boxes
from tests.support.hub import running_hub
from tests.support.records import make_record
from tests.support.shaped import write_shape
from tests.support.wizard import PATIENCE_S, running_wizard


def asynchronous(test):
    return functools.wraps(test)(lambda *args, **fixtures: asyncio.run(test(*args, **fixtures)))


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    monkeypatch.setattr(discover, "candidates", tuple)


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.yaml"


def begin(config, model_path, minutes=0.02, **overrides):
    overrides = {"model": model_path and str(model_path), "device": "cpu", "threads": 1, **overrides}
    return Setup(config, overrides, ReplayOptions(levels=(1, 2), minutes=minutes))


def on_machine(monkeypatch, machine):
    for module in (hardware_step, model, capacity):
        monkeypatch.setattr(module, "read_machine", lambda: machine)


def children():
    return set(psutil.Process().children(recursive=True))


def serve_one_answer(config):
    port = free_port()
    command = [sys.executable, "-m", "homeserve", "serve", "--config", config, "--port", str(port)]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False) as http,
    ):
        try:
            assert any("Ready: " in line for line in daemon.stderr)
            return http.post("/v1/chat/completions", json=body).json(), http.get("/status").json()
        finally:
            daemon.terminate()


@asynchronous
async def test_all_seven_steps_end_in_a_config_that_serves(config, tiny_dense):
    setup = begin(config, tiny_dense, **{"limits.context": 768})
    async with running_wizard(setup) as owner:
        assert "The engine runs on the CPU" in owner.screen
        await owner.do("enter")
        assert "On this box ▌ tiny-dense" in owner.screen
        await owner.do("enter", "enter")
        assert "4 layers × 2 × 3,072 tokens × 2 KV heads × 64 × 2 bytes = 6.0 MiB" in owner.screen
        await owner.do("left", "down", "left", "down", "left")
        assert "4 layers × 2 × 1,024 tokens × 2 KV heads × 64 × 1.0625 bytes" in owner.screen
        await owner.do("enter")
        assert "never speeds up one reply" in owner.screen
        await owner.press("enter")
        await owner.sees("s left")
        await owner.settle()
        assert "Total tokens a second" in owner.screen
        assert "○ static" in owner.screen
        assert setup.tuning.result.levels[0].static.completed
        await owner.do("enter")
        assert "recommended" in owner.screen
        if "▌ 2 " not in owner.screen:
            await owner.do("down")
        for _ in range(3):  # on a stalling machine the two replies may not overlap, which proves nothing
            if "✓ proven" not in owner.screen:
                await owner.do("enter")
        assert "2 slots × 512 tokens passed the worst case" in owner.screen
        await owner.do("enter")
        assert "# Requests generating at once" in owner.screen
        assert not config.exists()
        await owner.do("enter", "down", "down", "enter")
        await owner.sees("http://127.0.0.1:11435")
        await owner.do("up", "up")
        await owner.press("enter")
    assert owner.app.return_value[-3:] == ("serve", "--config", str(config))
    saved = yaml.safe_load(config.read_text())
    assert (saved["proof"]["slots"], saved["proof"]["context"], saved["memory"]) == (
        2,
        512,
        {"kv_type": "q8_0"},
    )
    answer, status = serve_one_answer(config)
    assert answer["usage"]["completion_tokens"] == 4
    assert (status["slots"], status["context"]) == (2, 512)


@asynchronous
async def test_skipping_saves_unproven_limits_and_keeps_the_owners_settings(config, tiny_dense):
    before = (
        f"version: 1\nmodel: {tiny_dense}\n# Not the usual port.\nlisten: {{port: {free_port()}}}\n"
        "limits:\n  slots: 3\nproof: {model: old, device: cpu, engine: old, slots: 3, context: 8k, date: x}\n"
    )
    config.write_text(before)
    (paths.system_root() / "run/systemd/system").mkdir(parents=True)
    async with running_wizard(begin(config, None), shade="light") as owner:
        await owner.do("enter", "enter", "down", "enter", "enter", "up", "enter")
        assert "unproven" in owner.screen
        await owner.do("s")
        assert "- slots: 3" in owner.screen
        assert "+ slots: 1" in owner.screen
        config.write_text(before := f"# Edited meanwhile.\n{before}")
        await owner.do("enter")
        assert "has changed since the preview" in owner.screen
        await owner.do("d")
        assert "# Edited meanwhile." in owner.screen
        await owner.do("enter", "enter")
        assert "Install the system service?" in owner.screen
        await owner.press("y")
    assert owner.app.return_value[-4:] == ("service", "install", "--config", str(config))
    saved = yaml.safe_load(config.read_text())
    assert (saved["profile"], saved["limits"]["slots"], saved.get("proof")) == ("solo", 1, None)
    assert saved["listen"] == yaml.safe_load(before)["listen"]
    assert "# Not the usual port." in config.read_text()
    assert owner.app.backup.read_text() == before


@asynchronous
async def test_cancelling_or_quitting_a_replay_leaves_no_process_and_no_file(config, tiny_dense):
    before = children()
    async with running_wizard(begin(config, tiny_dense, minutes=5)) as owner:
        await owner.do("enter", "enter", "enter", "enter")
        await owner.press("enter")
        await owner.until(lambda: len(children() - before) > 1)
        await owner.do("escape")
        assert "Cancelled" in owner.screen
        assert children() <= before
        await owner.press("enter")
        await owner.until(lambda: len(children() - before) > 1)
        started = children() - before
        await owner.press("ctrl+c")
    deadline = time.monotonic() + PATIENCE_S
    while children() & started and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    assert not children() & started
    assert not list(config.parent.iterdir())


@asynchronous
async def test_a_card_that_the_engine_cannot_use_is_named_with_the_fix(config, monkeypatch):
    on_machine(monkeypatch, boxes.box(boxes.card(12, free_gib=11), backends=()))
    setup = begin(config, None, device="auto")
    async with running_wizard(setup) as owner:
        assert "11.0 GiB free of 12.0 GiB" in owner.screen
        assert "homeserve engine install cuda" in owner.screen
        await owner.do("enter")
        assert "c to use the CPU" in owner.screen
        await owner.do("c", "enter")
        assert "▌ Qwen3.5 4B" in owner.screen
    assert setup.settings.device == "cpu"


@asynchronous
async def test_a_named_model_is_refused_or_downloaded_with_progress(config, tiny_dense, monkeypatch):
    fetch, go_on = model.fetch_model, threading.Event()

    def held_halfway(reference, progress):
        def report(label, done_bytes, total_bytes):
            progress(label, done_bytes, total_bytes)
            if done_bytes:
                go_on.wait(PATIENCE_S)

        return fetch(reference, report)

    monkeypatch.setattr(model, "fetch_model", held_halfway)
    setup = begin(config, "starter")
    with running_hub(monkeypatch) as hub:
        reference = hub.publish(tiny_dense)
        async with running_wizard(setup) as owner:

            async def name(text):
                await owner.press("enter")
                await owner.sees("Which model?")
                owner.app.screen.query_one("Input").value = text
                await owner.press("enter")

            await owner.do("enter", "up")
            for text, refusal in [
                ("/no/[b]such.gguf", "/no/[b]such.gguf"),
                ("~nobody-at-all/x.gguf", "x.gguf"),
                (__file__, "GGUF"),
                ("https://huggingface.co/acme", "Write it as hf:"),
            ]:
                await name(text)
                await owner.settle()
                assert refusal in owner.screen.rpartition("✗")[2]
            await name(reference)
            await owner.sees("Download tiny-dense?")
            await owner.press("y")
            await owner.sees("of 899 KiB")
            go_on.set()
            await owner.sees("What matters most?")
    assert setup.settings.model == reference
    assert setup.box.model.path.read_bytes() == tiny_dense.read_bytes()


@asynchronous
async def test_limits_that_cannot_fit_are_refused(config, tmp_path, monkeypatch):
    on_machine(monkeypatch, boxes.box(ram_gib=3))
    setup = begin(config, write_shape("qwen3-0.6b", tmp_path / "hollow.gguf"), **{"limits.context": 32768})
    setup.options = ReplayOptions(levels=(1, 4, 64))
    async with running_wizard(setup) as owner:
        await owner.do("enter", "enter", "enter", "enter")
        assert "These limits do not fit" in owner.screen
        await owner.do("f")
        assert "Less context" in owner.screen
        await owner.do("enter", "up", "enter", "down")
        assert "✗ won't fit" in owner.screen
        for key in ("enter", "s"):
            await owner.do(key)
            assert "That level cannot fit" in owner.screen
        await owner.do(*["escape"] * 5)
        assert "Welcome" in owner.screen
    assert setup.chosen is None


@asynchronous
async def test_a_history_with_little_overlap_is_offered_with_advice(config, tiny_dense):
    setup = begin(config, tiny_dense)
    paths.make_private_dir(setup.loaded.state_dir)
    records = [make_record(arrived_at=time.time() - 600 * number) for number in range(40)]
    append_records(setup.loaded.state_dir, records, keep=100)
    async with running_wizard(setup) as owner:
        await owner.do("enter", "enter")
        assert "[✓] recorded" in owner.screen
        assert "0% of this household's last 40 requests" in owner.screen
        assert "Prefer fewer slots" in owner.screen
        await owner.do("enter")
        assert "Slots ‹ 1 ›" in owner.screen
        await owner.do("enter")
        assert "The busiest stretch in the history" in owner.screen
        await owner.do("escape", "escape", "up", "space", "up", "space")
    assert setup.slots == 1
    assert {kind.request_class for kind in setup.workload.requests} == {"voice", "chat", "code", "document"}
