"""uvicorn, with the daemon in charge of signals and of when to stop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from homeserve.daemon.connections import IDLE_S, BoundedHttp

FAREWELL_S = 2
"""How long shutdown waits for the last bytes of the last replies to be sent."""
_ACCEPTS_A_ROUND = 16
"""Copies of each listening socket. libuv accepts one connection from each per loop: too few in a flood."""


@asynccontextmanager
async def serving_http(app: ASGIApp, sockets: list[socket.socket]) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=BoundedHttp,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,  # A path may hold a key.
        proxy_headers=False,  # Or any local process could claim any address.
        server_header=False,
        timeout_keep_alive=IDLE_S,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    public = [each for each in sockets if each.family != socket.AF_UNIX]
    copies = [each.dup() for each in public for _ in range(_ACCEPTS_A_ROUND - 1)]
    # Not `serve`, which takes over the signals and wakes ten times a second.
    await server.startup(sockets + copies)
    try:
        yield
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(server.shutdown(), FAREWELL_S)
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # Its reader has stalled. The request ends as any hang-up does.
        if unfinished := server.server_state.tasks:
            await asyncio.wait(unfinished, timeout=FAREWELL_S)
