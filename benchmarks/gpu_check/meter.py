"""What a daemon really takes of each memory, by the driver's and the kernel's own figures."""

import asyncio
import contextlib
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from homeserve.config.units import KIB, MIB
from homeserve.hardware import Sensors
from homeserve.hardware.host import read_text
from homeserve.loadgen.watch import process_tree
from homeserve.status import DaemonStatus
from homeserve.values.engine import Device

_INTERVAL_S = 0.25
_RELEASE_S = 5.0
_DRIFT_BYTES = 64 * MIB


class Resident(NamedTuple):
    own_bytes: int = 0
    mapped_bytes: int = 0
    """Of files, such as libraries and weights. The kernel can drop these."""


def read_resident(pids: Iterable[int]) -> Resident:
    sizes = Counter[str]()
    for pid in pids:
        for name, kib in re.findall(r"(VmRSS|RssFile):\s+(\d+)", read_text(Path(f"/proc/{pid}/status"))):
            sizes[name] += int(kib) * KIB
    return Resident(sizes["VmRSS"] - sizes["RssFile"], sizes["RssFile"])


@dataclass(slots=True)
class Peaks:
    devices: dict[str, int] = field(default_factory=dict)
    """By llama.cpp's name, over what was in use before the daemon started. Only those with a reading."""
    worker: Resident = field(default_factory=Resident)
    daemon: Resident = field(default_factory=Resident)
    tokenizers: Resident = field(default_factory=Resident)


class LentCpu:
    """It has no driver to ask. Its figure is the RAM that its lender has taken since it started."""

    def __init__(self, lender_pid: int) -> None:
        self._pids = [each.pid for each in process_tree(lender_pid)]
        self._idle_bytes = read_resident(self._pids).own_bytes

    def read_bytes(self) -> int:
        return read_resident(self._pids).own_bytes - self._idle_bytes


class Meter:
    """Make it before the daemon starts."""

    def __init__(self, sensors: Sensors, lent: LentCpu | None) -> None:
        self._sensors = sensors
        self._lent = lent
        self._cards_before = self._read_cards()

    @contextlib.asynccontextmanager
    async def watching(self, status: DaemonStatus) -> AsyncIterator[Peaks]:
        """The peaks are complete once the block ends."""
        peaks = Peaks()
        watcher = asyncio.create_task(_repeat(lambda: self._note(peaks, status)))
        try:
            yield peaks
        finally:
            watcher.cancel()
        self._note(peaks, status)

    async def wait_for_release(self) -> None:
        """A driver frees a process's memory a moment after its end, and the next daemon needs it."""
        deadline_s = time.monotonic() + _RELEASE_S
        while max(self._grown_cards().values(), default=0) > _DRIFT_BYTES and time.monotonic() < deadline_s:
            await asyncio.sleep(0.05)

    def _note(self, peaks: Peaks, status: DaemonStatus) -> None:
        cards = self._grown_cards()
        for device in status.devices:
            if (grown := self._grown(device, cards)) is not None:
                peaks.devices[device.name] = max(grown, peaks.devices.get(device.name, 0))
        others = {each.pid for each in process_tree(status.pid)} - {status.pid, status.worker_pid}
        peaks.worker = max(peaks.worker, read_resident(filter(None, [status.worker_pid])))
        peaks.daemon = max(peaks.daemon, read_resident([status.pid]))
        peaks.tokenizers = max(peaks.tokenizers, read_resident(others))

    def _grown(self, device: Device, cards: dict[str | None, int]) -> int | None:
        if self._lent:
            return self._lent.read_bytes()
        if len(cards) == 1 and not device.unified:  # not every backend gives a card's address
            return sum(cards.values())
        return cards.get(device.pci_address)

    def _grown_cards(self) -> dict[str | None, int]:
        now = self._read_cards()
        return {
            address: now[address] - used for address, used in self._cards_before.items() if address in now
        }

    def _read_cards(self) -> dict[str | None, int]:
        """An integrated GPU's driver counts only what the firmware set aside, so it is left out."""
        cards = self._sensors.read().cards
        return {c.pci_address: c.used_bytes for c in cards if c.used_bytes is not None and not c.unified}


async def _repeat(action: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(_INTERVAL_S)
        action()
