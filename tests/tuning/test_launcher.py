"""Private daemons, on the real engine."""

import asyncio

import psutil
import pytest

from homeserve.config.load import load_settings
from homeserve.config.paths import user_state_dir
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import warm_up
from homeserve.tuning.launcher import StartError, private_daemon


def serve_once(model):
    small = {
        "device": "cpu",
        "threads": 1,
        "limits.slots": 2,
        "limits.context": 256,
        "memory.headroom_bytes": 0,
    }
    settings = load_settings(None, {"model": str(model), "listen.host": "0.0.0.0", **small}).settings

    async def run():
        async with private_daemon(settings) as daemon, Server(daemon.url) as server:
            await warm_up(server)
            listening = {each.laddr.ip for each in psutil.Process(daemon.pid).net_connections("tcp")}
            return await server.status(), listening

    return asyncio.run(run())


def test_it_takes_only_the_settings_given_and_leaves_nothing_behind(tiny_dense, monkeypatch):
    monkeypatch.setenv("HOMESERVE_SLOTS", "7")
    status, listening = serve_once(tiny_dense)
    assert (status.slots, listening) == (2, {"127.0.0.1"})
    assert not psutil.pid_exists(status.pid)
    assert not user_state_dir().exists()


def test_a_daemon_that_cannot_start_is_quoted(tmp_path):
    with pytest.raises(StartError, match=r"absent\.gguf"):
        serve_once(tmp_path / "absent.gguf")
