"""Offer this box's cards, or its CPU, to another homeserve. A child serves llama.cpp's RPC."""

import asyncio
import logging
from typing import NamedTuple

from homeserve.process.child import ChildError
from homeserve.process.executor import ExecutorSpec, SubprocessExecutor
from homeserve.values.engine import Placement
from homeserve.values.errors import HomeserveError

log = logging.getLogger(__name__)

_SPEC = ExecutorSpec("homeserve.llama.lender", "lender", "Lending", deadline_s=0, low_priority=False)
_CANNOT_START = "llama.cpp cannot start. Run `homeserve engine check` for the cause and the fix."


class Offer(NamedTuple):
    """The lender's one message from its parent. It answers `Lending` or a HomeserveError."""

    host: str
    port: int
    placement: Placement
    threads: int


class Lending(NamedTuple):
    port: int
    devices: list[str]


class _Lender(SubprocessExecutor):
    """Keeps the child running on one port. It is asked no questions, since borrowers talk to it directly."""

    _setup: Offer

    def __init__(self, offer: Offer) -> None:
        super().__init__(_SPEC, offer)
        self.failures: asyncio.Queue[HomeserveError] = asyncio.Queue()

    def on_ready(self) -> None:
        lending: Lending = self.worker.loaded
        self._setup = self._setup._replace(port=lending.port)
        log.info("Lending %s on %s:%d", " and ".join(lending.devices), self._setup.host, lending.port)

    def on_load_failure(self, failure: HomeserveError) -> None:
        self.failures.put_nowait(
            HomeserveError(_CANNOT_START) if isinstance(failure, ChildError) else failure
        )


async def lend(offer: Offer) -> None:
    """Lend until cancelled. A borrower can abort the child, which is then restarted."""
    lender = _Lender(offer)
    try:
        lender.worker.wake()
        raise await lender.failures.get()
    finally:
        await lender.close()
