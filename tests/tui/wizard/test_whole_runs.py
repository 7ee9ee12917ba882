"""From the first screen to an app's answer, at 80×24 and by the keys alone."""

import re
import sys

import httpx
import yaml

from homeserve.access import KeyStore
from homeserve.client import reach
from homeserve.config import paths
from homeserve.config.load import load_settings
from homeserve.setup import connecting, invitation, starting
from homeserve.tuning.launcher import free_port
from tests.support.wizard import PATIENCE_S, asynchronous, begin, running_wizard

KEY = r"hs-[0-9a-f]{48}"


def chat(url, key):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(
        f"{url}/chat/completions", json=body, headers=headers, timeout=PATIENCE_S, trust_env=False
    )


async def prove(owner):
    for _ in range(3):  # on a stalling machine the replies may not overlap, which proves nothing
        if "✓ proven" not in owner.screen:
            await owner.do("enter")


@asynchronous
async def test_a_first_run_ends_with_keys_that_get_answers(config, tiny_dense):
    port = free_port()
    setup = begin(config, tiny_dense, **{"limits.context": 768, "listen.port": port})
    async with running_wizard(setup) as owner:
        assert "The engine runs on the CPU" in owner.screen
        await owner.do("enter", "enter")
        assert "On this box ▌ tiny-dense" in owner.screen
        await owner.do("enter")
        assert "4 × 2 × 3,072 × 2 × 64 × 2 = 6.0 MiB" in owner.screen
        assert "layers key, value pool tokens KV heads head size bytes KV cache" in owner.screen
        await owner.do("left", "left", "down", "left", "down", "down", "left")
        assert "4 × 2 × 1,024 × 2 × 64 × 1.0625" in owner.screen
        needed = re.search(r"2 × 512 tokens need ([\d.]+ .iB)", owner.screen)[1]
        await owner.do("question_mark")
        assert "KV cache The model's notes" in owner.screen

        await owner.do("escape", "enter")
        await owner.press("enter")
        await owner.sees("s left")
        await owner.settle()
        assert "○ static" in owner.screen
        assert setup.tuning.result.levels[0].static.completed
        await owner.do("enter")
        assert "recommended" in owner.screen
        assert re.search(f"(need|The Memory step said) {needed}", owner.screen)
        await prove(owner)
        assert "2 slots × 512 tokens passed the worst case" in owner.screen

        await owner.do("enter")
        await owner.pick("People")
        await owner.do("space")
        await owner.answer("maya, 7up")
        assert "'7up' cannot name a key" in owner.screen
        await owner.answer("maya")
        await owner.pick("Home Assistant")
        await owner.do("space")
        assert "It wants a context of 8k tokens, and yours is 512" in owner.screen
        await owner.do("enter")
        assert "# Requests generating at once" in owner.screen
        assert not config.exists()
        assert not setup.keys

        await owner.do("enter")
        assert "▌ Run it in this terminal" in owner.screen
        await owner.do("enter")
        assert f"homeserve is running at http://127.0.0.1:{port}" in owner.screen
        assert "to the key of maya" in owner.screen
        await owner.do("enter")
        (invitation,) = owner.handover.invitations
        assert all(" ".join(line.split()) in owner.screen for line in invitation.qr.splitlines())
        await owner.do("escape", "enter")
        url, key = re.search(rf"URL (\S+) API key ({KEY})", owner.screen).groups()
        assert chat(url, key).json()["usage"]["completion_tokens"] == 4
        assert chat(url, invitation.url.partition("#key=")[2]).is_success
        assert chat(url, None).status_code == 401
    assert owner.unexplained == set()
    saved = yaml.safe_load(config.read_text())
    assert (saved["proof"]["slots"], saved["proof"]["context"]) == (2, 512)
    assert (saved["memory"], saved["listen"]) == ({"kv_type": "q8_0"}, {"port": port})
    assert "projector" not in saved


