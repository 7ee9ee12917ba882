"""Poll a server's use of cache and memory during a run, and keep the peaks."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import psutil

from homeserve.hardware import Card
from homeserve.loadgen.metrics import Peaks
from homeserve.loadgen.server import Server
from homeserve.status import DaemonStatus
from homeserve.values.jobs import RequestClass

INTERVAL_S = 0.5
"""The time between readings. Each takes a few milliseconds of CPU from the engine."""


@dataclass(frozen=True, slots=True)
class LocalProcess:
    """The process and cards of a server that runs on this box. Empty for any other server."""

    pid: int | None = None
    cards: Sequence[str] = ()
    """The PCI addresses of the cards it uses. If none matches, every card counts."""


def _most(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _least(*values: int | None) -> int | None:
    return min((value for value in values if value is not None), default=None)


def _cards_in_use(status: DaemonStatus, process: LocalProcess) -> list[Card]:
    if all(allocation.device == "CPU" for allocation in status.allocations):
        return []
    cards = [card for card in status.hardware.cards if not card.unified]
    return [card for card in cards if card.pci_address in process.cards] or cards


def _update_peaks(peaks: Peaks, status: DaemonStatus, process: LocalProcess) -> None:
    peaks.pool_tokens = status.pool_tokens
    peaks.kv_tokens = _most(peaks.kv_tokens, status.pool.active_tokens or None)  # skip idle readings
    held: Counter[RequestClass] = Counter()
    for request in status.requests:
        held[request.request_class] += request.computed_tokens
    peaks.kv_tokens_by_class = dict(held | Counter(peaks.kv_tokens_by_class))
    cards = _cards_in_use(status, process)
    if used := [card.used_bytes for card in cards if card.used_bytes is not None]:
        peaks.vram_bytes = _most(peaks.vram_bytes, sum(used))
    peaks.least_free_vram_bytes = _least(peaks.least_free_vram_bytes, *(card.free_bytes for card in cards))
    peaks.least_free_ram_bytes = _least(peaks.least_free_ram_bytes, status.hardware.ram.free_bytes)


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def _resident_bytes(processes: Iterable[psutil.Process]) -> int | None:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total or None


@contextlib.asynccontextmanager
async def watch_peaks(server: Server, process: LocalProcess) -> AsyncIterator[Peaks]:
    """Poll the server while the block runs. The yielded peaks are complete once it ends."""
    peaks = Peaks()
    processes = process_tree(process.pid) if process.pid else []
    first = await server.status()

    async def read() -> None:
        peaks.ram_bytes = _most(peaks.ram_bytes, _resident_bytes(processes))
        if first and (status := await server.status()):
            _update_peaks(peaks, status, process)
            peaks.restarts = status.totals.restarts - first.totals.restarts

    async def keep_reading() -> None:
        wait_s = INTERVAL_S / 8  # sooner at first, since a fast box may be done within one interval
        while True:
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, INTERVAL_S)
            await read()

    reader = asyncio.create_task(keep_reading())
    try:
        yield peaks
    finally:
        reader.cancel()
        await asyncio.wait([reader])
    await read()
