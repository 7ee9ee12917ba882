"""A replay beside the owner's own daemon, and what it reads of a card."""

import pytest

from homeserve.client import Endpoint
from homeserve.config.load import load_settings
from homeserve.config.units import GIB
from homeserve.loadgen.server import Server
from homeserve.loadgen.watch import LocalProcess, watch_peaks
from homeserve.tuning.capacity import check_running_daemon
from homeserve.values.errors import HomeserveError
from tests.support.scripted_server import URL, ScriptedServer, simulate


def card(address, used_gib):
    memory = {"total_bytes": 12 * GIB, "used_bytes": used_gib * GIB, "free_bytes": (12 - used_gib) * GIB}
    return {"name": "Card", "vendor": "nvidia", "pci_address": address, **memory}


ON_A_CARD = {
    "allocations": [{"device": "CUDA0", "weights_bytes": GIB, "cache_bytes": GIB, "compute_bytes": 0}],
    "hardware": {"cards": [card("0000:01:00.0", 9), card("0000:02:00.0", 12)], "backends": ["cuda"]},
}


def check(monkeypatch, device="auto", **status):
    monkeypatch.setattr(Endpoint, "get_json", lambda *_, **__: ScriptedServer(more_status=status).status())
    return check_running_daemon(load_settings(None, {"device": device}))


def test_a_service_that_holds_the_gpu_is_named_and_left_alone(monkeypatch):
    with pytest.raises(HomeserveError, match=r"holds the GPU.*systemctl stop.*--url"):
        check(monkeypatch, **ON_A_CARD)


def test_a_service_that_leaves_the_gpu_free_is_only_a_caveat(monkeypatch):
    assert check_running_daemon(load_settings()) is None
    assert check(monkeypatch, **ON_A_CARD, state="sleeping", worker_pid=None) is None
    assert "beside this replay" in check(monkeypatch)
    assert "beside this replay" in check(monkeypatch, "cpu", **ON_A_CARD)


def test_peak_vram_is_that_of_the_card_in_use():
    async def watch():
        async with Server(URL) as server, watch_peaks(server, LocalProcess(cards=["0000:01:00.0"])) as peaks:
            return peaks

    peaks = simulate(ScriptedServer(is_homeserve=True, more_status=ON_A_CARD), watch())
    assert (peaks.vram_bytes, peaks.least_free_vram_bytes) == (9 * GIB, 3 * GIB)