@asynchronous
async def test_a_rerun_keeps_a_hand_edited_file_and_proves_it_as_it_is(config, tiny_dense):
    before = (
        f"version: 1\nmodel: {tiny_dense}\ndevice: cpu\nthreads: 1\nprofile: household\n"
        f"# Not the usual port.\nlisten: {{port: {free_port()}}}\n"
        "limits:\n  slots: 3\n  context: 1k\n  pool: 2k  # tuned by hand\n  step_tokens: 96\n"
    )
    config.write_text(before)
    store = KeyStore(load_settings(config).state_dir)
    old_key = store.add("home-assistant", connecting.rights_for("home-assistant"))
    store.add("maya", invitation.RIGHTS)
    async with running_wizard(begin(config, None)) as owner:
        await owner.do("enter", "enter", "enter")
        assert re.search("Slots ‹ 3 › .* Context ‹ 1k › .* Pool ‹ 2k ›", owner.screen)
        await owner.do("enter")
        assert "▌ Skip it" in owner.screen
        await owner.do("enter")
        assert re.search("▌ 3 1k 2k [^▌]*yours", owner.screen)
        await prove(owner)
        await owner.do("enter")
        assert "[✓] People… maya" in owner.screen and "Home Assistant has a key" in owner.screen
        for app in ("Home Assistant", "Open WebUI"):
            await owner.pick(app)
            await owner.do("space")
        await owner.do("enter")
        config.write_text(before := f"# Edited meanwhile.\n{before}")
        await owner.do("enter")
        assert "has changed since the preview" in owner.screen
        await owner.do("enter", "enter")
        assert "to the key of open-webui" in owner.screen
        await owner.do("enter")
        assert "API key YOUR-KEY" in owner.screen
        await owner.do("escape", "enter")
        url, key = re.search(rf"BASE_URL=(\S+) OPENAI_API_KEY=({KEY})", owner.screen).groups()
        assert chat(url, key).is_success
        assert chat(url, old_key).is_success
        assert owner.unexplained == set()
        assert config.read_text().startswith(before)
        assert owner.handover.backup.read_text() == before
        proven = config.read_text()
        assert yaml.safe_load(proven)["proof"]["geometry"]["pool_tokens"] == 2048

        # Once more, beside the daemon that now runs: the proof stands, and the daemon is the one asked.
        async with running_wizard(begin(config, None)) as again:
            assert "homeserve is running" in again.screen
            await again.do("u")
            assert "homeserve is running" not in again.screen
            await again.do(*["enter"] * 5)
            assert "✓ proven" in again.screen
            await again.do("enter", "enter")
            assert "nothing changes" in again.screen
            await again.do("enter")
            assert "▌ Have it take up these settings" in again.screen
            await again.do("enter")
            assert "It said" in again.screen
    assert config.read_text() == proven


@asynchronous
async def test_the_network_needs_a_key_which_outlives_a_service_that_fails(config, tiny_dense, monkeypatch):
    """Nothing here listens: the installer is a stand-in that fails."""
    (paths.system_root() / "run/systemd/system").mkdir(parents=True)
    asked = []
    failing = [sys.executable, "-c", "raise SystemExit(1)"]
    monkeypatch.setattr(starting, "install_command", lambda *call: asked.append(call) or failing)
    monkeypatch.setattr(reach, "_network_address", lambda: "192.0.2.7")
    config.write_text(f"version: 1\nmodel: {tiny_dense}\nlimits: {{slots: 3, context: 1k}}\n")
    async with running_wizard(begin(config, None), shade="light") as owner:
        await owner.do("enter")
        await owner.pick("solo")
        await owner.do("enter", "enter", "enter", "up", "enter", "s", "down", "enter")
        assert "First names" in owner.screen
        await owner.do("escape", "enter")
        assert "there is none yet" in owner.screen
        await owner.pick("Open WebUI")
        await owner.do("space", "enter")
        assert "+limits: {slots: 1," in owner.screen
        await owner.do("enter")
        assert "▌ Install the system service" in owner.screen
        await owner.do("enter")
        assert "The service did not start" in owner.screen
        await owner.do("end", "enter", "enter")
        assert re.search(rf"URL=http://192.0.2.7:11435/v1 OPENAI_API_KEY={KEY}", owner.screen)
    assert asked[-1] == ("system", config)
    saved = yaml.safe_load(config.read_text())
    assert (saved["profile"], saved["listen"], saved.get("proof")) == ("solo", {"host": "0.0.0.0"}, None)
    assert [key.rights.front_end for key in owner.handover.setup.keys] == [True]
