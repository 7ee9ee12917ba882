"""Offer this box's cards, or its CPU, to another homeserve. A child serves llama.cpp's RPC."""

import asyncio
import logging
from typing import NamedTuple

from homeserve.process.child import Child
from homeserve.values.engine import Placement
from homeserve.values.errors import HomeserveError

log = logging.getLogger(__name__)

_RESTART_DELAY_S = 1.0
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


async def lend(offer: Offer) -> None:
    """Until cancelled. A borrower can abort the child, as by asking for an operation that a card lacks."""
    while True:
        offer = offer._replace(port=await _serve(offer))
        await asyncio.sleep(_RESTART_DELAY_S)


async def _serve(offer: Offer) -> int:
    """Return, once the child has ended, the port that it served."""
    answers: asyncio.Queue[Lending | HomeserveError] = asyncio.Queue()
    child = await Child.start("homeserve.llama.lender", answers.put_nowait)
    ended = asyncio.ensure_future(child.wait())
    ended.add_done_callback(lambda _: answers.put_nowait(HomeserveError(_CANNOT_START)))
    try:
        child.send(offer)
        if isinstance(answer := await answers.get(), HomeserveError):
            raise answer
        log.info("Lending %s on %s:%d", " and ".join(answer.devices), offer.host, answer.port)
        log.error("llama.cpp %s. Starting it again.", await ended)
        return answer.port
    finally:
        child.kill()
